"""The norm's statistics, for a group of one token's heads at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from .heads import Heads
from .ir import Value
from .rows import Mapped, Row, Source, Sum

TOGETHER = 8  # One head alone would wait for its own sum, root and division.
MAX_KEPT = 4096  # values of a group, since they may be kept on the stack

ByHead = Callable[[Value], Source]


class Group:
    """A few heads with a statistic each or, across heads, all of them with one."""

    def __init__(self, heads: Heads, first: Value, stop: Value, size: int | None) -> None:
        self._heads, self._args, self._first, self._stop, self._size = heads, heads.args, first, stop, size

    def each(self) -> Iterator[Value]:
        return self._heads.each(self._first, self._stop)

    def computed(self, purpose: str, fill: Callable[[Value, Row], None]) -> ByHead:
        """The heads that `fill` writes. Across heads there may be too many to keep, so each use fills one again."""
        width = self._heads.width
        kept = self._args.scratch(purpose, width * (self._size or 1))

        def again(head: Value) -> Row:
            fill(head, kept)
            return kept

        if self._size is None:
            return again
        for head in self._args.f.range(self._first, self._stop):
            fill(head, kept.after((head - self._first) * width))
        return lambda head: kept.after((head - self._first) * width)

    def standardised(self, x: ByHead) -> tuple[ByHead, Callable[[Value], Value]]:
        """x with a mean square of 1, and the factor that gave it that."""
        args = self._args
        split = self._heads.dtype == torch.bfloat16 and not args.variant.after_rotation
        centre = self.mean(x, split) if args.variant.subtract_mean else None

        def centred(head: Value) -> Source:
            return Mapped.minus(x(head), centre(head)) if centre else x(head)

        squares = self._means(lambda head: Mapped.of(args.kind, lambda values: values * values, centred(head)), split)
        scale = self._by_head(squares.like(1) / (squares + args.number("eps", args.kind)).call("sqrt"))
        return lambda head: Mapped.times(centred(head), scale(head)), scale

    def mean(self, x: ByHead, split: bool = False) -> Callable[[Value], Value]:
        """Over what one statistic covers. `split` is the order in which bfloat16 reads fastest."""
        return self._by_head(self._means(x, split))

    def _means(self, x: ByHead, split: bool) -> Value:
        args, f, width = self._args, self._args.f, self._heads.width
        if self._size is None:
            total = Sum(f, args.arithmetic)
            for head in f.range(self._first, self._stop):
                total.add(Sum.of(f, args.arithmetic, x(head), width, split).lanes())
            return total.total() / (self._heads.count * width).to(args.kind)
        totals = Row.scratch(f, args.arithmetic, TOGETHER)
        totals.store(0, f.constant(1, args.kind, TOGETHER))
        for head in f.range(self._first, self._stop):
            totals.store(head - self._first, Sum.of(f, args.arithmetic, x(head), width, split).total())
        return totals.load(0, TOGETHER) / width

    def _by_head(self, statistics: Value) -> Callable[[Value], Value]:
        if self._size is None:
            return lambda head: statistics
        row = Row.scratch(self._args.f, self._args.arithmetic, TOGETHER)
        row.store(0, statistics)
        return lambda head: row.load(head - self._first)


def groups(heads: Heads) -> Iterator[Group]:
    if heads.args.variant.across_heads:
        yield Group(heads, heads.f.integer(0), heads.count, None)
        return
    size = max(1, min(TOGETHER, MAX_KEPT // heads.width))
    for first in heads.f.range(0, heads.count, size):
        yield Group(heads, first, (first + size).at_most(heads.count), size)


def weighted(heads: Heads, head: Value, x: Source) -> Source:
    if "weight" not in heads:
        return x
    offset = heads.args.number("weight_offset", heads.args.kind)
    return Mapped.of(heads.args.kind, lambda values, weight: values * (weight + offset), x, heads.row("weight", head))


def biased(heads: Heads, head: Value, x: Source) -> Source:
    return Mapped.of(heads.args.kind, Value.__add__, x, heads.row("bias", head)) if "bias" in heads else x
