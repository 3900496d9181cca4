"""Functions that a row of the table names as its `family`. Each replaces a type's own keys with the usual ones."""

import contextlib
from collections.abc import Callable

from ._layers import BLOCKS, SHAPE_KEYS, stated_layer_types
from ._model import SCALED_TYPES, WITHOUT_ROPE, head_dim, with_usual_names
from ._scalings import rope_type
from ._values import Config, Overrides, counts, flag, names, no_rope, positive, whole, without_nulls


def _blocks(config: Config) -> list[Config]:
    return [config[key] for key in BLOCKS if isinstance(config.get(key), dict)]


def _mark_layers(config: Config, rotates: Callable[[int], object]) -> None:
    """Where the config lists its layers, the types of which no layer rotates replace the table's."""
    if kinds := stated_layer_types(config):
        config[WITHOUT_ROPE] = sorted(set(kinds) - {kind for i, kind in enumerate(kinds) if rotates(i)})


def baichuan(config: Config, overrides: Overrides) -> None:
    # Both sizes have one model_type. Only the 7B's config, with its table of angles, has max_position_embeddings.
    size = config.get("hidden_size")
    if size == 5120 or (size != 4096 and config.get("max_position_embeddings") is None):
        raise no_rope("Baichuan 13B has ALiBi; the 7B, with RoPE, has hidden_size 4096 and max_position_embeddings")


def chatglm(config: Config, overrides: Overrides) -> None:
    if "position_encoding_2d" in config or "inner_hidden_size" in config:
        raise ValueError("the first ChatGLM (position_encoding_2d) rotates each half of a head apart: use two Ropes")
    if config.get("multi_query_attention"):
        config["num_key_value_heads"] = config.get("multi_query_group_num", 1)
    ratio = 1 if "rope_parameters" in config else positive("rope_ratio", config.pop("rope_ratio", 1))
    # One key, two meanings: ChatGLM2-32K divides positions by it, and later models multiply the base.
    if "chatglm2" in str(config.get("_name_or_path")).lower() and ratio != 1:
        config["rope_parameters"] = {"rope_type": "linear", "factor": ratio}
    elif ratio == 16 and "base" not in overrides:
        raise ValueError(
            "rope_ratio 16 is ambiguous: for ChatGLM2-32K pass base=10000 and scaling=Linear(16); "
            "for ChatGLM3 and GLM-4 pass base=160000"
        )
    elif ratio != 1:
        config["rope_parameters"] = {"rope_theta": 10_000 * ratio}


def cohere2_moe(config: Config, overrides: Overrides) -> None:
    # The leading dense layers rotate although they have full attention.
    has_dense = "dense" in names("mlp_layer_types", config.get("mlp_layer_types", []))
    if (has_dense or config.get("first_k_dense_replace")) and config.get("prefix_dense_sliding_window_pattern", 1) == 1:
        del config[WITHOUT_ROPE]


def dbrx(config: Config, overrides: Overrides) -> None:
    if isinstance(attention := config.get("attn_config"), dict):
        config["num_key_value_heads"] = attention.get("kv_n_heads", 1)
        if attention.get("rope_theta") == 10_000:  # Only the default, which any other base replaces.
            del attention["rope_theta"]
        config["rope_theta"] = config.get("rope_theta") or attention.get("rope_theta")


def deepseek_v4(config: Config, overrides: Overrides) -> None:
    # Unlike MLA, the rotated values are the end of one head.
    config.setdefault("rotary_dim", config.pop("qk_rope_head_dim", None))
    for block in _blocks(config):
        if "yarn" in (block.get("rope_type"), block.get("type")) and block.get("attention_factor") is None:
            block["attention_factor"] = 1.0


def dots3(config: Config, overrides: Overrides) -> None:
    head, rest = (whole(key, config.get(key) or n) for key, n in (("swa_head_dim", 256), ("swa_qk_nope_head_dim", 192)))
    config.setdefault("swa_qk_rope_head_dim", head - rest)


def exaone4(config: Config, overrides: Overrides) -> None:
    # Null, unlike a missing key, means that there is no window. Then every layer rotates.
    if config.get("sliding_window", 0) is None:
        del config[WITHOUT_ROPE]


