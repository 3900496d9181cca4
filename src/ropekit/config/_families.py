"""Families whose configs have keys of their own. Each function takes those out, and writes the usual keys."""

from collections.abc import Callable
from typing import Any

from ._messages import no_rope, warn
from ._model import WITHOUT_ROPE
from ._values import Config, Overrides, flag, names, positive, whole


def _blocks(config: Config) -> list[Config]:
    return [config[key] for key in ("rope_parameters", "rope_scaling") if isinstance(config.get(key), dict)]


def _needs(key: str, wanted: Any) -> Callable[[Config, Overrides], None]:
    def check(config: Config, overrides: Overrides) -> None:
        if (stated := config.pop(key, None)) != wanted:
            raise no_rope(f"{key} is {stated!r}, not {wanted!r}")

    return check


def _mark_layers(config: Config, rotates: Callable[[int], Any]) -> None:
    """Where the config lists its layers, the types of which no layer rotates replace the table's."""
    if kinds := names("layer_types", config.get("layer_types") or []):
        config[WITHOUT_ROPE] = sorted(set(kinds) - {kind for i, kind in enumerate(kinds) if rotates(i)})


def _baichuan(config: Config, overrides: Overrides) -> None:
    # Both sizes have one model_type. Only the 7B's config, with its table of angles, has max_position_embeddings.
    size = config.get("hidden_size")
    if size == 5120 or (size != 4096 and config.get("max_position_embeddings") is None):
        raise no_rope("Baichuan 13B has ALiBi; the 7B, with RoPE, has hidden_size 4096 and max_position_embeddings")


def _chatglm(config: Config, overrides: Overrides) -> None:
    if "position_encoding_2d" in config or "inner_hidden_size" in config:
        raise ValueError("the first ChatGLM (position_encoding_2d) rotates each half of a head apart: use two Ropes")
    if config.get("multi_query_attention"):
        config["num_key_value_heads"] = config.get("multi_query_group_num", 1)
    config.pop("original_rope", None)  # Its code stores the flag and never reads it.
    ratio = positive("rope_ratio", config.pop("rope_ratio", None) or 1)
    # One key, two meanings: ChatGLM2-32K divides positions by it, and later models multiply the base.
    if "chatglm2" in str(config.get("_name_or_path")).lower() and ratio != 1:
        config["rope_scaling"] = {"rope_type": "linear", "factor": ratio}
    elif ratio == 16 and "base" not in overrides:
        raise ValueError(
            "rope_ratio 16 is ambiguous: for ChatGLM2-32K pass base=10000 and scaling=Linear(16); "
            "for ChatGLM3 and GLM-4 pass base=160000"
        )
    else:
        config["rope_theta"] = positive("rope_theta", config.get("rope_theta") or 10_000 * ratio)


def _cohere2_moe(config: Config, overrides: Overrides) -> None:
    # The leading dense layers rotate although they have full attention.
    has_dense = "dense" in names("mlp_layer_types", config.get("mlp_layer_types") or [])
    if (has_dense or config.get("first_k_dense_replace")) and config.get("prefix_dense_sliding_window_pattern", 1) == 1:
        del config[WITHOUT_ROPE]


def _dbrx(config: Config, overrides: Overrides) -> None:
    if isinstance(attention := config.get("attn_config"), dict):
        config.setdefault("rope_theta", attention.get("rope_theta"))
        config["num_key_value_heads"] = attention.get("kv_n_heads", 1)
        if attention.get("rope_theta") == 10_000:  # Only the default, which a base at the top replaces.
            del attention["rope_theta"]


def _deepseek_v4(config: Config, overrides: Overrides) -> None:
    # Unlike MLA, the rotated values are the end of one head.
    width = config.pop("qk_rope_head_dim", None)
    if width is not None and config.get("partial_rotary_factor") is None:
        config["partial_rotary_factor"] = whole("qk_rope_head_dim", width) / whole("head_dim", config.get("head_dim"))
    for block in _blocks(config):
        if "yarn" in (block.get("rope_type"), block.get("type")):
            block.setdefault("attention_factor", 1.0)


def _dots3(config: Config, overrides: Overrides) -> None:
    head, rest = (whole(key, config.get(key) or n) for key, n in (("swa_head_dim", 256), ("swa_qk_nope_head_dim", 192)))
    config.setdefault("swa_qk_rope_head_dim", head - rest)


