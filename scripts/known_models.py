"""What probing transformers cannot show, as rows for model_types.jsonl. `ModelType` explains the fields.

The rows come from the code that models ship with their weights, and from vLLM 0.36's model files, with which
compare_vllm_models.py compares them. src/ropekit/config/_families.py reads the keys that data cannot describe.
"""

from typing import Any

from ropekit.config._model import WITHOUT_ROPE
from ropekit.config._table import ALL_LAYERS

Row = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


def row(pairing: str, base: float | None = 10_000, **defaults: Any) -> Row:
    """`base` is that of a config that states none. With None, such a config is refused."""
    layers = {} if base == 10_000 else {"layers": {ALL_LAYERS: {"fallback": {"rope_theta": base}}}}
    return {"pairing": pairing} | ({"defaults": defaults} if defaults else {}) | layers


def heads(hidden_size: int, q: int, k: int, head_dim: int | None = None) -> Row:
    sizes = {"hidden_size": hidden_size, "num_attention_heads": q, "num_key_value_heads": k}
    return sizes | ({"head_dim": head_dim} if head_dim else {})


def holds(text: str, fixed: bool = True) -> Row:
    return {"text": text} | ({"text_is_fixed": True} if fixed else {})


def with_sections(sections: list[int], base: float) -> Row:
    return {"fallback": {"rope_theta": base, "mrope_section": sections}}


_LATENT = {"softmax": True}
_NO_BASE = {"fallback": {"rope_theta": None}}
_LING_3 = row("interleaved", 6e5, **heads(1024, 16, 4, 128), qk_rope_head_dim=64) | _LATENT
_LING_3 |= {"inert": ["partial_rotary_factor"]}
_HY_FLASH = row("interleaved", **heads(2816, 32, 32), qk_rope_head_dim=64)
_HY_FLASH["aliases"] = dict.fromkeys(("sparse", "sparse_attention", "deepseek_sparse_attention"), "indexed_attention")
_HY_LAYERS = ("indexed_attention", SLIDING)
_MOSTLY_NOPE = row("interleaved", None, qk_rope_head_dim=64) | _LATENT | {"needs": {"mla_use_nope": False}}
_DRAFT = row("half", is_neox_style=True)

