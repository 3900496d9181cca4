"""params.json, diffusers' configs, and the folders that hold them. Needs no diffusers."""

import json
import math

import pytest

from ropekit import Rope, axes
from ropekit.config import layer_types, read_config
from ropekit.scaling import Linear, Llama3, Yarn

pytestmark = pytest.mark.filterwarnings("error")

META = {"dim": 4096, "n_layers": 32, "n_heads": 32, "multiple_of": 256}
SCALED = META | {"rope_theta": 5e5, "use_scaled_rope": True}
LLAMA_4 = SCALED | {"moe_args": {"num_experts": 16}, "nope_layer_interval": 4, "attention_chunk_size": 8192}
MISTRAL = {"dim": 5120, "n_layers": 2, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128, "hidden_dim": 64}
YARN = {"factor": 4, "original_max_position_embeddings": 64, "beta": 16, "alpha": 2, "apply_scale": False}
MISTRAL_YARN = MISTRAL | {"rope_theta": 1e6, "yarn": YARN}
FLUX = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 12, "axes_dims_rope": [2, 4, 6]}
WAN = {"_class_name": "WanTransformer3DModel", "attention_head_dim": 16, "rope_max_seq_len": 32}
COSMOS = {"_class_name": "CosmosTransformer3DModel", "attention_head_dim": 12, "rope_scale": [2, 4, 5]}
KANDINSKY = {"_class_name": "Kandinsky6Transformer3DModel", "model_dim": 36, "axes_dims": [4, 4, 4]}
COSMOS_3 = {"_class_name": "Cosmos3OmniTransformer", "head_dim": 12, "rope_scaling": {"mrope_section": [3, 2, 1]}}
LLAMA = {"model_type": "llama", "head_dim": 8}
INDEX = {"_class_name": "FluxPipeline", "transformer": ["diffusers", "FluxTransformer2DModel"]}


def arguments(config, **options):
    return read_config(config, **options).arguments


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (META, {}),
        (META | {"use_scaled_rope": False, "yarn": None, "rope_theta": 1e6}, {"base": 1e6}),
        (SCALED, {"base": 5e5, "scaling": Llama3(8)}),
        (SCALED | {"dim": 2048}, {"head_dim": 64, "rotary_dim": 64, "base": 5e5, "scaling": Llama3(32)}),
        (SCALED | {"dim": 3072, "n_heads": 24}, {"base": 5e5, "scaling": Llama3(32)}),
        (SCALED | {"rope_scale_factor": 4}, {"base": 5e5, "scaling": Llama3(4)}),
        (LLAMA_4, {"base": 5e5, "scaling": Llama3(16, high_freq_factor=1)}),
        (
            LLAMA_4 | {"rope_scaling_factor": 8, "rope_high_freq_factor": 2},
            {"base": 5e5, "scaling": Llama3(8, high_freq_factor=2)},
        ),
        (META | {"use_hf_rope": True}, {"pairing": "half"}),
        (MISTRAL | {"sliding_window": 4096}, {}),
        (MISTRAL | {"moe": {"num_experts": 8}}, {"base": 1e6}),
        (
            MISTRAL_YARN | {"model_type": "transformer", "vision_encoder": {"rope_theta": 1e4}},
            {"base": 1e6, "scaling": Yarn(4, 64, beta_fast=16, beta_slow=2, attention_factor=1)},
        ),
    ],
)
def test_params_json(params, expected):
    assert arguments(params) == arguments(LLAMA, head_dim=128, pairing="interleaved") | expected
    assert layer_types(params) == ()


@pytest.mark.parametrize(
    ("latent", "apply_scale", "powers"),
    [(False, False, (0, 0)), (False, True, (1, 0)), (False, None, (1, 0)), (True, False, (0, 0)), (True, True, (0, 2))],
)
def test_where_mistrals_yarn_puts_its_scale(latent, apply_scale, powers):
    params = MISTRAL_YARN | {"yarn": YARN | {"apply_scale": apply_scale}, "qk_rope_head_dim": 64 if latent else None}
    rope, growth = Rope.from_config(params), 1 + 0.1 * math.log(4)
    assert (rope.attention_factor, rope.softmax_factor) == pytest.approx([growth**power for power in powers])
    assert rope.head_dim == (64 if latent else 128)


