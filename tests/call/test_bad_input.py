"""Bad input raises with its cause and writes nothing; a bad index never reaches memory outside a tensor."""

import itertools
import os
import random

import pytest
import torch
from eager import assert_same, randn

import ropekit
from ropekit import QKNorm, Rope, Store, VNorm, rotate
from ropekit.plans.overlap import Footprint, overlap, overlaps_itself

FP8 = torch.float8_e4m3fn


def store(**changes):
    caches = {"k_cache": torch.ones(8, 2, 16), "v_cache": torch.ones(8, 2, 16)}
    return {"store": Store(**{**caches, "v": torch.randn(3, 2, 16), "slots": torch.arange(3), **changes})}


def fp8_out(scales):
    return {"inplace": False, "out": (torch.ones(3, 4, 16).to(FP8), torch.ones(3, 2, 16)), "out_scale": scales}


def tables(*shape, dtype=torch.float32):
    return {"cos": torch.rand(shape, dtype=dtype), "sin": torch.rand(shape, dtype=dtype)}


CASES = [
    ({"q": None, "k": None}, TypeError, "q must be a tensor if k is None"),
    ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ({"q": torch.ones(3, 4, 16, dtype=torch.int32)}, TypeError, "q has dtype torch.int32"),
    ({"q": torch.ones(16)}, ValueError, r"q has shape \[16\]"),
    ({"q": torch.ones(3, 1, 16).expand(3, 4, 16)}, ValueError, "q overlaps itself"),
    ({"k": torch.ones(3, 2, 16).half()}, TypeError, "k has dtype torch.float16, expected torch.float32"),
    ({"k": torch.ones(4, 2, 16)}, ValueError, r"k has shape \[4, 2, 16\]"),
    ({"k": torch.ones(3, 2, 32)}, ValueError, "head_dim=16"),
    ({"k": torch.ones(3, 2, 16, device="meta")}, ValueError, "k is on device meta"),
    (tables(9, 5), ValueError, "expected a width of 8 or 16"),
    (tables(1, 9, 8), ValueError, r"expected a table \[rows, width\]"),
    ({"sin": torch.ones(10, 8)}, ValueError, r"sin has shape \[10, 8\]"),
    ({"cos": None}, TypeError, "cos must be a tensor"),
    ({"positions": None}, ValueError, r"cos has token axes \[9\]"),
    ({"positions": torch.arange(4)}, ValueError, r"positions has token axes \[4\]"),
    ({"positions": torch.arange(1)}, ValueError, r"positions has token axes \[1\]"),
    ({"positions": torch.arange(3.0)}, TypeError, "positions has dtype torch.float32"),
    ({"positions": torch.tensor([0, 1, 9])}, IndexError, "positions holds 9, but cos and sin have 9 rows"),
    ({"positions": torch.tensor([0, 1, -1])}, IndexError, "positions holds -1"),
    ({"rotary_dim": 7}, ValueError, "expected an even number"),
    ({"rotary_dim": 16, "rotary_start": 2}, ValueError, "must select some of a head's 16 values"),
    ({"rotary_dim": 8.0}, TypeError, "rotary_dim must be an int"),
    ({"pairing": "neox"}, ValueError, "pairing is 'neox'"),
    ({"pairing": ["half"]}, ValueError, "pairing is"),
    ({"rounding": "nearest"}, ValueError, "rounding is 'nearest'"),
    ({"rounding": "stepwise", **tables(9, 8, dtype=torch.float64)}, TypeError, "needs q's dtype"),
    ({"rounding": "stepwise", "norm": QKNorm(None, None)}, ValueError, "cannot be combined with norm"),
    ({"head_axis": -1}, ValueError, "head_axis is -1"),
    ({"axes": [0] * 7}, ValueError, "axes has 7 entries"),
    ({"axes": [0] * 8}, ValueError, r"with axes, expected \[n_axes\]"),
    ({"axes": [2] * 8, "positions": torch.zeros(2, 3).long()}, ValueError, "n_axes > 2"),
    ({"norm": True}, TypeError, "norm must be a ropekit.QKNorm"),
    ({"norm": QKNorm(torch.ones(8), None)}, ValueError, r"q_weight has shape \[8\]"),
    ({"norm": QKNorm(None, None, eps=-1)}, ValueError, "eps is -1"),
    ({"out": (torch.ones(3, 4, 16), torch.ones(3, 2, 16))}, ValueError, "out must be None"),
    ({"inplace": False, "out": torch.ones(3, 4, 16)}, TypeError, "out must be a pair"),
    ({"inplace": False, "out": (torch.ones(3, 4, 16), None)}, ValueError, "out holds None for k"),
    ({"inplace": False, "out": (torch.ones(3, 4, 8), torch.ones(3, 2, 16))}, ValueError, "out for q has shape"),
    ({"norm": QKNorm(None, None, k_bias=torch.ones(8))}, ValueError, r"k_bias has shape \[8\]"),
    ({"norm": QKNorm(torch.ones(64), None)}, ValueError, r"q_weight has shape \[64\]"),
    ({"norm": QKNorm(None, torch.ones(64), across_heads=True)}, ValueError, r"or \[2, 16\] or \[32\]"),
    ({"norm": QKNorm(None, None, q_bias=torch.ones(16)), "q": None}, ValueError, "q_bias was given, but q is None"),
    ({"norm": QKNorm(None, None, subtract_mean="no")}, TypeError, "subtract_mean must be True or False"),
    (fp8_out(None), ValueError, "needs out_scale for q"),
    (fp8_out((None, torch.ones(1))), ValueError, "so it needs out_scale"),
    (fp8_out((torch.ones(1), torch.ones(1))), ValueError, "out_scale for k applies to FP8 outputs only"),
    (fp8_out((torch.ones(3), None)), ValueError, r"q_out_scale has shape \[3\]"),
    (fp8_out(torch.ones(2)), TypeError, "out_scale must be a pair"),
    ({"out_scale": (torch.ones(1), None)}, ValueError, "but out is None"),
    (store(slots=torch.tensor([0, 1, 8])), IndexError, "slots holds 8, but the cache has 8 slots"),
    (store(slots=torch.arange(2)), ValueError, "expected one slot a token"),
    (store(k_cache=torch.ones(8, 3, 16)), ValueError, r"k_cache has shape \[8, 3, 16\]"),
    (store(v_cache=torch.ones(9, 2, 16)), ValueError, r"v_cache has shape \[9, 2, 16\]"),
    (store(k_cache=torch.ones(8, 2, 16).double()), TypeError, "k_cache has dtype torch.float64"),
    (store(k_cache=torch.ones(8, 2, 16).to(FP8)), ValueError, "needs k_scale"),
    (store(k_cache=torch.ones(8, 2, 16).to(FP8), k_scale=torch.ones(3)), ValueError, "k_scale has shape"),
    (store(k_cache=torch.ones(8, 2, 16).to(FP8), k_scale=1.0), TypeError, "k_scale must be a tensor"),
    (store(k_scale=torch.ones(1)), ValueError, "FP8 caches only"),
    (store(v_norm=True), TypeError, "v_norm must be a ropekit.VNorm"),
    (store(v_norm=VNorm(torch.ones(2, 16))), ValueError, r"v_norm's weight has shape \[2, 16\]"),
    (store(v_norm=VNorm(None, eps=-1)), ValueError, "eps is -1, expected"),
    (store(v_norm=VNorm(None), v=None, v_cache=None), ValueError, "v_norm was given, but v is None"),
    (store(v_norm=VNorm(None), v=torch.ones(1, 2, 16).expand(3, 2, 16)), ValueError, "v overlaps itself"),
    (store(v_norm=VNorm(torch.ones(16, requires_grad=True))), RuntimeError, "v_weight requires grad"),
    (store(v_cache=None), ValueError, "both v and v_cache"),
    ({**store(), "k": None}, ValueError, "store needs k"),
]


