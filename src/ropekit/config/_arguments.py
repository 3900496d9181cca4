"""Work out the arguments of `Rope` for one layer."""

from collections.abc import Mapping
from typing import Any

from .. import axes
from ._layers import Layer
from ._model import Model
from ._scalings import read_scaling, rope_type
from ._source import Config, flag, positive, warn, whole

NAMES = ("head_dim", "base", "rotary_dim", "rotary_start", "pairing", "axes", "scaling", "inv_freq")
_MAX_HEAD_DIM = 2**16
_LAYOUTS = {"chunked": axes.chunked, "interleaved": axes.interleaved, "spatial_first": axes.spatial_first}


def read_arguments(model: Model, layer: Layer, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An overridden argument is never read, so an override also gets past whatever is wrong with it."""
    found = dict(overrides)
    for name in ("head_dim", "rotary_dim", "rotary_start"):
        if not isinstance(found.get(name, 0), int | None if name == "rotary_dim" else int):
            raise TypeError(f"{name} must be an int, got {found[name]!r}")
    if "pairing" not in found:
        found["pairing"] = _pairing(model)
    if "head_dim" not in found:
        found["head_dim"] = _head_dim(layer.config)
    if "base" not in found:
        if "rope_theta" not in layer.block and not model.is_known:
            warn("the config has no rope_theta; 10000 is used")
        found["base"] = positive("rope_theta", layer.block.get("rope_theta", 10_000))
    if "scaling" not in found:
        softmax = model.kind.softmax if model.is_known else "qk_rope_head_dim" in layer.config
        found["scaling"] = read_scaling(layer, softmax)

    if (width := found.get("rotary_dim")) is None:
        width = _width(layer, found["head_dim"], found.get("rotary_start", 0))
        # transformers rounds an odd width up to whole pairs, but keeps it in the exponent.
        found["rotary_dim"] = width + width % 2
    if found["rotary_dim"] > found["head_dim"]:
        raise ValueError(f"rotary_dim comes to {found['rotary_dim']}, more than head_dim ({found['head_dim']})")
    found.setdefault("rotary_start", found["head_dim"] - found["rotary_dim"] if model.kind.trailing else 0)
    if "inv_freq" not in found:
        found["inv_freq"] = _inv_freq(model, width, found["base"], found["scaling"])
    if "axes" not in found:
        found["axes"] = _axes(model, layer.block, found["rotary_dim"] // 2)
    return {name: found[name] for name in NAMES}


def _pairing(model: Model) -> str:
    if model.kind.pairing is None:
        what = f"ropekit knows no RoPE of model_type {model.name!r}" if model.name else "the config has no model_type"
        raise ValueError(
            f"{what}, so the pairing is unknown. If the model uses RoPE, pass pairing='half' (as in Llama) "
            "or pairing='interleaved' (as in GPT-J)"
        )
    if "rope_interleave" in model.kind.defaults:
        return "interleaved" if flag("rope_interleave", model.config.get("rope_interleave", False)) else "half"
    for key in ("rope_interleave", "rope_interleaved", "rotary_emb_interleaved"):
        if model.config.get(key) == (model.kind.pairing == "half"):
            warn(f"{model.name} does not read {key}: its pairing is {model.kind.pairing!r} unless you pass pairing=")
    return model.kind.pairing


def _head_dim(config: Config) -> int:
    if key := next((key for key in ("qk_rope_head_dim", "head_dim") if key in config), None):
        size = whole(key, config[key])
    elif missing := [key for key in ("hidden_size", "num_attention_heads") if key not in config]:
        raise ValueError(f"the config has no head_dim and no {' or '.join(missing)}: pass head_dim=")
    else:
        size = whole("hidden_size", config["hidden_size"]) // whole(
            "num_attention_heads", config["num_attention_heads"]
        )
    if not 2 <= size <= _MAX_HEAD_DIM:
        raise ValueError(f"head_dim comes to {size}, expected 2 to {_MAX_HEAD_DIM}")
    return size


def _width(layer: Layer, head_dim: int, start: int) -> int:
    """How many values rotate."""
    config, block = layer.config, layer.block
    if "qk_rope_head_dim" in config or rope_type(block) == "proportional":
        return head_dim - start
    stated = whole("rotary_dim", config["rotary_dim"]) if "rotary_dim" in config else None
    if "partial_rotary_factor" not in block:
        return stated or head_dim - start
    share = positive("partial_rotary_factor", block["partial_rotary_factor"])
    width = int(head_dim * share)
    if share > 1 or width == 0:
        raise ValueError(f"partial_rotary_factor {share} rotates {width} of a head's {head_dim} values")
    if stated not in (None, width):
        warn(f"rotary_dim is {stated}, but partial_rotary_factor gives {width}, which is used")
    return width


def _inv_freq(model: Model, width: int, base: float, scaling: object) -> tuple[float, ...] | None:
    if not (width % 2 or model.kind.backwards):
        return None
    if width % 2 and scaling is not None:
        raise ValueError(f"partial_rotary_factor rotates an odd number of values ({width}), which cannot be scaled")
    sign = -1 if model.kind.backwards else 1
    return tuple(sign * base ** (-i / width) for i in range(0, width, 2))


def _axes(model: Model, block: Config, pairs: int) -> tuple[int, ...] | None:
    layout = model.kind.layout
    if layout == "alternating":
        return tuple(pair % 2 for pair in range(pairs))
    if "xdrope_section" in block:
        raise ValueError("xdrope_section splits pairs between position axes: pass axes=None for text alone")
    if "mrope_section" not in block:
        if "mrope" in (block.get("type"), block.get("rope_type")) or block.get("mrope_interleaved"):
            raise ValueError("M-RoPE needs the key 'mrope_section' in its block")
        return None
    if not isinstance(block["mrope_section"], list):
        raise ValueError(f"mrope_section must be a list of numbers of pairs, got {block['mrope_section']!r}")
    sections = [size if size == 0 else whole("each of mrope_section", size) for size in block["mrope_section"]]

    stated = block.get("mrope_interleaved", block.get("interleaved"))
    if stated is None and not model.is_known:
        warn(f"the M-RoPE layout of model_type {model.name!r} is unknown; chunked is used unless you pass axes=")
    if stated is not None and flag("mrope_interleaved", stated) != (layout == "interleaved"):
        if layout:
            warn(f"mrope_interleaved = {stated} is used, although {model.name} is {layout} in transformers")
        layout = "interleaved" if stated else "chunked"
    if layout == "interleaved" and sections:
        # Axis 0 takes whatever the others leave, so the models never read its section.
        own = [min(int(size), pairs) for size in sections[1:]]
        if sum(sections) != pairs:
            warn(f"mrope_section {sections} does not add up to rotary_dim / 2 = {pairs}")
        return axes.interleaved([pairs, *own])[:pairs]
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section {sections} must add up to rotary_dim / 2 = {pairs}")
    return _LAYOUTS[layout or "chunked"]([int(size) for size in sections])
