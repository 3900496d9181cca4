"""Gradients that are more than a transposed rotation. All can be differentiated again."""

from __future__ import annotations

from torch import Tensor

from ...call import private
from ...call.description import Call, Side, arithmetic_dtype
from ...call.operands import PARTS
from .angles import table_pairing, table_rows
from .forward import heads_last, multipliers_of, normalised, rotated, span, standardised, weighted
from .pairs import Pair, join, split


def norm_backward(call: Call) -> dict[str, Tensor]:
    """By operand: the gradients of q and k, and those of their weights and biases as [heads, head_dim]."""
    grads: dict[str, Tensor] = {}
    transposed = call._replace(options=call.options._replace(transpose=not call.options.transpose))
    with private.autocast_off(call.device()):
        for side in call.rotated_sides():
            x, grad = _widened(call, side)
            back = multipliers_of(transposed, x.dtype)
            if call.options.after_rotation:
                x = rotated(call, side, x, multipliers_of(call, x.dtype), x.dtype)
            else:
                grad = rotated(transposed, side, grad, back, x.dtype)
            dx, unit = _through_norm(call, side, x, grad)
            if call.options.after_rotation:
                dx = rotated(transposed, side, dx, back, x.dtype)
            names = PARTS[side.name]
            grads[side.name] = dx.to(side.dtype).movedim(-2, call.options.head_axis)
            grads[names["weight"]] = (grad * unit).sum_to_size(x.shape[-2:])
            grads[names["bias"]] = grad.sum_to_size(x.shape[-2:])
    return grads


def _widened(call: Call, side: Side) -> Pair:
    dtype = arithmetic_dtype(side.dtype, call.options.out_dtype)
    return heads_last(call, side.x).to(dtype), heads_last(call, side.grad).to(dtype)


def _through_norm(call: Call, side: Side, x: Tensor, grad: Tensor) -> Pair:
    """The gradient of the norm's input x, and x standardised."""
    (unit, scale), unit_grad = standardised(call, x), weighted(call, side, grad)
    dx = unit_grad - unit * _mean(call, unit_grad * unit)
    return scale * (dx - _mean(call, unit_grad) if call.options.subtract_mean else dx), unit


def _mean(call: Call, x: Tensor) -> Tensor:
    return x.mean((-2, -1) if call.options.across_heads else -1, keepdim=True)


def table_gradients(call: Call) -> Pair:
    """The gradients of cos and sin, from q_grad and k_grad."""
    with private.autocast_off(call.device()):
        (dcos, dsin), *others = [_share(call, side) for side in call.rotated_sides()]
        for more_cos, more_sin in others:
            dcos, dsin = dcos + more_cos, dsin + more_sin
        return _to_table(call, dcos).to(call.cos.dtype), _to_table(call, dsin).to(call.sin.dtype)


def _share(call: Call, side: Side) -> Pair:
    """One side's share of the gradients of each token's cos and sin, [tokens..., 1 or heads, width]."""
    options, (x, grad) = call.options, _widened(call, side)
    if options.has_norm() and options.after_rotation:
        grad = _through_norm(call, side, rotated(call, side, x, multipliers_of(call, x.dtype), x.dtype), grad)[0]
    elif options.has_norm():
        x = normalised(call, side, x)
    source, destination = options.pairings()
    (x1, x2), (g1, g2) = split(span(call, side, x), source), split(span(call, side, grad), destination)
    if options.transpose:
        (x1, x2), (g1, g2) = (g1, g2), (x1, x2)
    terms = [g1 * x1, g2 * x2, g1 * x2, g2 * x1]
    if not call.tables_have_heads() or call.cos.shape[options.head_axis] == 1:
        terms = [term.sum(-2, keepdim=True) for term in terms]
    sign = -1 if options.inverse else 1
    dcos, dsin = (terms[0], terms[1]), (-sign * terms[2], sign * terms[3])
    if call.cos.shape[-1] == call.pairs():
        return dcos[0] + dcos[1], dsin[0] + dsin[1]
    return join(*dcos, table_pairing(call)), join(*dsin, table_pairing(call))


def _to_table(call: Call, grad: Tensor) -> Tensor:
    grad = grad.movedim(-2, call.options.head_axis) if call.tables_have_heads() else grad.squeeze(-2)
    if call.positions is None:
        return grad.sum_to_size(call.cos.shape)
    width = grad.shape[-1]
    rows = table_rows(call).expand(grad.shape).reshape(-1, width)
    inside = rows.clamp(0, len(call.cos) - 1)
    grad = grad.reshape(-1, width).masked_fill(rows != inside, 0)
    return grad.new_zeros(call.cos.shape).scatter_add(0, inside, grad)
