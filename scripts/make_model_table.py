"""Write src/ropekit/config/model_types.jsonl from the installed transformers and from known_models.py.

Run `python scripts/make_model_table.py` after upgrading transformers, then the config tests.
"""

import copy
import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from known_models import ADDITIONS, ARCHITECTURES, COPIES, CORRECTIONS, FAMILIES, MODEL_TYPES, OTHER_NAMES, Row
from probe_transformers import make_config, measure, rope_blocks, rotary_module, rotates, text_model_types
from transformers import CONFIG_MAPPING

from ropekit import axes
from ropekit.config._checks import looks_positional
from ropekit.config._formats.transformers import TEXT_KEYS
from ropekit.config._layers import SHAPE_KEYS
from ropekit.config._model import SPELLINGS, WITHOUT_ROPE, with_usual_names
from ropekit.config._table import ALL_LAYERS, LayerRule

TABLE = Path(__file__).parents[1] / "src/ropekit/config/model_types.jsonl"
DEFAULT_KEYS = (
    *SHAPE_KEYS,
    *("hidden_size", "max_position_embeddings", "original_max_position_embeddings", "rotary_dim", "rope_interleave"),
)
THETA_KEYS = (
    *("rope_theta", "rope_local_base_freq", "global_rope_theta", "local_rope_theta"),
    *("swa_rope_theta", "compress_rope_theta"),
)
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def make_rows() -> list[Row]:
    rows = MODEL_TYPES | ARCHITECTURES | {name: {"renamed_to": later} for name, later in OTHER_NAMES.items()}
    rows |= {name: text_row(name) for name in text_model_types()}
    rows |= {name: rows[other] for name, other in COPIES.items()}
    rows |= {name: rows[name] | {"family": family} for family, names in FAMILIES.items() for name in names}
    while wrappers := {name: row for name in CONFIG_MAPPING if name not in rows and (row := wrapper_row(name, rows))}:
        rows |= wrappers
    return [{"type": name} | row for name, row in sorted(rows.items())]


def wrapper_row(name: str, rows: dict[str, Row]) -> Row | None:
    specs = CONFIG_MAPPING[name].sub_configs_defaults
    spec = next((specs[key] for key in TEXT_KEYS if key in specs), None)
    if spec is None or spec.model_type not in rows:
        return None
    row: Row = {"text": spec.model_type, "text_is_fixed": issubclass(spec.config_class, transformers.PreTrainedConfig)}
    row["inert"] = [field.name for field in dataclasses.fields(CONFIG_MAPPING[name]) if looks_positional(field.name)]
    # Most classes use init_kwargs only when there is no nested config. A few fill in its missing keys from them.
    if spec.init_kwargs and "init_kwargs, **self.text_config" in inspect.getsource(CONFIG_MAPPING[name]):
        row["defaults"] = {
            key: spec.init_kwargs[key] for key in (*DEFAULT_KEYS, "rope_theta") if key in spec.init_kwargs
        }
    return {key: value for key, value in row.items() if value}


def text_row(name: str) -> Row:
    config = make_config(name)
    layer_type = next(iter(rope_blocks(config)))
    scores = measure(config, layer_type).scores
    first, partner = (scores - scores.diag().diag()).nonzero()[0].tolist()
    layout, sections = mrope(config, layer_type, interleaved=partner == first + 1)
    layers = {layer or ALL_LAYERS: layer_rule(name, layer, sections) for layer in sorted(rope_blocks(config))}
    additions = dict(ADDITIONS.get(name, {}))
    more = additions.pop("defaults", {})
    row = {
        "pairing": "interleaved" if partner == first + 1 else "half",
        "trailing": first > 0,
        "backwards": bool(scores[first, partner] < 0),
        "softmax": scales_softmax(name, layer_type),
        "layout": layout,
        "defaults": defaults(name) | more | ({} if WITHOUT_ROPE in more else without_rope(config)),
        "layers": None if layers == {ALL_LAYERS: {}} else layers,
    }
    return {key: value for key, value in row.items() if value} | additions


def defaults(name: str) -> Row:
    fields = {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[name])}
    spellings = {key for usual in DEFAULT_KEYS for key in SPELLINGS.get(usual, [usual])}
    stated = with_usual_names({key: value for key, value in fields.items() if key in spellings})
    # A class with such a field saves it beside a block that has another base.
    bases = {key: fields[key] for key in THETA_KEYS if isinstance(fields.get(key), int | float)}
    return {key: stated[key] for key in DEFAULT_KEYS if isinstance(stated.get(key), int)} | bases


