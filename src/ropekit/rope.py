"""`Rope`: a model's rotation, with angles computed exactly inside the kernel."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence, Sized
from numbers import Integral, Real
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .backends import reference
from .call import private, validate
from .call.constants import pack_frequencies, unpack_frequencies, without_factor
from .call.description import Call, Describe
from .call.operands import FLOATS, POSITIONS
from .call.private import needs_module_call
from .call.validate import shown
from .options import QKNorm, Store
from .rotation import Pair, as_axes, check_head_dim, describe_rotation, run_with_steps
from .scale_inv_freq import NotGeometric, scale_each
from .scaling import Scaling
from .torch_ops.router import for_each_token, run

PICKLE_FORMAT = 1
_UNSAID = object()
_DERIVED = ("_geometry", "_scaling", "_describe_plain", "_describe_in_place")
_describers: WeakValueDictionary[Any, Describe] = WeakValueDictionary()  # Equal Ropes share theirs, and so their plans.


class Rope(nn.Module):
    """Rotary position embedding without a table. It never changes, and has no parameters or buffers.

    At integer positions up to 2**24 its cos and sin are within 2e-6 of the float64 values, whatever the module was
    cast to.

    Args:
        head_dim: The width of a head.
        base: Pair i rotates by `base ** (-2 * i / rotary_dim)` radians a position, before scaling.
        rotary_dim, rotary_start, pairing, axes: As in `rotate`.
        scaling: A value from `ropekit.scaling`.
        inv_freq: The `rotary_dim / 2` unscaled frequencies, in place of those from `base`. Scalings that need a
            ladder of frequencies read its base from these, and scale each axis's own ladder alike.
    """

    def __init__(
        self,
        head_dim: int,
        base: float = 10_000.0,
        *,
        rotary_dim: int | None = None,
        rotary_start: int = 0,
        pairing: str = "half",
        axes: Sequence[int] | None = None,
        scaling: Scaling | None = None,
        inv_freq: Tensor | Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        validate.check_integer("head_dim", head_dim)
        validate.check_integer("rotary_start", rotary_start)
        rotary_dim = head_dim - rotary_start if rotary_dim is None else rotary_dim
        validate.check_integer("rotary_dim", rotary_dim)
        validate.check_span(head_dim, rotary_start, rotary_dim)
        validate.check_pairing(pairing)
        if axes is not None:
            axes = as_axes(axes)
            validate.check_axes(axes, rotary_dim // 2)
        if not isinstance(base, (int, float, Real)) or not validate.is_positive_float(base):
            raise ValueError(f"base is {shown(base)}, expected a positive number")
        if scaling is not None and not isinstance(scaling, Scaling):
            raise TypeError(f"scaling must be a value from ropekit.scaling or None, got {shown(scaling)}")
        self._arguments: dict[str, Any] = {
            "head_dim": head_dim,
            "base": float(base),
            "rotary_dim": rotary_dim,
            "rotary_start": rotary_start,
            "pairing": pairing,
            "axes": axes,
            "scaling": scaling,
            "inv_freq": None if inv_freq is None else _as_frequencies(inv_freq, rotary_dim // 2),
        }
        self._resolve(None)

    @classmethod
    def from_config(cls, config: Any, *, layer_type: str | None = None, **overrides: Any) -> Rope:
        """The rotation of a published model.

        Args:
            config: The path of a config.json or of its folder, a dict, or a transformers config.
            layer_type: Which layers' rotation, for models that have several.
            overrides: Arguments of `Rope` that replace what the config says.
        """
        from .config import read_config

        return cls(**read_config(config, layer_type=layer_type, **overrides).arguments)

    def for_length(self, seq_len: int) -> Rope:
        """The rotation for sequences of this length: a new `Rope` if the scaling depends on it, else this one."""
        validate.check_integer("seq_len", seq_len)
        if not 1 <= seq_len < 2**63:
            raise ValueError(f"seq_len is {shown(seq_len)}, expected a positive length below 2**63")
        scaling = self._arguments["scaling"]
        if scaling is None or not scaling._needs_length:
            return self
        if is_dynamo_compiling():
            private.graph_break("Rope.for_length computes new frequencies: call it outside compiled code")
            return torch.compiler.disable(self._at_length)(seq_len)
        return self._at_length(seq_len)

    def _at_length(self, seq_len: int) -> Rope:
        rope = Rope(self.head_dim, rotary_dim=2)
        rope._arguments = self._arguments
        rope._resolve(seq_len, stored=True)
        return rope

    def __call__(self, *args: Any, inplace: Any = _UNSAID, **kwargs: Any) -> Any:
        """`nn.Module`'s own, and passing keywords on, would take a third of a plain call's time."""
        is_direct = not (is_dynamo_compiling() or needs_module_call(own := self.__dict__))
        if is_direct and not kwargs and len(args) == 3 and type(self).forward is _FORWARD and own["_geometry"]:
            if inplace is True:
                run(own["_describe_in_place"], (), args)
                return args[0], args[1]
            if inplace is _UNSAID:
                return run(own["_describe_plain"], (), args)
        if inplace is not _UNSAID:
            kwargs["inplace"] = inplace
        return self.forward(*args, **kwargs) if is_direct else super().__call__(*args, **kwargs)

    def forward(
        self,
        q: Tensor | None,
        k: Tensor | None,
        positions: Tensor | None = None,
        *,
        head_axis: int = -2,
        inverse: bool = False,
        norm: QKNorm | None = None,
        store: Store | None = None,
        inplace: bool = False,
        out: Pair | None = None,
        out_scale: Pair | None = None,
        rounding: str = "single",
    ) -> tuple[Any, Any]:
        """Rotate q and k, `[tokens..., heads, head_dim]`, in one kernel, and return `(q, k)`. Either may be None.

        `positions` is required, and follows the token axes, after a leading `n_axes` if this `Rope` has `axes`. It is
        int32, int64, float32 or float64, and may be negative. The options are `rotate`'s: nothing is overwritten
        without `inplace`, `out` or `store`, and results are rounded once unless `rounding="stepwise"`, which also
        rounds cos and sin. Every call multiplies by `attention_factor`, with `inverse` too: to move keys that are
        already rotated, use `shift`.
        """
        settings = (self._geometry or self._no_length(), head_axis, inverse, inplace, rounding)
        if norm is None and store is None and out is None and out_scale is None:
            new = run(_describe, settings, (q, k, positions))
            return (q, k) if inplace else new
        return run_with_steps(_describe, settings, (q, k, positions), norm, store, inplace, out, out_scale)

    def shift(self, k_cache: Tensor, delta: int | Tensor, *, slots: Tensor | None = None, head_axis: int = -2) -> None:
        """Overwrite keys that this `Rope` has rotated with what they would be `delta` positions later.

        It applies no `attention_factor`, since the keys have it. The arithmetic is float32 (float64 for float64), and
        each shift rounds to the cache's dtype again, so that errors cancel over many shifts. FP8 needs no scale, and
        saturates. Keys that got a weighted norm after their rotation cannot be shifted.

        Args:
            k_cache: Laid out like k, by `head_axis`. With `slots`: `[slots, heads, head_dim]` or
                `[pages, page_size, heads, head_dim]`.
            delta: An int, which moves every axis. Or an integer tensor, shaped as `positions` would be for `slots`, or
                for the cache's tokens; any axis may be 1, as in `[batch, 1]`, or `[1, batch, 1]` with `axes`.
            slots: The int32 or int64 slots that move. A negative one is skipped, and none may repeat.
        """
        if not isinstance(k_cache, Tensor):
            raise TypeError(f"k_cache must be a tensor, got {type(k_cache).__name__}")
        if not isinstance(delta, Tensor):
            if not isinstance(delta, (int, torch.SymInt, Integral)) or isinstance(delta, bool):
                raise TypeError(f"delta must be an int or an integer tensor, got {shown(delta)}")
            if not torch.compiler.is_compiling() and not -(2**63) <= int(delta) < 2**63:
                raise ValueError(f"delta is {shown(delta)}, which does not fit 64 bits")
            # As a setting, each value would need a plan.
            delta = torch.full((), delta, dtype=torch.int64, device=k_cache.device)
        run(_describe_shift, (self._geometry or self._no_length(), head_axis), (k_cache, delta, slots))

    def cos_sin(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """cos and sin, each `[tokens..., rotary_dim / 2]`: computed in float64, times `attention_factor`, then cast.

        On a device without float64, whole circles are dropped in integers and the rest is float32.
        """
        if not isinstance(positions, Tensor):
            raise TypeError(f"positions must be a tensor, got {type(positions).__name__}")
        validate.check_dtype("positions", positions, POSITIONS)
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {shown(dtype)}, expected one of {FLOATS}")
        if self.axes is not None:
            validate.check_position_axes(positions, self.axes)
        frequencies, axes = self._frequencies(), self.axes
        return for_each_token(positions, axes is not None, lambda own: reference.cos_sin(frequencies, own, axes, dtype))

    @property
    def base(self) -> float:
        return self._arguments["base"]

    @property
    def scaling(self) -> Scaling | None:
        return self._arguments["scaling"]

    @property
    def head_dim(self) -> int:
        return self._arguments["head_dim"]

    @property
    def rotary_dim(self) -> int:
        return self._arguments["rotary_dim"]

    @property
    def rotary_start(self) -> int:
        return self._arguments["rotary_start"]

    @property
    def pairing(self) -> str:
        return self._arguments["pairing"]

    @property
    def axes(self) -> tuple[int, ...] | None:
        return self._arguments["axes"]

    @property
    def inv_freq(self) -> Tensor:
        """Radians a position for each pair, after scaling: a new float64 tensor on the CPU."""
        return torch.tensor(unpack_frequencies(self._frequencies())[0], dtype=torch.float64, device="cpu")

    @property
    def attention_factor(self) -> float:
        """Already multiplied into cos and sin."""
        return 1.0 if self._scaling is None else self._scaling._attention_factor

    @property
    def softmax_factor(self) -> float:
        """What the caller's attention scale is to be multiplied by."""
        return 1.0 if self._scaling is None else self._scaling._softmax_factor

    def extra_repr(self) -> str:
        given = {**self._arguments, "seq_len": self._seq_len}
        long = ("axes", "inv_freq")
        return ", ".join(f"{k}={'...' if k in long else repr(v)}" for k, v in given.items() if v is not None)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):  # nn.Module would register a Parameter instead
            raise AttributeError(f"{name} is read-only: a Rope never changes, so make a new one")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # What can be derived is left out, so that its form is free to change.
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        return {**state, "_format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] > PICKLE_FORMAT:
            raise ValueError(f"this Rope was saved in format {state['_format']}, which needs a newer ropekit")
        super().__setstate__(state)
        self._resolve(self._seq_len, stored=True)

    def _resolve(self, seq_len: int | None, stored: bool = False) -> None:
        scaling = self.scaling
        self._seq_len = seq_len
        self._scaling = scaling if seq_len is None or scaling is None else scaling._for_length(seq_len)
        self._geometry: tuple[Any, ...] | None = None
        if seq_len is None and scaling is not None and scaling._needs_length:
            self._scaled(scaling._for_length(1), stored)  # A scaling that does not fit fails here, not at first use.
            return
        frequencies = pack_frequencies(self._scaled(self._scaling, stored), self.attention_factor)
        self._geometry = (self.head_dim, self.rotary_dim, self.rotary_start, self.pairing, self.axes, frequencies)
        self._describe_plain, self._describe_in_place = (
            _describers.setdefault(settings, functools.partial(_describe, *settings))
            for settings in [(self._geometry, -2, False, inplace, "single") for inplace in (False, True)]
        )

    def _scaled(self, scaling: Scaling | None, stored: bool) -> Sequence[float]:
        given = self._arguments["inv_freq"]
        try:
            inv_freq = given or [self.base ** (-i / self.rotary_dim) for i in range(0, self.rotary_dim, 2)]
            if scaling is not None and given and scaling._needs_ladder:
                inv_freq = scale_each(scaling, given, self.axes, self.base)
            elif scaling is not None:
                inv_freq = scaling._scale(inv_freq, self.base)
        except NotGeometric as reason:
            if not stored:
                raise
            # The first release took such frequencies, and what it stored must open.
            warnings.warn(f"{reason}. This Rope was stored with them, and keeps its old values", stacklevel=4)
            inv_freq = scaling._scale(given, self.base)  # type: ignore[union-attr]
        except OverflowError:
            inv_freq = [math.inf]
        if not all(map(math.isfinite, inv_freq)):
            source = "inv_freq" if given else f"base {self.base}"
            raise ValueError(f"{source} and scaling {shown(scaling)} give frequencies that overflow")
        return inv_freq

    def _frequencies(self) -> str:
        return (self._geometry or self._no_length())[-1]

    def _no_length(self) -> tuple[Any, ...]:
        raise ValueError(
            f"{type(self._scaling).__name__} scaling depends on the sequence length: use rope.for_length(seq_len)"
        )


_FORWARD = Rope.forward


def _describe(
    geometry: tuple[Any, ...],
    head_axis: int,
    inverse: bool,
    inplace: bool,
    rounding: str,
    q: Tensor | None,
    k: Tensor | None,
    positions: Tensor | None,
) -> Call:
    head_dim, rotary_dim, rotary_start, pairing, axes, frequencies = geometry
    check_head_dim("q", q, head_dim)
    check_head_dim("k", k, head_dim)
    options = (rotary_dim, rotary_start, pairing, axes, head_axis, inverse, inplace, rounding)
    return describe_rotation(*options, q, k, None, None, positions, frequencies)


def _describe_shift(geometry: tuple[Any, ...], head_axis: int, k_cache: Tensor, delta: Tensor, slots: Any) -> Call:
    check_head_dim("k_cache", k_cache, geometry[0])
    call = _describe(geometry, head_axis, False, True, "single", None, k_cache, delta)
    options = call.options._replace(shift=True, frequencies=without_factor(geometry[-1]))
    call = call._replace(options=options)
    if slots is not None:
        if not isinstance(slots, Tensor):
            raise TypeError(f"slots must be a tensor, got {type(slots).__name__}")
        if head_axis not in (-2, k_cache.dim() - 2):
            raise ValueError(
                f"head_axis is {shown(head_axis)}, but with slots it must be -2: pass a transposed view of k_cache"
            )
        call = call._replace(k=None, k_cache=k_cache, slots=slots)
    if delta.dim() == 0 and k_cache.dim() > 1:
        return call._replace(options=options._replace(axes=None), positions=delta.expand(call.token_shape()))
    if options.axes is not None and delta.dim() > 1 and delta.shape[0] == 1:
        return call._replace(positions=delta.expand(max(options.axes) + 1, *delta.shape[1:]))
    return call


def _as_frequencies(inv_freq: Any, pairs: int) -> tuple[float, ...]:
    if isinstance(inv_freq, Tensor) and inv_freq.requires_grad:
        raise ValueError("inv_freq requires grad; to learn frequencies, compute cos and sin and call ropekit.rotate")
    if isinstance(inv_freq, Tensor) and inv_freq.is_meta:
        raise ValueError("inv_freq is on the meta device and has no values; pass a list or a CPU tensor")
    if isinstance(inv_freq, Sized) and getattr(inv_freq, "ndim", 1) > 0 and len(inv_freq) > validate.MAX_HEAD_DIM:
        raise ValueError(f"inv_freq has {len(inv_freq)} values, expected {pairs}: one for each pair")
    try:
        values = torch.as_tensor(
            inv_freq.cpu() if isinstance(inv_freq, Tensor) else inv_freq, dtype=torch.float64, device="cpu"
        )
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"inv_freq must be a tensor or a sequence of numbers, got {shown(inv_freq)}") from None
    if values.shape != (pairs,):
        raise ValueError(f"inv_freq has shape {list(values.shape)}, expected [{pairs}]: one value for each pair")
    if not values.isfinite().all():
        raise ValueError("inv_freq holds a value that is not finite")
    return tuple(values.tolist())
