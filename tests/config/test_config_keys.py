"""No key that bears on positions is dropped in silence, and harmless ones stay quiet."""

import pytest

from ropekit import Rope
from ropekit.config import read_config
from ropekit.scaling import DynamicNTK, Yarn

pytestmark = pytest.mark.filterwarnings("error:ropekit")

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "factor": 2}
NOMIC = {"model_type": "nomic_bert", "n_embd": 64, "n_head": 4, "n_positions": 8192, "max_trained_positions": 1024}
NOMIC |= {"rotary_emb_base": 5e5, "rotary_emb_interleaved": False, "rotary_scaling_factor": None}


def model(name, **keys):
    return LLAMA | {"model_type": name} | keys


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (LLAMA | {"rope_traditional": True}, {"pairing": "interleaved"}),
        (LLAMA | {"rope_scaling": YARN | {"apply_yarn_scaling": False}}, {"scaling": Yarn(4, 64, attention_factor=1)}),
        (LLAMA | {"rope_scaling": YARN | {"apply_yarn_scaling": True}}, {"scaling": Yarn(4, 64)}),
        (LLAMA | {"rope_scaling": DYNAMIC | {"max_trained_positions": 32}}, {"scaling": DynamicNTK(2, 32)}),
        (NOMIC, {}),
        (NOMIC | {"rope_parameters": DYNAMIC}, {"scaling": DynamicNTK(2, 1024)}),
        (NOMIC | {"rotary_scaling_factor": 3}, {"scaling": DynamicNTK(3, 1024)}),
        (NOMIC | {"rotary_scaling_factor": 2, "rope_parameters": DYNAMIC}, {"scaling": DynamicNTK(2, 1024)}),
        (
            NOMIC | {"rotary_scaling_factor": 3, "rope_parameters": {"rope_type": "default"}},
            {"scaling": DynamicNTK(3, 1024)},
        ),
        (NOMIC | {"rotary_emb_interleaved": True}, {"pairing": "interleaved"}),
        (model("baichuan", max_position_embeddings=4096), {}),
        (model("bailing_moe", partial_rotary_factor=0.5), {"rotary_dim": 8}),
        (model("llada", rope=True, alibi=False, alibi_bias_max=8.0, rope_full_precision=True), {}),
        (model("mimo", use_mrope=False), {}),
        (model("minicpmv", patch_size=14), {}),
        ({"model_type": "minicpmv", "llm_config": LLAMA}, {}),
        (model("molmo", use_position_ids=True), {}),
        ({"model_type": "openelm", "head_dim": 16, "rope_freq_constant": 500, "rope_max_length": 64}, {"base": 500}),
    ],
)
def test_keys_whose_meaning_is_known_are_read(config, changes):
    assert read_config(config).arguments == read_config(LLAMA).arguments | changes


def test_apply_yarn_scaling_false_also_leaves_the_softmax_alone():
    block = YARN | {"mscale": 1, "mscale_all_dim": 1, "apply_yarn_scaling": False}
    rope = Rope.from_config({"model_type": "deepseek_v3", "rope_scaling": block})
    assert (rope.attention_factor, rope.softmax_factor) == (1, 1)


@pytest.mark.parametrize(
    "config",
    [
        model("baichuan", hidden_size=5120, num_attention_heads=40, max_position_embeddings=4096),
        model("baichuan", model_max_length=4096),
        model("llada", rope=False, alibi=True),
    ],
)
def test_models_with_alibi_stay_refused_whatever_the_pairing(config):
    with pytest.raises(ValueError, match="does not use RoPE"):
        Rope.from_config(config, pairing="half")


STRAYS = {
    "yarn": {"factor": 4},
    "axes_dims": [4, 6, 6],
    "mrope_section": [2, 3, 3],
    "max_trained_positions": 32,
    "use_scaled_rope": True,
    "use_dynamic_ntk": True,
    "apply_yarn_scaling": False,
    "use_rope": False,
    "alibi": True,
    "position_embedding_type": "alibi",
    "no_rope_layers": [1, 0],
    "compress_pos_emb": 4,
    "theta": 100,
    "rope_dim": 8,
    "ropeFreqBase": 100,
    "ROPE_THETA": 100,
    "freq_scale": 0.25,
    "interpolation_factor": 2,
    "yarn_original_max_position_embeddings": 32,
    "is_neox_style": False,
}
LEVELS = {
    "top": lambda keys: LLAMA | keys,
    "text_config": lambda keys: {"model_type": "llava", "text_config": LLAMA | keys},
    "beside text_config": lambda keys: {"model_type": "llava", "text_config": LLAMA} | keys,
    "between": lambda keys: {"model_type": "novel", "thinker_config": {"text_config": LLAMA} | keys},
    "one layer": lambda keys: LLAMA | {"per_layer_config": {"1": keys}},
    "attn_config": lambda keys: model("dbrx", attn_config=keys),
    "diffusers": lambda keys: {"_class_name": "CogView4Transformer2DModel"} | keys,
}


