"""The plugin in real engines. test_vllm.py runs these tests."""

import re

import pytest
from engines import STEPS, counted, engine, expected, generated, plugin_log, saved_model, unfuse
from vllm import plugins
from vllm.compilation import backends

import ropekit

LAUNCHES = 2 * STEPS  # one for each layer and step
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("ROPEKIT_VLLM", "1")
    monkeypatch.setattr(plugins, "plugins_loaded", False)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("qwen3", {}), ("llama", {}), ("qwen2", {}), ("mistral", {}), ("gemma3_text", WINDOWS)],
)
def test_an_engine_gives_transformers_tokens_with_one_launch_a_layer(tmp_path, model_type, changes):
    tokens, logprobs = expected(saved_model(tmp_path, model_type, **changes))
    with plugin_log() as log, engine(tmp_path) as llm, counted() as counts:
        assert generated(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
    assert counts == {"ropekit": LAUNCHES}
    assert log == ["ropekit fused 2 of 2 attention layers, 0 of them with their qkv projection"]


def fused_layers(model):
    return sum("ropekit_fusion" in vars(module) for module in model.modules())


def test_two_tensor_parallel_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    tokens, logprobs = expected(saved_model(tmp_path, "qwen3"))
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert generated(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
        assert llm.apply_model(fused_layers) == [2, 2]


def test_a_model_that_cannot_be_fused_runs_vllms_own_code(tmp_path):
    # Its queries are scaled from position 4 on.
    rope = {"rope_type": "default", "rope_theta": 1e4}
    scaling = {"original_max_position_embeddings": 4, "beta": 0.5}
    saved_model(tmp_path, "mistral", rope_parameters=rope, llama_4_scaling=scaling)
    with plugin_log() as log, engine(tmp_path) as llm, counted() as counts:
        generated(llm)
        (classes,) = llm.apply_model(lambda model: {type(module).__name__ for module in model.modules()})
    assert counts == {"vllm": LAUNCHES} and "RotaryEmbedding" in classes
    assert log[0].startswith("ropekit fused 0 of 2") and "self_attn.attn and 1 more to vLLM: its forward" in log[1]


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
    for before, between in (pieces[0:2], pieces[2:4]):
        assert before[-2] == "ropekit.vllm_project.default" and re.search(r"\bempty\b", before[-1])
        assert between == ["ropekit.vllm_prologue.default", "vllm.unified_attention_with_output"]