def test_llama_4s_params_have_layers_without_rope():
    assert arguments(LLAMA_4, layer_type="chunked_attention") == arguments(LLAMA_4)
    with pytest.raises(ValueError, match="its full_attention layers do not rotate"):
        read_config(LLAMA_4, layer_type="full_attention")


@pytest.mark.parametrize(
    ("config", "which", "inv_freq"),
    [
        (FLUX, (0, 1, 1, 2, 2, 2), [1, 1, 1e-2, 1, 1e4 ** (-1 / 3), 1e4 ** (-2 / 3)]),
        (WAN, (0, 0, 0, 0, 1, 1, 2, 2), [1, 0.1, 0.01, 0.001, 1, 0.01, 1, 0.01]),
        (COSMOS, (0, 0, 1, 1, 2, 2), [1, 0.005, 1, 0.0025, 1, 0.002]),
        (KANDINSKY, (0, 0, 1, 1, 2, 2), [1, 0.01, 0.5, 0.005, 0.5, 0.005]),
        (COSMOS_3 | {"rope_theta": 1e6}, (0, 1, 2, 0, 1, 0), [1, 0.1, 0.01, 1e-3, 1e-4, 1e-5]),
        ({"_class_name": "LuminaNextDiT2DModel", "hidden_size": 256}, (0, 1, 0, 1), [1, 1, 0.01, 0.01]),
    ],
)
def test_diffusers_classes(config, which, inv_freq):
    rope = Rope.from_config(config)
    assert (rope.axes, rope.inv_freq.tolist()) == (which, pytest.approx(inv_freq))
    assert layer_types(config) == ()


def test_overrides_reach_each_axis():
    assert arguments(FLUX, base=50)["inv_freq"] == axes.axial([2, 4, 6], 50)[1]
    assert arguments(WAN, head_dim=12)["axes"] == (0, 0, 1, 1, 2, 2)
    assert Rope.from_config(WAN, scaling=Linear(2)).inv_freq.equal(Rope.from_config(WAN).inv_freq / 2)
    which, inv_freq = axes.axial([6, 6])
    assert Rope.from_config(FLUX | {"axes_dims_rope": [1]}, axes=which, inv_freq=inv_freq).axes == which


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (FLUX | {"axes_dims_rope": [2, 4, 4]}, r"axes_dims_rope gives the axes \[2, 4, 4\].*head of 12"),
        (FLUX | {"axes_dims_rope": [3, 3, 6]}, "expected even numbers"),
        (FLUX | {"axes_dims_rope": 12}, "axes_dims_rope must be a list"),
        (COSMOS | {"rope_scale": [2, 1]}, "rope_scale must be a list with a number for each of the 3"),
        (COSMOS_3 | {"rope_scaling": {"factor": 2}}, "rope_scaling can only hold"),
        ({"_class_name": "ChronoEditTransformer3DModel", "attention_head_dim": 16}, r"\[6, 5, 5\]"),
        ({"_class_name": "CogVideoXTransformer3DModel"}, "does not use RoPE: use_rotary_positional_embeddings"),
        ({"_class_name": "SD3Transformer2DModel"}, "does not use RoPE"),
        ({"_class_name": "LTXVideoTransformer3DModel"}, "differ by head; use ropekit.rotate"),
        ({"_class_name": "OmniGenTransformer2DModel", "rope_scaling": {"factor": 2}}, "short_factor"),
        (INDEX, "model_index.json of a FluxPipeline: pass its folder"),
        ({"peft_type": "LORA", "base_model_name_or_path": "some/base"}, "adapter_config.json.*'some/base'"),
        (MISTRAL_YARN | {"yarn": 4}, "yarn must be an object"),
        (MISTRAL_YARN | {"lerope": True}, "learned"),
        (META | {"use_scaled_rope": "perhaps"}, "use_scaled_rope must be true or false"),
    ],
)
def test_refusals_that_a_pairing_does_not_lift(config, named):
    for overrides in ({}, {"pairing": "interleaved"}):
        with pytest.raises(ValueError, match=named):
            Rope.from_config(config, **overrides)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"_class_name": "NovelTransformer", "head_dim": 12, "rope_theta": 9}, "several position axes"),
        ({"model_type": "novel_vit", "head_dim": 12, "rope_theta": 9, "patch_size": 14}, "several position axes"),
        (META | {"rope_theta": 256, "axes_dims": [32, 48, 48], "hidden_size": 4096}, "axes_dims"),
        (META | {"inter_dim": 64, "qk_rope_head_dim": 64}, "no rope_theta"),
    ],
)
def test_an_unknown_format_is_refused_and_a_pairing_alone_is_not_enough(config, named):
    with pytest.raises(ValueError, match="pairing="):
        Rope.from_config(config)
    with pytest.raises(ValueError, match=named):
        Rope.from_config(config, pairing="interleaved")


