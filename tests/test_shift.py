"""Moving keys that are already rotated."""

import re
from pathlib import Path

import pytest
import torch
from eager import assert_same, randn

import ropekit
from ropekit import Rope, scaling, use_backend
from ropekit.call import constants
from ropekit.call.operands import FP8
from ropekit.plans import cache

NARROW = (torch.bfloat16, torch.float16, *FP8)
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


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_one_distance_for_each_sequence_can_move_every_axis(device, batch):
    rope, k = Rope(8, axes=(0, 1, 1, 2)), randn(device, batch, 4, 2, 8, dtype=torch.float32)
    positions, delta = torch.randint(99, (3, batch, 4), device=device), torch.randint(99, (3, batch, 1), device=device)
    keys = rope(None, k, positions)[1]
    with pytest.raises(ValueError, match=r"every axis alike, pass delta\[None, ...\]"):
        rope.shift(keys, delta[0])
    rope.shift(keys, delta[0][None, ...])
    rope.shift(keys, delta)
    assert_near(keys, rope(None, k, positions + delta[0] + delta)[1])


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
    values = codes.view(fp8).float()
    values = values[values.isfinite()].unique()
    expected = expected.clamp(values[0], values[-1])
    found = ~expected.isnan()
    assert_same(keys.float().isnan(), ~found)
    above = values[torch.searchsorted(values, expected[found])]
    below = values[torch.searchsorted(values, expected[found], right=True) - 1]
    assert ((keys.float()[found] == above) | (keys.float()[found] == below)).all()


@pytest.mark.parametrize("with_slots", [False, True])
@pytest.mark.parametrize("dtype", [*NARROW, torch.float32], ids=str)
def test_a_shift_by_zero_keeps_any_bits(device, dtype, with_slots):
    memory = torch.randint(256, (4, 8, 16 * dtype.itemsize), dtype=torch.uint8, device=device)
    before, slots = memory.clone(), torch.arange(4, device=device) if with_slots else None
    YARN.shift(memory.view(dtype), 0, slots=slots)
    YARN.shift(memory.view(dtype), torch.tensor([0, 0, 1, 0], device=device), slots=slots)
    assert (memory != before).flatten(1).any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_the_same_keys_round_the_same_way_anywhere(device, dtype, pairing):
    rope = Rope(48, rotary_dim=40, rotary_start=2, pairing=pairing)
    keys = (torch.randn(3, 2, 48) * torch.tensor([[1], [4 * torch.finfo(dtype).tiny]])).to(dtype)
    batch, alone = keys.to(device, copy=True), keys[2:, 1:].to(device, copy=True)
    rope.shift(batch, -3)
    rope.shift(alone, -3, slots=torch.tensor([0], device=device))
    assert_same(alone.float(), batch[2:, 1:].float())
    with use_backend("torch"):
        rope.shift(keys, -3)
    assert (batch.cpu().float() != keys.float()).sum() <= 2  # The last bit of an angle can tip a value.


@pytest.mark.parametrize(
    ("dtype", "steps", "most"),  # Rounding to nearest gives 0.45, 0.06 and 0.47.
    [(torch.bfloat16, 1024, 0.08), (torch.float16, 1024, 0.012), (torch.float8_e4m3fn, 64, 0.22)],
    ids=str,
)
def test_the_errors_of_many_small_shifts_cancel(dtype, steps, most):
    rope, keys = Rope(128, base=5e5), torch.randn(4, 8, 128).to(dtype)
    right = rope(None, keys.double(), torch.full((4,), -steps))[1]
    for _ in range(steps):
        rope.shift(keys, -1)
    assert (keys.double() - right).norm() < most * right.norm()


@pytest.mark.parametrize("fp8", FP8)
def test_many_shifts_do_not_make_fp8_keys_grow(fp8):
    rope, keys = Rope(128, base=5e5), torch.randn(4, 8, 128).to(fp8)
    before = keys.float().norm()
    for _ in range(1024):
        rope.shift(keys, -1)
    assert 0.5 < keys.float().norm() / before < 1.2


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


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*", "ignore::ropekit.SlowPathWarning"
)
def test_tracers_and_the_default_dtype_change_no_bit():
    def move(keys):
        YARN.shift(keys, 3)
        return keys

    keys = randn("cpu", 3, 2, 4, 16)
    with use_backend("torch"):
        expected = move(keys.clone())
        assert_same(torch.vmap(move)(keys.clone()), expected)
        if hasattr(torch.jit, "trace"):
            assert_same(torch.jit.trace(move, keys.clone(), check_trace=False)(keys.clone()), expected)
        torch.set_default_dtype(torch.float64)
        try:
            assert_same(move(keys.clone()), expected)
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW[:4]], ids=str)
def test_the_manuals_window_holds_each_key_rounded_once(dtype):
    page = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
    loop = re.search(r"^for t in range\(sinks.*?(?=^```)", page, re.M | re.S)[0]
    rope, keys = Rope(16), torch.randn(500, 2, 16).to(torch.bfloat16 if dtype in FP8 else dtype)
    k_cache, scale = torch.zeros(16, 2, 16).to(dtype), torch.tensor(1.0) if dtype in FP8 else None
    names = {"rope": rope, "keys": keys, "k_cache": k_cache, "sinks": 4, "window": 12, "scale": scale, "device": "cpu"}
    exec(loop.replace("keep_k", "k_scale=scale, keep_k"), names | {"torch": torch, "ropekit": ropekit})
    right = rope(None, torch.cat([keys[:4], keys[-12:]]), torch.arange(484, 500))[1].to(dtype).float()
    assert_same(k_cache.float(), torch.cat([right[:4], right[4:].roll((488 - 4) % 12, 0)]))
