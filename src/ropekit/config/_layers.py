"""Split a config by layer type. Each layer's view has its own sizes and one complete RoPE block."""

import re
from dataclasses import dataclass

from ._model import SCALED_TYPES, WITHOUT_ROPE, Model, with_usual_names
from ._table import ALL_LAYERS, LayerRule
from ._values import Config, names, no_rope, without_nulls

_MAX_LAYERS = 2048
_MAX_TYPES = 32
_MAX_DISTINCT = 256
_MAX_BLOCK_KEYS = 64
BLOCKS = ("rope_parameters", "rope_scaling")
# Keys of a block that do not belong to its scaling.
SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved")
# Keys that make a block a scaling.
FACTOR_KEYS = {"factor", "alpha", "long_factor"}
NOT_ATTENTION = re.compile("linear|mamba|conv")  # among layer types
SHAPE_KEYS = ("head_dim", "qk_rope_head_dim", "num_attention_heads", "num_key_value_heads")
_SHAPE_SPELLINGS = {
    "full_attention": {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"},
    "sliding_attention": {f"swa_{key}": key for key in SHAPE_KEYS},
}
# Lists with a value per layer, and the key that each value stands for.
_LISTS = {
    "rope_theta": "layer_theta",
    "layer_rope_theta": "layer_theta",
    "partial_rotary_factors": "partial_rotary_factor",
    "num_attention_heads_per_layer": "num_attention_heads",
}
# A layer's view has only these, so that it costs the same however many keys the config has.
_LAYER_KEYS = [*SHAPE_KEYS, *BLOCKS, *SHARED_KEYS, "hidden_size", "qk_nope_head_dim", "kv_lora_rank", "rotary_dim"]
_LAYER_KEYS += ["max_position_embeddings", "original_max_position_embeddings", "max_trained_positions"]


@dataclass(frozen=True)
class Layer:
    config: Config
    block: Config
    rule: LayerRule


def split_layers(model: Model) -> dict[str, list[Layer]]:
    """The distinct layers that rotate, by layer type; under ALL_LAYERS if nothing sets layer types apart."""
    stated = stated_layer_types(model.config)
    changes = _changes_by_layer(model.config)
    nested, _ = _blocks(model.config)
    if (count := max(len(stated), len(changes))) > _MAX_LAYERS:
        raise ValueError(f"the config describes {count} layers, expected at most {_MAX_LAYERS}")
    kinds = list(nested or model.kind.layers)
    if changes and stated and (kinds == [ALL_LAYERS] or not nested):
        kinds = list(dict.fromkeys(stated))
    elif set(kinds) & set(stated) and not model.kind.aliases:
        kinds = [kind for kind in kinds if kind in stated]
    without_rope = set(types_without_rope(model.config))
    kinds = [kind for kind in kinds if kind not in without_rope] or kinds
    if len(kinds) > _MAX_TYPES:
        raise ValueError(f"the config describes {len(kinds)} layer types, expected at most {_MAX_TYPES}")

    distinct: list[tuple[str, Config]] = []
    for name in kinds:
        own = [changes.get(i, {}) for i, kind in enumerate(stated) if kind == name] or list(changes.values()) or [{}]
        if "per_layer_config" in model.config and not stated:
            own.append({})  # It lists only the layers that differ.
        distinct += [(name, change) for change in {repr(change): change for change in own}.values()]
        if len(distinct) > _MAX_DISTINCT:
            raise ValueError(f"the config describes more than {_MAX_DISTINCT} kinds of layer")

    layers: dict[str, list[Layer]] = {}
    for name, change in distinct:
        if layer := _layer(model, name, change):
            layers.setdefault(name, []).append(layer)
    if not layers:
        raise no_rope("every layer's rope_parameters is null or its rope_theta is 0")
    return layers


def possible_layers(model: Model) -> list[Layer]:
    """One of each type that the config or the model's code describes, whether or not the model has it."""
    layers = (_layer(model, name, {}) for name in _blocks(model.config)[0] or model.kind.layers)
    return [layer for layer in layers if layer]


def stated_layer_types(config: Config) -> list[str]:
    return names("layer_types", config.get("layer_types", []))


def types_without_rope(config: Config) -> list[str]:
    return names(WITHOUT_ROPE, config.get(WITHOUT_ROPE, []))


def _changes_by_layer(config: Config) -> dict[int, Config]:
    listed = config.get("per_layer_config", {})
    if not isinstance(listed, dict) or not all(key.isdecimal() and isinstance(v, dict) for key, v in listed.items()):
        raise ValueError(f"per_layer_config must map layer numbers to objects, got {listed!r}")
    changes = {int(index): _for_layer(with_usual_names(change)) for index, change in listed.items()}
    for key, name in _LISTS.items():
        if isinstance(values := config.get(key), list):
            for index, value in enumerate(values):
                changes.setdefault(index, {})[name] = value
    return changes


def _for_layer(config: Config) -> Config:
    return {key: config[key] for key in _LAYER_KEYS if config.get(key) is not None}


def _blocks(config: Config) -> tuple[dict[str, Config | None], Config]:
    """The blocks by layer type, and the block that names no layer type."""
    nested: dict[str, Config | None] = {}
    flat: Config = {}
    for key in BLOCKS:
        block = config.get(key) or {}
        if not isinstance(block, dict):
            raise ValueError(f"{key} must be an object or null, got {block!r}")
        if any(isinstance(part, dict) and len(part) > _MAX_BLOCK_KEYS for part in (block, *block.values())):
            raise ValueError(f"{key} has an object with more than {_MAX_BLOCK_KEYS} keys")
        if objects := [name for name, inner in block.items() if isinstance(inner, dict)]:
            if factors := sorted(FACTOR_KEYS & set(without_nulls(block))):
                raise ValueError(
                    f"{key} has both {factors[0]!r} and the object {objects[0]!r}: "
                    "it must be one scaling, or one object per layer type"
                )
            nested |= {name: inner for name, inner in block.items() if inner is None or isinstance(inner, dict)}
        else:
            flat = _overlay(flat, without_nulls(block))
    return nested, flat


def _overlay(block: Config, scaling: Config) -> Config:
    """`block` with its scaling replaced, if `scaling` has one."""
    replaces = any(key not in SHARED_KEYS for key in scaling)
    return {key: value for key, value in block.items() if key in SHARED_KEYS or not replaces} | scaling


def _layer(model: Model, name: str, change: Config) -> Layer | None:
    rules = model.kind.layers
    rule = rules.get(name) or rules.get(ALL_LAYERS) or LayerRule()
    config = _for_layer(model.config)
    if "per_layer_config" not in model.config:
        own = _SHAPE_SPELLINGS.get(name, {})
        config |= rule.shape | {usual: model.config[key] for key, usual in own.items() if key in model.config}
    # A layer's own block replaces the model's in either spelling.
    config = without_nulls(config | ({"rope_scaling": None} if "rope_parameters" in change else {}) | change)

    nested, flat = _blocks(config)
    rotates = nested or name in rules or ((change or ALL_LAYERS in rules) and not NOT_ATTENTION.search(name))
    if nested.get(name, {}) is None or config.get("layer_theta") == 0 or not rotates:
        return None
    if ALL_LAYERS not in rules:
        # In a block for all layers, these mean what they mean at the top of the config.
        config |= {key: flat.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in flat}
        if "factor" in flat and not any(other.scaled for other in rules.values()):
            raise ValueError(f"{model.name} needs its scaling under a layer type of rope_parameters: {list(rules)}")

    top = {"rope_theta": config.get(rule.theta_key or "", model.config.get(rule.theta_key or ""))}
    top |= {"partial_rotary_factor": config.get("partial_rotary_factor")}
    top = without_nulls(top | {"mrope_section": model.kind.layout and config.get("mrope_section")})
    if nested.get(name) is not None:
        block = top | without_nulls(nested[name] or {})
    else:
        block = top if flat and ALL_LAYERS in rules else rule.block | top
    if name in model.config.get(SCALED_TYPES, [name] if rule.scaled else []):
        block = _overlay(block, flat)
    if "layer_theta" in config and not nested:
        block["rope_theta"] = config["layer_theta"]
    # An explicit rotary_dim outranks the type's usual share of the head.
    fallback = {k: v for k, v in rule.fallback.items() if k != "partial_rotary_factor" or "rotary_dim" not in config}
    return Layer(config, fallback | block, rule)
