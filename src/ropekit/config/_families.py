"""Families whose configs have keys of their own. Each function rewrites them in place as the usual keys."""

from collections.abc import Callable, Mapping
from typing import Any

from ._source import Config, flag, positive, whole

Overrides = Mapping[str, Any]


def _blocks(config: Config) -> list[Config]:
    return [config[key] for key in ("rope_parameters", "rope_scaling") if isinstance(config.get(key), dict)]


def _no_rope(reason: str) -> ValueError:
    return ValueError(f"this model does not use RoPE: {reason}")


def _needs(key: str, wanted: Any) -> Callable[[Config, Overrides], None]:
    def check(config: Config, overrides: Overrides) -> None:
        if config.get(key) != wanted:
            raise _no_rope(f"{key} is {config.get(key)!r}, not {wanted!r}")

    return check


def _chatglm(config: Config, overrides: Overrides) -> None:
    if "position_encoding_2d" in config or "inner_hidden_size" in config:
        raise ValueError("the first ChatGLM (position_encoding_2d) rotates each half of a head apart: use two Ropes")
    if config.get("multi_query_attention"):
        config["num_key_value_heads"] = config.get("multi_query_group_num", 1)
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


def _dbrx(config: Config, overrides: Overrides) -> None:
    if isinstance(attention := config.get("attn_config"), dict):
        config.setdefault("rope_theta", attention.get("rope_theta"))
        config["num_key_value_heads"] = attention.get("kv_n_heads", 1)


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


def _falcon(config: Config, overrides: Overrides) -> None:
    if flag("alibi", config.get("alibi") or False):
        raise _no_rope("alibi is true")
    if config.get("multi_query", True) and not config.get("new_decoder_architecture"):
        config["num_key_value_heads"] = 1


def _hunyuan_vl(config: Config, overrides: Overrides) -> None:
    if "axes" not in overrides:
        raise ValueError(
            "HunyuanVL gives the two values of a pair different position axes, which a Rope cannot do: "
            "use ropekit.rotate with the model's tables, or pass axes=None for text alone"
        )


def _minimax_m3(config: Config, overrides: Overrides) -> None:
    # Its code reads only partial_rotary_factor, so a rotary_dim that disagrees is named and not used.
    if not any(block.get("partial_rotary_factor") for block in (*_blocks(config), config)):
        config["partial_rotary_factor"] = 1


def _mistral_large4(config: Config, overrides: Overrides) -> None:
    if "inv_freq" not in overrides:
        raise ValueError(
            "this model's frequencies are learned, so its config does not hold them: pass inv_freq, "
            "the unscaled frequencies times exp(alpha) of the checkpoint's rotary embedding"
        )


def _modernbert(config: Config, overrides: Overrides) -> None:
    # Null, unlike a missing key, means that the sliding layers share the full layers' base.
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta") or 160_000


def _molmo2(config: Config, overrides: Overrides) -> None:
    scaled, blocks = config.pop("rope_scaling_layers", None), _blocks(config)
    if isinstance(scaled, list) and blocks and len(scaled) != config.get("num_hidden_layers"):
        block = blocks[0] | blocks[-1]
        unscaled = {"rope_theta": block.get("rope_theta")}
        config.update(rope_scaling=None, rope_parameters={"scaled": block if scaled else None, "unscaled": unscaled})


def _olmo_hybrid(config: Config, overrides: Overrides) -> None:
    stated = [block["rope_theta"] for block in (*_blocks(config), config) if "rope_theta" in block]
    if stated and stated[0] is None:
        raise _no_rope("rope_theta is null")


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
    if flag("use_dynamic_ntk", config.get("use_dynamic_ntk") or False) and "scaling" not in overrides:
        config["max_position_embeddings"] = whole("seq_length, which use_dynamic_ntk needs,", config.get("seq_length"))
        config["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0, "doubling": True}


def _zamba2(config: Config, overrides: Overrides) -> None:
    _needs("use_mem_rope", True)(config, overrides)
    # Attention reads the hidden state joined to the embedding.
    hidden, heads = (whole(key, config.get(key)) for key in ("hidden_size", "num_attention_heads"))
    config["head_dim"] = 2 * hidden // heads
    if config.get("use_long_context"):
        config["max_position_embeddings"] = 16384


FAMILIES: dict[str | None, Callable[[Config, Overrides], None]] = {
    "chatglm": _chatglm,
    "dbrx": _dbrx,
    "deepseek_v4": _deepseek_v4,
    "dots3_note_text": _dots3,
    "esm": _needs("position_embedding_type", "rotary"),
    "falcon": _falcon,
    "granitemoehybrid": _needs("position_embedding_type", "rope"),
    "hunyuan_vl_text": _hunyuan_vl,
    "minimax_m3_vl_text": _minimax_m3,
    "mistral_large4_text": _mistral_large4,
    "modernbert": _modernbert,
    "modernbert-decoder": _modernbert,
    "molmo2_text": _molmo2,
    "olmo_hybrid": _olmo_hybrid,
    "phi3": _phi3,
    "phi3_v": _phi3_v,
    "phi3small": _phi3_small,
    "phi4_multimodal": _phi3,
    "qwen": _qwen,
    "zamba2": _zamba2,
}
