"""`compat.vllm`'s layers beside vLLM's, and the plugin's entry point. test_vllm.py runs these tests."""

import copy

import pytest
import torch
from eager import assert_same, randn
from engines import plugin_log
from torch.testing import assert_close
from vllm import envs, plugins
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding as real
from vllm.v1.worker.worker_base import WorkerBase

from ropekit.compat import vllm as ours

HEAD, LENGTH, BF16 = 32, 256, torch.bfloat16
SHORT = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN, MROPE = {"rope_type": "yarn", **SHORT}, {"mrope_section": [6, 5, 5]}
PARAMETERS = {
    "default": {},
    "partial": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "rope_dim": {"rope_dim": 12},
    "linear": {"rope_type": "linear", "factor": 2.5},
    "linear, several": {"rope_type": "linear", "factor": [1.0, 2.0, 4.0]},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0, "max_trained_positions": 64},
    "dynamic, untrained": {"rope_type": "dynamic", "factor": 1.5, "max_trained_positions": 300},
    "alpha": {"rope_type": "dynamic", "alpha": 1000.0},
    "ntk": {"rope_type": "ntk", "factor": 4.0},
    "ntk, mixed": {"rope_type": "ntk", "factor": 4.0, "mixed_b": 0.625},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    "yarn": YARN,
    "yarn, untruncated": {**YARN, "truncate": False, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.25},
    "yarn, mscales": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn, one mscale": {**YARN, "mscale": 0.7},
    "deepseek": {"rope_type": "deepseek_yarn", "mscale": 0.7, "mscale_all_dim": 1.3, **SHORT},
    "deepseek, one mscale": {"rope_type": "deepseek_llama_scaling", "mscale": 0.7, **SHORT},
    "mrope": MROPE,
    "mrope, interleaved": {"mrope_section": [8, 4, 4], "mrope_interleaved": True},
    "mrope, yarn": {**MROPE, **YARN},
}
every_layer = pytest.mark.parametrize("parameters", PARAMETERS.values(), ids=PARAMETERS)
both_pairings = pytest.mark.parametrize("neox", [True, False])


@pytest.fixture(scope="module")
def config():
    return VllmConfig(device_config=DeviceConfig("cpu"))


@pytest.fixture(autouse=True)
def fresh_vllm(config, monkeypatch):
    monkeypatch.delenv("ROPEKIT_VLLM", raising=False)
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setattr(WorkerBase, "__init__", WorkerBase.__init__)
    with set_current_vllm_config(config):
        yield
    real._ROPE_DICT.clear()


@pytest.fixture
def switch_on(monkeypatch):
    def load():
        monkeypatch.setenv("ROPEKIT_VLLM", "1")
        plugins.plugins_loaded = False
        plugins.load_general_plugins()

    return load


def inputs(layer, tokens=7):
    """positions, and q and k as slices of a projection."""
    axes = (3,) if getattr(layer, "mrope_section", None) else ()
    qkv = randn("cpu", tokens, 5, HEAD)
    return torch.randint(LENGTH, (*axes, tokens)), qkv[:, :3], qkv[:, 3:4]


def assert_rotates_in_place_as(native, layer, positions, q, k, *offsets):
    expected = native(positions, q, k, *offsets)
    assert_same(layer(positions, q, k, *offsets), expected)
    assert_same((q, k), expected)


@every_layer
@both_pairings
def test_our_layers_agree_with_forward_native(parameters, neox):
    layer = ours.get_rope(HEAD, LENGTH, neox, parameters, torch.float32)
    if parameters.get("max_trained_positions", 0) > LENGTH:  # vLLM scales such a layer, and the models do not.
        parameters = {}
    theirs = real.get_rope(HEAD, LENGTH, neox, parameters, torch.float32)
    assert (layer.rotary_dim, layer.is_neox_style) == (theirs.rotary_dim, theirs.is_neox_style)
    assert getattr(layer, "scaling_factor_to_offset", None) == getattr(theirs, "scaling_factor_to_offset", None)
    error = LENGTH * 4 * 2.0**-22  # of vLLM's float32 angles, in the longest table
    assert_close(layer.cos_sin_cache, theirs.cos_sin_cache, atol=error, rtol=0)
    positions, q, k = inputs(layer)
    arguments = positions, q.float(), k.float()
    assert_close(layer.forward_native(*arguments), theirs.forward_native(*arguments), atol=error, rtol=0)

    theirs, layer = real.get_rope(HEAD, LENGTH, neox, parameters, BF16), copy.deepcopy(layer)
    layer.cos_sin_cache = theirs.cos_sin_cache  # From the same table, every bit is the same.
    assert_rotates_in_place_as(theirs.forward_native, layer, positions, q, k)


@pytest.mark.parametrize("length", [64, LENGTH])
def test_our_longrope_agrees_when_the_server_runs_at_full_length(config, monkeypatch, length):
    monkeypatch.setattr(config, "model_config", type("Model", (), {"max_model_len": length}))
    factors = {"short_factor": (1 + torch.rand(16)).tolist(), "long_factor": (4 + torch.rand(16)).tolist()}
    parameters = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    theirs, layer = (side.get_rope(HEAD, length, True, parameters, torch.float32) for side in (real, ours))
    arguments = torch.randint(length, (7,)), torch.randn(7, 3 * HEAD), torch.randn(7, HEAD)
    assert_close(layer.forward_native(*arguments), theirs(*arguments), atol=length * 2.0**-20, rtol=0)


def test_the_plugin_is_found_and_changes_nothing_by_itself():
    assert "ropekit" in plugins.load_plugins_by_group("vllm.general_plugins")
    factors = envs.compile_factors()
    plugins.load_general_plugins()
    assert envs.compile_factors() == factors
    assert type(real.get_rope(HEAD, LENGTH)) is real.RotaryEmbedding


def test_the_plugin_stands_back_if_it_cannot_find_the_workers(switch_on, monkeypatch):
    monkeypatch.delattr("vllm.v1.worker.worker_base.WorkerBase")
    with plugin_log() as log:
        switch_on()
    assert log[0].endswith("this vLLM has no vllm.v1.worker.worker_base.WorkerBase")


def test_the_plugin_gets_its_own_compile_cache_and_hands_its_variables_to_workers(switch_on, monkeypatch):
    factors = envs.compile_factors()
    monkeypatch.setenv("ROPEKIT_PDL", "0")
    monkeypatch.delenv("ROPEKIT_CHECK", raising=False)
    switch_on()
    assert envs.compile_factors() != factors
    assert envs.environment_variables["ROPEKIT_PDL"]() == "0" and "ROPEKIT_CHECK" not in envs.environment_variables
    assert type(real.get_rope(HEAD, LENGTH)) is real.RotaryEmbedding
