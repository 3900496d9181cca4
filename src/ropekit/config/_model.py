"""Find the language model in a config, and give its keys their usual names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._families import FAMILIES
from ._source import Config, warn, without_nulls
from ._table import ModelType, model_types

TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "vlm_config", "text_model")

# Usual name: every spelling, the one that wins first.
SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "decoder_num_attention_heads"),
    "num_key_value_heads": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "num_attention_groups",
        "decoder_num_key_value_heads",
    ),
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "rope_theta": ("rotary_emb_base", "rotary_embedding_base", "rope_embedding_base", "rope_theta"),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction", "partial_rotary_factor"),
}


@dataclass(frozen=True)
class Model:
    name: str | None
    kind: ModelType
    config: Config  # over the type's defaults, without nulls

    @property
    def is_known(self) -> bool:
        return self.kind.pairing is not None


def find_model(config: Config, overrides: Mapping[str, Any]) -> Model:
    name, config = _language_model(config, _type_name(config))
    if name == "deepseek_v2" and config.get("use_mla") is False:  # DeepSeek-VL2-tiny: plain attention
        name, config = "deepseek", config | {"qk_rope_head_dim": None}
    kind = model_types().get(name or "", ModelType())
    config = kind.defaults | with_usual_names(config)
    if name in FAMILIES:
        FAMILIES[name](config, overrides)
    if kind.pairing and "qk_rope_head_dim" not in kind.defaults and config.pop("qk_rope_head_dim", None):
        warn(f"qk_rope_head_dim is not used, as {name} has no MLA")
    return Model(name, kind, without_nulls(config))


def with_usual_names(config: Config) -> Config:
    config = dict(config)
    for name, spellings in SPELLINGS.items():
        stated = [key for key in spellings if config.get(key) is not None]
        if (
            name in ("rope_theta", "partial_rotary_factor")
            and len(stated) > 1
            and config[stated[0]] != config[stated[-1]]
        ):
            warn(f"{stated[0]} and {stated[-1]} disagree; {stated[0]} = {config[stated[0]]!r} is used")
        if stated:
            config[name] = config[stated[0]]
    return config


def _type_name(config: Config) -> str | None:
    name = config.get("model_type")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"model_type must be a string, got {name!r}")
    return name or None


def _language_model(config: Config, name: str | None) -> tuple[str | None, Config]:
    kind = model_types().get(name or "", ModelType())
    if kind.pairing:
        return name, config
    if kind.renamed_to:
        return kind.renamed_to, config
    for key in TEXT_KEYS:
        if isinstance(inner := config.get(key), dict):
            outer_block = config.get("rope_scaling")
            if isinstance(outer_block, dict) and "factor" in outer_block and outer_block != inner.get("rope_scaling"):
                warn(f"the top-level rope_scaling is not used: the language model reads {key}")
            inner_name = kind.text if kind.text_is_fixed else _type_name(inner) or kind.text
            found, inner = _language_model(_over_defaults(inner, kind), inner_name)
            return found or name, inner
    has_heads = not config.keys().isdisjoint([*SPELLINGS["num_attention_heads"], *SPELLINGS["head_dim"]])
    if kind.text:
        # Older multimodal configs keep the language model's keys at the top.
        if not has_heads:
            raise ValueError(f"this {name} config has no text_config, and no num_attention_heads of its own")
        return _language_model(config, kind.text)
    parts = [key for key, inner in config.items() if isinstance(inner, dict) and "model_type" in inner]
    if parts and not has_heads and "qk_rope_head_dim" not in config:
        raise ValueError(f"this {name} config is made of parts: pass the one you want, among {', '.join(parts)}")
    return name, config


def _over_defaults(inner: Config, outer: ModelType) -> Config:
    """Some multimodal types have defaults of their own for their language model."""
    block = inner.get("rope_parameters")
    return {
        key: value for key, value in outer.defaults.items() if not (isinstance(block, dict) and key in block)
    } | inner