def as_strings(value):
    if isinstance(value, dict):
        return {key: as_strings(item) for key, item in value.items()}
    return [as_strings(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        *(("params.json", config) for config in (SCALED | {"dim": 2048}, LLAMA_4, MISTRAL_YARN)),
        *(("transformer/config.json", config) for config in (FLUX, COSMOS, KANDINSKY, COSMOS_3)),
    ],
)
def test_each_kind_reads_the_same_however_it_was_saved(tmp_path, name, config, encoding):
    nulls = dict.fromkeys(["yarn", "rope_scaling", "rope_parameters", "model_type", "rope_theta", "scale_factor"])
    text = json.dumps(nulls | as_strings(config), indent=1).replace("\n", "\r\n")
    save(tmp_path, {name: text.encode(encoding)})
    assert read_config(tmp_path) == read_config(tmp_path / name) == read_config(config)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"params.json": META, "config.json": LLAMA}, LLAMA),
        ({"adapter_config.json": {"peft_type": "LORA"}, "config.json": LLAMA}, LLAMA),
        ({"model_index.json": INDEX, "transformer/config.json": FLUX, "transformer_2/config.json": WAN}, FLUX),
        ({"model_index.json": INDEX, "transformer_2/config.json": WAN}, WAN),
        ({"config.json": {"name": "a pipeline"}, "transformer/config.json": FLUX}, FLUX),
    ],
)
def test_which_file_of_a_folder_is_read(tmp_path, files, expected):
    assert read_config(save(tmp_path, files)) == read_config(expected)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "some/base"}, "adapter.*'some/base'"),
        ("model_index.json", INDEX, "pipeline.*no transformer/config.json"),
        ("model.gguf", b"GGUF\x03" + bytes(17 * 2**20), "GGUF.*config.json.*pairing='interleaved'"),
    ],
    ids=["adapter", "pipeline", "gguf"],
)
def test_files_that_hold_no_rope_say_what_to_pass(tmp_path, name, content, named):
    with pytest.raises(FileNotFoundError, match=named):
        read_config(save(tmp_path, {name: content}))
    with pytest.raises((ValueError, FileNotFoundError), match=named):
        read_config(tmp_path / name)


JUNK = [None, True, -1, 0, 0.3, 3, 10**400, 1e-320, math.nan, "", "x", [], [[]], [0], [0, 0, 0], [10**9] * 3, {"x": {}}]


@pytest.mark.parametrize("config", [LLAMA_4, MISTRAL_YARN, FLUX, WAN, COSMOS, KANDINSKY, COSMOS_3])
def test_junk_in_any_key_gives_a_value_error_or_finite_frequencies(config):
    inner = [(key, own) for key, value in config.items() if isinstance(value, dict) for own in value]
    for junk in JUNK:
        for change in [{key: junk} for key in config] + [{key: config[key] | {own: junk}} for key, own in inner]:
            try:
                rope = Rope.from_config(config | change)
            except ValueError:
                continue
            assert rope.inv_freq.isfinite().all(), change
