"""`get_rope`: the layer that vLLM builds from a config's `rope_parameters`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ... import scaling
from ...call import private
from ...call.validate import check_integer, shown
from ...config._scalings import is_idle
from ...config._values import flag, without_nulls
from .._shared import as_float
from ._layers import (
    DynamicNTKScalingRotaryEmbedding,
    LinearScalingRotaryEmbedding,
    MRotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)

_ORIGINAL = "original_max_position_embeddings"
_YARN_KEYS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor")
_DEEPSEEK_TYPES = ("deepseek_yarn", "deepseek_llama_scaling")
_OLD_TYPES = {"mrope": "default", "su": "longrope"}

_built: dict[Hashable, RotaryEmbedding] = {}


def _also_older_arguments(function: Callable[..., RotaryEmbedding]) -> Callable[..., RotaryEmbedding]:
    def older(
        head_size: int,
        rotary_dim: int,
        max_position: int,
        base: float,
        is_neox_style: bool = True,
        rope_scaling: dict[str, Any] | None = None,
        dtype: torch.dtype | None = None,
        partial_rotary_factor: float = 1.0,
        dual_chunk_attention_config: dict[str, Any] | None = None,
    ) -> RotaryEmbedding:
        _refuse_dual_chunks(dual_chunk_attention_config)
        stated = {"rope_theta": base, "rope_dim": _share(rotary_dim, partial_rotary_factor)}
        parameters = _as_block(rope_scaling) | stated | {"partial_rotary_factor": None}
        return function(head_size, max_position, is_neox_style, parameters, dtype)

    def without_base(
        head_size: int,
        rotary_dim: int,
        max_position: int,
        is_neox_style: bool = True,
        rope_parameters: dict[str, Any] | None = None,
        dtype: torch.dtype | None = None,
        *,
        partial_rotary_factor: float | None = None,
        dual_chunk_attention_config: dict[str, Any] | None = None,
    ) -> RotaryEmbedding:
        _refuse_dual_chunks(dual_chunk_attention_config)
        parameters = _as_block(rope_parameters)
        share = parameters.get("partial_rotary_factor") or 1.0
        if partial_rotary_factor is not None:
            share = partial_rotary_factor
        elif rotary_dim == _share(head_size, share):  # The caller has applied the block's share already.
            share = 1.0
        if "rope_dim" not in parameters:
            parameters |= {"rope_dim": _share(rotary_dim, share), "partial_rotary_factor": None}
        return function(head_size, max_position, is_neox_style, parameters, dtype)

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> RotaryEmbedding:
        third, fourth = (*args[2:4], None, None)[:2]
        if "base" in kwargs or (isinstance(fourth, (int, float)) and not isinstance(fourth, bool)):
            return older(*args, **kwargs)
        is_length = isinstance(third, int) and third > 1  # where is_neox_style is now
        if "rotary_dim" in kwargs or is_length or (len(args) == 2 and "max_position" in kwargs):
            return without_base(*args, **kwargs)
        if len(args) == 6 and (args[5] is None or isinstance(args[5], Mapping)):  # vLLM 0.27's sixth argument
            return function(*args[:5], dual_chunk_attention_config=args[5], **kwargs)
        return function(*args, **kwargs)

    return either


def _share(size: object, share: object) -> int:
    values = as_float("head_size or rotary_dim", size) * as_float("partial_rotary_factor", share)
    if not 0 <= values < 2**63:
        raise ValueError(f"partial_rotary_factor {shown(share)} of {shown(size)} values is not a size")
    return int(values)


def _refuse_dual_chunks(config: dict[str, Any] | None) -> None:
    if config:
        raise NotImplementedError("dual_chunk_attention_config is set, which ropekit's get_rope does not support")


@_also_older_arguments
def get_rope(
    head_size: int,
    max_position: int,
    is_neox_style: bool = True,
    rope_parameters: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    mrope_positions_factor: int = 4,
    *,
    dual_chunk_attention_config: dict[str, Any] | None = None,
) -> RotaryEmbedding:
    """The layer for a config's `rope_parameters`. Equal arguments give the same object.

    The older `(head_size, rotary_dim, max_position, base, is_neox_style, rope_scaling, dtype)` works too, and so does
    the one in between, with `rope_parameters` and no `base`. A key that would change the rotation and that the rope
    type does not read raises ValueError.
    """
    _refuse_dual_chunks(dual_chunk_attention_config)
    dtype = dtype or torch.get_default_dtype()
    unread = _as_block(rope_parameters)
    if layer_types := [name for name, value in unread.items() if isinstance(value, dict)]:
        raise ValueError(f"rope_parameters holds a block for each of {shown(layer_types)}; pass one of them")
    arguments = (head_size, max_position, is_neox_style, unread, dtype, mrope_positions_factor)
    # 8.0 equals 8, but is refused as a size. So each spelling is built once, and then gets the shared layer.
    key, spelling = _frozen(arguments, False), _frozen(arguments, True)
    if spelling in _built and not private.is_faking():
        return _built[spelling]
    block = dict(unread)
    try:
        layer = _build(*arguments)
    except KeyError as missing:
        raise ValueError(f"rope_parameters lacks {missing}, which its rope type needs: {shown(block)}") from None
    if unused := [name for name, value in unread.items() if not is_idle(name, value, block)]:
        raise ValueError(f"this rope type cannot apply {shown(unused)} of {shown(block)}: correct or remove that")
    if not private.is_faking():  # A fake table would serve no real model.
        layer = _built[spelling] = _built.setdefault(key, layer)
    return layer


def _as_block(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    if parameters and not isinstance(parameters, Mapping):
        raise TypeError(f"rope_parameters must be a dict or None, got {shown(parameters)}")
    return without_nulls(dict(parameters or {}))


def _frozen(value: object, with_types: bool) -> Hashable:
    if isinstance(value, dict):
        return frozenset([(name, _frozen(item, with_types)) for name, item in value.items()])
    if isinstance(value, (list, tuple)):
        return tuple([_frozen(item, with_types) for item in value])
    if not isinstance(value, Hashable):
        raise TypeError(f"get_rope takes numbers, strings, and lists of them, got {shown(value)}")
    return (type(value), value) if with_types else value


def _build(
    head_size: int, length: int, is_neox: bool, unread: dict[str, Any], dtype: torch.dtype, positions_factor: int
) -> RotaryEmbedding:
    """Takes each key that it reads out of `unread`."""
    for name in ("use_fope", "is_deepseek_v4"):
        if unread.pop(name, False):
            raise NotImplementedError(f"rope_parameters sets {name}, which ropekit's get_rope does not support")
    kind, older = unread.pop("rope_type", unread.get("type", "default")), unread.pop("type", "default")
    kind, older = (_OLD_TYPES.get(name, name) if isinstance(name, str) else name for name in (kind, older))
    if older not in (kind, "default") and not (older == "yarn" and kind in _DEEPSEEK_TYPES):
        raise ValueError(f"rope_parameters has rope_type {shown(kind)} and type {shown(older)}: remove one")
    base, share = unread.pop("rope_theta", 10_000), unread.pop("partial_rotary_factor", 1.0)
    if not 0 < as_float("partial_rotary_factor", share) <= 1:
        raise ValueError(f"partial_rotary_factor is {shown(share)}, expected a number above 0 and at most 1")
    check_integer("head_size", head_size)
    rotary_dim = unread.pop("rope_dim", None) or _share(head_size, share)
    if share != 1 and rotary_dim != _share(head_size, share):
        raise ValueError(f"rope_dim {shown(rotary_dim)} and partial_rotary_factor {share} disagree: remove one")
    if unread.get(_ORIGINAL) == unread.get("max_trained_positions", length) and kind == "dynamic":
        del unread[_ORIGINAL]
    layout = unread.pop("interleaved", unread.get("mrope_interleaved", False))
    if flag("mrope_interleaved", unread.setdefault("mrope_interleaved", layout)) != layout:
        raise ValueError("interleaved and mrope_interleaved disagree: remove one")
    original = unread.pop(_ORIGINAL) if kind == "yarn" else length
    common = (head_size, rotary_dim, original, base, is_neox)

    yarn = _yarn_options(unread, original, together=True) if kind == "yarn" else {}
    if kind in ("default", "yarn") and "mrope_section" in unread:
        mrope = _take(unread, "mrope_section", "mrope_interleaved") | yarn
        mrope["scaling_factor"] = unread.pop("factor") if kind == "yarn" else None
        return MRotaryEmbedding(*common, dtype, positions_factor=positions_factor, **mrope)
    if kind == "default":
        return RotaryEmbedding(*common, dtype)
    if kind == "yarn":
        return YaRNScalingRotaryEmbedding(*common, unread.pop("factor"), dtype, **yarn)
    if kind == "linear":
        return LinearScalingRotaryEmbedding(*common, unread.pop("factor"), dtype)
    if kind == "dynamic" and "alpha" not in unread:
        trained, factor = unread.pop("max_trained_positions", length), unread.pop("factor")
        return DynamicNTKScalingRotaryEmbedding(head_size, rotary_dim, length, trained, base, is_neox, factor, dtype)

    if kind != "proportional":
        part = _scaling_and_rows(kind, unread, length)
    else:  # The half pair more keeps the share from rounding down to one pair fewer.
        share = min((rotary_dim // 2 + 0.5) / (head_size // 2), 1.0)
        part = scaling.Proportional(unread.pop("factor", 1.0), share), length
        rotary_dim = head_size
    layer = RotaryEmbedding(head_size, rotary_dim, length, base, is_neox, dtype, init_cache=False)
    layer._scaled = part
    layer._build_table()
    return layer


def _scaling_and_rows(kind: str, unread: dict[str, Any], length: int) -> tuple[scaling.Scaling, float]:
    if kind == "dynamic":
        return scaling.Ntk(unread.pop("alpha")), length
    if kind == "ntk":
        return scaling.Ntk(unread.pop("factor"), mixed_b=unread.pop("mixed_b", 1.0)), length
    if kind == "llama3":
        bands = {name: unread.pop(name) for name in ("low_freq_factor", "high_freq_factor")}
        return scaling.Llama3(unread.pop("factor"), unread.pop(_ORIGINAL), **bands), length
    if kind in _DEEPSEEK_TYPES:
        options = _yarn_options(unread, unread[_ORIGINAL], together=False)
        factor, original = unread.pop("factor"), unread.pop(_ORIGINAL)
        return scaling.Yarn(factor, original, **options), original * factor
    if kind == "longrope":
        original, short, long = unread.pop(_ORIGINAL), unread.pop("short_factor"), unread.pop("long_factor")
        mscales = _take(unread, "short_mscale", "long_mscale", "attention_factor")
        return scaling.LongRope(unread.pop("factor", length / original), original, short, long, **mscales), length
    raise ValueError(
        f"rope_type is {shown(kind)}, expected default, linear, dynamic, ntk, yarn, deepseek_yarn, "
        "deepseek_llama_scaling, llama3, longrope or proportional"
    )


def _yarn_options(unread: dict[str, Any], original: int, together: bool) -> dict[str, Any]:
    """With `together`, the two mscales count only if both are set."""
    options = _take(unread, *_YARN_KEYS)
    options["truncate"] = flag("truncate", unread.pop("truncate", True))
    if not flag("apply_yarn_scaling", unread.pop("apply_yarn_scaling", True)) and "attention_factor" not in options:
        options["attention_factor"] = unread.pop("attn_factor", 1.0)
    if unread.get("attn_factor", 1) != 1 and "attention_factor" not in options:  # It multiplies YaRN's own.
        mscales = {name: options[name] for name in ("mscale", "mscale_all_dim") if name in options}
        is_read = not together or (len(mscales) == 2 and all(mscales.values()))
        own = scaling.Yarn(unread["factor"], original, **(mscales if is_read else {}))
        options["attention_factor"] = own._attention_factor * as_float("attn_factor", unread.pop("attn_factor"))
    return options


def _take(unread: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: unread.pop(name) for name in names if name in unread}
