"""FP8 outputs, in every format."""

import pytest
import torch
from eager import assert_same, randn, to_fp8

from ropekit import QKNorm, Rope, Store, rotate
from ropekit.call.operands import FP8


def as_bytes(*tensors):
    return [t.view(torch.uint8) for t in tensors]


@pytest.mark.parametrize("fp8", FP8)
def test_results_are_rounded_divided_and_saturated(device, fp8):
    q, k, (cos, sin) = randn(device, 3, 4, 16), randn(device, 3, 2, 16), randn(device, 2, 3, 4)
    scales = torch.tensor([1e-5, 0.3, 7, 4e4], device=device), torch.tensor(0.1, device=device)
    out, plain = (q.to(fp8), k.to(fp8)), rotate(q, k, cos, sin, rotary_dim=8)
    results = rotate(q, k, cos, sin, rotary_dim=8, out=out, out_scale=scales)
    assert results[0] is out[0] and results[1] is out[1]
    expected = [to_fp8(x.float() / scale.view(-1, 1), fp8) for x, scale in zip(plain, scales, strict=True)]
    assert_same(as_bytes(*out), as_bytes(*expected))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keep_k", [False, True])
def test_fp8_queries_with_a_norm_and_a_store(device, keep_k, compiled):
    q, k, v = randn(device, 3, 4, 16).split([2, 1, 1], 1)
    rope, slots, scale = Rope(16), torch.tensor([2, 0, 1], device=device), torch.full((1,), 0.02, device=device)
    norm, fp8 = QKNorm(randn(device, 16), randn(device, 16)), torch.float8_e4m3fn
    plain, q8, caches = rope(q, k, slots, norm=norm), q.to(fp8), torch.zeros(2, 3, 1, 16, device=device).to(fp8)
    k, caches = k.clone(), [cache.clone() for cache in caches]

    def step():
        store = Store(
            k_cache=caches[0], v_cache=caches[1], v=v, slots=slots, k_scale=scale, v_scale=scale, keep_k=keep_k
        )
        return rope(q, k, slots, norm=norm, store=store, out=(q8, k if keep_k else None), out_scale=(scale, None))

    torch.compiler.reset()
    results = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)()
    expected = [to_fp8(x.float() / scale, fp8) for x in (*plain, v)]
    assert_same(as_bytes(q8, *[cache.view(torch.uint8)[slots] for cache in caches]), as_bytes(*expected))
    assert_same(results[1], plain[1] if keep_k else None)


def test_k_is_stored_without_a_q(device):
    k, cache, slots = (
        randn(device, 2, 3, 8),
        torch.zeros(4, 3, 8, device=device).bfloat16(),
        torch.tensor([3, 1], device=device),
    )
    assert Rope(8)(None, k, slots, store=Store(k_cache=cache, slots=slots, keep_k=False)) == (None, None)
    assert_same(cache[slots], Rope(8)(k, None, slots)[0])
