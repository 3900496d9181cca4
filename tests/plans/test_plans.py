"""The plan cache: what it reuses, what it tells apart, and what it lets go."""

import gc
import weakref
from unittest import mock

import eager
import pytest
import torch
from eager import assert_same, randn

from ropekit import QKNorm, Rope, rotate
from ropekit.plans import cache


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    monkeypatch.setattr(cache, "_plans", {})
    monkeypatch.setattr(cache, "_bound", [])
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


LAYOUTS = {
    "dense BSHD": lambda x: (x[:, :, :4].contiguous(), x[:, :, 4:5].contiguous(), -2),
    "packed BSHD": lambda x: (x[:, :, :4], x[:, :, 4:5], -2),
    "BSHD seen as BHSD": lambda x: (x[:, :, :4].transpose(1, 2), x[:, :, 4:5].transpose(1, 2), 1),
    "dense BHSD": lambda x: (x[:, :, :4].transpose(1, 2).contiguous(), x[:, :, 4:6].transpose(1, 2).contiguous(), 1),
    "packed BHSD": lambda x: (*x.transpose(1, 2).contiguous().split([4, 1, 1], 1)[:2], 1),
    "the start of a longer BHSD": lambda x: (x.new_zeros(5, 6, 12, 8)[: len(x), :, : x.shape[1]].normal_(), None, 1),
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("tables", ["for each token", "shared and sliced", "looked up"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_plan_serves_every_batch_and_length(device, plans, layout, tables, inplace):
    whole = randn(device, 2, 20, 4)
    for batch, length in ((2, 3), (3, 2), (2, 2), (4, 7), (2, 3)):
        q, k, head_axis = LAYOUTS[layout](randn(device, batch, length, 6, 8))
        positions = torch.randint(length, (batch, length), device=device)
        rows = whole[:, :length] if tables == "shared and sliced" else whole[:, positions]
        given = (*whole[:, : length + batch], positions) if tables == "looked up" else rows
        expected = [None if x is None else eager.rotate_once(x.movedim(head_axis, -2), *rows) for x in (q, k)]
        results = rotate(q, k, *given, head_axis=head_axis, inplace=inplace)
        assert_same([None if x is None else x.movedim(head_axis, -2) for x in results], expected)
    assert plans() == 1


def test_sizes_that_share_a_plan_must_still_agree():
    def call(q_tokens, k_tokens, table_tokens):
        rotate(torch.ones(*q_tokens, 2, 8), torch.ones(*k_tokens, 1, 8), *torch.ones(2, *table_tokens, 4))

    call((2, 3), (2, 3), (2, 3))
    for sizes in [((2, 3), (3, 2), (2, 3)), ((3, 2), (3, 2), (2, 3)), ((4, 5), (4, 5), (4, 6))]:
        with pytest.raises(ValueError, match="token axes"):
            call(*sizes)
    call((4, 5), (4, 5), (4, 5))


def test_an_output_that_grows_into_itself_is_refused(plans):
    memory = torch.zeros(99)
    Rope(4)(memory.as_strided((2, 3, 4), (16, 4, 1)), None, torch.arange(3), head_axis=0, inplace=True)
    with pytest.raises(ValueError, match="q overlaps itself"):
        Rope(4)(memory.as_strided((2, 5, 4), (16, 4, 1)), None, torch.arange(5), head_axis=0, inplace=True)
    assert plans() == 1


def test_the_norms_backward_needs_no_new_plan_for_a_new_length(plans):
    weight, counts = torch.ones(8, requires_grad=True), []
    for length in (20, 45, 99):
        q = torch.randn(2, length, 2, 8)
        Rope(8)(q, None, torch.arange(length), norm=QKNorm(weight, None))[0].backward(q)
        counts.append(plans())
    assert counts == [counts[0]] * 3


def test_more_layouts_in_turn_than_are_kept_still_mostly_find_their_plan(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS_A_KEY", 16)
    calls = [(torch.ones(2, heads, 4), None, torch.arange(2)) for heads in range(1, 18)]
    with mock.patch.object(cache, "Plan", wraps=cache.Plan) as planned:
        for call in calls * 10:
            Rope(4)(*call)
    assert planned.call_count < 3 * len(calls)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"rotary_dim": 8}, {"rotary_dim": 8.0}),
        ({"rotary_start": 0}, {"rotary_start": False}),
        ({"head_axis": 1}, {"head_axis": True}),
        ({"head_axis": -2}, {"head_axis": -2.0}),
        ({"axes": (0, 0, 1, 1)}, {"axes": (0, 0, 1.0, 1)}),
        ({"norm": QKNorm(None, None, eps=1)}, {"norm": QKNorm(None, None, eps=1 + 0j)}),
        ({"norm": QKNorm(None, None, across_heads=True)}, {"norm": QKNorm(None, None, across_heads=1)}),
    ],
)
def test_an_equal_option_of_another_type_is_refused_even_with_a_plan(good, bad):
    q, table = torch.ones(4, 2, 8), torch.ones(4, 4)
    positions = torch.zeros((2, 4) if "axes" in good else (4,), dtype=torch.int64)
    rotate(q, None, table, table, positions, **good)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        rotate(q, None, table, table, positions, **bad)


