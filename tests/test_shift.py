"""Moving keys that are already rotated."""

import pytest
import torch
from eager import assert_same, randn, to_fp8

from ropekit import Rope, scaling
from ropekit.call import constants
from ropekit.call.operands import FP8
from ropekit.plans import cache

YARN = Rope(16, rotary_dim=8, rotary_start=4, scaling=scaling.Yarn(4.0, 64))


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("delta", [-40, 10**6, [3, -2, 0, 9, 1], [[3, -2, 0, 9, 1], [1, 1, 1, 1, 1]]], ids=str)
def test_shifted_keys_are_those_of_the_later_positions(device, delta):
    k, positions = randn(device, 2, 3, 5, 16, dtype=torch.float32), torch.arange(50, 55, device=device)
    delta = delta if isinstance(delta, int) else torch.tensor(delta, device=device)
    keys = YARN(None, k, positions, head_axis=1)[1]
    assert YARN.shift(keys, delta, head_axis=1) is None
    assert_near(keys, YARN(None, k, positions + delta, head_axis=1)[1])


def test_an_int_moves_every_axis_and_a_tensor_each_its_own(device):
    rope, k = Rope(8, axes=(0, 1, 1, 2)), randn(device, 4, 2, 8, dtype=torch.float32)
    positions, delta = torch.randint(99, (2, 3, 4), device=device)
    keys = rope(None, k, positions)[1]
    rope.shift(keys, 7)
    rope.shift(keys, delta)
    assert_near(keys, rope(None, k, positions + delta + 7)[1])


@pytest.mark.parametrize("form", ["flat", "paged", "head-major pages"])
@pytest.mark.parametrize("delta", [-9, [1, 2, 3, 4]], ids=str)
def test_only_the_slots_move(device, form, delta):
    memory, slots = randn(device, 3, 2, 4, 16, dtype=torch.float32), torch.tensor([11, -1, 0, 6], device=device)
    k_cache = {"flat": memory.view(12, 2, 16), "paged": memory.view(3, 4, 2, 16)}.get(form, memory.transpose(1, 2))
    delta = delta if isinstance(delta, int) else torch.tensor(delta, device=device)
    expected = k_cache.reshape(12, 2, 16).clone()
    moved = expected[slots]
    YARN.shift(moved, delta)
    expected[slots[slots >= 0]] = moved[slots >= 0]
    YARN.shift(k_cache, delta, slots=slots)
    assert_same(k_cache.reshape(12, 2, 16), expected)


@pytest.mark.parametrize("with_slots", [False, True])
@pytest.mark.parametrize("fp8", FP8)
def test_every_fp8_value_is_read_and_saturates(device, fp8, with_slots):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    keys = torch.stack([codes, codes.flip(0)]).view(2, 32, 8).transpose(0, 1).reshape(8, 4, 16).view(fp8).clone()
    expected = keys.float()
    Rope(16).shift(expected, 1)
    Rope(16).shift(keys, 1, slots=torch.arange(8, device=device) if with_slots else None)
    torch.testing.assert_close(keys.float(), to_fp8(expected, fp8).float(), rtol=0, atol=0, equal_nan=True)


def test_a_new_int_makes_no_plan_and_no_constant(device, monkeypatch):
    monkeypatch.setattr(cache, "_plans", {})
    YARN.shift(randn(device, 3, 2, 16), 1)
    before = len(constants._uploaded)
    for delta in range(2, 6):
        YARN.shift(randn(device, delta, 2, 16), delta)
    assert sum(map(len, cache._plans.values())) == 1 and len(constants._uploaded) == before


@pytest.mark.parametrize("with_slots", [False, True])
def test_one_graph_serves_every_delta(with_slots):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    keys, slots = randn(device, 6, 2, 16), torch.tensor([4, 1], device=device) if with_slots else None
    torch.compiler.reset()
    expected, compiled = (
        keys.clone(),
        torch.compile(YARN.shift, fullgraph=True, dynamic=True, backend="inductor" if keys.is_cuda else "aot_eager"),
    )
    for delta in (5, 9):
        with torch.compiler.set_stance("default" if delta == 5 else "fail_on_recompile"):
            compiled(keys, delta, slots=slots)
        YARN.shift(expected, delta, slots=slots)
    assert_same(keys, expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_deltas():
    keys, delta, graph = (
        randn("cuda", 6, 2, 16),
        torch.zeros(6, dtype=torch.int64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    expected = keys.clone()
    with torch.cuda.graph(graph):
        YARN.shift(keys, delta)
        YARN.shift(keys, 3)
    delta.fill_(5)
    graph.replay()
    for each in (5, 3):
        YARN.shift(expected, each)
    assert_same(keys, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"delta": 1.5}, TypeError, "delta must be an int or an integer tensor"),
        ({"delta": True}, TypeError, "delta must be an int"),
        ({"delta": 2**63}, ValueError, "delta is"),
        ({"delta": torch.ones(4)}, TypeError, "delta has dtype torch.float32"),
        ({"delta": torch.arange(3)}, ValueError, r"delta has token axes \[3\]"),
        ({"k_cache": torch.ones(4, 2, 8)}, ValueError, "head_dim=16"),
        ({"k_cache": torch.ones(4, 2, 16, requires_grad=True)}, RuntimeError, "not differentiable"),
        ({"k_cache": torch.ones(1, 2, 16).expand(4, 2, 16)}, ValueError, "overlaps itself"),
        ({"k_cache": None}, TypeError, "k_cache must be a tensor"),
        ({"slots": torch.tensor([0, 4])}, IndexError, "slots holds 4, but the cache has 4 slots"),
        ({"slots": [0]}, TypeError, "slots must be a tensor"),
        ({"slots": torch.ones(2)}, TypeError, "slots has dtype"),
        ({"slots": torch.arange(2), "head_axis": 0}, ValueError, "with slots it must be -2"),
        ({"slots": torch.arange(2), "k_cache": torch.ones(2, 16)}, ValueError, r"with slots, expected \[slots"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(changes, error, message):
    arguments = {"k_cache": torch.ones(4, 2, 16), "delta": 3, **changes}
    with pytest.raises(error, match=message):
        YARN.shift(**arguments)
    assert arguments["k_cache"] is None or (arguments["k_cache"] == 1).all()
