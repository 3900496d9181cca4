"""The plan cache: what it reuses, what it tells apart, and what it lets go."""

import gc
import weakref

import eager
import pytest
import torch
from eager import assert_same, randn

from ropekit import Rope, rotate
from ropekit.plans import cache


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    monkeypatch.setattr(cache, "_plans", {})
    return lambda: sum(map(len, cache._plans.values()))


@pytest.mark.parametrize("inplace", [False, True])
def test_one_plan_serves_every_length(device, plans, inplace):
    cos, sin = randn(device, 2, 40, 8)
    for tokens in (5, 2, 1, 0, 33):
        q, k, _ = randn(device, tokens, 5, 16).split([3, 1, 1], 1)
        positions = torch.randint(40, (tokens,), device=device)
        expected = [eager.rotate_once(x, cos[positions], sin[positions]) for x in (q, k)]
        assert_same(rotate(q, k, cos, sin, positions, inplace=inplace), expected)
    assert plans() == 1


def test_calls_that_differ_only_in_layout_are_told_apart(device):
    memory, (cos, sin) = randn(device, 400), randn(device, 2, 4, 8)
    views = [((4, 2, 16), strides, start) for strides in ((32, 16, 1), (48, 16, 1), (16, 64, 1)) for start in (0, 1)]
    for view in 2 * views:
        q = memory.as_strided(*view)
        for k in (None, q, q.clone()):
            expected = eager.rotate_once(q, cos, sin)
            assert_same(rotate(q, k, cos, sin), (expected, None if k is None else expected))


def test_the_cache_is_bounded(plans, monkeypatch):
    for name, limit in (("MAX_PLANS", 9), ("MAX_PLANS_A_KEY", 3), ("MAX_LAUNCHES", 3)):
        monkeypatch.setattr(cache, name, limit)
    for base in range(2, 8):
        for heads in range(1, 7):
            Rope(4, base)(torch.ones(2, heads, 4), None, torch.arange(2))
    assert plans() == 9 and max(map(len, cache._plans.values())) == 3
    assert sum(len(plan.launches) for plans in cache._plans.values() for plan in plans) <= 3


def test_the_cache_holds_no_tensor(device):
    tensors = [randn(device, 3, 2, 8), randn(device, 3, 1, 8), randn(device, 3, 4), randn(device, 3, 4)]
    tensors += rotate(*tensors)
    alive = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    gc.collect()
    assert not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("form", ["dense", "sliced", "expanded", "transposed"])
def test_one_plan_serves_every_length_of_several_position_axes(device, plans, form):
    rope, (cos, sin) = Rope(8, axes=(0, 1, 2, 1)), randn(device, 2, 40, 4)
    for tokens in (3, 2, 1, 7):
        q, buffer = randn(device, 1, tokens, 2, 8), torch.randint(40, (3, 1, 9), device=device)[..., :tokens]
        positions = {
            "dense": buffer.contiguous(),
            "sliced": buffer,
            "expanded": buffer[:1].expand(3, 1, -1),
            "transposed": buffer.transpose(0, 2).contiguous().transpose(0, 2),
        }[form]
        rows = eager.mrope_rows(torch.cat([cos, sin], -1), positions, rope.axes)
        expected = eager.rotate_once(q, *rows.chunk(2, -1))
        assert_same(rotate(q, None, cos, sin, positions, axes=rope.axes, inplace=True)[0], expected)
    assert plans() == 1


def test_positions_that_grow_into_the_output_are_refused():
    memory, rope = torch.zeros(64), Rope(4, axes=(0, 1))
    rope(memory[8:16].view(2, 1, 4), None, memory[:4].view(2, 2), inplace=True)
    with pytest.raises(ValueError, match="positions and q overlap"):
        rope(memory[8:28].view(5, 1, 4), None, memory[:10].view(2, 5), inplace=True)
