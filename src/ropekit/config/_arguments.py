"""Work out the arguments of `Rope` for one layer."""

from .. import axes
from ..call.validate import shown
from ._layers import Layer
from ._model import Model, head_dim
from ._scalings import read_scaling, rope_type
from ._values import Config, Overrides, counts, flag, head_size, positive, whole

NAMES = ("head_dim", "base", "rotary_dim", "rotary_start", "pairing", "axes", "scaling", "inv_freq")
_LAYOUTS = {"chunked": axes.chunked, "spatial_first": axes.spatial_first}
_LAYOUTS["spatial_first_from_time"] = lambda sections: axes.spatial_first([*sections[1:], *sections[:1]])
# The value with which each key says that neighbours pair. A type reads those that are among its defaults.
_PAIRING_KEYS = {"rope_interleave": True, "rotary_emb_interleaved": True, "is_neox_style": False}
_WIDTH_KEYS = ("rotary_dim", "qk_rope_head_dim", "partial_rotary_factor")
_LAYOUT_KEYS = ("mrope_interleaved", "interleaved")
_IMAGE_KEYS = {"_class_name", "_use_default_values", "patch_size", "in_channels"}
_PAIRING_ADVICE = "pass pairing='half' (as in Llama) or pairing='interleaved' (as in GPT-J)"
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


def read_arguments(model: Model, layer: Layer, overrides: Overrides) -> Config:
    """An overridden argument is never read, so an override also gets past whatever is wrong with it."""
    found = {**model.arguments, **overrides}
    if not model.is_known:
        _check_unknown(model, layer, overrides)
    if "pairing" not in found:
        found["pairing"] = layer.rule.pairing or stated_pairing(model)
    if "head_dim" not in found:
        found["head_dim"] = head_dim(layer.config)
    if "base" not in found:
        base = layer.block.get("rope_theta", 10_000 if model.is_known else None)
        if base is None and found.get("inv_freq") is None:
            raise ValueError("the config has no rope_theta, and its model's default is unknown: pass base=")
        found["base"] = positive("rope_theta", 10_000 if base is None else base)
    if "scaling" not in found:
        if long := [key for key, item in layer.block.items() if isinstance(item, list) and item[found["head_dim"] :]]:
            raise ValueError(f"{long[0]} has more values than a head's {found['head_dim']}, expected one for each pair")
        found["scaling"] = read_scaling(layer, model)

    if "rotary_start" not in found and "qk_rope_head_dim" in layer.config:
        found["rotary_start"] = _start_in_latent_head(layer.config, found["head_dim"], found.get("rotary_dim"))
    if (width := found.get("rotary_dim")) is None:
        width = _width(model, layer, found["head_dim"], found.get("rotary_start", 0))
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


def _check_unknown(model: Model, layer: Layer, overrides: Overrides) -> None:
    key = "model_type" if model.name else "_class_name"
    name = model.name or model.config.get(key)
    what = f"ropekit knows no RoPE of {key} {name!r}" if name else "the config has no model_type or _class_name"
    is_text = "vocab_size" in model.config or "mrope_section" in layer.block
    if not is_text and any(key in model.config for key in _IMAGE_KEYS) and not overrides.keys() >= {"pairing", "axes"}:
        raise ValueError(f"{what}. If the model uses RoPE, it may have several position axes: {_AXES_ADVICE}")
    if "pairing" not in overrides:
        raise ValueError(f"{what}, so the pairing is unknown. If the model uses RoPE, {_PAIRING_ADVICE}")


def stated_pairing(model: Model) -> str | None:
    if model.is_known and flag("rope_traditional", model.config.get("rope_traditional", False)):  # MLX's word for it
        return "interleaved"
    for key in _PAIRING_KEYS.keys() & model.kind.defaults.keys():
        return "interleaved" if flag(key, model.config[key]) == _PAIRING_KEYS[key] else "half"
    return model.kind.pairing


def _start_in_latent_head(config: Config, size: int, width: int | None) -> int:
    """In MLA, the values that rotate end both a head of q and a row of the cache."""
    start = size - head_dim(config)
    if start <= 0 or width == size:
        return 0
    if start in (config.get("qk_nope_head_dim"), config.get("kv_lora_rank")) or width == size - start:
        return start
    raise ValueError(f"only qk_rope_head_dim = {size - start} values rotate: with head_dim={size}, pass rotary_start=")


def _width(model: Model, layer: Layer, head_dim: int, start: int) -> int:
    """How many values rotate."""
    config, block = layer.config, layer.block
    stated = whole("rotary_dim", config["rotary_dim"]) if "rotary_dim" in config else None
    share = block.get("partial_rotary_factor")
    if "qk_rope_head_dim" in config or rope_type(block) == "proportional":
        width = head_dim - start
        if "qk_rope_head_dim" in config and share not in (None, 1) and "partial_rotary_factor" not in model.kind.inert:
            size = whole("head_dim", config.get("head_dim", width))
            stated = int(size * positive("partial_rotary_factor", share))
    elif share is None:
        return stated or head_dim - start
    elif (share := positive("partial_rotary_factor", share)) > 1 or not (width := int(head_dim * share)):
        raise ValueError(f"partial_rotary_factor {share} rotates {int(head_dim * share)} of a head's {head_dim} values")
    if stated not in (None, width):
        keys = " and ".join(key for key in _WIDTH_KEYS if key in config or key in block)
        raise ValueError(f"{keys} disagree on whether {stated} or {width} values rotate: pass rotary_dim=")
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
        if "mrope" in (block.get("type"), block.get("rope_type")) or any(map(block.get, _LAYOUT_KEYS)):
            raise ValueError("mrope and interleaved axes need 'mrope_section' in the block: for one, pass axes=None")
        return None
    sections = counts("mrope_section", block["mrope_section"])

    stated = {flag(key, block[key]) for key in _LAYOUT_KEYS if key in block}
    says = stated | {layout == "interleaved"} if layout else stated
    if len(says) != 1:
        why = "is contradicted by interleaved or by the model's type" if says else "is missing"
        raise ValueError(f"the layout of mrope_section is unknown, as mrope_interleaved {why}: pass axes=")
    if sum(sections) != pairs and not (layout == "interleaved" and sections):
        raise ValueError(f"mrope_section {sections} must add up to rotary_dim / 2 = {shown(pairs)}")
    if says == {True}:
        # Axis 0 takes whatever the others leave, so the models never read its section.
        return axes.interleaved([pairs, *(min(size, pairs // len(sections) + 1) for size in sections[1:])])[:pairs]
    return _LAYOUTS[layout or "chunked"](sections)
