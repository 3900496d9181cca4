"""A row of elements in memory, such as one head of one token, read and written a vector at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import formats
from .ir import Function, Value

# Fixed, so that sums add in the same order everywhere. LLVM divides a vector among the registers that there are.
LANES = 16
SUM_LANES = 32
MAX_UNROLLED = 256  # values. bfloat16 is bound by its instructions, so even a loop's own count.

Add = Callable[[Value, Value], Value]  # a running sum and more values give the next sum


class Row(NamedTuple):
    f: Function
    dtype: torch.dtype
    address: Callable[[Value], Value]  # of an element
    dense: bool  # If not, vectors are put together on the stack, an element at a time.

    @classmethod
    def at(cls, pointer: Value, dtype: torch.dtype, stride: Value | None = None) -> Row:
        kind = formats.storage_kind(dtype)
        return cls(pointer.f, dtype, lambda i: pointer.at(i if stride is None else i * stride, kind), stride is None)

    @classmethod
    def scratch(cls, f: Function, dtype: torch.dtype, width: int) -> Row:
        return cls.at(f.stack(formats.storage_kind(dtype), width), dtype)

    def after(self, count: Value | int) -> Row:
        return self._replace(address=lambda i: self.address(i + count))

    def load(self, start: Value | int = 0, lanes: int = 1, split: bool = False) -> Value:
        """With `split`, the even elements come first."""
        return (formats.decode_split if split else formats.decode)(self.load_bits(start, lanes), self.dtype)

    def store(self, start: Value | int, x: Value, split: bool = False) -> None:
        self.store_bits(start, (formats.encode_split if split else formats.encode)(x, self.dtype))

    def load_bits(self, start: Value | int, lanes: int) -> Value:
        kind, start = formats.storage_kind(self.dtype), self.f.integer(start)
        if self.dense or lanes == 1:
            return self.address(start).load(kind, lanes)
        gathered = self.f.stack(kind, lanes)
        for lane in self.f.range(0, lanes):
            gathered.at(lane, kind).store(self.address(start + lane).load(kind))
        return gathered.load(kind, lanes)

    def store_bits(self, start: Value | int, bits: Value) -> None:
        start = self.f.integer(start)
        if self.dense:
            self.address(start).store(bits)
            return
        staged = self.f.stack(bits.kind, bits.lanes)
        staged.store(bits)
        for lane in self.f.range(0, bits.lanes):
            self.address(start + lane).store(staged.at(lane, bits.kind).load(bits.kind))


class Mapped(NamedTuple):
    """A function of other rows' elements, computed as it is read."""

    kind: str  # to which those are widened
    function: Callable[..., Value]
    sources: tuple[Source, ...]

    @classmethod
    def of(cls, kind: str, function: Callable[..., Value], *sources: Source) -> Mapped:
        return cls(kind, function, sources)

    @classmethod
    def times(cls, x: Source, factor: Value) -> Mapped:
        return cls.of(factor.kind, lambda values: values * factor, x)

    @classmethod
    def minus(cls, x: Source, term: Value) -> Mapped:
        return cls.of(term.kind, lambda values: values - term, x)

    def after(self, count: int) -> Mapped:
        return self._replace(sources=tuple([source.after(count) for source in self.sources]))

    def load(self, start: Value, lanes: int, split: bool = False) -> Value:
        return self.function(*[source.load(start, lanes, split).to(self.kind) for source in self.sources])


class Decoded(NamedTuple):
    """A row that is read many times, kept as floats both in order and split."""

    whole: Row
    evens: Row
    odds: Row

    @classmethod
    def of(cls, f: Function, dtype: torch.dtype, x: Source, width: int) -> Decoded:
        whole, evens, odds = [Row.scratch(f, dtype, count) for count in (width, (width + 1) // 2, width // 2 + 1)]
        copy(x, whole, width)
        for start, lanes in f.blocks(width - width % 2, LANES):
            for row, half in zip((evens, odds), whole.load(start, lanes, split=True).halves(), strict=True):
                row.store(start >> 1, half)
        if width % 2:
            evens.store(width // 2, whole.load(width - 1))
        return cls(whole, evens, odds)

    def after(self, count: int) -> Decoded:
        evens, odds = (self.odds, self.evens.after(1)) if count % 2 else (self.evens, self.odds)
        return Decoded(self.whole.after(count), evens.after(count // 2), odds.after(count // 2))

    def load(self, start: Value, lanes: int, split: bool = False) -> Value:
        """With `split`, the start must be even."""
        if not split:
            return self.whole.load(start, lanes)
        return self.evens.load(start >> 1, lanes // 2).join(self.odds.load(start >> 1, lanes // 2))


Source = Row | Mapped | Decoded


def copy(source: Source, result: Row, count: int) -> None:
    """Bit for bit, between rows of one dtype."""
    for start, lanes in result.f.blocks(count, LANES):
        if isinstance(source, Row) and source.dtype == result.dtype:
            result.store_bits(start, source.load_bits(start, lanes))
        else:
            result.store(start, source.load(start, lanes))


class Pairs(NamedTuple):
    """The two members of each pair: in two rows, or side by side in one."""

    first: Any  # a Row or, to load from, any Source
    second: Any

    @classmethod
    def of(cls, row: Source, pairing: str, count: int) -> Pairs:
        return cls(row, None if pairing == "interleaved" else row.after(count))

    def load(self, start: Value, lanes: int, split: bool = False) -> tuple[Value, Value]:
        if self.second is None:
            return self.first.load(start * 2, 2 * lanes, split=True).halves()
        return self.first.load(start, lanes, split), self.second.load(start, lanes, split)

    def store(self, start: Value, first: Value, second: Value, split: bool, ties_are_rare: bool) -> None:
        if self.second is None:
            store_split([(self.first, start * 2, first.join(second))], ties_are_rare)
        elif split:
            store_split([(self.first, start, first), (self.second, start, second)], ties_are_rare)
        else:
            self.first.store(start, first)
            self.second.store(start, second)


def store_split(results: list[tuple[Row, Value, Value]], ties_are_rare: bool) -> None:
    """Each is a row, a start, and a result of arithmetic with its even elements first."""
    row, _, x = results[0]
    exactly: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if ties_are_rare and row.dtype == torch.bfloat16 and row.dense and x.kind == "float":
        guesses, in_doubt = formats.guess_split([x for _, _, x in results])
        for (row, start, _), bits in zip(results, guesses, strict=True):
            row.store_bits(start, bits)
        exactly = row.f.when(in_doubt, rare=True)
    with exactly:
        for row, start, x in results:
            row.store(start, x, split=True)


def lane_sums(f: Function, dtype: torch.dtype, x: Source, width: int, split: bool, add: Add) -> Value:
    """Element i goes to lane i % SUM_LANES, or with `split` to the lane of its place in that order."""
    total, unroll = f.constant(0, formats.float_kind(dtype), SUM_LANES), width <= MAX_UNROLLED
    carried = Row.scratch(f, dtype, SUM_LANES)  # around a loop
    if not unroll:
        carried.store(0, total)
    for start, lanes in f.blocks(width, SUM_LANES, unroll):
        values = x.load(start, lanes, split and lanes % 2 == 0).to(total.kind)
        if lanes < SUM_LANES:
            values = values.pick([min(lane, lanes) for lane in range(SUM_LANES)], values.like(0))
        total = add(total if unroll else carried.load(0, SUM_LANES), values)
        if not unroll:
            carried.store(0, total)
    return total


def total_of(x: Value) -> Value:
    while x.lanes > 1:
        low, high = x.halves()
        x = low + high
    return x
