"""The two entry points: a config's layer types, and the settings of one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._arguments import NAMES, read_arguments
from ._layers import Layer, split_layers, stated_layer_types
from ._model import SPELLINGS, Model, find_model
from ._source import load, warn, whole
from ._table import ALL_LAYERS

_READ_FOR_ANY_TYPE = {
    *SPELLINGS["rope_theta"],
    *SPELLINGS["partial_rotary_factor"],
    *("rope_parameters", "rope_scaling", "rotary_dim", "qk_rope_head_dim"),
    *("layer_rope_theta", "partial_rotary_factors"),
}


@dataclass(frozen=True)
class Settings:
    """What a config says about one layer type's RoPE. ``Rope(**settings.arguments)`` builds it.

    `model_type` is the language model's. `trained_length` is the context length before any scaling.
    `kv_heads` counts the heads of k that rotate, so it is 1 for MLA. Fields are None where the config does not tell.
    """

    arguments: dict[str, Any]
    model_type: str | None
    layer_type: str | None
    heads: int | None
    kv_heads: int | None
    trained_length: int | None


def read_config(config: Any, *, layer_type: str | None = None, **overrides: Any) -> Settings:
    """Read a config.json, given as a path, a model folder, a dict or a transformers config.

    `overrides` are arguments of ``Rope``, and replace what the config says. `layer_type` is required
    when ``layer_types(config)`` is not empty. What cannot be told raises ValueError; a key of the
    scaling block that is not used is named in a warning.
    """
    if unknown := sorted(set(overrides) - set(NAMES)):
        raise TypeError(f"unknown override {', '.join(unknown)}: expected some of {', '.join(NAMES)}")
    model = find_model(load(config), overrides)
    by_type = split_layers(model)
    layers = _choose(model, by_type, layer_type)
    arguments, *others = (read_arguments(model, layer, overrides) for layer in layers)
    if differing := [name for name in NAMES if any(other[name] != arguments[name] for other in others)]:
        if layer_type is None and len(by_type) > 1:
            raise ValueError(
                f"this model's layers differ in RoPE: pass layer_type, one of {', '.join(sorted(by_type))}"
            )
        raise ValueError(f"{' and '.join(differing)} differs between layers of one type: pass {differing[0]}=")
    _name_unused_keys(model)

    heads = _common(layers, "num_attention_heads")
    kv_heads = _common(layers, "num_key_value_heads") if "num_key_value_heads" in layers[0].config else heads
    length = getattr(arguments["scaling"], "original_max_position_embeddings", None)
    return Settings(
        arguments,
        model.name,
        layer_type,
        heads,
        1 if "qk_rope_head_dim" in layers[0].config else kv_heads,
        length or _common(layers, "max_position_embeddings"),
    )


def layer_types(config: Any) -> tuple[str, ...]:
    """The layer types that have RoPE settings of their own, sorted; empty if all layers that rotate are alike."""
    # These never differ by layer type, and overriding them keeps their refusals for read_config.
    moot: Mapping[str, Any] = {"pairing": "half", "inv_freq": None}
    model = find_model(load(config), {**moot, "axes": None, "base": None, "scaling": None})
    by_type = split_layers(model)
    if len(by_type) == 1:
        return ()
    first, *others = (read_arguments(model, layer, moot) for layers in by_type.values() for layer in layers)
    return tuple(sorted(by_type)) if any(other != first for other in others) else ()


def _name_unused_keys(model: Model) -> None:
    """Of a known type, only keys that look as if they change frequencies; of an unknown one, all about RoPE."""
    read = _READ_FOR_ANY_TYPE | {rule.theta_key for rule in model.kind.layers.values()}
    for key in model.config:
        if key in read or not re.search(r"(?<!p)rope|rotary", key) or re.search("vision|audio|index", key):
            continue
        if not model.is_known or re.search("theta|base|scal|factor|ratio|pct|percent|fraction", key):
            warn(f"the key {key!r} is not used, as its meaning for model_type {model.name!r} is unknown")


def _choose(model: Model, by_type: dict[str, list[Layer]], layer_type: str | None) -> list[Layer]:
    if layer_type is None:
        return [layer for layers in by_type.values() for layer in layers]
    if layer_type and layer_type in by_type:
        return by_type[layer_type]
    names = sorted(by_type)
    if ALL_LAYERS in by_type:
        stated = set(stated_layer_types(model.config)) or {"full_attention", "sliding_attention"}
        names = sorted(name for name in stated if not re.search("linear|mamba|conv", name))
        if layer_type in names:
            return by_type[ALL_LAYERS]
    raise ValueError(f"this model has no RoPE for layer_type {layer_type!r}, only for {', '.join(names)}")


def _common(layers: list[Layer], key: str) -> int | None:
    """A count that only informs, so None if it is absent, odd or varies."""
    try:
        values = {whole(key, layer.config.get(key)) for layer in layers}
    except ValueError:
        return None
    return values.pop() if len(values) == 1 else None