@pytest.mark.parametrize("level", LEVELS)
def test_a_stray_key_is_named_at_every_level(level):
    for key, value in STRAYS.items():
        with pytest.warns(UserWarning, match=key) as caught:
            settings = read_config(LEVELS[level]({key: value}))
        assert (len(caught), caught[0].filename) == (1, __file__)
        assert settings == read_config(LEVELS[level]({}))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(
            ({"model_type": "llava", "text_config": LLAMA, key: value}, f"top-level {key} is not used.*text_config")
            for key, value in [
                ("rope_parameters", YARN),
                ("rope_parameters", {"rope_theta": 100}),
                ("rope_theta", 100),
                ("partial_rotary_factor", 0.5),
            ]
        ),
        ({"_class_name": "FluxTransformer2DModel", "rope_theta": 100}, "rope_theta.*does not take it"),
        ({"_class_name": "FluxTransformer2DModel", "rope_scaling": YARN}, "rope_scaling.*does not take it"),
        ({"dim": 64, "n_heads": 4, "rope_twist": 2}, "rope_twist"),
        ({"dim": 64, "n_heads": 4, "yarn": YARN | {"gamma": 2}}, "gamma"),
        ({"dim": 64, "n_heads": 4, "yarn": YARN, "use_scaled_rope": True}, "use_scaled_rope"),
        ({"dim": 64, "n_heads": 4, "head_dim": 16, "hidden_dim": 64}, "no rope_theta; 1000000 is used"),
        (LLAMA | {"rope_parameters": {"interleaved": True}}, "'interleaved' is not used"),
        (LLAMA | {"layer_rope_theta": 100}, "layer_rope_theta"),
        (model("cohere", rope_traditional=False), "rope_traditional"),
        (model("ernie4_5_moe_vl", head_dim=128, freq_allocation=10), "freq_allocation"),
        (NOMIC | {"rotary_scaling_factor": 3, "rope_parameters": DYNAMIC}, "rotary_scaling_factor"),
    ],
)
def test_keys_that_are_read_elsewhere_are_named_where_they_are_not(config, named):
    with pytest.warns(UserWarning, match=named):
        read_config(config)


HARMLESS = {
    "rope_traditional": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_rotary_pos_emb": True,
    "use_pos_enc": True,
    "alibi": False,
    "position_embedding_type": "rope",
    "position_id_per_seconds": 25,
    "max_sequence_length": 4096,
    "max_target_positions": 448,
    "qk_nope_head_dim": 128,
    "attn_rotary_emb": 16,
    "theta": 5e5,
    "interpolate_factor": 1,
    "use_rope_layers": [],
    "fuse_rope": True,
    "moe_layer_freq": 2,
    "routed_scaling_factor": 2.5,
    "dim_model_base": 256,
    "interleave_moe_layer_step": 2,
    "vision_rope_theta": 100,
    "properties": "many",
    "post_norm": True,
}


@pytest.mark.parametrize("level", [level for level in LEVELS if level != "diffusers"])
def test_harmless_keys_are_quiet(level):
    assert read_config(LEVELS[level](HARMLESS)) == read_config(LEVELS[level]({}))


def test_a_copy_beside_text_config_is_quiet_in_either_spelling():
    block = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]}
    config = {"model_type": "qwen2_vl", "text_config": {"head_dim": 16, "rope_parameters": block}}
    older = {"rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    assert read_config(config | older) == read_config(config | {"rope_parameters": block}) == read_config(config)


@pytest.mark.parametrize(
    ("config", "rotating", "still"),
    [
        (model("exaone4", sliding_window_pattern="LLLG"), "sliding_attention", "full_attention"),
        (model("cohere2"), "sliding_attention", "full_attention"),
        (model("llama4_text", no_rope_layers=[]), "chunked_attention", "full_attention"),
        (model("qwen3_next", layer_types=["linear_attention", "full_attention"]), "full_attention", "linear_attention"),
    ],
)
def test_a_layer_type_that_does_not_rotate_is_refused(config, rotating, still):
    assert read_config(config, layer_type=rotating).arguments == read_config(config).arguments
    with pytest.raises(ValueError, match=f"only for .*{rotating}.*: its {still} layers do not rotate"):
        read_config(config, layer_type=still)
