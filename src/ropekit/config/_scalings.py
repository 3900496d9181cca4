"""Build a scaling from a RoPE block."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..call.validate import shown
from ..scaling import DynamicNTK, Linear, Llama3, LongRope, Ntk, Proportional, Scaling, Yarn
from ._layers import FACTOR_KEYS, SHARED_KEYS, Layer
from ._model import Model
from ._values import Config, flag, positive, whole

_ORIGINAL = "original_max_position_embeddings"
_LONGEST = "max_position_embeddings"
_TRAINED = "max_trained_positions"
_ALIASES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "xdrope": "dynamic"}
# Published keys that change nothing in a rotation, at all or with this value.
_INERT = {"finetuned", "llama_4_scaling_beta", _LONGEST}
_NEUTRAL = {"factor": 1, "attn_factor": 1, "attention_factor": 1, "extrapolation_factor": 1, "use_fope": False}
_NEUTRAL |= {"apply_yarn_scaling": False, "mrope_interleaved": False, "interleaved": False}


class _Reader:
    """Hands out a block's keys, and remembers which were never asked for."""

    def __init__(self, layer: Layer, model: Model) -> None:
        self.config, self.block, self.is_known = layer.config, layer.block, model.is_known
        # Whether attention applies YaRN's mscale_all_dim.
        self.softmax = model.kind.softmax if model.is_known else "qk_rope_head_dim" in layer.config
        self.unread = set(layer.block) - {"rope_type", "type", "xdrope_section", *SHARED_KEYS}

    def optional(self, *keys: str) -> Config:
        self.unread -= set(keys)
        return {key: self.block[key] for key in keys if key in self.block}

    def required(self, key: str) -> Any:
        if not self.optional(key):
            raise ValueError(f"rope type {rope_type(self.block)!r} needs the key {key!r} in its block")
        return self.block[key]

    def longest(self) -> float:
        return positive(_LONGEST, self.length(_LONGEST) or self.required(_LONGEST))

    def length(self, key: str) -> Any:
        """From the block, or from the top, where Phi-3 and Nomic keep theirs."""
        stated = self.optional(key).get(key, self.config.get(key))
        if (top := self.config.get(key, stated)) != stated:
            raise ValueError(f"{key} is {shown(stated)} in the block, but {shown(top)} at the top: pass scaling=")
        return stated

    def original(self) -> Any:
        if (stated := self.length(_ORIGINAL)) is None:  # Then transformers' models take the full length.
            return self.longest() if self.is_known else self.required(_ORIGINAL)
        return stated

    def stretch(self, original: object) -> float:
        return self.required("factor") if "factor" in self.block else self.longest() / positive(_ORIGINAL, original)


def rope_type(block: Mapping[str, object]) -> str:
    name = str(block.get("rope_type", block.get("type", "default"))).lower()
    return _ALIASES.get(name, name)


def is_idle(key: str, value: object, block: Mapping[str, object]) -> bool:
    """Whether a key that the block's rope type does not read can be left out."""
    # Hunyuan's blocks also carry YaRN's keys, which its code never reads.
    beside_alpha = "alpha" in block and key in ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    is_length = key == _ORIGINAL and rope_type(block) != "dynamic"  # It only tells where a scaling starts.
    return key in _INERT or _NEUTRAL.get(key) == value or beside_alpha or (is_length and bool(block))


def read_scaling(layer: Layer, model: Model) -> Scaling | None:
    name = rope_type(layer.block)
    if name not in _BUILDERS:
        raise ValueError(f"unknown rope type {name!r}: pass scaling=, or use one of {', '.join(_BUILDERS)}")
    if not {"rope_type", "type"} & set(layer.block) and FACTOR_KEYS & set(layer.block):
        raise ValueError(f"the scaling block needs the key 'rope_type' (or 'type'), got {sorted(layer.block)}")
    reader = _Reader(layer, model)
    try:
        scaling = _BUILDERS[name](reader)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if unread := ", ".join(sorted(key for key in reader.unread if not is_idle(key, layer.block[key], layer.block))):
        raise ValueError(f"rope type {name!r} does not use {unread}: correct or remove that, or pass scaling=")
    return scaling


def _dynamic(reader: _Reader) -> Scaling:
    if reader.block.get("alpha"):
        return Ntk(reader.required("alpha"))
    longest: Any = reader.longest() if (trained := reader.length(_TRAINED)) is None else whole(_TRAINED, trained)
    if (original := reader.length(_ORIGINAL)) not in (None, longest):
        raise ValueError(f"{_ORIGINAL} is {shown(original)}, but this scaling starts at {longest:.0f}: pass scaling=")
    return DynamicNTK(reader.required("factor"), longest, **reader.optional("doubling"))


def _yarn(reader: _Reader) -> Scaling:
    if "factor" not in reader.block and _ORIGINAL not in reader.block:
        reader.required("factor")
    original = reader.original()
    factor = reader.stretch(original)
    options = {key: value for key, value in reader.optional("beta_fast", "beta_slow").items() if value != 0}
    options |= reader.optional("attention_factor")
    options |= {key: flag(key, value) for key, value in reader.optional("truncate").items()}

    # As in transformers, the two mscales set cos and sin only together, and the softmax only in some models.
    mscales = {key: value for key, value in reader.optional("mscale", "mscale_all_dim").items() if value != 0}
    extra = positive("attn_factor", reader.optional("attn_factor").get("attn_factor", 1))  # It multiplies YaRN's own.
    if extra != 1 and "attention_factor" in options:
        raise ValueError("the block has both attn_factor and attention_factor: remove one, or pass scaling=")
    if not flag("apply_yarn_scaling", reader.optional("apply_yarn_scaling").get("apply_yarn_scaling", True)):
        options.setdefault("attention_factor", extra)
        return Yarn(factor, original, **options)
    if mscales.keys() == {"mscale"} and mscales["mscale"] != 1 and "attention_factor" not in options:
        raise ValueError("some models' code ignores mscale without mscale_all_dim, and some does not: pass scaling=")
    magnitude = extra * Yarn(factor, original, **options, **(mscales if len(mscales) == 2 else {}))._attention_factor
    stated = Yarn(factor, original, **options, **(mscales if reader.softmax else {}))
    return stated if stated._attention_factor == magnitude else dataclasses.replace(stated, attention_factor=magnitude)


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
    "ntk": lambda reader: Ntk(reader.required("factor"), **{"mixed_b": 1.0} | reader.optional("mixed_b")),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": lambda reader: Proportional(**reader.optional("factor", "partial_rotary_factor")),
}