def _exaone4(config: Config, overrides: Overrides) -> None:
    # Null, unlike a missing key, means that there is no window. Then every layer rotates.
    if config.get("sliding_window", 0) is None:
        del config[WITHOUT_ROPE]


def _falcon(config: Config, overrides: Overrides) -> None:
    if flag("alibi", config.get("alibi") or False):
        raise no_rope("alibi is true")
    if config.get("multi_query", True) and not config.get("new_decoder_architecture"):
        config["num_key_value_heads"] = 1


def _hunyuan_vl(config: Config, overrides: Overrides) -> None:
    if "axes" not in overrides:
        raise ValueError(
            "HunyuanVL gives the two values of a pair different position axes, which a Rope cannot do: "
            "use ropekit.rotate with the model's tables, or pass axes=None for text alone"
        )


def _llada(config: Config, overrides: Overrides) -> None:
    if not flag("rope", config.get("rope") is None or config["rope"]):
        raise no_rope("rope is false")
    config.setdefault("max_position_embeddings", config.get("max_sequence_length"))


def _llama4(config: Config, overrides: Overrides) -> None:
    if config.setdefault("attention_chunk_size", 8192) is None:  # Then all layers have full attention.
        del config[WITHOUT_ROPE]
    _no_rope_layers(config, overrides)


def _minimax_m3(config: Config, overrides: Overrides) -> None:
    # Its code reads only partial_rotary_factor, so a rotary_dim that disagrees is named and not used.
    if not any(block.get("partial_rotary_factor") for block in (*_blocks(config), config)):
        config["partial_rotary_factor"] = 1


def _mistral_large4(config: Config, overrides: Overrides) -> None:
    _no_rope_layers(config, overrides)
    if "inv_freq" not in overrides:
        raise ValueError(
            "this model's frequencies are learned, so its config does not hold them: pass inv_freq, "
            "the unscaled frequencies times exp(alpha) of the checkpoint's rotary embedding"
        )


def _modernbert(config: Config, overrides: Overrides) -> None:
    config.pop("position_embedding_type", None)  # Left over from BERT: it says "absolute".
    # Null, unlike a missing key, means that the sliding layers share the full layers' base.
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta") or 160_000


def _molmo2(config: Config, overrides: Overrides) -> None:
    scaled, blocks = config.pop("rope_scaling_layers", None), _blocks(config)
    if isinstance(scaled, list) and blocks and len(scaled) != config.get("num_hidden_layers"):
        block = blocks[0] | blocks[-1]
        unscaled = {"rope_theta": block.get("rope_theta")}
        config.update(rope_scaling=None, rope_parameters={"scaled": block if scaled else None, "unscaled": unscaled})


def _muse(config: Config, overrides: Overrides) -> None:
    bases, kinds = config.get("layer_rope_theta"), config.get("layer_types")
    if isinstance(bases, list) and (kinds or all(bases)):
        del config[WITHOUT_ROPE]  # A base of 0 marks each such layer.
    elif isinstance(kinds, list):
        _mark_layers(config, lambda layer: (len(kinds) - 1 - layer) % 4)


def _no_rope_layers(config: Config, overrides: Overrides) -> None:
    flags = config.pop("no_rope_layers", None) or []  # Despite the name, 1 marks a layer that rotates.
    intervals = [config.pop(key, None) for key in ("no_rope_layer_interval", "nope_layer_interval")]
    interval = whole("no_rope_layer_interval", intervals[0] or intervals[1] or 4)
    if not isinstance(flags, list):
        raise ValueError(f"no_rope_layers must be a list with 0 or 1 for each layer, got {flags!r}")
    _mark_layers(config, lambda layer: flags[layer] if layer < len(flags) else (layer + 1) % interval)


def _nomic(config: Config, overrides: Overrides) -> None:
    if flag("rotary_emb_interleaved", config.pop("rotary_emb_interleaved", None) or False):
        config["rope_traditional"] = True
    trained, blocks = config.pop("max_trained_positions", None), _blocks(config)
    dynamic = [block for block in blocks if "dynamic" in (block.get("rope_type"), block.get("type"))]
    if config.get("rotary_scaling_factor") and not any(block.get("factor") for block in blocks):
        factor = positive("rotary_scaling_factor", config.pop("rotary_scaling_factor"))
        if trained is None and "scaling" not in overrides:
            warn("the config has rotary_scaling_factor but no max_trained_positions; 2048 is used")
        block = {"rope_type": "dynamic", "type": None, "factor": factor, "max_trained_positions": trained or 2048}
        config["rope_scaling"] = (blocks[-1] if blocks else {}) | block
    for block in dynamic:
        block.setdefault("max_trained_positions", trained)
        if block.get("factor") == config.get("rotary_scaling_factor"):
            config.pop("rotary_scaling_factor", None)


