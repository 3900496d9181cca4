"""Every text architecture with RoPE in the installed transformers, as a tiny random model."""

import copy
import dataclasses
import importlib.util
import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_MAPPING

# A config takes those of these that it has.
SMALL = {
    "vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64,
    "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "n_embd": 128, "n_layer": 2, "n_head": 4, "rotary_dim": 16,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "shared_intermediate_size": 16,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4,
    "num_experts_per_tok": 2, "moe_k": 2, "moe_topk": 2, "n_group": 1, "topk_group": 1,
    "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16,
    "index_n_heads": 2, "index_head_dim": 32, "index_topk": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8,
    "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 64,
    "num_kv_shared_layers": 0, "num_layers": 1, "ffn_dim": 32, "ffn_hidden_size": 32, "expert_ffn_hidden_size": 16,
    "n_shared_experts": 1, "top_k_experts": 2, "ngram_vocab_size_base": 64,
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}  # fmt: skip


def sections(*sizes, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes), **more}}


BOTH = ["sliding_attention", "full_attention"]
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 63}, "vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    "cohere_compass_text": {"layer_types": BOTH,
                            "rope_parameters": {key: {"rope_theta": 5e4, "mrope_section": [6, 6, 4]} for key in BOTH}},
    "dbrx": {"d_model": 128, "n_heads": 4, "n_layers": 2, "ffn_config": {"ffn_hidden_size": 32},
             "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 2, "shared_experts_intermediate_size": 16},
    "phi4_multimodal": {"vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
                        "audio_config": {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1,
                                         "ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16,
                                         "nemo_conv_channels": 16}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16], **sections(6, 6, 4)},
    "esm": {"position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 256},
    "glm4v_moe_text": sections(2, 3, 3, partial_rotary_factor=0.5),
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mistral4": {"head_dim": 48},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p5": {"layer_types": BOTH, "sliding_window": 8},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "zamba2": {"use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip
SPECIAL |= dict.fromkeys(
    ["cosmos3_edge_text", "glm4v_text", "glm_image_text", "glm_ocr_text", "hunyuan_vl_text", "hy_v4_vl_text",
     "paddleocr_vl_text", "qwen2_5_omni_talker", "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_vl_text"],
    sections(6, 5, 5),
)  # fmt: skip
SPECIAL["qwen2_5_omni_talker"] = sections(6, 5, 5) | {"embedding_size": 128}
# These need audio, images or another model's states, or cannot be built without their parent.
NOT_TEXT = {
    "EvollaModel", "blt", "blt_local_decoder", "blt_local_encoder", "csm", "deepseek_ocr2_encoder", "dia_decoder",
    "evolla", "gradium_phonon_tts", "idefics", "kyutai_speech_to_text", "moonshine", "moonshine_streaming",
    "nemotron3_5_transcribe_word_timestamp", "ovis2_5_vision", "pocket_tts", "qwen3_omni_moe_talker_code_predictor",
    "qwen3_omni_moe_talker_text", "t5_gemma_module", "t5gemma2_decoder", "voxtral_realtime_encoder",
    "voxtral_realtime_text",
}  # fmt: skip


def fields_of(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def text_model_types():
    rope_keys = {"rope_parameters", "rotary_dim", "rotary_value", "rope_theta"}
    fields = {name: fields_of(cls) for name, cls in CONFIG_MAPPING.items() if name not in NOT_TEXT}
    return sorted(name for name, keys in fields.items() if "vocab_size" in keys and keys & rope_keys)


def small_keys(cls):
    known = fields_of(cls) | set(cls.attribute_map) | {"head_dim"}
    keys = {key: SMALL[key] for key in known & SMALL.keys() if not isinstance(getattr(cls, key, None), property)}
    if "kv_lora_rank" in keys and "num_key_value_heads" in keys:
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    return keys


def tiny_config(model_type, **overrides):
    cls = CONFIG_MAPPING[model_type]
    keys = small_keys(cls)
    if "layer_types" in fields_of(cls) and model_type not in SPECIAL:
        kinds = list(dict.fromkeys(cls().layer_types or ()))
        if len(kinds) > 1:
            keys |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    return cls(**copy.deepcopy(keys | SPECIAL.get(model_type, {}) | overrides))


def model_class(config):
    name = type(config).__module__.replace("configuration_", "modeling_")
    if not importlib.util.find_spec(name):  # a config for another type's code
        return MODEL_MAPPING[type(config)]
    module = importlib.import_module(name)
    classes = [cls for cls in vars(module).values() if inspect.isclass(cls)]
    classes = [
        cls for cls in classes if issubclass(cls, transformers.PreTrainedModel) and "PreTrained" not in cls.__name__
    ]
    stem = type(config).__name__.removesuffix("Config")  # Older releases give some parts their parent's config_class.
    return min(
        [cls for cls in classes if cls.config_class is type(config)]
        or [cls for cls in classes if cls.__name__.removesuffix("Model") == stem],
        key=lambda cls: (not cls.__name__.endswith("Model"), len(cls.__name__)),
    )


def tiny_model(model_type, cls=None, **overrides):
    """In float32. Weights are large enough for positions to matter, and no norm's weight is all ones or zeros."""
    config = tiny_config(model_type, **overrides)
    cls = cls or model_class(config)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in cls(copy.deepcopy(config)).parameters())
    assert size < 12e6, f"{size} parameters"
    model = cls(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            elif "norm" in name:
                parameter.add_(torch.rand_like(parameter) - 0.5)
    return model