def falcon(config: Config, overrides: Overrides) -> None:
    if config.get("multi_query", True) and not config.get("new_decoder_architecture"):
        config["num_key_value_heads"] = 1


def flint(config: Config, overrides: Overrides) -> None:
    if "no_rope_layer_indices" in config:
        skipped = set(counts("no_rope_layer_indices", config.pop("no_rope_layer_indices")))
        _mark_layers(config, lambda layer: layer not in skipped)


def k2_horizon(config: Config, overrides: Overrides) -> None:
    if config.pop("rope_head_dim", None) not in (None, head_dim(config)) and "inv_freq" not in overrides:
        raise ValueError(
            "pairs span the whole head here, and only the first rope_head_dim / 2 rotate: pass scaling=None and "
            "inv_freq, the frequencies of a head of rope_head_dim followed by zeros"
        )


def laguna(config: Config, overrides: Overrides) -> None:
    # The older form has a flat block, and may have a second one for the sliding layers.
    if len(blocks := _blocks(config)) == 1 and not any(isinstance(inner, dict) for inner in blocks[0].values()):
        flat = {"rope_theta": config.get("rope_theta")} | without_nulls(blocks[0])
        config.update(rope_scaling=None, rope_parameters={"full_attention": flat, "sliding_attention": flat})
    if "swa_rope_parameters" in config and isinstance(config.get("rope_parameters"), dict):
        config["rope_parameters"]["sliding_attention"] = config.pop("swa_rope_parameters")


def lfm3(config: Config, overrides: Overrides) -> None:
    # The released files say "default", but the weights have the whole head's frequencies.
    for block in (inner for outer in _blocks(config) for inner in outer.values() if isinstance(inner, dict)):
        if rope_type(without_nulls(block)) == "default" and block.get("partial_rotary_factor") not in (None, 1):
            block["rope_type"] = "proportional"


def ling_2(config: Config, overrides: Overrides) -> None:
    if not flag("linear_rope", config.pop("linear_rope", True)):
        config[WITHOUT_ROPE] = ["linear_attention"]


def llama4(config: Config, overrides: Overrides) -> None:
    if config.setdefault("attention_chunk_size", 8192) is None:  # Then all layers have full attention.
        del config[WITHOUT_ROPE]
    no_rope_layers(config, overrides)


def minimax_m3(config: Config, overrides: Overrides) -> None:
    # Its class saves a rotary_dim of 64 whatever the model does, and its code reads only partial_rotary_factor.
    if config["rotary_dim"] == 64:
        del config["rotary_dim"]
    elif not any(block.get("partial_rotary_factor") for block in (*_blocks(config), config)):
        config["partial_rotary_factor"] = 1


def modernbert(config: Config, overrides: Overrides) -> None:
    # Null, unlike a missing key, means that the sliding layers share the full layers' base.
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta") or 160_000


def molmo2(config: Config, overrides: Overrides) -> None:
    scaled, blocks = config.pop("rope_scaling_layers", None), _blocks(config)
    if isinstance(scaled, list) and blocks and len(scaled) != config.get("num_hidden_layers"):
        if (block := blocks[0] | blocks[-1]) != blocks[-1] | blocks[0]:
            raise ValueError("rope_parameters and rope_scaling disagree: remove one")
        unscaled = {"rope_theta": block.get("rope_theta")}
        config.update(rope_scaling=None, rope_parameters={"scaled": block if scaled else None, "unscaled": unscaled})


def muse(config: Config, overrides: Overrides) -> None:
    bases, kinds = config.get("layer_rope_theta"), config.get("layer_types")
    if isinstance(bases, list) and (kinds or all(bases)):
        del config[WITHOUT_ROPE]  # A base of 0 marks each such layer.
    elif isinstance(kinds, list):
        _mark_layers(config, lambda layer: (len(kinds) - 1 - layer) % 4)