def _olmo_hybrid(config: Config, overrides: Overrides) -> None:
    stated = [block["rope_theta"] for block in (*_blocks(config), config) if "rope_theta" in block]
    if stated and stated[0] is None:
        raise no_rope("rope_theta is null")


def _openelm(config: Config, overrides: Overrides) -> None:
    config["rope_theta"] = config.pop("rope_freq_constant", None) or config.get("rope_theta")
    config.setdefault("max_position_embeddings", config.get("max_context_length"))
    config.setdefault("num_attention_heads", config.get("num_query_heads"))


def _phi3(config: Config, overrides: Overrides) -> None:
    for block in _blocks(config):
        # An early name of LongRoPE.
        block.update({key: "longrope" for key in ("rope_type", "type") if block.get(key) == "yarn"})


def _phi3_small(config: Config, overrides: Overrides) -> None:
    scale = positive("rope_position_scale", config.pop("rope_position_scale", None) or 1)
    for block in _blocks(config):
        block.setdefault("short_mscale", 1.0)
    if scale != 1 and not _blocks(config):
        config["rope_scaling"] = {"rope_type": "linear", "factor": 1 / scale}


def _phi3_v(config: Config, overrides: Overrides) -> None:
    if any(block.get("type") == "yarn" for block in _blocks(config)) and "scaling" not in overrides:
        raise ValueError("rope type 'yarn' is a variant of LongRoPE in phi3_v: pass scaling=LongRope(...)")


def _qwen(config: Config, overrides: Overrides) -> None:
    if flag("use_dynamic_ntk", config.pop("use_dynamic_ntk", None) or False) and "scaling" not in overrides:
        config["max_position_embeddings"] = whole("seq_length, which use_dynamic_ntk needs,", config.get("seq_length"))
        config["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0, "doubling": True}


def _smollm3(config: Config, overrides: Overrides) -> None:
    if config.get("use_sliding_window") and config.get("sliding_window"):  # It goes to the layers without RoPE.
        config[WITHOUT_ROPE] = ["sliding_attention"]
    _no_rope_layers(config, overrides)


def _zamba2(config: Config, overrides: Overrides) -> None:
    _needs("use_mem_rope", True)(config, overrides)
    # Attention reads the hidden state joined to the embedding.
    hidden, heads = (whole(key, config.get(key)) for key in ("hidden_size", "num_attention_heads"))
    config["head_dim"] = 2 * hidden // heads
    if config.get("use_long_context"):
        config["max_position_embeddings"] = 16384


FAMILIES: dict[str | None, Callable[[Config, Overrides], None]] = {
    "baichuan": _baichuan,
    "chatglm": _chatglm,
    "cohere2_moe": _cohere2_moe,
    "dbrx": _dbrx,
    "deepseek_v4": _deepseek_v4,
    "dots3_note_text": _dots3,
    "esm": _needs("position_embedding_type", "rotary"),
    "exaone4": _exaone4,
    "exaone_moe": _exaone4,
    "falcon": _falcon,
    "granitemoehybrid": _needs("position_embedding_type", "rope"),
    "hunyuan_vl_text": _hunyuan_vl,
    "kolibri1": _exaone4,
    "llada": _llada,
    "llama4_text": _llama4,
    "minimax_m3_vl_text": _minimax_m3,
    "mistral_large4_text": _mistral_large4,
    "modernbert": _modernbert,
    "modernbert-decoder": _modernbert,
    "molmo2_text": _molmo2,
    "muse_glimmer_text": _muse,
    "muse_spark_text": _muse,
    "nomic_bert": _nomic,
    "olmo_hybrid": _olmo_hybrid,
    "openelm": _openelm,
    "phi3": _phi3,
    "phi3_v": _phi3_v,
    "phi3small": _phi3_small,
    "phi4_multimodal": _phi3,
    "qwen": _qwen,
    "smollm3": _smollm3,
    "zamba2": _zamba2,
}
