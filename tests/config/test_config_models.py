"""Whole configs, written in the manner of published ones, against frequencies that are worked out here."""

import json
import math

import pytest

from ropekit import Rope
from ropekit.config import layer_types, read_config

pytestmark = pytest.mark.filterwarnings("error")

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BOTH = {"layer_types": [FULL, SLIDING] * 2}
HALVED = {"rope_type": "linear", "factor": 2}
YARN = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 256}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 512}
LING = {"head_dim": 32, "qk_rope_head_dim": 16, "partial_rotary_factor": 0.25, "rope_interleave": True}


def model(name, architecture=None, **keys):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 99}
    return {"model_type": name, "architectures": [architecture or "Any"], "rope_theta": 900, **sizes} | keys


def plain(width, base=900, divisor=1):
    return [base ** (-i / width) / divisor for i in range(0, width, 2)]


def blended(width, share):
    """`share(pair, frequency)` of each frequency is divided by 8."""
    return [f * (1 - 7 / 8 * min(max(share(pair, f), 0), 1)) for pair, f in enumerate(plain(width))]


def yarn(width):
    start, end = (width / 2 * math.log(256 / (circles * math.tau), 900) for circles in (32, 1))
    return blended(width, lambda pair, f: (pair - math.floor(start)) / (math.ceil(end) - math.floor(start)))


def layer(inv_freq, head_dim=16, pairing="half", heads=(8, 2), **more):
    return {"inv_freq": inv_freq, "head_dim": head_dim, "pairing": pairing, "heads": heads} | more


