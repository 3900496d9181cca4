"""Meta's and Mistral's params.json. Their weights keep the two values of a pair side by side."""

from .._model import WITHOUT_ROPE, Model, with_usual_names
from .._table import ModelType, model_type
from .._values import Config, Overrides, flag, without_nulls

# Most files have no model_type. Mistral's later ones and MLX's copies have these.
_TYPES = (None, "transformer", "llama", "mistral", "mixtral")
# `dim` and `n_heads` are also in files whose scaling or axes lie in their code: DeepSeek's own, and diffusion models'.
_FOREIGN_KEYS = {"hidden_size", "inter_dim", "_class_name", "in_channels", "axes_dims"}
# No key holds the factor. Llama 3.2's 1B and 3B, by their dim and n_heads, have 32 where Llama 3.1 has 8.
_LLAMA_3_2 = ((2048, 32), (3072, 24))
_YARN_KEYS = {"beta": "beta_fast", "alpha": "beta_slow", "apply_scale": "apply_yarn_scaling"}


def read(config: Config, overrides: Overrides) -> Model | None:
    config = without_nulls(config)
    if not {"dim", "n_heads"} <= config.keys() or _FOREIGN_KEYS & config.keys():
        return None
    if config.get("model_type") not in _TYPES:
        return None
    config = with_usual_names(config | {"hidden_size": config["dim"]})
    asks = model_type("mistral_large4_text").asks if config.pop("lerope", None) else {}
    if config.pop("nope_layer_interval", None):
        config[WITHOUT_ROPE] = ["full_attention"] if "attention_chunk_size" in config else []
    is_llama_4 = WITHOUT_ROPE in config or "moe_args" in config

    # Of several scalings the first is used, and the others stay to be refused.
    if not config.get("rope_scaling") and config.get("yarn"):
        config["rope_scaling"] = _yarn(config.pop("yarn"), is_latent="qk_rope_head_dim" in config)
    if not config.get("rope_scaling") and flag("use_scaled_rope", config.pop("use_scaled_rope", False)):
        config["rope_scaling"] = _llama3(config, is_llama_4)
        config.setdefault("rope_theta", 500_000)
    if "rope_theta" not in config and "base" not in overrides:
        config["rope_theta"] = 500_000 if is_llama_4 else _earliest_base(config)
    pairing = "half" if flag("use_hf_rope", config.pop("use_hf_rope", False)) else "interleaved"  # ExecuTorch's key
    return Model(config.get("model_type"), ModelType(pairing, softmax="qk_rope_head_dim" in config, asks=asks), config)


def _earliest_base(config: Config) -> int:
    """The base in the code that came with files that state none."""
    if "sliding_window" in config or not {"head_dim", "hidden_dim"} <= config.keys():  # Only Mistral's have both.
        return 10_000
    if "moe" not in config:
        raise ValueError("the params.json has no rope_theta, and Mistral's releases assume different ones: pass base=")
    return 1_000_000


def _llama3(config: Config, is_llama_4: bool) -> Config:
    factor, high = (16, 1) if is_llama_4 else (32 if (config["dim"], config["n_heads"]) in _LLAMA_3_2 else 8, 4)
    # Llama 4's files may state the two, and ExecuTorch's do under the inner names.
    return {
        "rope_type": "llama3",
        "factor": config.pop("rope_scaling_factor", None) or config.pop("rope_scale_factor", factor),
        "high_freq_factor": config.pop("rope_high_freq_factor", None) or config.pop("high_freq_factor", high),
        "low_freq_factor": 1,
        "original_max_position_embeddings": 8192,
    }


def _yarn(yarn: object, is_latent: bool) -> Config:
    if not isinstance(yarn, dict):
        raise ValueError(f"yarn must be an object or null, got {yarn!r}")
    block: Config = {"rope_type": "yarn"}
    block |= {_YARN_KEYS.get(key) or key: value for key, value in yarn.items()}
    # Latent attention scales its softmax instead of cos and sin, as DeepSeek's does.
    return ({"mscale": 1, "mscale_all_dim": 1} if is_latent else {}) | block