# Model types that transformers lacks.
MODEL_TYPES: dict[str, Row] = {
    "baichuan": row("half"),
    "bailing_moe": row("half", None),
    "bailing_moe_v3_vl_text": _LING_3
    | {"layout": "spatial_first_from_time", "layers": {ALL_LAYERS: with_sections([12, 10, 10], 6e5)}},
    "chatglm": row("interleaved") | {"layers": {ALL_LAYERS: {"fallback": {"partial_rotary_factor": 0.5}}}},
    "cohere_dspark": row("interleaved", None, rope_style="interleave"),
    "deepseek": row("half"),
    "glm5_next_text": _MOSTLY_NOPE,
    "hy_v4_flash": _HY_FLASH | {"layers": {name: {} for name in _HY_LAYERS}},
    "hy_v4_flash_vl_text": _HY_FLASH
    | {"layout": "interleaved", "layers": dict.fromkeys(_HY_LAYERS, with_sections([12, 10, 10], 10_000))},
    "inkling2_dspark": row("half", None),
    "internlm2": row("half"),
    "iquestloopcoder": row("half", None),
    "isaac": row("half", None)
    | {"asks": {"axes": "Isaac's position axes are in its code: pass axes=, or axes=None for text alone"}},
    "k2_horizon": row("half", None),
    "k3_dspark": row("interleaved", 5e4, qk_rope_head_dim=64) | _LATENT,
    "kimi_k2": row("interleaved", qk_rope_head_dim=64) | _LATENT,
    "kimi_linear": _MOSTLY_NOPE,
    "llada": row("half", rope=True)
    | {"needs": {"rope": True}, "copies": {"max_position_embeddings": "max_sequence_length"}},
    "mimo": row("half"),
    "mimo_v2": row("half")
    | {
        "copies": {"swa_rope_theta": "rope_theta"},
        "layers": {
            FULL: {"fallback": {"rope_theta": 1e6}, "scaled": False},
            SLIDING: {"fallback": {"rope_theta": None}, "theta_key": "swa_rope_theta", "scaled": False},
        },
    },
    "minicpm": row("half"),
    "minicpmo": row("half") | holds("minicpm", fixed=False),
    "minicpmv": row("half") | holds("minicpm", fixed=False),
    "ming_v3_asr_text": _LING_3,
    "molmo": row("half", None),
    "moondream3_text": row("half", 1.5e6, rotary_dim=32),
    "muse_spark_dspark": row("interleaved", 5e5, **heads(5120, 40, 8, 128), use_rope=True, draft_position_mode="rope")
    | {"needs": {"use_rope": True, "draft_position_mode": "rope"}, "inert": ["every_n_layers_nope"]},
    "nemotron-nas": row("half"),
    "nemotron_labs_diffusion": row("half", 1e6, **heads(3072, 32, 8, 128)),
    "new": row("half", position_embedding_type="rope") | {"needs": {"position_embedding_type": "rope"}},  # GTE
    "openelm": row("half")
    | {
        "copies": {
            "rope_theta": "rope_freq_constant",
            "max_position_embeddings": "max_context_length",
            "num_attention_heads": "num_query_heads",
        },
    },
    "orion": row("half"),
    "pangu_ultra_moe": row("interleaved", None, qk_rope_head_dim=64),
    "phi3_v": row("half", original_max_position_embeddings=4096),
    "phi3small": row("half", 1e6),
    "plamo3": row("half")
    | {"layers": {FULL: _NO_BASE, SLIDING: _NO_BASE | {"theta_key": "rope_local_theta", "scaled": False}}},
    "qwen": row("half", head_dim=128, use_dynamic_ntk=True),
    "ricursive": row("half", **heads(5120, 80, 8, 128), **{WITHOUT_ROPE: [FULL]}),
    "rnj1": row("half", None),
    "solar": row("half"),
    "step3_text": row("half", 5e5, **heads(7168, 64, 1, 256))
    | {"copies": {"max_position_embeddings": "max_position_embedding"}},
    "step5": row("half", **heads(5120, 40, 8))
    | {"layers": {key: {"fallback": {"rope_theta": 500000.0}} for key in (FULL, SLIDING)}},
    "xlm-roberta": row("half", None) | {"needs": {"position_embedding_type": "rotary"}},  # Jina's
    # These hold a language model.
    "alpamayo2_edge": holds("cosmos3_edge"),
    "alpamayo2_super": holds("qwen3_vl"),
    "bagel": holds("qwen2"),
    "bailing_moe_v3_vl": holds("bailing_moe_v3_vl_text"),
    "colqwen3": holds("qwen3_vl_text"),
    "deepseek_v41": holds("deepseek_v41_text"),
    "deepseek_vl_v2": holds("deepseek_v2"),
    "funaudiochat": holds("qwen2", fixed=False),
    "hy_v4_flash_vl": holds("hy_v4_flash_vl_text"),
    "kimi_k3": holds("kimi_linear"),
    "kimi_k31": holds("kimi_linear"),
    "kimi_vl": holds("deepseek_v3"),
    "lfm3_audio": holds("lfm3"),
    "lfm3_omni": holds("lfm3"),
    "ming_v3_asr": holds("ming_v3_asr_text"),
    "moss_audio": holds("qwen3"),
    "openvla": holds("llama"),
    "ops_colqwen3": holds("qwen3_vl_text"),
    "qwen3_vl_nemotron_embed": holds("qwen3_vl_text"),
    "step3_vl": holds("step3_text"),
    "step5_vl": holds("step5"),
    "ultravox": holds("llama", fixed=False),
    "unlimited-ocr": holds("deepseek_v2"),
}
# Types whose row is that of another.
COPIES = {"deepseek_v41_text": "deepseek_v4"}

