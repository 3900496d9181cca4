"""diffusers' config.json, by its `_class_name`. Most classes give each position axis a ladder of frequencies."""

from collections.abc import Callable

from ... import axes
from ...scaling import Ntk
from .._model import Model, head_dim
from .._table import DiffusersClass, ModelType, diffusers_classes
from .._values import Config, Overrides, counts, flag, head_size, no_rope, positive, whole, without_nulls

_SCALES: tuple[str, ...] = ("rope_scale", "scale_factor", "rope_temporal_scale")
_SAME = (*_SCALES, "rope_freq_dim", "rotary_dim", "rope_scaling")
_SAME += ("max_position_embeddings", "original_max_position_embeddings")
# Usual name: how the classes spell it, the one that wins first. A class reads only the keys of its row.
SPELLINGS = {
    "head_dim": ("linear_head_dim", "attention_head_dim", "head_dim"),
    "hidden_size": ("hidden_size", "dim", "model_dim", "dit_dim", "embed_dim"),
    "num_attention_heads": ("num_attention_heads", "n_heads", "num_heads", "dit_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
    "rope_theta": ("rope_theta", "theta", "rope_base"),
    "dims": (
        *("axes_dims_rope", "axes_dim_rope", "axes_dims", "axes_dim"),
        *("rope_axes_dim", "rope_dim", "rope_dim_list", "mrope_section"),
    ),
    "uses_rope": ("use_rotary_positional_embeddings", "use_pe"),
    **{key: (key,) for key in _SAME},
}
# How a class that states no sizes shares a head among its axes.
SPLITS: dict[str, Callable[[int], list[int]]] = {
    "sixths": lambda size: [size - size // 6 * 4, size // 6 * 2, size // 6 * 2],
    "thirds": lambda size: [size - size // 3 * 2, size // 3, size // 3],
    "eighths": lambda size: [size // 4, size // 8 * 3, size // 8 * 3],
    "halves": lambda size: [size // 2, size // 2],
}


def read(config: Config, overrides: Overrides) -> Model | None:
    name = config.get("_class_name")
    if not isinstance(name, str):
        return None
    if name.endswith("Pipeline") and "model_type" not in config:
        raise ValueError(f"this is the model_index.json of a {name}: pass its folder, or its transformer's config")
    row = diffusers_classes().get(name)
    return read_class(name, row, config, overrides) if row else None


def read_class(name: str, row: DiffusersClass, stated: Config, overrides: Overrides) -> Model:
    if row.refused:
        raise ValueError(f"there is no Rope for {name}: {row.refused}")
    if row.pairing is None:
        raise no_rope(f"{name} has none")
    own = without_nulls(row.defaults | {key: stated[key] for key in row.defaults if stated.get(key) is not None})
    keys = {usual: key for usual, spellings in SPELLINGS.items() for key in reversed(spellings) if key in own}
    config = row.fixed | {usual: own[key] for usual, key in keys.items()}
    if not flag(keys.get("uses_rope", ""), config.pop("uses_rope", True)):
        raise no_rope(f"{keys['uses_rope']} is false")

    dims = counts(keys["dims"], config.pop("dims")) if "dims" in config else None
    if "rope_freq_dim" in config:
        dims = [2 * whole("rope_freq_dim", config.pop("rope_freq_dim"))] * 3
    if "num_attention_heads" not in config:  # Kandinsky's heads are as wide as its axes.
        size = config["head_dim"] = head_size(sum(dims) if dims is not None else head_dim(config))
        config["num_attention_heads"] = whole(keys["hidden_size"], config["hidden_size"]) // size
    scales = {key: config.pop(key) for key in _SCALES if key in config}

    arguments: Config = {}
    if row.layout == "interleaved":
        arguments = _one_ladder(config, dims, overrides)
    elif row.layout is None:
        if isinstance(block := config.get("rope_scaling"), dict):  # OmniGen takes any block for LongRoPE's.
            config["rope_scaling"] = block | {"rope_type": "longrope", "type": None}
    elif not {"axes", "inv_freq"} <= overrides.keys():
        size = overrides.get("head_dim") or head_dim(config)
        dims = dims if dims is not None else SPLITS[row.split or ""](size)
        if sum(dims) > size or (sum(dims) < size and not row.partial) or any(dim % 2 for dim in dims) or not any(dims):
            source = keys.get("dims") or keys.get("rope_freq_dim") or name
            raise ValueError(f"{source} gives the axes {dims} values, expected even numbers that fill a head of {size}")
        base = positive("base" if "base" in overrides else "rope_theta", overrides.get("base", config["rope_theta"]))
        arguments = _ladders(dims, base, scales, alternating=row.layout == "alternating")
    elif row.partial and dims:
        arguments = {"rotary_dim": sum(dims)}

    ignored = {key: value for key, value in stated.items() if key not in row.defaults and key not in row.inert}
    return Model(name, ModelType(row.pairing), config, arguments, [(" (its class does not take it)", ignored)])


def _one_ladder(config: Config, sections: list[int] | None, overrides: Overrides) -> Config:
    """M-RoPE. Of a block, Cosmos 3 reads only the sections, and only if it has no others."""
    block = config.pop("rope_scaling", {})
    if not isinstance(block, dict) or block.get("factor") not in (None, 1):
        raise ValueError(f"rope_scaling can only hold this class's mrope_section, got {block!r}")
    if sections is None:
        sections = counts("mrope_section", block.get("mrope_section") or [24, 20, 20])
    if len(sections) != 3:
        raise ValueError(f"the M-RoPE sections must be those of time, height and width, got {sections}")
    pairs = (overrides.get("head_dim") or head_dim(config)) // 2
    return {"axes": axes.interleaved([pairs, *(min(size, pairs) for size in sections[1:])])[:pairs]}


def _ladders(dims: list[int], base: float, scales: Config, alternating: bool) -> Config:
    stretches, divisors = (_per_axis(key, scales, len(dims)) for key in ("rope_scale", "scale_factor"))
    divisors[0] /= positive("rope_temporal_scale", scales.get("rope_temporal_scale", 1))
    pairs = [
        (axis, step, frequency / divisors[axis])
        for axis, size in enumerate(dims)
        if size
        for step, frequency in enumerate(Ntk(stretches[axis])._scale(axes.axial([size], base)[1], base))
    ]
    if alternating:
        pairs.sort(key=lambda pair: pair[1])
    which, _, inv_freq = zip(*pairs, strict=True)
    return {"rotary_dim": sum(dims), "axes": which, "inv_freq": inv_freq}


def _per_axis(key: str, scales: Config, count: int) -> list[float]:
    values = scales.get(key, [1] * count)
    if not isinstance(values, list) or len(values) != count:
        raise ValueError(f"{key} must be a list with a number for each of the {count} position axes, got {values!r}")
    return [positive(f"each of {key}", value) for value in values]