def nemotron_nas(config: Config, overrides: Overrides) -> None:
    if config.get("position_embedding_type") in ("mistral_yarn", "rope_llama4"):
        config.update(position_embedding_type=None, rope_traditional=True)
    with contextlib.suppress(KeyError, TypeError, ZeroDivisionError):  # kv_heads only informs.
        groups = {block["attention"]["n_heads_in_group"] for block in config["block_configs"]} - {None}
        heads = [config["num_attention_heads"] // group for group in groups]
        config["num_key_value_heads"] = heads[0] if len(heads) == 1 else heads


def no_rope_layers(config: Config, overrides: Overrides) -> None:
    flags = config.pop("no_rope_layers", [])  # Despite the name, 1 marks a layer that rotates.
    intervals = [config.pop(key, None) for key in ("no_rope_layer_interval", "nope_layer_interval")]
    interval = whole("no_rope_layer_interval", intervals[0] or intervals[1] or 4)
    if not isinstance(flags, list):
        raise ValueError(f"no_rope_layers must be a list with 0 or 1 for each layer, got {flags!r}")
    _mark_layers(config, lambda layer: flags[layer] if layer < len(flags) else (layer + 1) % interval)


def nomic(config: Config, overrides: Overrides) -> None:
    factor, blocks = config.get("rotary_scaling_factor"), _blocks(config)
    if factor and all(block.get("factor") in (None, factor) for block in blocks):
        block = {"rope_type": "dynamic", "type": None, "factor": config.pop("rotary_scaling_factor")}
        config["rope_scaling"] = (blocks[-1] if blocks else {}) | block
        config.setdefault("max_trained_positions", 2048)


def olmo_hybrid(config: Config, overrides: Overrides) -> None:
    stated = [block["rope_theta"] for block in (*_blocks(config), config) if "rope_theta" in block]
    if stated and stated[0] is None:
        raise no_rope("rope_theta is null")


def phi3(config: Config, overrides: Overrides) -> None:
    for block in _blocks(config):
        # An early name of LongRoPE.
        block.update({key: "longrope" for key in ("rope_type", "type") if block.get(key) == "yarn"})


def phi3_small(config: Config, overrides: Overrides) -> None:
    scale = positive("rope_position_scale", config.pop("rope_position_scale", None) or 1)
    for block in _blocks(config):
        block["short_mscale"] = block.get("short_mscale") or 1.0
    if scale != 1 and not _blocks(config):
        config["rope_scaling"] = {"rope_type": "linear", "factor": 1 / scale}


def qwen(config: Config, overrides: Overrides) -> None:
    if flag("use_dynamic_ntk", config.pop("use_dynamic_ntk")) and "scaling" not in overrides:
        if any(rope_type(without_nulls(block)) != "default" for block in _blocks(config)):
            raise ValueError("use_dynamic_ntk is on beside another scaling: pass scaling=")
        config["max_position_embeddings"] = whole("seq_length, which use_dynamic_ntk needs,", config.get("seq_length"))
        config["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0, "doubling": True}


def smollm3(config: Config, overrides: Overrides) -> None:
    if config.get("use_sliding_window") and config.get("sliding_window"):  # It goes to the layers without RoPE.
        config[WITHOUT_ROPE] = ["sliding_attention"]
    no_rope_layers(config, overrides)


def step(config: Config, overrides: Overrides) -> None:
    if scaled := names("yarn_only_types", config.pop("yarn_only_types", [])):
        config[SCALED_TYPES] = set(scaled)
    if isinstance(flags := config.get("use_rope_layers"), list):
        _mark_layers(config, lambda layer: layer >= len(flags) or flags[layer])
        del config["use_rope_layers"]
    if isinstance(other := config.get("attention_other_setting"), dict):
        shape = {key: value for key, value in with_usual_names(other).items() if key in SHAPE_KEYS}
        layers = [i for i, kind in enumerate(stated_layer_types(config)) if kind == other.get("attention_type")]
        config.setdefault("per_layer_config", dict.fromkeys(map(str, layers), shape) or None)


def zamba2(config: Config, overrides: Overrides) -> None:
    # Attention reads the hidden state joined to the embedding.
    hidden, heads = (whole(key, config.get(key)) for key in ("hidden_size", "num_attention_heads"))
    config["head_dim"] = 2 * hidden // heads
    if config.get("use_long_context"):
        config["max_position_embeddings"] = 16384