# Other names of a type. An architecture's counts only for a config whose model_type is unknown.
OTHER_NAMES = {
    "dots_ocr": "qwen2",
    "ernie4_5_moe_vl": "ernie4_5_vl_moe_text",
    "exaone4_5_text": "exaone4",
    "llama_bidirec": "llama",
    "minimax_m3_mtp": "minimax_m3_vl_text",
    "phi4mm": "phi4_multimodal",
    "stablelm_epoch": "stablelm",
    "DeepseekV3BidirectionalModel": "deepseek_v3",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "IQuestLoopCoderForCausalLM": "iquestloopcoder",
    "K2HorizonForCausalLM": "k2_horizon",
    "Lfm2BidirectionalModel": "lfm2",
    "LlamaBidirectionalForSequenceClassification": "llama",
    "LlamaBidirectionalModel": "llama",
    "LongcatFlashForCausalLM": "longcat_flash",
    "LongcatFlashNgramForCausalLM": "longcat_flash",
    "MiMoV2ForCausalLM": "mimo_v2",
    "MiMoV2OmniForCausalLM": "mimo_v2",
    "MoonshotKimiaForCausalLM": "qwen2",
    "PanguUltraMoEForCausalLM": "pangu_ultra_moe",
    "Phi4ForCausalLMV": "phi3",
    "Plamo3ForCausalLM": "plamo3",
    "Rnj1ForCausalLM": "rnj1",
    "SolarForCausalLM": "solar",
    "VoyageQwen3BidirectionalEmbedModel": "qwen3",
}

# These amend the row of whatever model_type the config has.
ARCHITECTURES: dict[str, Row] = {
    "AliceAIForCausalLM": row("half", None),
    "BailingMoeV2_5ForCausalLM": row("interleaved", qk_rope_head_dim=64, rope_theta=None)
    | {
        "softmax": False,
        "inert": ["partial_rotary_factor"],
        "layers": {
            FULL: _NO_BASE,
            "linear_attention": _NO_BASE
            | {"pairing": "half", "shape": {"qk_rope_head_dim": None, "num_key_value_heads": None}},
        },
    },
    "DFlash2BeamDraftModel": row("half", None),
    "DomynEdgeForCausalLM": row("half", None) | {"inert": ["position_layers"]},
    "PanguEmbeddedForCausalLM": row("half", None),
    # Draft models take the pairing of their target, and state it.
    "DFlash2RicursiveDraftModel": _DRAFT | {"inert": ["no_rope_layers"]},
    **dict.fromkeys(("DFlashDraftModel", "DFlash2DraftModel", "DSpineDraftModel", "LiLiCorrDraftModel"), _DRAFT),
    **dict.fromkeys(("Qwen3DSparkModel", "Qwen3OmniDSparkModel", "Qwen3XPressModel", "DFlashQwen3XPressModel"), _DRAFT),
    **dict.fromkeys(("MuseGlimmerAssistantModel", "DFlashMuseGlimmerAssistantModel"), _DRAFT),
}

