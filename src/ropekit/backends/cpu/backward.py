"""The norm's backward for one token: the gradients of q and k, and its share of the weights' and biases'."""

from __future__ import annotations

from . import norm
from .forward import norm_input
from .heads import Heads
from .ir import Value
from .rotation import Rotation
from .rows import Mapped, Row, Source, copy
from .variant import Token


def backward(token: Token, chunk: Value) -> None:
    variant = token.args.variant
    rotation = Rotation(token, variant.transpose) if variant.after_rotation else None
    back = Rotation(token, not variant.transpose)
    for side in filter(token.args.__contains__, "qk"):
        heads = Heads(token, side)
        for group in norm.groups(heads):
            _through_group(heads, group, rotation, back, chunk)


def _through_group(heads: Heads, group: norm.Group, rotation: Rotation | None, back: Rotation, chunk: Value) -> None:
    args, variant = heads.args, heads.args.variant
    unit, scale = group.standardised(norm_input(heads, group, rotation))

    def given(head: Value) -> Row:
        return heads.row("grad", head)

    grad: norm.ByHead = given  # of the norm's result
    if not variant.after_rotation:
        grad = group.computed("grad", lambda head, row: back.of_head(heads, head, given(head), row))

    def unit_grad(head: Value) -> Source:
        return norm.weighted(heads, head, grad(head))

    along = group.mean(lambda head: Mapped.of(args.kind, Value.__mul__, unit_grad(head), unit(head)))
    centre = group.mean(unit_grad) if variant.subtract_mean else None
    for head in group.each():
        units, grads, out = unit(head), grad(head), heads.row("out", head)
        for part, term in (("sums", Mapped.of(args.kind, Value.__mul__, grads, units)), ("bias_sums", grads)):
            if part in heads:
                sums = heads.row(part, chunk, head)
                copy(Mapped.of(args.kind, Value.__add__, sums, term), sums, heads.width)
        dx = Mapped.of(args.kind, Value.__sub__, norm.weighted(heads, head, grads), Mapped.times(units, along(head)))
        dx = Mapped.times(Mapped.minus(dx, centre(head)) if centre else dx, scale(head))
        if variant.after_rotation:
            back.of_head(heads, head, dx, out)
        else:
            copy(dx, out, heads.width)
