"""What from_config makes of a config's keys. Needs no transformers."""

import copy
import subprocess
import sys

import pytest

from ropekit import Rope, axes
from ropekit.config import Settings, layer_types, read_config
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, Ntk, Yarn

pytestmark = pytest.mark.filterwarnings("error")

ORIGINAL = "original_max_position_embeddings"
LLAMA = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4, ORIGINAL: 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, ORIGINAL: 1024}
SU = {"type": "su", "short_factor": [1] * 64, "long_factor": [2] * 64}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 10_000}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8}}
STEP = {"model_type": "step3p5", "layer_types": ["full_attention", "sliding_attention"] * 2, "rope_scaling": LLAMA3}
STEP |= {"rope_theta": [5e6, 1e4] * 2, "partial_rotary_factors": [0.5, 1] * 2}


def near(value):
    return pytest.approx(value, rel=5e-6)


def model(name="llama", **keys):
    return LLAMA | {"model_type": name} | keys


def arguments(config, **options):
    return read_config(config, **options).arguments


def test_settings():
    config = model(num_key_value_heads=2, rope_theta=500_000, rope_scaling=LLAMA3)
    expected = {"head_dim": 128, "base": 500_000, "rotary_dim": 128, "rotary_start": 0, "pairing": "half"}
    expected |= {"axes": None, "scaling": Llama3(8, 1024), "inv_freq": None}
    assert read_config(config) == Settings(expected, "llama", None, heads=8, kv_heads=2, trained_length=1024)
    assert (read_config(LLAMA).kv_heads, read_config(LLAMA).trained_length) == (8, 8192)
    assert read_config({"model_type": "deepseek_v3", "num_key_value_heads": 128}).kv_heads == 1


def test_reading_does_not_import_transformers():
    code = f"import sys, ropekit; ropekit.Rope.from_config({LLAMA}); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_base_and_the_scaling_inside_rope_parameters():
    block = {"rope_theta": 500_000}
    assert Rope.from_config(model(head_dim=4, rope_parameters=block)).inv_freq[1].item() == near(0.001414214)
    block |= {"rope_type": "linear", "factor": 2}
    assert Rope.from_config(model(head_dim=4, rope_parameters=block)).inv_freq[1].item() == near(0.001414214 / 2)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500, "partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rotary_emb_base": 500, "rotary_pct": 0.5, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rope_theta": 500, "rotary_dim": 64, "rope_parameters": {"type": "linear", "factor": 2}, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5, "rope_type": "linear", "factor": 2}},
        {  # The old block, added by hand to a new file.
            "rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5, "rope_type": "default"},
            "rope_scaling": {"type": "linear", "factor": 2},
        },
    ],
)
def test_every_spelling_reads_the_same(keys):
    expected = arguments(LLAMA) | {"base": 500, "rotary_dim": 64, "scaling": Linear(2)}
    assert arguments(model(**keys)) == expected
    assert arguments({"model_type": "llava", "text_config": model(**keys)}) == expected
    assert arguments({"model_type": "internvl_chat", "llm_config": model(**keys)}) == expected


def test_yarn_uses_the_original_length():
    block = YARN | {ORIGINAL: 32_768}
    rope = Rope.from_config(model("qwen2", rope_theta=1e6, max_position_embeddings=131_072, rope_scaling=block))
    assert (rope.inv_freq[30].item(), rope.attention_factor) == near((0.001064361, 1.138629))