# Additions to the rows that probing gives. A key that has its default is never refused.
ADDITIONS: dict[str, Row] = {
    # Their share is that of a head whose size is not head_dim.
    **{name: {"inert": ["partial_rotary_factor"]} for name in ("bailing_hybrid", "dots3_note_text", "mistral4")},
    "cohere2": {"defaults": {"rope_style": "interleave"}},
    "cohere2_moe": {"defaults": {"rope_style": "interleave"}},
    "deepseek_v4": {
        "aliases": {SLIDING: "main"}
        | dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "compress")
    },
    "ernie4_5_vl_moe_text": {"defaults": {"rope_3d": True, "freq_allocation": 20}},
    "esm": {"needs": {"position_embedding_type": "rotary"}},
    "falcon": {"defaults": {"alibi": False}, "needs": {"alibi": False}},
    "granitemoehybrid": {"needs": {"position_embedding_type": "rope"}},
    "hunyuan_vl_text": {
        "asks": {
            "axes": "HunyuanVL gives the two values of a pair different position axes, which a Rope cannot do: "
            "use ropekit.rotate with the model's tables, or pass axes=None for text alone"
        },
        "defaults": {"position_embedding_xdrope": True},
    },
    "mistral_large4_text": {
        "asks": {
            "inv_freq": "this model's frequencies are learned, so its config does not hold them: pass inv_freq, "
            "the unscaled frequencies times exp(alpha) of the checkpoint's rotary embedding"
        }
    },
    # Left over from BERT: it says "absolute".
    **{key: {"inert": ["position_embedding_type"]} for key in ("modernbert", "modernbert-decoder")},
    "nomic_bert": {"defaults": {"rotary_emb_interleaved": False}, "inert": ["max_trained_positions"]},
    "paddleocr_vl_text": {"defaults": {"use_3d_rope": True}},
    "zamba2": {"needs": {"use_mem_rope": True}, "inert": ["kv_channels"]},
    # The model withholds the tables, which probing one attention layer cannot show.
    **{key: {"defaults": {WITHOUT_ROPE: [FULL]}} for key in ("lara_mini", "muse_glimmer_text", "muse_spark_text")},
    "kolibri1_1": {"defaults": {WITHOUT_ROPE: ["indexed_attention"]}},  # That layer cannot run alone.
}

# Each function of _families.py, and the types or architectures whose keys it reads.
FAMILIES = {
    "baichuan": ["baichuan"],
    "chatglm": ["chatglm"],
    "cohere2_moe": ["cohere2_moe"],
    "dbrx": ["dbrx"],
    "deepseek_v4": ["deepseek_v4", "deepseek_v41_text"],
    "dots3": ["dots3_note_text"],
    "exaone4": ["exaone4", "exaone_moe", "kolibri1"],
    "falcon": ["falcon"],
    "flint": ["flint"],
    "k2_horizon": ["k2_horizon"],
    "laguna": ["laguna"],
    "lfm3": ["lfm3"],
    "ling_2": ["BailingMoeV2_5ForCausalLM"],
    "llama4": ["llama4_text"],
    "minimax_m3": ["minimax_m3_vl_text"],
    "modernbert": ["modernbert", "modernbert-decoder"],
    "molmo2": ["molmo2_text"],
    "muse": ["muse_glimmer_text", "muse_spark_text"],
    "nemotron_nas": ["nemotron-nas"],
    "no_rope_layers": ["mistral_large4_text"],
    "nomic": ["nomic_bert"],
    "olmo_hybrid": ["olmo_hybrid"],
    "phi3": ["phi3", "phi4_multimodal"],
    "phi3_small": ["phi3small"],
    "qwen": ["qwen"],
    "smollm3": ["smollm3"],
    "step": ["step3p5", "step5"],
    "zamba2": ["zamba2"],
}

# (model type, layer type): fields of its rule.
CORRECTIONS: dict[tuple[str, str], Row] = {
    # The published config has one flat block.
    ("beam", SLIDING): {"theta_key": "rope_theta", "scaled": True},
    # As a fallback, the share gives way to a stated qk_rope_head_dim.
    ("deepseek_v4", "compress"): {"fallback": {"partial_rotary_factor": 0.125}, "block": {"rope_theta": 160_000}},
    ("deepseek_v4", "main"): {"fallback": {"partial_rotary_factor": 0.125}, "block": {}},
    # The class consumes rope_theta for the full layers first, but the model has one base.
    ("olmo3", SLIDING): {"theta_key": "rope_theta"},
    # The published config's keys. The default share is in the modeling file.
    ("mimo_v2_flash", FULL): {
        "theta_key": "rope_theta",
        "fallback": {"rope_theta": 5e6, "partial_rotary_factor": 0.334},
    },
    ("mimo_v2_flash", SLIDING): {"theta_key": "swa_rope_theta", "fallback": {"partial_rotary_factor": 0.334}},
}
