"""norm and store through the public verbs, against the steps that they replace."""

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close

from ropekit import QKNorm, Rope, Store, VNorm


def inputs(device, slots):
    q, k, v = randn(device, len(slots), 8, 16).split([4, 2, 2], 1)
    return q, k, v, torch.arange(3, 3 + len(slots), device=device), torch.tensor(slots, device=device)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_norm_covers_the_whole_head_and_comes_first(device, offset):
    q, k = randn(device, 3, 6, 24, dtype=torch.float32).split([4, 2], 1)
    rope, positions = Rope(24, rotary_dim=8), torch.arange(3, device=device)
    weights = randn(device, 24, dtype=torch.float32), randn(device, 2, 24, dtype=torch.float32)
    results = rope(q, k, positions, norm=QKNorm(*weights, eps=0.5, weight_offset=offset))
    for result, x, weight in zip(results, (q, k), weights, strict=True):
        assert_close(result, eager.rotate(eager.rms_norm(x, weight + offset, 0.5), *rope.cos_sin(positions)))


@pytest.mark.parametrize("keep_k", [True, False])
@pytest.mark.parametrize("layout", ["flat", "token-major", "head-major"])
def test_only_the_given_slots_change(device, layout, keep_k):
    q, k, v, positions, slots = inputs(device, [0, -1, 6])
    caches = {
        "flat": randn(device, 2, 12, 2, 16),
        "token-major": randn(device, 2, 3, 4, 2, 16),
        "head-major": randn(device, 2, 3, 2, 4, 16).transpose(2, 3),
    }[layout]
    (right_q, right_k), k_before = Rope(16)(q, k, positions), k.clone()
    expected = caches.reshape(2, 12, 2, 16).clone()
    expected[:, [0, 6]] = torch.stack([right_k, v])[:, [0, 2]]
    store = Store(k_cache=caches[0], v_cache=caches[1], v=v, slots=slots, keep_k=keep_k)
    results = Rope(16)(q, k, positions, store=store, inplace=True)
    assert results[0] is q and results[1] is (k if keep_k else None)
    assert_same((q, k, caches.reshape(2, 12, 2, 16)), (right_q, right_k if keep_k else k_before, expected))


def test_an_mla_cache_is_two_views_of_one_tensor(device):
    q, (latent, k) = randn(device, 2, 4, 24), randn(device, 2, 1, 40).split([32, 8], -1)
    cache, rope, slots = randn(device, 2, 4, 1, 40), Rope(8, pairing="interleaved"), torch.tensor([5, 2], device=device)
    expected = cache.clone()
    expected.view(8, 1, 40)[slots] = torch.cat([latent, rope(k, None, slots)[0]], -1)
    store = Store(k_cache=cache[..., 32:], v_cache=cache[..., :32], v=latent, slots=slots, keep_k=False)
    rope(q[..., 16:], k, slots, store=store, inplace=True)
    assert_same(cache, expected)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale", [[0.3], [1e-6, 40.0]])
def test_an_fp8_cache_gets_the_rounded_value_divided_and_saturated(device, fp8, scale):
    q, k, v, positions, slots = inputs(device, [0, 1, 2])
    caches, scale = torch.zeros(2, 3, 2, 16, device=device).to(fp8), torch.tensor(scale, device=device)
    store = Store(k_cache=caches[0], v_cache=caches[1], v=v, slots=slots, k_scale=scale, v_scale=scale)
    rotated = Rope(16)(q, k, positions, store=store)[1]
    assert_same(caches.float(), eager.to_fp8(torch.stack([rotated, v]).float() / scale[:, None], fp8).float())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_mlas_latent_is_normed_on_its_way_to_the_cache(device, fp8, inplace):
    q, (latent, k) = randn(device, 3, 4, 24), randn(device, 3, 1, 104).split([96, 8], -1)
    weight, given, slots = randn(device, 96), latent.clone(), torch.tensor([5, -1, 2], device=device)
    cache = torch.zeros(8, 1, 104, device=device).to(torch.float8_e4m3fn if fp8 else q.dtype)
    scale = torch.tensor(0.25, device=device) if fp8 else None
    store = Store(k_cache=cache[..., 96:], v_cache=cache[..., :96], v=latent, slots=slots, k_scale=scale, v_scale=scale)
    store.v_norm = VNorm(weight, eps=0.5, weight_offset=1.0)
    Rope(8, pairing="interleaved")(q[..., 16:], k, slots, store=store, inplace=inplace)
    normed = eager.rms_norm(given.double(), weight.double() + 1, 0.5).to(q.dtype)
    assert_same(latent, normed if inplace else given)  # A token without a slot is normed too.
    stored = eager.to_fp8(normed.float() / scale, cache.dtype) if fp8 else normed
    assert_same(cache.float()[[5, 2], :, :96], stored.float()[[0, 2]])


