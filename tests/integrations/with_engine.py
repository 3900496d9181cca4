"""The plugin in real engines. test_vllm.py runs these tests."""

import re

import pytest
from engines import STEPS, counted, engine, expected, generated, plugin_log, saved_model, unfuse
from vllm import plugins
from vllm.compilation import backends

import ropekit

LAUNCHES = 2 * STEPS  # one for each layer and step
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWS["layer_types"] * 2}
GEMMA4 = WINDOWS | SHARING | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "tie_word_embeddings": False}
MLA = {"num_attention_heads": 2, "first_k_dense_replace": 2, "q_lora_rank": 48, "kv_lora_rank": 512}
MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("ROPEKIT_VLLM", "1")
    monkeypatch.setattr(plugins, "plugins_loaded", False)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", {}),
        ("llama", {}),
        ("gemma4_text", GEMMA4),
        ("deepseek_v3", MLA | {"q_lora_rank": None, "rope_parameters": YARN}),
    ],
    ids=["vLLM's own model", "Transformers backend", "norm of v, shared caches", "MLA"],
)
def test_an_engine_gives_transformers_tokens_with_one_launch_a_layer(tmp_path, model_type, changes):
    tokens, logprobs = expected(saved_model(tmp_path, model_type, **changes))
    with plugin_log() as log, engine(tmp_path) as llm, counted() as counts:
        assert generated(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
    layers = changes.get("num_hidden_layers", 2)
    assert log == [f"ropekit fused {layers} of {layers} attention layers, 0 of them with their qkv projection"]
    assert counts == {"ropekit": layers * STEPS}


def test_mla_with_an_fp8_cache(tmp_path):
    saved_model(tmp_path, "deepseek_v3", **MLA)
    with engine(tmp_path, kv_cache_dtype="fp8", dtype="float16") as llm:
        with counted() as counts:
            ours = generated(llm)
        unfuse(llm)
        tokens, logprobs = generated(llm)
    assert counts == {"ropekit": LAUNCHES} and ours == (tokens, pytest.approx(logprobs, abs=0.1))


def fused_layers(model):
    return sum("ropekit_fusion" in vars(module) for module in model.modules())


def test_two_tensor_parallel_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    tokens, logprobs = expected(saved_model(tmp_path, "qwen3"))
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert generated(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
        assert llm.apply_model(fused_layers) == [2, 2]


def test_a_compiled_engine_has_one_operator_between_projection_and_attention(tmp_path, monkeypatch):
    """It has an FP8 cache, and the launch takes in the projection of each decode step."""
    pieces, split = [], backends.split_graph

    def noted(*args):
        graph, items = split(*args)
        pieces.extend([str(node.target) for node in item.graph.graph.nodes if "call" in node.op] for item in items)
        return graph, items

    monkeypatch.setattr(backends, "split_graph", noted)
    saved_model(tmp_path, "qwen3")
    arguments = {"dtype": "float16", "kv_cache_dtype": "fp8"}
    with ropekit.use_backend("triton"):
        with plugin_log() as log, engine(tmp_path, compilation={}, **arguments) as llm, counted() as counts:
            compiled = generated(llm)
        with engine(tmp_path, **arguments) as llm:
            unfuse(llm)
            tokens, logprobs = generated(llm)
    assert compiled == (tokens, pytest.approx(logprobs, abs=0.1))
    assert counts == {"ropekit": LAUNCHES} and log[0].endswith("2 of them with their qkv projection")
    assert len(pieces) == 5
    for before, between in (pieces[0:2], pieces[2:4]):  # Only attention is outside the pieces that CUDA graphs hold.
        assert before[-1] == "ropekit.vllm_prologue.default" and not re.search("rotary|split", str(before))
        assert between == ["vllm.unified_attention_with_output"]
    # The norms of the hidden states remain, and none of q or k.
    assert [sum("rms_norm" in name for name in piece) for piece in pieces[::2]] == [1, 2, 2]


def test_a_compiled_engine_gives_transformers_tokens(tmp_path):
    tokens, logprobs = expected(saved_model(tmp_path, "qwen3"))
    with engine(tmp_path, compilation={}) as llm, counted() as counts:
        assert generated(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
    assert counts == {"ropekit": LAUNCHES}