def test_only_models_that_scale_their_softmax_get_a_softmax_factor():
    block = {"type": "yarn", "factor": 40, ORIGINAL: 4096, "mscale": 1, "mscale_all_dim": 1}
    deepseek = Rope.from_config(model("deepseek_v3", qk_rope_head_dim=64, head_dim=192, rope_scaling=block))
    assert (deepseek.head_dim, deepseek.rotary_dim, deepseek.pairing) == (64, 64, "interleaved")
    assert (deepseek.attention_factor, deepseek.softmax_factor) == near((1, 1.873854))
    ministral = Rope.from_config(model("ministral3", rope_scaling=block))
    assert (ministral.attention_factor, ministral.softmax_factor) == (1, 1)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (None, None),
        ({}, None),
        ({"rope_type": "default", "factor": None}, None),
        ({"type": "ntk", "factor": 4}, Ntk(4, mixed_b=1)),
        ({"type": "dynamic", "alpha": 1000, "factor": 1}, Ntk(1000)),
        ({"type": "dynamic", "factor": 2}, DynamicNTK(2, 8192)),
        (YARN | {"truncate": False, "attention_factor": 2}, Yarn(4, 2048, truncate=False, attention_factor=2)),
        (SU | {ORIGINAL: 2048}, LongRope(4, 2048, [1] * 64, [2] * 64)),
    ],
)
def test_rope_types(block, expected):
    assert arguments(model(rope_scaling=block))["scaling"] == expected


@pytest.mark.parametrize(
    "config",
    [
        GEMMA3,
        {"model_type": "gemma3", "text_config": {"rope_scaling": GEMMA3["rope_scaling"]}},
        {
            "model_type": "gemma3_text",
            "rope_parameters": {
                "full_attention": {"rope_theta": 1e6, "rope_type": "linear", "factor": 8},
                "sliding_attention": {"rope_theta": 1e4},
            },
        },
    ],
)
def test_layer_types_have_their_own_base_and_scaling(config):
    found = {name: Rope.from_config(config, layer_type=name).inv_freq[1].item() for name in layer_types(config)}
    assert found == near({"full_attention": 0.112211, "sliding_attention": 0.930572})
    for layer_type in (None, "local"):
        with pytest.raises(ValueError, match=r"layer_type.*full_attention, sliding_attention"):
            Rope.from_config(config, layer_type=layer_type)


def test_layers_that_are_alike_need_no_layer_type():
    config = model("qwen2", layer_types=["full_attention", "sliding_attention"])
    assert layer_types(config) == ()
    assert arguments(config) == arguments(config, layer_type="sliding_attention")


def test_values_listed_per_layer():
    found = [arguments(STEP, layer_type=name) for name in layer_types(STEP)]
    expected = [(5e6, 64, Llama3(8, 1024)), (1e4, 128, None)]
    assert [(layer["base"], layer["rotary_dim"], layer["scaling"]) for layer in found] == expected
    with pytest.raises(ValueError, match="base differs between layers"):
        read_config(STEP | {"rope_theta": [5e6, 1e4, 1e6, 1e4]}, layer_type="full_attention")


CHATGLM = model("chatglm", kv_channels=128)
GLM_PAIRS = {"pairing": "interleaved", "rotary_dim": 64}
MLA = {"head_dim": 64, "rotary_dim": 64, "pairing": "interleaved"}
QWEN = model("qwen", rotary_emb_base=1e6, rotary_pct=1.0, seq_length=2048)
MODELS_WITH_THEIR_OWN_CODE = [
    (CHATGLM, GLM_PAIRS),
    (CHATGLM | {"rope_ratio": 500}, GLM_PAIRS | {"base": 5e6}),
    (CHATGLM | {"rope_ratio": 16, "_name_or_path": "THUDM/chatglm2-6b-32k"}, GLM_PAIRS | {"scaling": Linear(16)}),
    (QWEN, {"base": 1e6, "scaling": DynamicNTK(2, 2048, doubling=True)}),
    (QWEN | {"use_dynamic_ntk": False}, {"base": 1e6}),
    (model("internlm2", rope_scaling={"type": "dynamic", "factor": 2}), {"scaling": DynamicNTK(2, 8192)}),
    (model("internlm3", rope_scaling={"rope_type": "dynamic", "factor": 6}), {"scaling": DynamicNTK(6, 8192)}),
    (model("phi3_v", rope_scaling=SU, **{ORIGINAL: 2048}), {"scaling": LongRope(4, 2048, [1] * 64, [2] * 64)}),
    (model("phi4mm", partial_rotary_factor=0.75), {"rotary_dim": 96}),
    (model("phi3small", rope_embedding_base=5e5, rope_position_scale=0.5), {"base": 5e5, "scaling": Linear(2)}),
    (
        model("phi3small", rope_scaling=SU | {ORIGINAL: 2048}),
        {"base": 1e6, "scaling": LongRope(4, 2048, [1] * 64, [2] * 64, short_mscale=1)},
    ),
    (model("stablelm_epoch", rope_pct=0.5), {"rotary_dim": 64}),
    (model("kimi_k2"), MLA),
    ({"model_type": "kimi_vl", "text_config": {"qk_rope_head_dim": 64, "rope_theta": 8e5}}, MLA | {"base": 8e5}),
    (
        model("ernie4_5_moe_vl", rope_theta=5e5, rope_3d=True, freq_allocation=20),
        {"base": 5e5, "pairing": "interleaved", "axes": axes.spatial_first([22, 22, 20])},
    ),
    ({"model_type": "deepseek_vl_v2", "language_config": model("deepseek_v2", use_mla=False, qk_rope_head_dim=0)}, {}),
]


