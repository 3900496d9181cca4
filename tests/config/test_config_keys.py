"""No key that bears on positions is dropped, nothing is guessed, and harmless keys do no harm."""

import re

import pytest

from ropekit import Rope
from ropekit.config import layer_types, read_config
from ropekit.scaling import DynamicNTK, Linear, Yarn

pytestmark = pytest.mark.filterwarnings("error")

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "rope_theta": 5e5}
LLAMA |= {"max_position_embeddings": 4096}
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
        model("baichuan", model_max_length=4096, max_position_embeddings=None),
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
    "has_rope": False,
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
NEVER_SETTLED = ("use_rope", "has_rope", "alibi", "position_embedding_type", "no_rope_layers")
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
def test_a_stray_key_is_refused_at_every_level_until_the_argument_that_it_names_is_passed(level):
    clean = read_config(LEVELS[level]({}))
    for key, value in STRAYS.items():
        with pytest.raises(ValueError, match=key) as caught:
            read_config(LEVELS[level]({key: value}))
        named = re.findall(r"pass (\w+)=", str(caught.value))
        assert bool(named) != (key in NEVER_SETTLED), key
        for name in named:
            given = {name: clean.arguments[name] or {"inv_freq": (1.0,) * 8}.get(name)}
            assert read_config(LEVELS[level]({key: value}), **given) == read_config(LEVELS[level]({}), **given)


