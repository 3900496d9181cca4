"""from_config against the rotation that transformers' modeling code applies, for every text model type."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ropekit import Rope
from ropekit.config import layer_types, read_config
from ropekit.config._table import _rows, model_type

transformers = pytest.importorskip("transformers")
if transformers.__version__ != "5.27.1":
    pytest.skip("the table of model types is made from transformers 5.27.1", allow_module_level=True)

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
import make_model_table  # noqa: E402
import probe_transformers as probe  # noqa: E402
import tiny_models  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

KINDS = {name: model_type(name) for name in _rows("model_types.jsonl")}
TEXT_TYPES = probe.text_model_types()
WRAPPERS = [name for name, kind in KINDS.items() if kind.text and name in transformers.CONFIG_MAPPING]
WRAPPERS.remove("glm5_next")  # It has no RoPE.
# What from_config refuses to guess; test_config.py checks the refusals.
OVERRIDES = {"hunyuan_vl_text": {"axes": None}, "mistral_large4_text": {"inv_freq": None}}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
YARN |= {"mscale": 0.7, "mscale_all_dim": 1.2}
# Their code has no scaling, or (Phi) only LongRoPE.
NO_YARN = {"codegen", "ernie4_5_vl_moe_text", "esm", "gptj", "recurrent_gemma", "roformer"}
NO_YARN |= {"cosmos3_edge_text", "phi3", "phi4_multimodal", "phimoe"}
# Their config classes silently lose a top-level rope_scaling or base, which ropekit honours.
DROP_OLD_KEYS = {"beam", "cohere2_moe", "dots3_note_text", "gpt_neox", "gpt_neox_japanese", "olmo3"}
# What a class insists on before it takes a changed size or a nested config.
RESIZABLE = [name for name in TEXT_TYPES if name not in ("gradium_phonon_tts", "pocket_tts")]
NESTED = {
    "exaone4_5": {"model_type": "exaone4_5_text"},
    "fun_asr_nano": {"hidden_size": 1024},
    "gemma4_assistant": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 30},
}


def scores_of(rope, position):
    """[i, j]: unit query i at the position, dotted with unit key j at position 0."""
    angles = rope.inv_freq * torch.tensor(position, dtype=torch.float64)[list(rope.axes or [0])]
    pairs = torch.arange(rope.rotary_dim // 2)
    a, b = (pairs, pairs + len(pairs)) if rope.pairing == "half" else (2 * pairs, 2 * pairs + 1)
    a, b = a + rope.rotary_start, b + rope.rotary_start
    scores, gain = torch.eye(rope.head_dim, dtype=torch.float64), rope.attention_factor**2
    scores[a, a] = scores[b, b] = angles.cos() * gain
    scores[a, b], scores[b, a] = angles.sin() * gain, -angles.sin() * gain
    return scores


def check(name, keys, length=2):
    """The file as written, and as transformers saves it again, both give the model's rotation."""
    config = probe.make_config(name, **keys)
    written = {"model_type": name} | probe.RUNNABLE.get(name, {}) | keys
    results = {}
    for layer in probe.rope_blocks(config):
        ropes = [
            Rope.from_config(source, layer_type=layer, **OVERRIDES.get(name, {})).for_length(length)
            for source in (written, config)
        ]
        position = [1, 0.5, 0.25][: max(ropes[0].axes or [0]) + 1]
        measured = probe.measure(config, layer, position, length)
        for rope in ropes:
            torch.testing.assert_close(scores_of(rope, position), measured.scores, rtol=5e-6, atol=1e-14)
        assert ropes[0].softmax_factor == ropes[1].softmax_factor
        results[layer] = ropes[0], measured
    assert layer_types(written) in ((), tuple(sorted(results)))
    return results


def yarn_keys(name):
    """YaRN and a new base for each layer type: in the old spelling if the type has one, else in the new."""
    config, blocks = probe.make_config(name), {}
    for layer, block in probe.rope_blocks(config).items():
        kept = () if block["rope_type"] == "proportional" else ("mrope_section", "partial_rotary_factor")
        blocks[layer] = {key: block[key] for key in kept if key in block} | YARN
    rules = model_type(name).layers.values()
    if name not in DROP_OLD_KEYS and any(rule.scaled for rule in rules):
        bases = {rule.theta_key: 12_345.0 * (i + 1) for i, rule in enumerate(rules)}
        return bases | {"rope_scaling": blocks.get(None, YARN)}
    blocks = {layer: block | {"rope_theta": 12_345.0} for layer, block in blocks.items()}
    return {"rope_parameters": blocks.get(None) or config.rope_parameters | blocks}


def test_the_table_is_what_the_script_writes():
    assert make_model_table.render(make_model_table.make_rows()) == make_model_table.TABLE.read_text("utf-8")


@pytest.mark.parametrize("name", TEXT_TYPES)
def test_every_type_with_its_defaults_and_with_yarn(name):
    plain = check(name, {})
    if name in NO_YARN:
        return
    scaled = check(name, yarn_keys(name))
    for layer, (rope, measured) in scaled.items():
        before, measured_before = plain[layer]
        ratio = (measured.softmax_scale or 1) / (measured_before.softmax_scale or 1)
        assert rope.softmax_factor / before.softmax_factor == pytest.approx(ratio)


@pytest.mark.parametrize("name", RESIZABLE)
def test_head_size_follows_the_config_class(name):
    hidden = model_type(name).defaults["hidden_size"]
    keys = copy.deepcopy(probe.RUNNABLE.get(name, {})) | {"hidden_size": 2 * hidden}
    config = probe.make_config(name, **keys)
    for layer in probe.rope_blocks(config):
        written, saved = (
            read_config(source, layer_type=layer, **OVERRIDES.get(name, {}) | {"axes": None})
            for source in ({"model_type": name} | keys, config)
        )
        assert written.arguments == saved.arguments