@pytest.mark.parametrize(("config", "changes"), MODELS_WITH_THEIR_OWN_CODE)
def test_models_that_ship_their_own_code(config, changes):
    before = copy.deepcopy(config)
    assert arguments(config) == arguments(LLAMA) | changes
    assert config == before


@pytest.mark.parametrize(
    ("config", "named", "overrides"),
    [
        (model("novel", rope_theta=1e4), "'novel'.*pairing=", {"pairing": "interleaved"}),
        ({"model_type": "novel_vl", "text_config": {"head_dim": 64, "rope_theta": 1}}, "novel_vl", {"pairing": "half"}),
        ({"head_dim": 64, "rope_theta": 1e4}, "no model_type.*pairing=", {"pairing": "half"}),
        ({"model_type": "internlm2", "hidden_size": 64}, "num_attention_heads", {"head_dim": 64}),
        (model(rope_scaling={"type": "spiral", "factor": 2}), "unknown rope type 'spiral'", {"scaling": Linear(2)}),
        (model(rope_theta=-1), "rope_theta", {"base": 100}),
        (model(partial_rotary_factor=25), "partial_rotary_factor", {"rotary_dim": 32}),
        (model("qwen2_vl", rope_scaling={"mrope_section": [8, 8, 8]}), "mrope_section", {"axes": None}),
        (model(rope_scaling={"type": "mrope"}), "mrope_section", {"axes": None}),
        (CHATGLM | {"rope_ratio": 16}, "ambiguous", {"base": 160_000}),
        (model("qwen"), "seq_length", {"scaling": None}),
        (model("hunyuan_vl"), "axes=None", {"axes": None}),
        (model("mistral_large4_text"), "learned", {"inv_freq": (0.5,) * 32}),
    ],
)
def test_what_cannot_be_told_raises_until_it_is_overridden(config, named, overrides):
    with pytest.raises(ValueError, match=named):
        Rope.from_config(config)
    assert arguments(config, **overrides).items() >= overrides.items()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (model("falcon", alibi=True), "does not use RoPE: alibi"),
        (model("granitemoehybrid", position_embedding_type="nope"), "does not use RoPE"),
        (model("zamba2"), "does not use RoPE: use_mem_rope"),
        (model("olmo_hybrid", rope_parameters={"rope_theta": None}), "does not use RoPE"),
        (model("gpt2"), "no RoPE of model_type 'gpt2'"),
        (CHATGLM | {"position_encoding_2d": True}, "first ChatGLM"),
        ({"model_type": "t5gemma", "encoder": LLAMA, "decoder": LLAMA}, "encoder, decoder"),
        ({"model_type": "llava"}, "no text_config"),
        (model(rope_scaling="linear"), "rope_scaling must be an object"),
        (model(rope_scaling=YARN | {"extras": {"a": 1}}), "'factor' and the object 'extras'"),
        (model("gemma4_text", rope_scaling=YARN), "under a layer type"),
        (model(rope_theta=[1e4] * 5000), "5000 layers"),
        *(
            (
                model(rope_scaling={name: value for name, value in block.items() if name != key}),
                f"needs the key '{key}'",
            )
            for block, keys in [
                ({"type": "linear", "factor": 2}, ["factor"]),
                ({"type": "dynamic", "factor": 2}, ["factor"]),
                ({"type": "yarn", "factor": 2}, ["factor"]),
                (LLAMA3, ["rope_type", "factor", "low_freq_factor", "high_freq_factor"]),
                (SU, ["short_factor", "long_factor"]),
            ]
            for key in keys
        ),
    ],
)
def test_errors_name_the_cause(config, named):
    with pytest.raises(ValueError, match=named):
        Rope.from_config(config)


