"""Work out the arguments of `Rope` for one layer."""

from typing import Any

from .. import axes
from ..call.validate import shown
from ._layers import Layer
from ._messages import warn
from ._model import Model, head_dim
from ._scalings import read_scaling, rope_type
from ._values import Config, Overrides, counts, flag, head_size, positive, whole

NAMES = ("head_dim", "base", "rotary_dim", "rotary_start", "pairing", "axes", "scaling", "inv_freq")
_LAYOUTS = {"chunked": axes.chunked, "interleaved": axes.interleaved, "spatial_first": axes.spatial_first}
_IMAGE_KEYS = {"_class_name", "_use_default_values", "patch_size", "in_channels"}
_AXES_ADVICE = "pass pairing=, axes= and inv_freq=, for which see ropekit.axes.axial"


def check_overrides(overrides: Overrides) -> None:
    """Only what reading relies on. `Rope` checks the rest."""
    if unknown := sorted(set(overrides) - set(NAMES)):
        raise TypeError(f"unknown override {', '.join(unknown)}: expected some of {', '.join(NAMES)}")
    for name in ("head_dim", "rotary_dim", "rotary_start"):
        if not isinstance(overrides.get(name, 0), int | None if name == "rotary_dim" else int):
            raise TypeError(f"{name} must be an int, got {shown(overrides[name])}")
    if "head_dim" in overrides:
        head_size(overrides["head_dim"])


def read_arguments(model: Model, layer: Layer, overrides: Overrides) -> dict[str, Any]:
    """An overridden argument is never read, so an override also gets past whatever is wrong with it."""
    found = {**model.arguments, **overrides}
    if "pairing" not in found:
        found["pairing"] = _pairing(model, layer)
    if "axes" not in found and _is_unknown_image_model(model, layer):
        warn(f"this looks like a model of images, whose RoPE has several position axes; one is used: {_AXES_ADVICE}")
    if "head_dim" not in found:
        found["head_dim"] = head_dim(layer.config)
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
        raise ValueError(f"rotary_dim comes to {shown(found['rotary_dim'])}, more than head_dim ({found['head_dim']})")
    found.setdefault("rotary_start", found["head_dim"] - found["rotary_dim"] if model.kind.trailing else 0)
    if "inv_freq" not in found:
        found["inv_freq"] = _inv_freq(model, width, found["base"], found["scaling"])
    if "axes" not in found:
        found["axes"] = _axes(model, layer.block, found["rotary_dim"] // 2)
    return {name: found[name] for name in NAMES}


def _is_unknown_image_model(model: Model, layer: Layer) -> bool:
    is_text = "vocab_size" in model.config or "mrope_section" in layer.block
    return not model.is_known and not is_text and not _IMAGE_KEYS.isdisjoint(model.config)


def _pairing(model: Model, layer: Layer) -> str:
    if _is_unknown_image_model(model, layer):
        name = model.config.get("_class_name") or model.name
        what = f"ropekit knows no RoPE of {name!r}" if name else "the config has no _class_name and no model_type"
        raise ValueError(f"{what}. If the model uses RoPE, it may have several position axes: {_AXES_ADVICE}")
    if model.kind.pairing is None:
        what = f"ropekit knows no RoPE of model_type {model.name!r}" if model.name else "the config has no model_type"
        raise ValueError(
            f"{what}, so the pairing is unknown. If the model uses RoPE, pass pairing='half' (as in Llama) "
            "or pairing='interleaved' (as in GPT-J)"
        )
    if flag("rope_traditional", model.config.get("rope_traditional", False)):  # MLX's word for it
        return "interleaved"
    if "rope_interleave" in model.kind.defaults:
        return "interleaved" if flag("rope_interleave", model.config.get("rope_interleave", False)) else "half"
    return model.kind.pairing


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
    sign, base = -1 if model.kind.backwards else 1, positive("base", base)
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
        if block.get("interleaved"):
            warn("the block's key 'interleaved' is not used without mrope_section; pairing= sets the pairing")
        return None
    sections = counts("mrope_section", block["mrope_section"])

    stated = block.get("mrope_interleaved", block.get("interleaved"))
    if stated is None and not model.is_known:
        warn(f"the M-RoPE layout of model_type {model.name!r} is unknown; chunked is used unless you pass axes=")
    if stated is not None and flag("mrope_interleaved", stated) != (layout == "interleaved"):
        if layout:
            warn(f"mrope_interleaved = {stated} is used, although {model.name} is {layout} in transformers")
        layout = "interleaved" if stated else "chunked"
    if layout == "interleaved" and sections:
        # Axis 0 takes whatever the others leave, so the models never read its section.
        own = [min(size, pairs // len(sections) + 1) for size in sections[1:]]
        if sum(sections) != pairs:
            warn(f"mrope_section {sections} does not add up to rotary_dim / 2 = {shown(pairs)}")
        return axes.interleaved([pairs, *own])[:pairs]
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section {sections} must add up to rotary_dim / 2 = {shown(pairs)}")
    return _LAYOUTS[layout or "chunked"](sections)
