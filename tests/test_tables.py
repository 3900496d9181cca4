"""Tables that are laid out like q, and the advice for shapes that are refused."""

import re

import pytest
import torch
from eager import assert_same, randn

from ropekit import QKNorm, Rope, rotate


def as_models_write_it(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize(
    ("q", "table", "head_axis"),
    [
        ((2, 5, 3, 8), (1, 5, 1, 8), -2),
        ((2, 3, 5, 8), (1, 1, 5, 8), 1),
        ((5, 2, 3, 8), (5, 1, 1, 8), -2),
        ((2, 5, 3, 8), (2, 5, 3, 8), -2),
        ((2, 3, 5, 8), (1, 3, 5, 8), 1),
        ((5, 3, 8), (1, 3, 8), -2),
    ],
)
def test_they_broadcast_as_in_eager_code(device, q, table, head_axis):
    (q, k), (cos, sin) = randn(device, 2, *q), randn(device, 2, *table)
    results = rotate(q, k, cos, sin, head_axis=head_axis, rounding="stepwise")
    assert_same(results, [as_models_write_it(x, cos, sin) for x in (q, k)])


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_other_value_of_a_table_as_in_a_complex_one(device, pairing, dtype):
    q, both, positions = (
        randn(device, 5, 4, 32),
        randn(device, 7, 16, 2, dtype=dtype),
        torch.arange(1, 6, device=device),
    )
    for cos, sin in (both.unbind(-1), both.unbind(-1)[::-1], both.flatten()[1:-31].view(6, 16, 2).unbind(-1)):
        expected = rotate(q, None, cos.contiguous(), sin.contiguous(), positions, pairing=pairing)
        assert_same(rotate(q, None, cos, sin, positions, pairing=pairing), expected)
        assert_same(rotate(q, None, cos[1:6], sin[1:6], pairing=pairing), expected)


def test_angles_by_head_go_with_a_norm_across_heads(device):
    tensors = [
        randn(device, *shape, dtype=torch.float32) for shape in [(2, 3, 5, 8)] * 2 + [(1, 3, 5, 8)] * 2 + [(40,)]
    ]
    q, k, cos, sin, weight = (t.requires_grad_() for t in tensors)
    results = rotate(q, k, cos, sin, norm=QKNorm(weight, weight, across_heads=True))
    normed = [torch.nn.functional.rms_norm(x.flatten(2), (40,), weight, 1e-6).view(x.shape) for x in (q, k)]
    expected, grads = [as_models_write_it(x, cos, sin) for x in normed], [q.detach().cos(), k.detach().cos()]
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y, tensors, grads) for y in (results, expected)])


def refusal(call):
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    return str(caught.value)


def test_the_advice_for_sequence_first_inputs_works():
    q, positions, rope = torch.randn(5, 2, 3, 8), torch.arange(5), Rope(8)
    expected, (cos, sin) = rope(q.transpose(0, 1), None, positions)[0].transpose(0, 1), rope.cos_sin(positions)
    for given in (positions, positions[:, None]):
        form = re.search(r"pass (positions\.view.*\))", refusal(lambda given=given: rope(q, None, given)))[1]
        assert_same(rope(q, None, eval(form, {"positions": given}))[0], expected)
    form = re.search(r"cos(\.view\(.*\))", refusal(lambda: rotate(q, None, cos, sin)))[1]
    torch.testing.assert_close(rotate(q, None, *[eval(f"t{form}", {"t": t}) for t in (cos, sin)])[0], expected)


@pytest.mark.parametrize(
    ("q", "k", "table", "advice"),
    [
        ((2, 5, 3, 8), None, (9, 4), "Slice the tables to the 5 rows"),
        ((2, 5, 3, 8), None, (1, 9, 1, 4), "Slice the tables to the 5 rows"),
        ((2, 5, 3, 8), None, (4, 4), "If 1 tokens do not rotate, rotate a slice.*cos 1 and sin 0"),
        ((2, 3, 5, 8), None, (5, 4), "heads are on axis 1"),
        ((2, 3, 5, 8), (2, 1, 5, 8), (5, 4), "heads are on axis 1"),
        ((2, 5, 3, 8), (2, 5, 1, 8), (1, 5, 3, 4), "angles for 3 heads, but k has 1.*a call each"),
        ((2, 5, 3, 8), None, (5, 2), "pass rotary_dim"),
    ],
)
def test_a_refused_table_says_what_would_work(q, k, table, advice):
    assert re.search(advice, refusal(lambda: rotate(torch.ones(q), k and torch.ones(k), *torch.ones(2, *table))))


def test_head_axis_is_not_suggested_where_none_would_help():
    assert "head_axis" not in refusal(lambda: rotate(torch.ones(2, 5, 3, 8), None, *torch.ones(2, 9, 4)))


def test_missing_positions_and_missing_axes_show_a_form():
    q, rope = torch.ones(2, 5, 3, 8), Rope(8, axes=(0, 1, 2, 2))
    assert "torch.arange(5, device=q.device)" in refusal(lambda: Rope(8)(q, None))
    assert "positions[:, None]" in refusal(lambda: rope(q, None, torch.ones(3, 5)))
    assert rope(q, None, torch.ones(3, 5)[:, None])[0].shape == q.shape
