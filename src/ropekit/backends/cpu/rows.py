"""A row of elements in memory, such as one head of one token, read and written a vector at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import formats
from .ir import Function, Value

# Fixed, so that sums add in the same order everywhere. LLVM divides a vector among the registers that there are.
LANES = 16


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
    sources: tuple[Any, ...]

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


Source = Row | Mapped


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

    def store(self, start: Value, first: Value, second: Value, split: bool = False) -> None:
        if self.second is None:
            self.first.store(start * 2, first.join(second), split=True)
        else:
            self.first.store(start, first, split)
            self.second.store(start, second, split)


class Sum:
    """A running sum of vectors' lanes, in a fixed order."""

    LANES = 2 * LANES

    def __init__(self, f: Function, dtype: torch.dtype) -> None:
        self._partial = Row.scratch(f, dtype, self.LANES)
        self._partial.store(0, f.constant(0, formats.float_kind(dtype), self.LANES))

    @classmethod
    def of(cls, f: Function, dtype: torch.dtype, x: Source, width: int, split: bool) -> Sum:
        total = cls(f, dtype)
        for start, lanes in f.blocks(width, cls.LANES):
            total.add(x.load(start, lanes, split and lanes % 2 == 0).to(formats.float_kind(dtype)))
        return total

    def add(self, x: Value) -> None:
        self._partial.store(0, self._partial.load(0, x.lanes) + x)

    def lanes(self) -> Value:
        return self._partial.load(0, self.LANES)

    def total(self) -> Value:
        x = self.lanes()
        while x.lanes > 1:
            low, high = x.halves()
            x = low + high
        return x
