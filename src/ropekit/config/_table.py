"""What each model's code does that its config does not say.

scripts/make_model_table.py writes a line per model type or architecture, and make_diffusers_table.py one per class.
"""

import functools
import json
from dataclasses import dataclass, field, replace
from importlib import resources

from ._values import Config

ALL_LAYERS = ""


@dataclass(frozen=True)
class LayerRule:
    """How one layer type fills in its RoPE block."""

    block: Config = field(default_factory=dict)  # used when the config has no block
    fallback: Config = field(default_factory=dict)  # for keys that neither the block nor the config has
    theta_key: str | None = "rope_theta"  # the top-level key that holds the base
    scaled: bool = True  # whether a block that names no layer type applies
    shape: Config = field(default_factory=dict)  # head sizes that differ from the other layers'
    pairing: str | None = None  # if it is not the model's


@dataclass(frozen=True)
class ModelType:
    pairing: str | None = None
    defaults: Config = field(default_factory=dict)
    layers: dict[str, LayerRule] = field(default_factory=lambda: {ALL_LAYERS: LayerRule()})
    layout: str | None = None  # of M-RoPE
    trailing: bool = False  # the last values of a head rotate, not the first
    backwards: bool = False  # angles are negated
    softmax: bool = False  # YaRN's mscale_all_dim also scales attention
    renamed_to: str | None = None  # the name under which transformers took the model in
    text: str | None = None  # a multimodal type's language model
    text_is_fixed: bool = False  # whatever model_type the nested config claims
    inert: list[str] = field(default_factory=list)  # keys that look positional but leave the Rope as it is
    family: str | None = None  # the function of _families.py that reads its own keys
    copies: dict[str, str] = field(default_factory=dict)  # usual key: the type's own key, which stands in for it
    needs: Config = field(default_factory=dict)  # without these values, the model has no RoPE
    asks: dict[str, str] = field(default_factory=dict)  # argument: why only the caller can give it
    aliases: dict[str, str] = field(default_factory=dict)  # layer type: the name of its block


@dataclass(frozen=True)
class DiffusersClass:
    pairing: str | None = None  # None without RoPE
    refused: str | None = None  # why no Rope can express its rotation
    layout: str | None = None  # of the axes: "chunked" or "alternating" ladders, or "interleaved" as in M-RoPE
    split: str | None = None  # how the axes share a head, where no key says it
    partial: bool = False  # the axes need not fill a head
    defaults: Config = field(default_factory=dict)  # every key that is read, as the class spells it
    fixed: Config = field(default_factory=dict)  # usual keys whose values are in its code
    inert: list[str] = field(default_factory=list)  # its keys that look positional but leave the Rope as it is


def model_type(name: str | None, architecture: str | None = None) -> ModelType:
    """An architecture's row amends the type's, or names a type for a config whose own is unknown."""
    rows = _rows("model_types.jsonl")
    row, own = rows.get(name or "", {}), rows.get(architecture or "", {})
    if not (row and "renamed_to" in own):
        row = row | own | {"defaults": row.get("defaults", {}) | own.get("defaults", {})}
    kind = ModelType(**{key: value for key, value in row.items() if key != "layers"})
    return replace(kind, layers={name: LayerRule(**rule) for name, rule in row.get("layers", {ALL_LAYERS: {}}).items()})


@functools.cache
def diffusers_classes() -> dict[str, DiffusersClass]:
    return {name: DiffusersClass(**row) for name, row in _rows("diffusers_classes.jsonl").items()}


@functools.cache
def _rows(file: str) -> dict[str, Config]:
    rows = map(json.loads, resources.files(__package__).joinpath(file).read_text("utf-8").splitlines())
    return {row.pop("type"): row for row in rows}
