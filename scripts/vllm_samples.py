"""Configs for compare_vllm_models.py, of models whose config class is elsewhere or has no usable defaults."""

from known_models import FULL, SLIDING

# Keys that vLLM's model files expect of any config.
COMMON = {
    **{"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 4},
    **{"intermediate_size": 64, "vocab_size": 64, "max_position_embeddings": 4096, "rope_theta": 12_345.0},
    **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False},
}
_BOTH = {"layer_types": [FULL, SLIDING] * 2, "sliding_window": 8}
_LATENT = {"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64, "kv_lora_rank": 128, "q_lora_rank": None}
_LING = {"head_dim": 128, "partial_rotary_factor": 0.5, "use_bias": False, "use_qkv_bias": False}
_LING |= {"first_k_dense_replace": 4, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
_MIMO = {"head_dim": 192, "partial_rotary_factor": 0.334, "hybrid_layer_pattern": [0, 1] * 2, **_BOTH}
_MIMO |= {"swa_rope_theta": 777.0, "swa_head_dim": 96, "swa_num_attention_heads": 8, "swa_num_key_value_heads": 8}
_MIMO |= {"sliding_window_size": 8, "layernorm_epsilon": 1e-6, "moe_layer_freq": [0] * 4}
_STEP = {"rope_theta": [5e6, 1e4] * 2, "partial_rotary_factors": [0.5, 1.0] * 2, "head_dim": 128, **_BOTH}
_STEP |= {"yarn_only_types": [FULL], "num_attention_groups": 4, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
_ALICE = {"kda_allow_negative_eigenvalues": False, "num_experts": 2, "router_score_function": "sigmoid"}
_V4 = {"head_dim": 512, "qk_rope_head_dim": 64, "compress_rope_theta": 777.0, "compress_ratios": [0] * 4}
_V4 |= {"layer_types": [SLIDING] * 4, "hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 1, "sliding_window": 8}
_V4 |= {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
_BLOCK = {"attention": {"no_op": False, "n_heads_in_group": 2}, "ffn": {"no_op": True}}

# Architecture: model_type and keys.
SAMPLES = {
    "AliceAIForCausalLM": (
        "alice_ai",
        {"head_dim": 128, "partial_rotary_factor": 0.25, "layer_types": [FULL] * 4} | _ALICE,
    ),
    "BailingMoeV2ForCausalLM": ("bailing_moe", _LING | {"embedding_dropout": 0.0}),
    "BailingMoeV2_5ForCausalLM": (
        "bailing_hybrid",
        _LING | _LATENT | {"layer_group_size": 2, "layer_types": ["linear_attention", FULL] * 2},
    ),
    "BailingMoeV3ForCausalLM": ("bailing_hybrid", _LING | _LATENT | {"layer_group_size": 1}),
    "ChatGLMModel": ("chatglm", {"rope_ratio": 500, "original_rope": True, "rope_theta": None, "kv_channels": 64}),
    "CohereDSparkModel": ("cohere_dspark", {"head_dim": 64, "rope_style": "interleave"}),
    "K3DSparkModel": ("k3_dspark", _LATENT),
    "DeciLMForCausalLM": ("nemotron-nas", {"block_configs": [_BLOCK] * 4, "position_embedding_type": "mistral_yarn"}),
    "DeepseekForCausalLM": ("deepseek", {"n_routed_experts": 2, "first_k_dense_replace": 4}),
    "DeepseekV41ForCausalLM": ("deepseek_v41", _V4),
    "DomynEdgeForCausalLM": (
        "domyn_edge",
        {"position_layers": ["rope", "nope"] * 2, "head_dim": 64, "window_sizes": [[8, 0]] * 4},
    ),
    "GteNewModel": (
        "new",
        {"position_embedding_type": "rope", "hidden_act": "gelu", "type_vocab_size": 1, "layer_norm_eps": 1e-6},
    ),
    "InternLM2ForCausalLM": ("internlm2", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "IQuestLoopCoderForCausalLM": ("iquestloopcoder", {"head_dim": 64}),
    "K2HorizonForCausalLM": (
        "k2_horizon",
        {
            "head_dim": 64,
            "rope_head_dim": 64,
            "num_experts": 0,
            "query_key_norm": False,
            "layernorm_num_groups": 1,
            "mova_num_experts": 0,
            "attention_gate_func": "silu",
        },
    ),
    "MiMoForCausalLM": ("mimo", {}),
    "MiMoV2FlashForCausalLM": ("mimo_v2_flash", _MIMO),
    "MiMoV2ForCausalLM": ("mimo_v2", _MIMO),
    "MiniCPMForCausalLM": ("minicpm", {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 1}),
    "MolmoForCausalLM": (
        "molmo",
        {"embedding_size": 64, "qkv_bias": False, "attention_layer_norm": False, "norm_after": False},
    ),
    "OrionForCausalLM": ("orion", {}),
    "PanguEmbeddedForCausalLM": ("PanguEmbedded", {}),
    "PanguProMoEV2ForCausalLM": ("PanguProMoEV2", {"qk_rope_dim": 32, "qk_nope_dim": 64, "param_sink_number": 1}),
    "PanguUltraMoEForCausalLM": ("pangu_ultra_moe", _LATENT),
    "Plamo3ForCausalLM": (
        "plamo3",
        _BOTH | {"head_dim": 64, "rope_local_theta": 777.0, "interleaved_sliding_window": [None, 8] * 2},
    ),
    "Rnj1ForCausalLM": ("rnj1", {"head_dim": 64, "layer_types": [FULL] * 4, "query_pre_attn_scalar": 64}),
    "SolarForCausalLM": ("solar", {}),
    "Step3p5ForCausalLM": ("step3p5", _STEP),
    "Step3TextForCausalLM": ("step3_text", {"head_dim": 128}),
    "Step5ForCausalLM": ("step5", _STEP),
}

_WHOLE = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [16, 24, 24]}}
_HALF = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}
# What the language model's defaults lack of a published config.
TEXT_KEYS = {
    "bailing_moe_v3_vl": {"no_kda_lora": True},
    "glm4v": _HALF,
    "glm4v_moe": _HALF | {"head_dim": 128, "use_qk_norm": False},
    "glm_ocr": _WHOLE | {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["attention"] * 32},
    "lfm2_moe": {"layer_types": [FULL] * 32},
    "ming_v3_asr": {"no_kda_lora": True},
    "minimax_m2": {"rotary_dim": 64, "rope_parameters": {"rope_theta": 5e6}},
    "olmo_hybrid": {"layer_types": [FULL] * 31 + ["linear_attention"]},
    "qwen3_omni_moe_thinker": {"head_dim": 128},
}
# vLLM reorders their weights as it loads them, and so has the other pairing.
REORDERED = {"llama4": "half", "llama4_text": "half", "muse_spark": "interleaved"}

# Types that vLLM serves and whose language model has no RoPE, and configs that only describe a part or hold any other.
LEFT_OUT = {
    *("bert", "blip-2", "bloom", "canary", "clip", "cohere_asr", "glm5_next", "gpt-sw3", "gpt2", "gpt_bigcode"),
    *("inkling2", "inkling2_loop", "inkling2_model", "inkling_mm_model", "inkling_text", "kimi_k3", "kimi_k31"),
    *("kimi_linear", "mamba2", "nemo_speechlm", "nemotron_h", "nemotron_h_omni", "opt", "roberta", "siglip", "siglip2"),
    *("whisper", "xlm-roberta", "muse_spark_audio", "muse_spark_vision", "eagle", "ovis", "speculators", "ultravox"),
}