MODELS = {
    "Llama 3": (
        model("llama", rope_scaling=LLAMA3 | {"rope_type": "llama3"}),
        {None: layer(blended(16, lambda pair, f: (4 - 512 * f / math.tau) / 3))},
    ),
    "YaRN without its factor on cos and sin": (
        model("qwen3", head_dim=16, rope_scaling=YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(8))}),
        {None: layer(yarn(16))},
    ),
    "DeepSeek V3": (
        model("deepseek_v3", qk_rope_head_dim=16, rope_scaling=YARN | {"mscale": 1, "mscale_all_dim": 1}),
        {None: layer(yarn(16), 16, "interleaved", (8, 1), softmax_factor=(1 + 0.1 * math.log(8)) ** 2)},
    ),
    "DeepSeek V4.1": (
        {
            "model_type": "deepseek_v41",
            "text_config": model(None, head_dim=32, qk_rope_head_dim=16, rope_theta=50, compress_rope_theta=900)
            | {"rope_scaling": YARN},
        },
        {
            "compress": layer(yarn(16), 32, "interleaved", rotary_start=16),
            "main": layer(plain(16, 50), 32, "interleaved", rotary_start=16),
        },
    ),
    "DeepSeek-VL2": (
        {"model_type": "deepseek_vl_v2", "global_view_pos": "head", "language_config": model(None, use_mla=False)},
        {None: layer(plain(16))},
    ),
    "PaddleOCR-VL": (
        model("paddleocr_vl", head_dim=16, use_3d_rope=True, rope_is_neox_style=True)
        | {"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}},
        {None: layer(plain(16), axes=(0, 0, 1, 1, 1, 2, 2, 2))},
    ),
    "Ling 2.6": (
        model("bailing_hybrid", "BailingMoeV2_5ForCausalLM", **LING),
        {FULL: layer(plain(16), 16, "interleaved", (8, 1)), LINEAR: layer(plain(8), 32, "half", (8, 8))},
    ),
    "Ling 2.6 without linear_rope": (
        model("bailing_hybrid", "BailingMoeV2_5ForCausalLM", **LING, linear_rope=False),
        {None: layer(plain(16), 16, "interleaved", (8, 1))},
    ),
    "Ling VL": (
        {"model_type": "bailing_moe_v3_vl", "mrope_section": [2, 3, 3], "text_config": model("bailing_hybrid", **LING)},
        {None: layer(plain(16), 16, "interleaved", (8, 1), axes=(1, 2, 1, 2, 1, 2, 0, 0))},
    ),
    "LFM3": (
        model("lfm3", head_dim=16, **BOTH)
        | {"rope_parameters": {FULL: {"rope_theta": 900, "partial_rotary_factor": 0.25}, SLIDING: {"rope_theta": 50}}},
        {FULL: layer(plain(16)[:2] + [0] * 6), SLIDING: layer(plain(16, 50))},
    ),
    "Laguna, flat": (
        model("laguna", head_dim=16, **BOTH, partial_rotary_factor=0.5, rope_scaling=HALVED)
        | {"swa_rope_parameters": {"rope_theta": 50}},
        {FULL: layer(plain(8, divisor=2)), SLIDING: layer(plain(8, 50))},
    ),
    "Laguna, with copies beside its blocks": (
        model("laguna", head_dim=16, **BOTH, partial_rotary_factor=0.5, num_attention_heads_per_layer=[8, 12] * 2)
        | {
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 900, "partial_rotary_factor": 0.5, "attention_factor": 1},
                SLIDING: {"rope_theta": 50, "partial_rotary_factor": 1},
                "original_max_position_embeddings": 256,
            }
        },
        {FULL: layer(yarn(8)), SLIDING: layer(plain(16, 50), heads=(12, 2))},
    ),
    "MiMo V2": (
        model("mimo_v2", head_dim=16, partial_rotary_factor=0.5, swa_head_dim=32, swa_num_key_value_heads=4),
        {FULL: layer(plain(8)), SLIDING: layer(plain(16), 32, heads=(8, 4))},
    ),
    "PLaMo 3": (
        model("plamo3", rope_local_theta=50, rope_scaling=HALVED),
        {FULL: layer(plain(16, divisor=2)), SLIDING: layer(plain(16, 50))},
    ),
    "Step 3.5": (
        model("step3p5", head_dim=16, **BOTH, rope_theta=[900, 50] * 2, rope_scaling=HALVED, use_rope_layers=[])
        | {"yarn_only_types": [SLIDING], "attention_other_setting": {"attention_type": SLIDING, "n_heads": 12}},
        {FULL: layer(plain(16)), SLIDING: layer(plain(16, 50, 2), heads=(12, 2))},
    ),
    "Step 5": (
        model("step5", **BOTH, rope_scaling=HALVED, partial_rotary_factors=[0.5, 1] * 2, swa_num_attention_heads=12)
        | {"head_dim": 16},
        {FULL: layer(plain(8, divisor=2)), SLIDING: layer(plain(16, divisor=2), heads=(12, 2))},
    ),
    "Nemotron-NAS": (
        model("nemotron-nas", position_embedding_type="rope_llama4")
        | {"block_configs": [{"attention": {"n_heads_in_group": size}} for size in (2, None)]},
        {None: layer(plain(16), 16, "interleaved", (8, 4))},
    ),
    "a draft model": (
        model("llama", "DFlash2DraftModel", is_neox_style=False),
        {None: layer(plain(16), 16, "interleaved")},
    ),
    "a draft model in the speculators format": (
        {"model_type": "speculators", "transformer_layer_config": model("llama")},
        {None: layer(plain(16))},
    ),
    "an architecture without model_type": (
        model(None, "LongcatFlashForCausalLM", qk_rope_head_dim=16),
        {None: layer(plain(16), 16, "interleaved", (8, 1))},
    ),
    "Jina's XLM-R": (
        model("xlm-roberta", position_embedding_type="rotary", rope_theta=None, rotary_emb_base=50),
        {None: layer(plain(16, 50))},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_models_folder(name, tmp_path):
    config, layers = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert list(layer_types(tmp_path) or [None]) == list(layers)
    for layer_type, stated in layers.items():
        settings = read_config(tmp_path, layer_type=layer_type)
        rope = Rope(**settings.arguments)
        expected = {"rotary_start": 0, "axes": None, "attention_factor": 1, "softmax_factor": 1} | stated
        assert (settings.heads, settings.kv_heads) == expected.pop("heads")
        assert rope.inv_freq.tolist() == pytest.approx(expected.pop("inv_freq"), rel=1e-12)
        assert rope.axes == expected.pop("axes")
        assert {key: getattr(rope, key) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("config", "still"),
    [
        (model("bailing_hybrid", "BailingMoeV3ForCausalLM", **LING, layer_types=[LINEAR, FULL]), LINEAR),
        (model("flint", **BOTH, no_rope_layer_indices=[1, 3]), SLIDING),
        (model("ricursive", **BOTH), FULL),
        (model("step5", **BOTH, use_rope_layers=[False, True] * 2), FULL),
    ],
)
def test_the_layer_type_that_does_not_rotate(config, still):
    (other,) = set(config["layer_types"]) - {still}
    assert read_config(config, layer_type=other).arguments == read_config(config).arguments
    with pytest.raises(ValueError, match=f"its {still} layers do not rotate"):
        read_config(config, layer_type=still)


def test_a_layer_type_leads_to_the_block_that_has_another_name():
    config = model("deepseek_v4", compress_rope_theta=50)
    names = (SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    assert [Rope.from_config(config, layer_type=name).base for name in names] == [900, 50, 50]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (model("k2_horizon", rope_head_dim=8), "rope_head_dim.*inv_freq"),
        (model("isaac"), "axes="),
        (model("kimi_linear", mla_use_nope=True), "does not use RoPE"),
        (model("xlm-roberta", position_embedding_type="absolute"), "does not use RoPE"),
        (model("plamo3"), "base="),
        (model("qwen3", "Qwen3ForCausalLM", is_neox_style=False), "is_neox_style.*pairing="),
        (model("qwen3_moe", rope_scaling={"fope_sep_head": True}), "fope_sep_head"),
    ],
)
def test_models_that_are_refused(config, named):
    with pytest.raises(ValueError, match=named):
        Rope.from_config(config)
