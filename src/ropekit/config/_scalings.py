"""Build a scaling from a RoPE block."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..scaling import DynamicNTK, Linear, Llama3, LongRope, Ntk, Proportional, Scaling, Yarn
from ._layers import FACTOR_KEYS, SHARED_KEYS, Layer
from ._messages import warn
from ._values import Config, flag, positive, whole

_ORIGINAL = "original_max_position_embeddings"
_LONGEST = "max_position_embeddings"
_TRAINED = "max_trained_positions"
_ALIASES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "xdrope": "dynamic"}
# Published keys that change nothing in a rotation.
_INERT = {"rope_type", "type", "finetuned", "llama_4_scaling_beta", "xdrope_section", _LONGEST}


class _Reader:
    """Hands out a block's keys, and remembers which were never asked for."""

    def __init__(self, layer: Layer, softmax: bool) -> None:
        self.config, self.block, self.softmax = layer.config, layer.block, softmax
        self.unread = set(layer.block) - _INERT - set(SHARED_KEYS)

    def optional(self, *keys: str) -> Config:
        self.unread -= set(keys)
        return {key: self.block[key] for key in keys if key in self.block}

    def required(self, key: str) -> Any:
        if not self.optional(key):
            raise ValueError(f"rope type {rope_type(self.block)!r} needs the key {key!r} in its block")
        return self.block[key]

    def longest(self) -> float:
        if _LONGEST not in self.config:
            raise ValueError(f"rope type {rope_type(self.block)!r} needs the key {_LONGEST!r} in the config")
        return positive(_LONGEST, self.config[_LONGEST])

    def original(self) -> Any:
        # Phi-3 keeps it at the top of the config, and transformers lets that one win.
        inner = self.optional(_ORIGINAL).get(_ORIGINAL)
        length = self.config.get(_ORIGINAL, inner)
        if length is None:
            length = self.longest()
            warn(f"the config has no {_ORIGINAL}; {_LONGEST} = {length:.0f} is used")
        elif inner not in (None, length):
            warn(f"{_ORIGINAL} is {inner!r} in the block and {length!r} at the top of the config, which is used")
        return length

    def stretch(self, original: Any) -> Any:
        return self.required("factor") if "factor" in self.block else self.longest() / positive(_ORIGINAL, original)


def rope_type(block: Config) -> str:
    name = str(block.get("rope_type", block.get("type", "default"))).lower()
    return _ALIASES.get(name, name)


def read_scaling(layer: Layer, softmax: bool) -> Scaling | None:
    """`softmax` says whether the model's attention applies YaRN's mscale_all_dim."""
    name = rope_type(layer.block)
    if name not in _BUILDERS:
        raise ValueError(f"unknown rope type {name!r}: pass scaling=, or use one of {', '.join(_BUILDERS)}")
    if not {"rope_type", "type"} & set(layer.block) and FACTOR_KEYS & set(layer.block):
        raise ValueError(f"the scaling block needs the key 'rope_type' (or 'type'), got {sorted(layer.block)}")
    older = rope_type({"type": layer.block.get("type", name)})
    if older not in (name, "default"):
        warn(f"the block has rope_type {name!r} and type {older!r}; rope_type is used")
    reader = _Reader(layer, softmax)
    try:
        scaling = _BUILDERS[name](reader)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if reader.unread:
        warn(f"rope type {name!r} does not use these keys of its block: {', '.join(sorted(reader.unread))}")
    return scaling


def _ntk(reader: _Reader) -> Scaling:
    if reader.block.get("alpha"):
        # Hunyuan's blocks also carry YaRN's keys, which its code never reads.
        reader.optional("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        return Ntk(reader.required("alpha"))
    if rope_type(reader.block) == "ntk":
        return Ntk(reader.required("factor"), mixed_b=reader.optional("mixed_b").get("mixed_b", 1.0))
    longest: Any = reader.optional(_TRAINED).get(_TRAINED)
    longest = reader.longest() if longest is None else whole(_TRAINED, longest)
    if reader.block.get(_ORIGINAL) == longest:
        reader.optional(_ORIGINAL)
    return DynamicNTK(reader.required("factor"), longest, **reader.optional("doubling"))


def _yarn(reader: _Reader) -> Scaling:
    if "factor" not in reader.block and _ORIGINAL not in reader.block:
        reader.required("factor")
    original = reader.original()
    factor = reader.stretch(original)
    if "factor" not in reader.block:
        warn(f"the yarn block has no factor; {_LONGEST} / {_ORIGINAL} = {factor:g} is used")
    if reader.block.get("extrapolation_factor") == 1:
        reader.optional("extrapolation_factor")
    options = {key: value for key, value in reader.optional("beta_fast", "beta_slow").items() if value != 0}
    options |= reader.optional("attention_factor")
    options |= {key: flag(key, value) for key, value in reader.optional("truncate").items()}

    # As in transformers, the two mscales set cos and sin only together, and the softmax only in some models.
    mscales = {key: value for key, value in reader.optional("mscale", "mscale_all_dim").items() if value != 0}
    if not flag("apply_yarn_scaling", reader.optional("apply_yarn_scaling").get("apply_yarn_scaling", True)):
        options.setdefault("attention_factor", 1.0)
        return Yarn(factor, original, **options)
    if mscales.keys() == {"mscale"} and mscales["mscale"] != 1 and "attention_factor" not in options:
        warn("mscale is not used without mscale_all_dim")
    magnitude = Yarn(factor, original, **options, **(mscales if len(mscales) == 2 else {}))._attention_factor
    stated = Yarn(factor, original, **options, **(mscales if reader.softmax else {}))
    if stated._attention_factor == magnitude:
        return stated
    return dataclasses.replace(stated, attention_factor=magnitude)


def _longrope(reader: _Reader) -> Scaling:
    short, long = reader.required("short_factor"), reader.required("long_factor")
    original = reader.original()
    options = reader.optional("attention_factor", "short_mscale", "long_mscale")
    return LongRope(reader.stretch(original), original, short, long, **options)


def _llama3(reader: _Reader) -> Scaling:
    limits = {key: reader.required(key) for key in ("low_freq_factor", "high_freq_factor")}
    return Llama3(reader.required("factor"), reader.original(), **limits)


_BUILDERS: dict[str, Callable[[_Reader], Scaling | None]] = {
    "default": lambda reader: None,
    "linear": lambda reader: Linear(reader.required("factor")),
    "ntk": _ntk,
    "dynamic": _ntk,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": lambda reader: Proportional(**reader.optional("factor", "partial_rotary_factor")),
}