LINEAR = {"type": "linear", "factor": 4}
SECTIONS = {"mrope_section": [4, 2, 2]}
NESTED = {"full_attention": LINEAR | {"rope_theta": 100}, "sliding_attention": {"rope_theta": 100}}
TWO_BASES = {"full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 100}}
SETTLED = {"base": 7, "scaling": Linear(3), "rotary_dim": 16, "pairing": "half", "axes": None, "head_dim": 16}
SETTLED |= {"inv_freq": (0.5,) * 8, "rotary_start": 0}


def beside(**keys):
    return {"model_type": "llava", "text_config": LLAMA} | keys


@pytest.mark.parametrize(
    ("config", "named", "argument"),
    [
        # Keys that are read elsewhere.
        (beside(rope_parameters=YARN), "rope_parameters.*beside text_config", "scaling"),
        (beside(rope_scaling={"rope_theta": 100}), "rope_theta of rope_scaling", "base"),
        (beside(rope_theta=100), "rope_theta", "base"),
        (beside(partial_rotary_factor=0.5), "partial_rotary_factor", "rotary_dim"),
        ({"_class_name": "FluxTransformer2DModel", "rope_theta": 100}, "rope_theta.*does not take it", "base"),
        ({"_class_name": "FluxTransformer2DModel", "rope_scaling": YARN}, "rope_scaling.*does not take it", "scaling"),
        ({"dim": 64, "n_heads": 4, "rope_twist": 2}, "rope_twist", "inv_freq"),
        ({"dim": 64, "n_heads": 4, "yarn": YARN | {"gamma": 2}}, "gamma", "scaling"),
        ({"dim": 64, "n_heads": 4, "yarn": YARN, "use_scaled_rope": True}, "use_scaled_rope", "scaling"),
        (LLAMA | {"rope_parameters": {"interleaved": True}}, "interleaved", "axes"),
        (LLAMA | {"layer_rope_theta": 100}, "layer_rope_theta", "base"),
        (LLAMA | {"qk_rope_head_dim": 8}, "qk_rope_head_dim", "head_dim"),
        (model("gemma4_text", head_dim=16), "rope_theta", "base"),
        (model("cohere", rope_traditional=False), "rope_traditional", "pairing"),
        (model("chatglm", original_rope=False), "original_rope", "pairing"),
        (model("ernie4_5_moe_vl", head_dim=128, freq_allocation=10), "freq_allocation", "inv_freq"),
        # Keys that the rope type does not have.
        (LLAMA | {"rope_scaling": YARN | {"beta_fsat": 8}}, "beta_fsat", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"extrapolation_factor": 2}}, "extrapolation_factor", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"mscale": 0.7}}, "mscale", "scaling"),
        (LLAMA | {"rope_parameters": LINEAR | {"attn_factor": 2}}, "attn_factor", "scaling"),
        (LLAMA | {"rope_scaling": {"type": "default", "factor": 2}}, "factor", "scaling"),
        (LLAMA | {"rope_theta": 100, "rope_parameters": NESTED | {"beta_fast": 3}}, "beta_fast", "scaling"),
        # Keys that disagree.
        (LLAMA | {"rope_parameters": {"rope_theta": 100}}, "rope_theta", "base"),
        (LLAMA | {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 100}}, "rope_theta", "base"),
        (LLAMA | {"rotary_emb_base": 100}, "rotary_emb_base", "base"),
        (LLAMA | {"rope_parameters": NESTED}, "rope_theta", "base"),
        (model("dbrx", attn_config={"rope_theta": 100}), "rope_theta.*attn_config", "base"),
        (model("chatglm", rope_ratio=2), "rope_theta", "base"),
        (model("openelm", rope_freq_constant=100), "rope_freq_constant", "base"),
        (LLAMA | {"rotary_pct": 0.5, "partial_rotary_factor": 0.25}, "rotary_pct", "rotary_dim"),
        (LLAMA | {"rotary_dim": 4, "partial_rotary_factor": 0.5}, "rotary_dim and partial_rotary_factor", "rotary_dim"),
        (model("minimax_m3_vl_text", rotary_dim=32), "rotary_dim", "rotary_dim"),
        (model("deepseek_v3", partial_rotary_factor=0.5), "partial_rotary_factor", "rotary_dim"),
        (LLAMA | {"head_dim": 16, "kv_channels": 32}, "kv_channels", "head_dim"),
        (model("deepseek_v4", qk_rope_head_dim=8, partial_rotary_factor=0.5), "partial_rotary_factor", "rotary_dim"),
        (LLAMA | {"n_head": 2}, "n_head", "head_dim"),
        (LLAMA | {"rope_scaling": YARN | {"type": "linear"}}, "'linear'.*'yarn'", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"attn_factor": 2, "attention_factor": 3}}, "attn_factor", "scaling"),
        (LLAMA | {"rope_scaling": YARN, "original_max_position_embeddings": 32}, "original_max", "scaling"),
        (LLAMA | {"rope_scaling": DYNAMIC | {"original_max_position_embeddings": 32}}, "original_max", "scaling"),
        (LLAMA | {"rope_scaling": DYNAMIC, "original_max_position_embeddings": 32}, "original_max", "scaling"),
        (LLAMA | {"rope_scaling": DYNAMIC | {"max_position_embeddings": 32}}, "32 in the block", "scaling"),
        (LLAMA | {"rope_scaling": {"type": "ntk", "factor": 2, "alpha": 3}}, "alpha", "scaling"),
        (model("gemma3_text", rope_theta=100, rope_parameters=TWO_BASES), "rope_theta is 100", "base"),
        (model("gemma3_text", rope_local_base_freq=5e5, rope_parameters=TWO_BASES), "rope_local_base", "base"),
        (LLAMA | {"rope_neox_style": False}, "rope_neox_style", "pairing"),
        (LLAMA | {"use_rotate_half": False}, "use_rotate_half", "pairing"),
        (LLAMA | {"position_embedding_type": "rope_gptj"}, "rope_gptj", "pairing"),
        (model("cohere", interleaved_rope=False), "interleaved_rope", "pairing"),
        (LLAMA | {"rope_parameters": YARN | {"attention_factor": 1}, "rope_scaling": YARN}, "attention_f", "scaling"),
        (LLAMA | {"rope_parameters": YARN | {"factor": 1}, "rope_scaling": YARN}, "factor", "scaling"),
        (LLAMA | {"rope_parameters": LINEAR, "rope_scaling": YARN}, "rope_parameters", "scaling"),
        (LLAMA | {"rope_parameters": LINEAR, "rope_scaling": {"type": "default"}}, "rope_parameters", "scaling"),
        (model("gemma3_text", rope_theta=100, rope_parameters=NESTED, rope_scaling=DYNAMIC), "rope_param", "scaling"),
        (NOMIC | {"rotary_scaling_factor": 3, "rope_parameters": DYNAMIC}, "rotary_scaling_factor", "scaling"),
        (model("qwen2_vl", rope_scaling=SECTIONS | {"mrope_interleaved": True}), "mrope_interleaved", "axes"),
        # What would be a guess.
        (LLAMA | {"rope_scaling": SECTIONS}, "layout of mrope_section", "axes"),
        ({"model_type": "molmo", "head_dim": 16}, "no rope_theta", "base"),
        ({"dim": 64, "n_heads": 4, "head_dim": 16, "hidden_dim": 64}, "no rope_theta", "base"),
        (model("qwen3", head_dim=None), "head_dim is null", "head_dim"),
        (model("deepseek_v3", rope_interleave=None), "rope_interleave is null", "pairing"),
    ],
)
def test_a_doubt_raises_until_the_argument_that_it_names_settles_it(config, named, argument):
    layer_type = "main" if "v4" in str(config) else "full_attention" if re.search("gemma|full_", str(config)) else None
    with pytest.raises(ValueError, match=f"{named}.*{argument}="):
        read_config(config, layer_type=layer_type)
    settled = read_config(config, layer_type=layer_type, **{argument: SETTLED[argument]})
    assert settled.arguments[argument] == SETTLED[argument]
    other = "base" if argument == "pairing" else "pairing"
    with pytest.raises(ValueError, match=named):
        read_config(config, layer_type=layer_type, **{other: SETTLED[other]})


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "no rope_theta.*base="),
        ({"rope_theta": 9, "rope_scaling": SECTIONS}, "axes="),
        ({"rope_theta": 9, "patch_size": 2}, "axes="),
        ({"rope_theta": 9, "rope_scaling": {"type": "yarn", "factor": 2}}, "original_max_position_embeddings"),
    ],
)
def test_nothing_is_assumed_of_an_unknown_type(keys, named):
    with pytest.raises(ValueError, match=named):
        read_config({"model_type": "novel", "head_dim": 16, "max_position_embeddings": 64} | keys, pairing="half")


