import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close

from ropekit.compat import kunlun, vllm


@pytest.fixture(params=["packed", "multi_lora", "fused"])
def layout(request):
    return request.param


def laid_out(table, layout):
    cos, sin = table.chunk(2, -1)
    fused = torch.stack([torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)])[:, None]
    return {"packed": table, "multi_lora": table[None, None], "fused": fused}[layout]


def test_convert_table_goes_both_ways(layout):
    table = randn("cpu", 9, 8)
    assert_same(kunlun.convert_table(table, layout), laid_out(table, layout))
    assert_same(kunlun.convert_table(laid_out(table, layout), "packed"), table)


def test_split_norm_rope(device, layout):
    qkv, weights, table = randn(device, 5, 80), randn(device, 2, 16), randn(device, 9, 8)
    qkv[0] *= 1e-3  # small enough for epsilon to matter
    positions, before = torch.randint(9, (5,), device=device), qkv.clone()
    for named, eps in (({}, 1e-6), ({"eps": 1e-5}, 1e-5)):
        results = kunlun.Split_Norm_Rope(qkv, laid_out(table, layout), *weights, positions, 9, 3, 1, 16, 0.5, **named)
        for result, x, weight in zip(results, (qkv[:, :48], qkv[:, 48:64]), weights, strict=False):
            normed = eager.rms_norm(x.view(5, -1, 16), weight, eps)
            assert_close(result, eager.rotate_flat(normed, 16, table[positions].float()).flatten(1).bfloat16())
        assert all(result.is_contiguous() for result in results)
        assert_same((results[2], qkv), (before[:, 64:], before))


def test_rotary_embedding_overwrites_only_what_is_contiguous(layout):
    q, k, table = randn("cpu", 5, 64)[:, :48], randn("cpu", 5, 16), randn("cpu", 9, 8)
    positions, before = torch.randint(9, (5,)), q.clone()
    expected = [eager.rotate_flat(x, 16, table[positions], False) for x in (q, k)]
    new_q, new_k = kunlun.rotary_embedding(positions, q, k, 16, laid_out(table, layout), False)
    assert new_q.is_contiguous() and new_k is k
    assert_same((new_q, k, q), (*expected, before))


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 1, 2, 3, 4])])
def test_forward_keeps_a_yarn_layers_frequencies(layout, offsets):
    layer = vllm.YaRNScalingRotaryEmbedding(16, 16, 64, 10_000, True, 4, torch.bfloat16)
    positions, q, k = torch.randint(250, (5,)), randn("cpu", 5, 48), randn("cpu", 5, 16)
    expected = layer.forward_native(positions, q, k, offsets)
    layer.cos_sin_cache = kunlun.convert_table(layer.cos_sin_cache, layout)
    assert_same(kunlun.vllm_kunlun_forward_cuda(layer, positions, q, k, offsets), expected)
    assert_same((q, k), expected)


@pytest.mark.parametrize(("interleaved", "axis_of_pair"), [(False, [0, 0, 1, 2]), (True, [0, 1, 2, 0])])
def test_mrope_returns_new_tensors(layout, interleaved, axis_of_pair):
    layer = vllm.MRotaryEmbedding(16, 8, 10, 100, True, torch.bfloat16, [2, 1, 1], interleaved)
    positions, q, k = torch.randint(40, (3, 5)), randn("cpu", 5, 48), randn("cpu", 5, 16)
    rows = eager.mrope_rows(layer.cos_sin_cache, positions, axis_of_pair)
    expected = [eager.rotate_flat(x, 16, rows) for x in (q, k)]
    table = layer.cos_sin_cache = laid_out(layer.cos_sin_cache, layout)
    assert_same(kunlun.mrotary_embedding_fwd_v0(q, k, positions.int(), table, interleaved, 16, 8, 2, 1, 1), expected)
    assert_same(kunlun.vllm_kunlun_mrope_forward_cuda(layer, positions, q, k), expected)


def test_bad_tables_are_named():
    qkv, weight, table, positions = randn("cpu", 5, 80), randn("cpu", 16), randn("cpu", 9, 8), torch.arange(5)
    with pytest.raises(ValueError, match="rotary_dim is 16"):
        kunlun.Split_Norm_Rope(qkv, table, weight, weight, positions, 9, 3, 1, 16)
    with pytest.raises(ValueError, match=r"cos_sin_cache has shape \[3, 1, 9, 8\]"):
        kunlun.rotary_embedding(positions, qkv, None, 16, table.expand(3, 1, 9, 8), True)
    with pytest.raises(ValueError, match="layout is 'flat'"):
        kunlun.convert_table(table, "flat")