def test_modernberts_null_local_base_is_its_global_one():
    config = model("modernbert", global_rope_theta=5e4)
    assert arguments(config, layer_type="sliding_attention")["base"] == 1e4
    assert arguments(config | {"local_rope_theta": None})["base"] == 5e4


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rope_theta", 500, TypeError),
        ("head_dim", "64", TypeError),
        ("rotary_start", None, TypeError),
        ("rotary_dim", 0, ValueError),
    ],
)
def test_a_bad_override_is_named(name, value, error):
    with pytest.raises(error, match=name):
        Rope.from_config(LLAMA, **{name: value})


JUNK = [
    None,
    True,
    -1,
    0,
    0.3,
    3,
    10**400,
    1e299,
    1e-320,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    [0],
    {},
    {"x": {}},
    {"0": 1},
]


def corruptions(config):
    for key, value in config.items():
        for junk in (*JUNK, *(corruptions(value) if isinstance(value, dict) else ())):
            yield config | {key: junk}


@pytest.mark.parametrize(
    "config",
    [
        *(config for config, _ in MODELS_WITH_THEIR_OWN_CODE),
        GEMMA3,
        STEP,
        model(rope_theta=1e4, rope_scaling=YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}),
        model(rope_scaling={"type": "ntk", "factor": 4, "mixed_b": 0.5}, per_layer_config={"0": {"head_dim": 128}}),
        model("qwen3_vl_text", rope_parameters={"mrope_section": [24, 20, 20], "mrope_interleaved": True}),
        model("deepseek_v4", head_dim=512, qk_rope_head_dim=64, rope_scaling=YARN),
        model("dbrx", attn_config={"rope_theta": 5e5, "kv_n_heads": 2}),
        model("gemma4_text", global_head_dim=512),
        model("flint", layer_types=["full_attention"], no_rope_layer_indices=[1], architectures=["DFlashDraftModel"]),
        model("k2_horizon", rope_theta=100, rope_head_dim=128),
        model("laguna", rope_parameters=YARN, swa_rope_parameters={"rope_theta": 100}),
        model("lfm3", rope_parameters={"full_attention": {"partial_rotary_factor": 0.5}}),
        model("nemotron-nas", block_configs=[], position_embedding_type="rope"),
        model("minicpm3", qk_rope_head_dim=8, head_dim=16, partial_rotary_factor=0.5, rotary_dim=8),
        STEP | {"yarn_only_types": [], "use_rope_layers": [], "attention_other_setting": {"attention_type": "x"}},
    ],
    ids=lambda config: config["model_type"],
)
def test_junk_in_any_key_gives_a_value_error_or_finite_frequencies(config):
    layer_type = next(iter(layer_types(config)), None)
    for corrupted in corruptions(config):
        try:
            rope = Rope.from_config(corrupted, layer_type=layer_type).for_length(5000)
        except ValueError:
            continue
        assert rope.inv_freq.isfinite().all(), corrupted
