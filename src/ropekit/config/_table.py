"""What each model type's code does that its config does not say.

scripts/make_model_table.py writes the table, a line per model type.
"""

import functools
import json
from dataclasses import dataclass, field
from importlib import resources

from ._source import Config

ALL_LAYERS = ""


@dataclass(frozen=True)
class LayerRule:
    """How one layer type fills in its RoPE block."""

    block: Config = field(default_factory=dict)  # used when the config has no block
    fallback: Config = field(default_factory=dict)  # for keys that neither the block nor the config has
    theta_key: str | None = "rope_theta"  # the top-level key that holds the base
    scaled: bool = True  # whether a block that names no layer type applies
    shape: Config = field(default_factory=dict)  # head sizes that differ from the other layers'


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


@functools.cache
def model_types() -> dict[str, ModelType]:
    table = {}
    for line in resources.files(__package__).joinpath("model_types.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        name = row.pop("type")
        if "layers" in row:
            row["layers"] = {layer: LayerRule(**rule) for layer, rule in row["layers"].items()}
        table[name] = ModelType(**row)
    return table
