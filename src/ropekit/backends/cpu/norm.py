"""The norm's statistics, for a group of one token's heads at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ...call.operands import OPERANDS, PARTS
from .heads import Heads
from .ir import Value
from .rows import SUM_LANES, Add, Decoded, Mapped, Row, Source, lane_sums, total_of
from .variant import Arguments, Token

TOGETHER = 16  # One head alone would wait for its own sum, root and division.
GROUP_BYTES = 4096  # of its input, which is read again, and may be kept on the stack
MAX_DECODED = 1024  # values of a weight or bias that are kept on the stack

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
        args, variant = self._args, self._heads.variant
        split = self._heads.dtype == torch.bfloat16 and not variant.after_rotation
        centre = self.mean(x, split) if variant.subtract_mean else None

        def centred(head: Value) -> Source:
            return Mapped.minus(x(head), centre(head)) if centre else x(head)

        # Short of underflow, the square of a 16-bit value is exact, so fusing it with the addition changes nothing.
        is_exact = self._heads.dtype.itemsize == 2 and not centre and not variant.after_rotation
        squares = self._means(
            centred, split, lambda total, x: x.call("fmuladd", x, total) if is_exact else total + x * x
        )
        scale = self._by_head(squares.like(1) / (squares + args.number(self._heads.eps, args.kind)).call("sqrt"))
        return lambda head: Mapped.times(centred(head), scale(head)), scale

    def mean(self, x: ByHead, split: bool = False) -> Callable[[Value], Value]:
        """Over what one statistic covers. `split` is the order in which bfloat16 reads fastest."""
        return self._by_head(self._means(x, split))

    def _means(self, x: ByHead, split: bool, add: Add = Value.__add__) -> Value:
        args, f, width = self._args, self._args.f, self._heads.width
        lanes = SUM_LANES if self._size is None else TOGETHER
        totals = Row.scratch(f, args.arithmetic, lanes)
        totals.store(0, f.constant(0 if self._size is None else 1, args.kind, lanes))
        for head in f.range(self._first, self._stop):
            sums = lane_sums(f, args.arithmetic, x(head), width, split, add)
            if self._size is None:
                totals.store(0, totals.load(0, lanes) + sums)
            else:
                totals.store(head - self._first, total_of(sums))
        if self._size is None:
            return total_of(totals.load(0, lanes)) / (self._heads.count * width).to(args.kind)
        return totals.load(0, lanes) / width

    def _by_head(self, statistics: Value) -> Callable[[Value], Value]:
        if self._size is None:
            return lambda head: statistics
        row = Row.scratch(self._args.f, self._args.arithmetic, TOGETHER)
        row.store(0, statistics)
        return lambda head: row.load(head - self._first)


def groups(heads: Heads) -> Iterator[Group]:
    if heads.variant.across_heads:
        yield Group(heads, heads.f.integer(0), heads.count, None)
        return
    size = max(1, min(TOGETHER, GROUP_BYTES // (heads.width * heads.dtype.itemsize)))
    for first in heads.f.range(0, heads.count, size):
        yield Group(heads, first, (first + size).at_most(heads.count), size)


def decode_shared(args: Arguments) -> None:
    """Once for all of a thread's tokens."""
    for name, operand in args.operands.items():
        if operand.shared and operand.width <= MAX_DECODED:
            values = _factors(args, name, Token(args, args.f.integer(0)).row(name))
            args.decoded[name] = Decoded.of(args.f, args.arithmetic, values, operand.width)


def weighted(heads: Heads, head: Value, x: Source) -> Source:
    return _combined(heads, head, x, "weight", Value.__mul__)


def biased(heads: Heads, head: Value, x: Source) -> Source:
    return _combined(heads, head, x, "bias", Value.__add__)


def _combined(heads: Heads, head: Value, x: Source, part: str, operation: Callable[..., Value]) -> Source:
    if part not in heads:
        return x
    args, name = heads.args, PARTS[heads.side][part]
    return Mapped.of(args.kind, operation, x, args.decoded.get(name) or _factors(args, name, heads.row(part, head)))


def _factors(args: Arguments, name: str, row: Row) -> Source:
    if OPERANDS[name].part == "bias":
        return row
    offset = args.number("v_weight_offset" if name == "v_weight" else "weight_offset", args.kind)
    return Mapped.of(args.kind, lambda weight: weight + offset, row)