@pytest.mark.parametrize("name", [name for name in TEXT_TYPES if "qk_rope_head_dim" in model_type(name).defaults])
def test_rope_interleave_counts_where_the_code_reads_it(name):
    if "rope_interleave" in KINDS[name].defaults or KINDS[name].pairing == "half":
        check(name, {"rope_interleave": False})
    else:
        with pytest.raises(ValueError, match=r"rope_interleave is False.*pairing="):
            check(name, {"rope_interleave": False})


LONGROPE = {"short_factor": [1 + i / 64 for i in range(48)], "long_factor": [1.0 + i for i in range(48)]}


@pytest.mark.parametrize("length", [2, 4096, 4097, 10_000])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 4096}),
        ("phi3", {"rope_scaling": {"type": "su"} | LONGROPE, "max_position_embeddings": 131_072}),
        ("phi3", {"rope_scaling": {"type": "yarn", "attention_factor": 1.5} | LONGROPE}),
        ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
    ],
)
def test_scalings_that_depend_on_length(name, keys, length):
    check(name, keys, length)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("minimax_m3_vl_text", {"rotary_dim": 64, "partial_rotary_factor": 0.5}),
        ("gptj", {"n_embd": 512, "n_head": 4, "rotary_dim": 32}),
        ("minimax_m2", {"rotary_dim": 64}),
        ("glm4_moe", {"head_dim": 42}),
        ("deepseek_v4", {"head_dim": 256, "qk_rope_head_dim": 64}),
        ("gemma4_text", {"head_dim": 64, "global_head_dim": 128}),
        ("dots3_note_text", {"swa_head_dim": 224, "swa_rope_theta": 777.0}),
        ("step3p5", {"rope_theta": [5e6, 1e4], "partial_rotary_factors": [0.5, 1.0]}),
        ("ultrabert", {"num_hidden_layers": 2, **probe.RUNNABLE["mellum"], "rope_theta": [5e5, 2e4]}),
        ("qwen3_vl_text", {"rope_scaling": {"rope_type": "default", "mrope_section": [40, 16, 8]}}),
        ("deepseek_v3", {"rope_scaling": {key: value for key, value in YARN.items() if key != "mscale"}}),
    ],
)
def test_keys_of_single_families(name, keys):
    check(name, keys)


@pytest.mark.parametrize("name", WRAPPERS)
def test_multimodal_types_reach_their_language_model(name):
    config_class, keys = transformers.CONFIG_MAPPING[name], {}
    inner, kind = keys, name
    while model_type(kind).text:
        specs = transformers.CONFIG_MAPPING[kind].sub_configs_defaults
        inner = inner.setdefault(next(key for key in make_model_table.TEXT_KEYS if key in specs), {})
        kind = model_type(kind).text
    inner.update(probe.RUNNABLE.get(kind, {}) | NESTED.get(name, {}))
    config = config_class(**copy.deepcopy(keys))
    for layer in layer_types(config) or [None]:
        written, saved = (
            read_config(source, layer_type=layer, **OVERRIDES.get(kind, {}))
            for source in ({"model_type": name} | keys, config)
        )
        assert written.arguments == saved.arguments


def layer_types_that_rotate(model):
    """Seen in a run of the whole model, since some models withhold the tables from a layer."""
    module, entered, rotated = sys.modules[type(model).__module__], [], set()

    def noting(function):
        return lambda *args, **kwargs: (rotated.add(entered[-1]), function(*args, **kwargs))[1]

    for part in model.modules():
        if getattr(part, "layer_idx", None) is not None:
            part.register_forward_pre_hook(lambda part, _: entered.append(model.config.layer_types[part.layer_idx]))
    traps = {name: noting(value) for name, value in vars(module).items() if probe.APPLY.fullmatch(name)}
    with mock.patch.multiple(module, **traps), torch.no_grad():
        model(torch.arange(3, 9)[None])
    return rotated


FOUR = {"num_hidden_layers": 4, "layer_types": None}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in TEXT_TYPES if "layer_types_without_rope" in KINDS[name].defaults),
        ("beam", {}),
        ("ergo", {}),
        ("cohere2_moe", FOUR | {"first_k_dense_replace": 1}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
        ("granite_swa", {"layer_types": tiny_models.BOTH, "num_hidden_layers": 2, "layer_rope_theta": [0, 1e4]}),
        ("llama4_text", FOUR),
        ("llama4_text", FOUR | {"attention_chunk_size": None}),
        ("muse_glimmer_text", FOUR),
        ("muse_glimmer_text", FOUR | {"layer_rope_theta": [1e4] * 4}),
        ("smollm3", FOUR),
        ("smollm3", FOUR | {"use_sliding_window": True, "sliding_window": 4}),
    ],
)
def test_only_the_layer_types_that_rotate_have_a_rope(name, keys):
    model = tiny_models.tiny_model(name, **keys)
    rotating = layer_types_that_rotate(model)
    written = [{"model_type": name} | keys] if keys else []
    assert rotating
    for source in (model.config, *written):
        for kind in set(model.config.layer_types):
            if kind in rotating:
                assert read_config(source, layer_type=kind).layer_type == kind
            else:
                with pytest.raises(ValueError, match=f"its {kind} layers do not rotate"):
                    read_config(source, layer_type=kind)