@pytest.mark.filterwarnings("ignore:ropekit runs in plain PyTorch")
@pytest.mark.parametrize(("changes", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_it_raises_and_writes_nothing_even_after_a_good_call(changes, error, message):
    good = {"q": torch.randn(3, 4, 16), "k": torch.randn(3, 2, 16), "positions": torch.arange(3), **tables(9, 8)}
    rotate(**good, inplace=True)
    rotate(**good, **store(), inplace=True)
    bad = {**good, "inplace": True, **changes}
    given = [*bad.values(), *[getattr(bad.get("store"), name, None) for name in ("k_cache", "v_cache")]]
    tensors = [t for t in given if isinstance(t, torch.Tensor) and not t.is_meta]
    before = [t.double().clone() for t in tensors]
    with pytest.raises(error, match=message):
        rotate(**bad)
    assert_same([t.double() for t in tensors], before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_positions_in_16_bit_floats_are_refused(dtype):
    with pytest.raises(TypeError, match="positions has dtype"):
        Rope(4)(torch.ones(1, 1, 4), None, torch.ones(1, dtype=dtype))


def test_start_positions_are_not_spread_over_a_sequence():
    with pytest.raises(ValueError, match="positions has token axes"):
        Rope(4)(torch.ones(2, 3, 1, 4), None, torch.zeros(2, 1).long())


def test_overlap_is_checked_at_each_calls_own_addresses(device):
    qkv, positions, rope = randn(device, 4, 8, 16), torch.arange(3, device=device), Rope(16)
    rope(qkv[:3, :4], qkv[:3, 4:6], positions, inplace=True)
    before = qkv.clone()
    with pytest.raises(ValueError, match="q and k overlap"):
        rope(qkv[:3, :4], qkv[:3, 3:5], positions, inplace=True)
    with pytest.raises(ValueError, match="q and k overlap"):
        rope(*[qkv[:3]] * 2, positions, inplace=True)
    with pytest.raises(ValueError, match="q and the output for q overlap"):
        rope(qkv[:3], None, positions, out=(qkv[1:], None))
    with pytest.raises(ValueError, match="overlap"):
        store = Store(k_cache=qkv[:, 6:], v_cache=qkv[:, 6:], v=before[:3, :2], slots=positions)
        rope(qkv[:3, :4], qkv[:3, 4:6], positions, store=store)
    assert_same(qkv, before)


def test_overlap_agrees_with_listing_the_bytes():
    rng = random.Random(0)

    def starts(footprint):
        return [sum(steps) for steps in itertools.product(*[range(0, s * n, s) for s, n in footprint.axes])]

    for _ in range(2000):
        a, b = (
            Footprint(size, tuple((size * rng.randint(1, 12), rng.randint(2, 4)) for _ in range(rng.randint(0, 3))))
            for size in rng.choices([1, 2, 4], k=2)
        )
        distance = rng.randint(0, 40)
        shared = any(x - b.itemsize < y + distance < x + a.itemsize for x in starts(a) for y in starts(b))
        assert overlap(a, b, distance) == shared
        assert overlaps_itself(a) == (len(set(starts(a))) < len(starts(a)))


@pytest.fixture
def as_on_a_gpu():
    """The device for Triton's kernel, which cannot raise."""
    pytest.importorskip("triton")
    with ropekit.use_backend("triton"):
        yield "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.mark.parametrize("bad", [16, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("axes", [None, (0, 1)])
def test_the_kernel_answers_a_position_outside_the_table_with_nan(as_on_a_gpu, axes, bad):
    q, (cos, sin) = randn(as_on_a_gpu, 3, 2, 6), randn(as_on_a_gpu, 2, 16, 2)
    positions = torch.tensor([[1, 2, 3]] * 2 if axes else [1, 2, 3], device=as_on_a_gpu)
    expected = rotate(q, None, cos, sin, positions, rotary_dim=4, axes=axes)[0]
    positions.view(-1)[-2], expected[1, :, :4] = bad, torch.nan
    result = rotate(q, None, cos, sin, positions, rotary_dim=4, axes=axes)[0]
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [4, 2**32 + 1, 2**63 - 1])
def test_the_kernel_skips_a_slot_past_the_cache(as_on_a_gpu, bad):
    k, memory, slots = randn(as_on_a_gpu, 2, 1, 8), randn(as_on_a_gpu, 4, 2, 1, 8), torch.tensor([bad, 0])
    expected, positions = memory.clone(), torch.arange(2, device=as_on_a_gpu)
    expected[1, 0] = Rope(8)(k, k, positions, store=Store(k_cache=memory[1:3], slots=slots.to(as_on_a_gpu)))[1][1]
    assert_same(memory, expected)


def test_ropekit_check_raises_before_the_kernel_runs(as_on_a_gpu, monkeypatch):
    q, (cos, sin) = randn(as_on_a_gpu, 1, 2, 4), randn(as_on_a_gpu, 2, 16, 2)
    before = q.clone()
    monkeypatch.setenv("ROPEKIT_CHECK", "1")
    with pytest.raises(IndexError, match="positions holds 16"):
        rotate(q, None, cos, sin, torch.tensor([16], device=as_on_a_gpu), inplace=True)
    assert_same(q, before)


def test_a_backend_that_was_asked_for_is_never_swapped(monkeypatch):
    with pytest.raises(ValueError, match="backend is 'cuda'"), ropekit.use_backend("cuda"):
        pass
    monkeypatch.setenv("ROPEKIT_BACKEND", "fast")
    with pytest.raises(ValueError, match="ROPEKIT_BACKEND is 'fast'"):
        Rope(4)(torch.ones(1, 1, 4), None, torch.ones(1))
    monkeypatch.setenv("ROPEKIT_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="runs on cuda tensors"):
        Rope(6)(torch.ones(1, 7, 6), None, torch.ones(1))
