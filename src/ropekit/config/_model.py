"""What every format's reader returns: a model whose keys have their usual names."""

from dataclasses import dataclass, field

from ._table import ModelType
from ._values import Config, head_size, whole

# Usual name: every spelling.
SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "decoder_num_attention_heads"),
    "num_key_value_heads": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "n_kv_heads",
        "num_attention_groups",
        "decoder_num_key_value_heads",
    ),
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "rope_theta": ("rope_theta", "rotary_emb_base", "rotary_embedding_base", "rope_embedding_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction"),
}
# Keys of ropekit's own, which the table and the families fill in.
WITHOUT_ROPE = "layer_types_without_rope"
SCALED_TYPES = "scaled layer types"


@dataclass(frozen=True)
class Model:
    """A reader takes the keys that it has used out of `config`. Any other that bears on positions is refused later."""

    name: str | None
    kind: ModelType
    config: Config  # over the type's defaults, without nulls
    arguments: Config = field(default_factory=dict)  # of Rope, where no usual key can say it
    unread: list[tuple[str, Config]] = field(default_factory=list)  # keys that the model's code ignores, and where
    repeated: list[str] = field(default_factory=list)  # keys that one object of the file has twice

    @property
    def is_known(self) -> bool:
        return self.kind.pairing is not None


def with_usual_names(config: Config) -> Config:
    config = dict(config)
    for name, spellings in SPELLINGS.items():
        if stated := [key for key in spellings if config.get(key) is not None]:
            config[name] = config[stated[0]]
    return config


def head_dim(config: Config) -> int:
    if key := next((key for key in ("qk_rope_head_dim", "head_dim") if key in config), None):
        return head_size(whole(key, config[key]))
    if missing := [key for key in ("hidden_size", "num_attention_heads") if key not in config]:
        raise ValueError(f"the config has no head_dim and no {' or '.join(missing)}: pass head_dim=")
    hidden, heads = (whole(key, config[key]) for key in ("hidden_size", "num_attention_heads"))
    return head_size(hidden // heads)