@pytest.mark.parametrize("key", ["d_head", "head_size", "dim_head", "d_kv", "attn_head_dim", "size_per_head"])
def test_an_unknown_types_own_word_for_the_head_size_is_not_passed_over(key):
    config = {"model_type": "novel", "hidden_size": 64, "num_attention_heads": 4, "rope_theta": 9}
    assert Rope.from_config(config | {key: 16}, pairing="half").head_dim == 16
    with pytest.raises(ValueError, match=f"{key} is 32, but a head comes to 16.*head_dim="):
        Rope.from_config(config | {key: 32}, pairing="half")
    assert Rope.from_config(config | {key: 32}, pairing="half", head_dim=32).head_dim == 32


@pytest.mark.parametrize(
    ("key", "same", "other"),
    [
        ("head_dim", 16, 32),
        ("kv_channels", 16, 32),
        ("attention_head_dim", 16, 32),
        ("d_head", 16, 32),
        ("n_heads", 4, 2),
    ],
)
@pytest.mark.parametrize("place", ["attn_config", "outside text_config"])
def test_an_unknown_types_head_size_is_not_passed_over_where_no_key_is_read(key, same, other, place):
    def config(value):
        text = {"model_type": "novel", "hidden_size": 64, "num_attention_heads": 4, "rope_theta": 9}
        return text | {place: {key: value}} if place == "attn_config" else {"text_config": text, key: value}

    assert Rope.from_config(config(same), pairing="half").head_dim == 16
    with pytest.raises(ValueError, match=f"{key} is {other} .*, but a head comes to 16.*head_dim="):
        Rope.from_config(config(other), pairing="half")
    assert Rope.from_config(config(other), pairing="half", head_dim=32).head_dim == 32


@pytest.mark.parametrize(
    ("name", "keys", "powers"),
    [
        ("llama", {}, (1, 0)),
        ("llama", {"apply_yarn_scaling": False}, (0, 0)),
        ("deepseek_v3", {"mscale": 1, "mscale_all_dim": 1}, (0, 2)),
    ],
)
def test_attn_factor_multiplies_yarns_own(name, keys, powers):
    rope = Rope.from_config(model(name, rope_scaling=YARN | keys | {"attn_factor": 0.8}))
    assert rope.attention_factor == pytest.approx(0.8 * 1.138629436 ** powers[0])
    assert rope.softmax_factor == pytest.approx(1.138629436 ** powers[1])


