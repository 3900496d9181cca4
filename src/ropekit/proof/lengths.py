"""Carrying a proof over to other lengths. Sizes that have changed note what is asked of them, and a later call whose
sizes give the same answers needs no new proof."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .graph import Node, Path, mapped, with_replacements
from .record import Meta, Record

SIZES = "sizes"  # the source of the input through which generated code gets them
_Product = tuple[int, tuple[int, ...]]  # a factor, and the places of the sizes that it multiplies


class Size:
    def __init__(self, lengths: Lengths, product: _Product) -> None:
        self.lengths, self.product = lengths, product

    def _ask(self, question: Callable[[int, int], bool], other: object) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        key = question, self.product, other.product if isinstance(other, Size) else (other, ())
        return self.lengths.answers.setdefault(key, _answer(*key, self.lengths.sizes))

    def __eq__(self, other: object) -> Any:
        return self._ask(operator.eq, other)

    def __le__(self, other: int) -> Any:
        return self._ask(operator.le, other)

    def __mul__(self, other: Size | int) -> Size:
        factor, places = other.product if isinstance(other, Size) else (other, ())
        return Size(self.lengths, (self.product[0] * factor, self.product[1] + places))

    def __index__(self) -> int:
        self._ask(operator.eq, value := _value(self.product, self.lengths.sizes))
        return value

    __rmul__ = __mul__


def _value(product: _Product, sizes: Sequence[int]) -> int:
    return math.prod([sizes[place] for place in product[1]], start=product[0])


def _answer(question: Callable[[int, int], bool], a: _Product, b: _Product, sizes: Sequence[int]) -> bool:
    return question(_value(a, sizes), _value(b, sizes))


def flattened(record: Record) -> list[Any]:
    found: list[Any] = []
    for value in record.values():
        if type(value) is Meta:
            found += *value.shape, *value.strides, value.dtype, value.device
        else:
            _mapped(value, found.append)
        found.append(type(value))
    return found


def _mapped(value: object, function: Callable[[Any], Any]) -> Any:
    def leaf(each: object) -> Any:
        return Meta(*mapped(tuple(each), function)) if type(each) is Meta else function(each)

    return mapped(value, leaf)


class Lengths:
    """For the calls whose records differ from one record only in some of its integers."""

    def __init__(self, flat: list[Any], earlier: Lengths | None) -> None:
        self.flat, self.places = flat, list[int]()
        if earlier is not None and len(earlier.flat) == len(flat):
            changed = {place for place, (a, b) in enumerate(zip(flat, earlier.flat, strict=True)) if a != b}
            self.places = sorted(place for place in changed.union(earlier.places) if type(flat[place]) is int)
        self.sizes = [flat[place] for place in self.places]
        self.answers: dict[tuple[Any, _Product, _Product], bool] = {}

    def opened(self, record: Record) -> Record:
        """With a `Size` for each of those integers."""
        flat = [*self.flat]
        for index, place in enumerate(self.places):
            flat[place] = Size(self, (1, (index,)))
        found, values = Record(), iter(flat)
        for node, value in record.items():
            found[node], _ = _mapped(value, lambda _: next(values)), next(values)
        return found

    def closed(self, path: Path) -> Path:
        """With each `Size` read from an input."""
        sizes = Node("input", SIZES)

        def read(value: object) -> Any:
            return Node("getitem", operator.getitem, (sizes, *value.product[1])) if isinstance(value, Size) else value

        return with_replacements(with_replacements(path, {}, read), {})  # The second lists the new nodes.

    def sizes_in(self, flat: list[Any]) -> list[int] | None:
        """None unless the proof holds for the call with that record."""
        if len(flat) != len(self.flat):
            return None
        sizes, others = [flat[place] for place in self.places], [*flat]
        for place in self.places:
            others[place] = self.flat[place]
        if others != self.flat or not all(type(size) is int for size in sizes):
            return None
        return sizes if all(_answer(*key, sizes) == answer for key, answer in self.answers.items()) else None
