"""Every kind of q/k norm, through the public calls and against float64."""

import eager
import pytest
import torch
import torch.nn.functional as F
from eager import assert_same, randn

import ropekit
from ropekit import QKNorm, Rope, Store

# A norm's flags, whether it has biases, the heads of q and k, their size, and how much of them rotates.
KINDS = {
    "Wan 14B": ({"across_heads": True}, False, (40, 40), 128, 128),
    "MiniMax-M2": ({"across_heads": True}, False, (48, 8), 128, 64),
    "odd heads": ({"across_heads": True, "subtract_mean": True}, True, (13, 3), 24, 16),
    "CogVideoX": ({"subtract_mean": True}, True, (3, 3), 64, 64),
    "Phi": ({"subtract_mean": True}, True, (4, 2), 80, 32),
    "a bias alone": ({}, True, (2, 1), 16, 16),
    "Hunyuan": ({"after_rotation": True}, False, (4, 1), 128, 128),
    "all at once": ({"after_rotation": True, "across_heads": True, "subtract_mean": True}, True, (5, 2), 24, 8),
}


def inputs(kind, device, tokens, dtype):
    """The Rope, positions, and the tensors: q, k, their weights and any biases."""
    flags, biased, heads, dim, width = KINDS[kind]
    sizes = [n * dim if flags.get("across_heads") else dim for n in heads]
    tensors = [randn(device, tokens, n, dim, dtype=dtype) for n in heads]
    tensors += [1 + randn(device, size, dtype=dtype) / 4 for size in sizes]
    tensors += [randn(device, size, dtype=dtype) for size in sizes if biased]
    return Rope(dim, rotary_dim=width), torch.randint(9999, (tokens,), device=device), tensors


def fused(kind, rope, positions, q, k, q_weight, k_weight, q_bias=None, k_bias=None, **options):
    return rope(
        q, k, positions, norm=QKNorm(q_weight, k_weight, q_bias=q_bias, k_bias=k_bias, **KINDS[kind][0]), **options
    )


def exact(kind, rope, positions, *tensors):
    flags, results = KINDS[kind][0], []
    cos, sin = eager.table(positions, eager.frequencies(rope.rotary_dim)).chunk(2, -1)
    for x, weight, *bias in (tensors[0::2], tensors[1::2]):
        x = eager.rotate(x.double(), cos, sin) if flags.get("after_rotation") else x.double()
        flat = x.flatten(1) if flags.get("across_heads") else x
        flat = (F.layer_norm if flags.get("subtract_mean") else F.rms_norm)(flat, flat.shape[-1:], eps=1e-6)
        x = (flat * weight.double() + sum(bias)).view(x.shape)
        results.append(x if flags.get("after_rotation") else eager.rotate(x, cos, sin))
    return results


def assert_rounded_once(results, expected):
    for result, right in zip(results, expected, strict=True):
        eps = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result.double(), right.double(), rtol=0.51 * eps + 1e-5, atol=3e-5)


@pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(device, kind, dtype):
    rope, positions, tensors = inputs(kind, device, 19 if device.type == "cuda" else 3, dtype)
    wide = [t.double().requires_grad_() for t in tensors]
    results, expected = (
        fused(kind, rope, positions, *[t.requires_grad_() for t in tensors]),
        exact(kind, rope, positions, *wide),
    )
    assert_rounded_once(results, expected)
    grads = [torch.randn_like(result) for result in results]
    assert_rounded_once(
        torch.autograd.grad(results, tensors, grads), torch.autograd.grad(expected, wide, [g.double() for g in grads])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_alone_and_in_a_batch(device, kind):
    tokens = 3000 if device.type == "cuda" else 4
    rope, positions, (q, k, *parameters) = inputs(kind, device, tokens, torch.float32)

    def with_gradients(part):
        leaves = [x[part].clone().requires_grad_() for x in (q, k)]
        results = fused(kind, rope, positions[part], *leaves, *parameters)
        return [*results, *torch.autograd.grad(results, leaves, [x[part].cos() for x in (q, k)])]

    whole = with_gradients(slice(None))
    for part in (slice(2, 3), slice(1, tokens // 40 + 3)):
        assert_same(with_gradients(part), [x[part] for x in whole])


@pytest.mark.parametrize("kind", ["MiniMax-M2", "Phi", "all at once"])
def test_with_a_store(device, kind):
    rope, positions, (q, k, *parameters) = inputs(kind, device, 3, torch.bfloat16)
    expected, v, caches = fused(kind, rope, positions, q, k, *parameters), k.cos(), k.new_zeros(2, 4, *k.shape[1:])
    store = Store(
        k_cache=caches[0], v_cache=caches[1], v=v, slots=torch.tensor([3, -1, 0], device=device), keep_k=False
    )
    fused(kind, rope, positions, q, k, *parameters, store=store, inplace=True)
    assert_same((q, caches[0, [3, 0]], caches[1, [3, 0]]), (expected[0], expected[1][[0, 2]], v[[0, 2]]))
    assert not caches[:, 1:3].any()


@pytest.mark.parametrize("kind", ["Phi", "odd heads"])
def test_a_large_mean_does_no_harm(device, kind):
    rope, positions, (q, k, *parameters) = inputs(kind, device, 2, torch.float32)
    arguments = (kind, rope, positions, q + 1000, k - 1000, *parameters)
    torch.testing.assert_close([x.double() for x in fused(*arguments)], exact(*arguments), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["Phi", "all at once"])
def test_it_compiles_and_trains(kind, device):
    rope, positions, tensors = inputs(kind, device, 3, torch.float32)
    torch.compiler.reset()
    found = []
    for function in (fused, torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")):
        results = function(kind, rope, positions, *[t.requires_grad_() for t in tensors])
        found.append([*results, *torch.autograd.grad(results, tensors, [x.detach().cos() for x in results])])
    assert_same(*found)


def test_either_side_may_be_none(device):
    rope, positions, (q, k, q_weight, k_weight, *biases) = inputs("odd heads", device, 3, torch.float32)
    both = fused("odd heads", rope, positions, q, k, q_weight, k_weight, *biases)
    assert_same(fused("odd heads", rope, positions, None, k, None, k_weight, None, biases[1]), (None, both[1]))
    assert_same(fused("odd heads", rope, positions, q, None, q_weight, None, biases[0]), (both[0], None))


def test_past_the_gpu_kernels_limit_it_warns_and_is_right():
    pytest.importorskip("triton")
    q = torch.randn(2, 257, 128, device="cuda" if torch.cuda.is_available() else "cpu")
    ropekit.backends.warn_slow.cache_clear()
    with ropekit.use_backend("triton"), pytest.warns(ropekit.SlowPathWarning, match="at most 32768"):
        result = Rope(128)(q, None, q.new_zeros(2), norm=QKNorm(None, None, across_heads=True))[0]
    torch.testing.assert_close(result, F.rms_norm(q, q.shape[1:], eps=1e-6))


def test_a_weight_for_q_is_not_taken_for_a_bias_for_k(device):
    (q, k), (weight, bias) = randn(device, 2, 3, 4, 32, dtype=torch.float32), randn(device, 2, 32, dtype=torch.float32)
    rope, positions = Rope(32), torch.arange(3, device=device)
    expected = rope(F.rms_norm(q, [32], weight, 1e-6), F.rms_norm(k, [32], None, 1e-6) + bias, positions)
    torch.testing.assert_close(rope(q, k, positions, norm=QKNorm(weight, None, k_bias=bias)), expected)