@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "gpt_neox", "phi3", "deepseek_v4", "gemma3_text", "qwen2_vl_text"]
)
def test_a_null_counts_as_absent(name):
    keys = ("rope_theta", "partial_rotary_factor", "rope_scaling", "rope_parameters", "max_position_embeddings")
    keys += ("hidden_size", "num_attention_heads", "qk_rope_head_dim", "original_max_position_embeddings")
    config = {"model_type": name}
    for layer in layer_types(config) or [None]:
        for key in (*keys, "layer_types", "per_layer_config", "rope_local_base_freq", "architectures"):
            assert read_config(config | {key: None}, layer_type=layer) == read_config(config, layer_type=layer), key


def test_a_null_in_a_block_in_a_layer_or_in_a_held_model_counts_as_absent():
    nulls = dict.fromkeys(["attention_factor", "attn_factor", "mscale", "rope_theta"])
    v4 = [{"model_type": "deepseek_v4", "rope_scaling": block} for block in (YARN, YARN | nulls)]
    assert read_config(v4[0], layer_type="compress") == read_config(v4[1], layer_type="compress")
    assert (
        read_config(LLAMA | {"head_dim": 8, "per_layer_config": {"0": {"head_dim": None}}}).arguments["head_dim"] == 8
    )
    held = {"model_type": "voxtral", "text_config": {"head_dim": None, "rope_theta": None}}
    assert read_config(held) == read_config(held | {"text_config": {}})


@pytest.mark.parametrize(
    ("keys", "own", "name", "usual", "changed"),
    [
        ({}, {"rope_theta": 100}, "base", 5e5, 100),
        ({}, {"head_dim": 8}, "head_dim", 16, 8),
        ({}, {"rope_scaling": LINEAR}, "scaling", None, Linear(4)),
        ({"rope_scaling": LINEAR}, {"rope_parameters": {"rope_type": "default"}}, "scaling", Linear(4), None),
    ],
)
def test_layers_that_per_layer_config_leaves_out_keep_the_models_rope(keys, own, name, usual, changed):
    kinds = ["full_attention", "sliding_attention", "linear_attention"]
    config = LLAMA | keys | {"layer_types": kinds, "per_layer_config": {"1": own, "2": own}}
    found = {kind: read_config(config, layer_type=kind).arguments[name] for kind in layer_types(config)}
    assert found == {"full_attention": usual, "sliding_attention": changed}
    with pytest.raises(ValueError, match="pass layer_type"):
        read_config(config)


def test_per_layer_config_that_says_nothing_of_rope_changes_nothing():
    config = LLAMA | {"layer_types": ["full_attention"] * 2, "per_layer_config": {"1": {"intermediate_size": 8}}}
    assert read_config(config) == read_config(LLAMA)


def test_a_head_of_mla_with_more_than_the_values_that_rotate():
    config = model("deepseek_v3", qk_rope_head_dim=8, qk_nope_head_dim=16, kv_lora_rank=32)
    for size in (8, 24, 40):
        rope = Rope.from_config(config, head_dim=size)
        assert (rope.rotary_start, rope.rotary_dim) == (size - 8, 8)
    with pytest.raises(ValueError, match=r"qk_rope_head_dim.*rotary_start="):
        Rope.from_config(config, head_dim=12)


HARMLESS = {
    "rope_traditional": False,
    "rope_interleaved": False,
    "use_neox_rotary_style": True,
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
    "global_view_pos": "head",
    "mm_newline_position": "grid",
    "pos_skipping_range": 4096,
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


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_cfg": {"rotary_emb_base": 500_000}},
        {"self_attention": {"rope_theta": 500_000}},
        {"rotary_emb_dim": 0},
        {"rotary_emb_fraction": 0.0},
    ],
    ids=str,
)
def test_attentions_own_settings_and_a_width_of_nothing_are_not_passed_over(keys):
    config = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "rope_theta": 10_000}
    assert Rope.from_config(config | {"attn_cfg": {"causal": True}}).rotary_dim == 32
    with pytest.raises(ValueError, match=r"rotary|rope_theta"):
        Rope.from_config(config | keys)