def test_a_tensor_used_as_a_flag_is_read_each_time():
    q, (cos, sin), flag = torch.randn(3, 2, 8), torch.randn(2, 3, 4), torch.tensor(False)
    assert_same(rotate(q, None, cos, sin, inverse=flag)[0], eager.rotate(q, cos, sin))
    assert_same(rotate(q, None, cos, sin, inverse=flag.fill_(True))[0], eager.rotate(q, cos, -sin))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("which", range(4))
def test_a_nested_tensor_is_refused_even_with_a_plan(which):
    tensors = [torch.ones(2, 3, 2, 8), torch.ones(2, 3, 1, 8), torch.ones(2, 3, 4), torch.ones(2, 3, 4)]
    rotate(*tensors)
    tensors[which] = torch.nested.nested_tensor([tensors[which][0], tensors[which][1, :2]])
    with pytest.raises(TypeError, match="nested"):
        rotate(*tensors)


def test_a_full_launch_cache_drops_one_launch_at_a_time(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(cache, "MAX_LAUNCHES", 8)
    q, positions = torch.ones(40, 1, 4), torch.arange(40)
    for count, tokens in enumerate(range(2, 40), 1):
        Rope(4)(q[:tokens], None, positions[:tokens], inplace=True)
        assert sum(len(plan.launches) for plans in cache._plans.values() for plan in plans) == min(count, 8)


def test_a_rope_is_called_as_any_module_is():
    class Doubled(Rope):
        def forward(self, *arguments):
            return super().forward(*arguments)[0] * 2

    rope, given, seen = Rope(4), (torch.randn(3, 1, 4), None, torch.arange(3)), []
    expected = rope(*given)[0]
    assert_same(Doubled(4)(*given), expected * 2)
    for register in (rope.register_forward_hook, torch.nn.modules.module.register_module_forward_hook):
        with register(lambda module, arguments, result: seen.append(len(arguments)) or result[0] + 1):
            assert_same(rope(*given), expected + 1)
    assert seen == [3, 3]
    rope.compile(backend=lambda graph, _: seen.append("compiled") or graph)
    assert_same(rope(*given)[0], expected)
    assert seen[2:] == ["compiled"]


def test_the_layout_in_use_comes_to_be_tried_first():
    rope, calls = Rope(4), [(torch.ones(2, heads, 4), None, torch.arange(2)) for heads in (1, 2)]
    rope(*calls[0]), rope(*calls[1])
    ((later, earlier),) = cache._plans.values()
    for _ in range(1000):
        rope(*calls[0])
    assert [*cache._plans.values()] == [(earlier, later)]