@pytest.mark.parametrize("flag", ["subtract_mean", "across_heads", "after_rotation"])
def test_vs_norm_takes_no_option_from_that_of_q_and_k(device, flag):
    q, k, _, positions, slots = inputs(device, [0, 1, 2])
    caches, norm = randn(device, 2, 3, 2, 16), QKNorm(None, None, eps=3.0, weight_offset=2.0, **{flag: True})
    weight = randn(device, 16)
    store = Store(k_cache=caches[0], v_cache=caches[1], v=k, slots=slots, v_norm=VNorm(weight))  # Gemma 4's v is its k.
    Rope(16)(q, k, positions, norm=norm, store=store)
    assert_same(caches[1], eager.rms_norm(k.double(), weight.double(), 1e-6).to(k.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_is_rounded_once_into_a_16_bit_cache(device, dtype):
    k, v = randn(device, 2, 3, 2, 16, dtype=torch.float32)
    caches, slots = torch.zeros(2, 3, 2, 16, dtype=dtype, device=device), torch.arange(3, device=device)
    rotated = Rope(16)(None, k, slots, store=Store(k_cache=caches[0], v_cache=caches[1], v=v, slots=slots))[1]
    assert_same(caches, torch.stack([rotated, v]).to(dtype))


@pytest.mark.parametrize("inplace", [False, True])
def test_mlas_call_compiles(inplace):
    def step(q, row, cache, weight, slots):
        latent, k = row.split([32, 8], -1)
        store = Store(k_cache=cache[..., 32:], v_cache=cache[..., :32], v=latent, slots=slots, v_norm=VNorm(weight))
        return rope(q[..., 16:], k, slots, store=store, inplace=inplace)

    rope, device = Rope(8, pairing="interleaved"), "cuda" if torch.cuda.is_available() else "cpu"
    given = [randn(device, *size, dtype=torch.float32) for size in ((3, 2, 24), (3, 1, 40), (8, 1, 40), (32,))]
    copies, slots = [x.clone() for x in given], torch.tensor([5, -1, 2], device=device)
    torch.compiler.reset()
    assert_close(torch.compile(step, fullgraph=True)(*given, slots), step(*copies, slots))
    assert_close(given, copies)


def test_writes_bump_versions(device):
    q, k, v = (randn(device, 2, 2, 16) for _ in range(3))
    k_cache, v_cache, slots = randn(device, 4, 2, 16), randn(device, 4, 2, 16), torch.arange(2, device=device)
    for _ in range(2):  # The second call finds its plan.
        before = [t._version for t in (q, k, v, k_cache, v_cache)]
        Rope(16)(q, k, slots, store=Store(k_cache=k_cache, v_cache=v_cache, v=v, slots=slots), inplace=True)
        bumped = [t._version > old for t, old in zip((q, k, v, k_cache, v_cache), before, strict=True)]
        assert bumped == [True, True, False, True, True]


@pytest.mark.parametrize("v_norm", [None, VNorm(None)])
def test_a_v_without_values(device, v_norm):
    q, k, v, positions, slots = inputs(device, [0, 1, 2])
    cache = torch.zeros_like(k)
    store = Store(k_cache=cache, v_cache=randn(device, 3, 2, 0), v=v[..., :0], slots=slots, v_norm=v_norm)
    assert_same(Rope(16)(q, k, positions, store=store)[1], cache)
