"""`get_rope` under the signatures of vLLM's releases, and its scalings where vLLM's own are wrong."""

import pytest
import torch

from ropekit import Rope
from ropekit.compat.vllm import get_rope

pytestmark = pytest.mark.filterwarnings("error")

BLOCK = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500}
HALF = BLOCK | {"partial_rotary_factor": 0.5}
F64 = torch.float64
CHUNKS = {"chunk_size": 64, "local_size": 8}


@pytest.mark.parametrize(
    "call",
    [
        lambda: get_rope(16, 12, False, HALF, F64, dual_chunk_attention_config=None),
        lambda: get_rope(16, 12, False, HALF, F64, None),
        lambda: get_rope(16, 8, 12, 500, False, BLOCK, F64, 1.0, None),
        lambda: get_rope(16, 8, 12, False, BLOCK, F64),
        lambda: get_rope(16, 8, 12, is_neox_style=False, rope_parameters=BLOCK, dtype=F64),
        lambda: get_rope(16, 8, max_position=12, is_neox_style=False, rope_parameters=BLOCK, dtype=F64),
        lambda: get_rope(16, rotary_dim=8, max_position=12, is_neox_style=False, rope_parameters=BLOCK, dtype=F64),
        lambda: get_rope(16, 16, 12, False, HALF, F64, dual_chunk_attention_config=None),
        lambda: get_rope(16, 8, 12, False, HALF, F64),
        lambda: get_rope(16, 16, 12, False, BLOCK, F64, partial_rotary_factor=0.5),
    ],
)
def test_every_releases_arguments_give_the_same_layer(call):
    layer = call()
    assert (layer.head_size, layer.rotary_dim, layer.is_neox_style, layer.base) == (16, 8, False, 500)
    assert layer.cos_sin_cache.equal(get_rope(16, 12, False, HALF, F64).cos_sin_cache)


@pytest.mark.parametrize(
    "call",
    [
        lambda: get_rope(16, 12, dual_chunk_attention_config=CHUNKS),
        lambda: get_rope(16, 12, True, None, None, CHUNKS),
        lambda: get_rope(16, rotary_dim=16, max_position=12, dual_chunk_attention_config=CHUNKS),
        lambda: get_rope(16, 16, 12, 500, dual_chunk_attention_config=CHUNKS),
    ],
)
def test_dual_chunk_attention_is_refused(call):
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        call()


@pytest.mark.parametrize(("served", "stretch"), [(16, 1), (32, 1), (48, 1), (64, 1), (128, 3)])
def test_dynamic_ntk_starts_at_the_trained_length(served, stretch):
    block = {"rope_type": "dynamic", "factor": 2.0, "max_trained_positions": 64}
    table = get_rope(4, served, rope_parameters=block, dtype=F64).cos_sin_cache
    assert table.shape == (served, 4) and table[1, 3].asin() == pytest.approx(0.01 / stretch)


@pytest.mark.parametrize(("keys", "scale"), [({}, 1), ({"attn_factor": 1.5}, 1.5)])
def test_apply_yarn_scaling_false(keys, scale):
    block = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "apply_yarn_scaling": False}
    assert get_rope(4, 32, rope_parameters=block | keys).cos_sin_cache[0, 0] == scale


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
LONGROPE |= {"original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    "block",
    [
        YARN | {"attn_factor": 0.8, "extrapolation_factor": 1, "finetuned": True},
        YARN | {"attn_factor": 0.8, "mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"rope_type": "deepseek_yarn", "type": "yarn", "attn_factor": 0.8},
        YARN | {"rope_type": "deepseek_yarn", "attention_factor": 1.5, "truncate": False},
        LONGROPE | {"attention_factor": 1.5},
        LONGROPE | {"factor": 16},
        {"rope_type": "proportional", "factor": 4, "partial_rotary_factor": 0.5},
        {"rope_type": "dynamic", "alpha": 100, "factor": 1, "beta_fast": 32, "mscale": 1},
        {"rope_type": "dynamic", "factor": 2, "original_max_position_embeddings": 32},
        {"rope_type": "linear", "factor": 2, "original_max_position_embeddings": 8},
    ],
)
def test_a_block_means_what_it_means_in_a_config(block):
    config = {"model_type": "llama", "head_dim": 8, "max_position_embeddings": 32, "rope_parameters": block}
    expected = torch.cat(Rope.from_config(config).for_length(32).cos_sin(torch.arange(32), F64), -1)
    torch.testing.assert_close(get_rope(8, 32, rope_parameters=block, dtype=F64).cos_sin_cache[:32], expected)


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"factor": 3.0}, "factor"),
        (BLOCK | {"attn_factor": 2}, "attn_factor"),
        (BLOCK | {"mrope_section": [2, 1, 1]}, "mrope_section"),
        (BLOCK | {"type": "dynamic"}, "'linear' and type 'dynamic'"),
        (HALF | {"rope_dim": 2}, "rope_dim 2 and partial_rotary_factor"),
        (YARN | {"extrapolation_factor": 2}, "extrapolation_factor"),
        (YARN | {"attn_factor": 2, "attention_factor": 3}, "attn_factor"),
        (YARN | {"attn_factor": 2, "attention_factor": 3, "apply_yarn_scaling": False}, "attn_factor"),
        (YARN | {"apply_yarn_scaling": "false"}, "apply_yarn_scaling must be true or false"),
        (YARN | {"truncate": "false"}, "truncate must be true or false"),
        ({"mrope_section": [2, 1, 1], "mrope_interleaved": "false"}, "mrope_interleaved must be true or false"),
        ({"mrope_section": [2, 1, 1], "mrope_interleaved": True, "interleaved": False}, "disagree"),
        (YARN | {"rope_type": "dynamic"}, "original_max_position_embeddings"),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_every_time(block, named):
    for _ in range(2):
        with pytest.raises(ValueError, match=named):
            get_rope(8, 32, rope_parameters=block)


def test_the_arguments_without_a_base_read_rope_dim_as_the_current_ones_do():
    assert get_rope(8, 4, 32, True, {"rope_dim": None}).rotary_dim == 4
    with pytest.raises(ValueError, match="rope_dim 2 and partial_rotary_factor"):
        get_rope(8, 8, 32, True, HALF | {"rope_dim": 2})