def without_rope(config: Any) -> Row:
    """The attention layers' types that share the model's one block, yet do not rotate."""
    kinds = getattr(config, "layer_types", None) or []
    if len(set(kinds)) < 2 or None not in rope_blocks(config):
        return {}
    attention = [kind for kind in sorted(set(kinds)) if "attention" in kind and "linear" not in kind]
    still = [kind for kind in attention if not any(rotates(config, i) for i, own in enumerate(kinds) if own == kind)]
    return {WITHOUT_ROPE: still} if still else {}


def layer_rule(name: str, layer: str | None, sections: list[int] | None) -> Row:
    config = make_config(name)
    blocks = rope_blocks(config)
    bare = {kind: {"rope_type": "default"} for kind in blocks}
    fallback = essentials(block_of(name, layer, rope_parameters=bare.get(None, bare)))
    block = essentials(block_of(name, layer, rope_parameters=None))
    if fallback.setdefault("rope_theta", block.get("rope_theta", 10_000)) == 10_000:
        del fallback["rope_theta"]
    if sections:
        fallback["mrope_section"] = sections
    rule: Row = {
        "fallback": fallback,
        "block": {key: value for key, value in block.items() if ({"rope_theta": 10_000} | fallback).get(key) != value},
    }
    if layer:
        readers = (key for key in THETA_KEYS if block_of(name, layer, **{key: 777.0}).get("rope_theta") == 777)
        rule["theta_key"] = next(readers, None)
        rule["scaled"] = block_of(name, layer, rope_scaling={"rope_type": "linear", "factor": 7.0}).get("factor") == 7
    if layer and config.is_heterogeneous:
        changes = config.to_dict()["per_layer_config"]
        own = next((c for index, c in changes.items() if config.layer_types[int(index)] == layer), {})
        rule["shape"] = {key: own[key] for key in SHAPE_KEYS if key in own}
    rule |= CORRECTIONS.get((name, layer or ALL_LAYERS), {})
    return {key: value for key, value in rule.items() if value != getattr(LayerRule(), key)}


def block_of(name: str, layer: str | None, **keys: Any) -> Row:
    """The block that the config class makes of these keys; empty if it makes none for the layer type."""
    try:
        return rope_blocks(make_config(name, **keys)).get(layer, {})
    except Exception:  # Each class refuses keys that it does not take in its own way.
        return {}


def essentials(block: Row) -> Row:
    usual = {"rope_type": "default", "partial_rotary_factor": 1.0}
    unread = ("type", "max_position_embeddings", "llama_4_scaling_beta")
    return {key: value for key, value in block.items() if key not in unread and value not in (None, usual.get(key))}


def scales_softmax(name: str, layer: str | None) -> bool:
    if not hasattr(CONFIG_MAPPING[name], "qk_nope_head_dim"):
        return False  # The tests check this for every type.
    config = make_config(name)
    scales = []
    for block in (YARN | {"mscale_all_dim": 0.0}, YARN):
        rope_blocks(config)[layer].update(block)
        scales.append(measure(config, layer).softmax_scale)
    return scales[0] != scales[1]


def mrope(config: Any, layer: str | None, interleaved: bool) -> tuple[str | None, list[int] | None]:
    """The M-RoPE layout and its default sections, from which pairs move with each axis."""
    rotary = rotary_module(config)
    has_axes = re.search(r"position_ids\.expand\((\d|len)|mrope_section", inspect.getsource(rotary.forward))
    if not has_axes or config.model_type == "hunyuan_vl_text":  # Its axes split pairs, so from_config refuses it.
        return None, None
    sections = getattr(rotary(copy.deepcopy(config)), "mrope_section", None)
    sections = sections[layer] if isinstance(sections, dict) else sections
    count = len(sections) if sections else 2
    found: dict[int, int] = {}
    for axis, position in enumerate(torch.eye(count).tolist()):
        for first, _ in measure(config, layer, position).scores.triu(1).nonzero().tolist():
            found[first // 2 if interleaved else first] = axis
    seen = tuple(axis for _, axis in sorted(found.items()))
    if sections is None:
        layouts = {"alternating": (0, 1) * (len(seen) // 2)}
    else:
        layouts = {"chunked": axes.chunked(sections), "interleaved": axes.interleaved([len(seen), *sections[1:]])}
        if sections[0] == sections[1]:
            layouts["spatial_first"] = axes.spatial_first(sections)
    (layout,) = (name for name, expected in layouts.items() if expected[: len(seen)] == seen)
    return layout, sections


def render(rows: list[Row]) -> str:
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    return re.sub(r"(?<=\d)\.0\b", "", text)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    TABLE.write_text(render(make_rows()), "utf-8")
    print(f"Wrote {TABLE} from transformers {transformers.__version__}")
