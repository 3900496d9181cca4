"""Moves, followed value by value along a tensor's last axes.

A move that leaves the leading axes alone does the same to every row, so one row speaks for all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import Refused, allowed
from .graph import Node
from .record import Meta, Record, same

MAX_WIDTH = 1 << 16
NOT_BY_ROW = "moves values between rows"


class Row(NamedTuple):
    shape: tuple[int, ...]
    items: list[Any]

    def picked(self, axis: int, indices: Sequence[int]) -> Row:
        inner, size = math.prod(self.shape[axis + 1 :]), self.shape[axis]
        starts = [(outer * size + i) * inner for outer in range(math.prod(self.shape[:axis])) for i in indices]
        shape = (*self.shape[:axis], len(indices), *self.shape[axis + 1 :])
        return Row(shape, [item for start in starts for item in self.items[start : start + inner]])

    def spread(self, shape: Sequence[int], repeats: bool = False) -> Row:
        row = Row((1,) * (len(shape) - len(self.shape)) + self.shape, self.items)
        for axis, (old, new) in enumerate(zip(row.shape, shape, strict=True)):
            if old != new:
                assert old == 1 or repeats
                row = row.picked(axis, [place % old for place in range(new)])
        return row

    def permuted(self, order: Sequence[int]) -> Row:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in order]
        shape = tuple(self.shape[axis] for axis in order)
        places = itertools.product(*[range(0, n * stride, stride) for n, stride in zip(shape, strides, strict=True)])
        return Row(shape, [self.items[sum(place)] for place in places])


def numbered(shape: Sequence[Any], item: Callable[[int], Any] = int) -> Row:
    shape = tuple(map(int, shape))
    if not 0 < math.prod(shape) <= MAX_WIDTH:
        raise Refused(f"has a row of no values, or of more than {MAX_WIDTH}")
    return Row(shape, [*map(item, range(math.prod(shape)))])


def joined(rows: Sequence[Row], axis: int, shape: tuple[int, ...]) -> Row:
    count = math.prod(shape[:axis])
    sizes = [len(row.items) // count for row in rows]
    parts = [row.items[i * n : (i + 1) * n] for i in range(count) for row, n in zip(rows, sizes, strict=True)]
    return Row(shape, [item for part in parts for item in part])


def spelled_out(index: object, rank: int) -> list[Any]:
    """An index of slices, integers and None, with an entry for each axis."""
    parts = [*index] if type(index) is tuple else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        raise Refused(NOT_BY_ROW)
    place = parts.index(...) if ... in parts else len(parts)
    named = sum(part is not None and part is not ... for part in parts)
    return parts[:place] + [slice(None)] * (rank - named) + parts[place + 1 :]


def _indexed(row: Row, parts: Sequence[Any]) -> Row:
    for axis, part in enumerate(part for part in parts if part is not None):
        places = range(row.shape[axis])
        row = row.picked(axis, places[part] if isinstance(part, slice) else [places[part]])
    return row


def order_of(node: Node, rank: int) -> list[int]:
    """Of a permutation: for each axis of the result, the operand's."""
    axes = [*node.args[1:], *node.kwargs.values()]
    axes = [axis % rank for axis in (axes[0] if isinstance(axes[0], tuple | list) else axes)]
    if node.op == "permute":
        return axes
    return [axes[1] if axis == axes[0] else axes[0] if axis == axes[1] else axis for axis in range(rank)]


def moved(node: Node, lead: int, record: Record, row_of: Callable[[Node], Row]) -> Row:
    """The row of a move past `lead` axes, from its operands' rows, which `row_of` gives in the move's dtype."""
    result, first = record[node], node.args[0]
    piece = None
    if node.op == "getitem" and isinstance(first, Node) and first.op in ("chunk", "split", "unbind"):
        node, piece, first = first, node.args[1], first.args[0]
    parts = first if node.op in ("cat", "stack") else [first]
    if not isinstance(result, Meta) or isinstance(parts, Node) or not all(isinstance(each, Node) for each in parts):
        raise Refused(NOT_BY_ROW)
    for given in [record[each] for each in parts]:
        is_alike = isinstance(given, Meta) and given.device == result.device and len(given.shape) >= lead
        if not is_alike or not same(given.shape[:lead], result.shape[:lead]):
            raise Refused(NOT_BY_ROW)
    rank = len(record[parts[0]].shape)

    def axis_of(place: int, name: str = "dim", default: int | None = 0) -> int:
        axis = node.argument(place, name, node.kwargs.get("axis", default))
        axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
        if type(axis) is not int or axis % (rank + (node.op == "stack")) < lead:
            raise Refused(NOT_BY_ROW)
        return axis % (rank + (node.op == "stack")) - lead

    def shaped(row: Row) -> Row:
        return Row(tuple(map(int, result.shape[lead:])), row.items)

    if node.op in allowed.RESHAPES | allowed.CASTS | {"clone"}:
        if node.op not in allowed.CASTS and record[first].dtype != result.dtype:
            raise Refused("reads a tensor's bits as another dtype")
        return shaped(row_of(first))
    if node.op in allowed.PERMUTES:
        order = order_of(node, rank)
        if order[:lead] != [*range(lead)]:
            raise Refused(NOT_BY_ROW)
        return row_of(first).permuted([axis - lead for axis in order[lead:]])
    if node.op in ("getitem", "put"):
        index = spelled_out(node.args[1], rank)
        if not all(isinstance(part, slice) for part in index[:lead]):
            raise Refused(NOT_BY_ROW)
        if node.op == "getitem":  # The sizes are the same, so the leading slices are whole.
            return shaped(_indexed(row_of(first), index[lead:]))
        return _put(node, lead, record, index, row_of)
    if node.op in ("cat", "stack"):
        axis, rows = axis_of(1), [*map(row_of, parts)]
        return joined(rows, axis, shaped(rows[0]).shape)
    if node.op in ("expand", "expand_as", "repeat", "tile") and len(result.shape) == rank:
        return (row := row_of(first)).spread(shaped(row).shape, repeats=True)
    if node.op == "unbind" and type(piece) is int:
        axis = axis_of(1)
        return shaped((row := row_of(first)).picked(axis, [range(row.shape[axis])[piece]]))
    if node.op in ("chunk", "split") and type(piece) is int:
        axis = axis_of(2)
        start = sum(int(each.shape[lead + axis]) for each in record[node][:piece])
        return row_of(first).picked(axis, range(start, start + int(result.shape[lead + axis])))
    if node.op not in ("narrow", "select", "flip", "roll", "repeat_interleave"):
        raise Refused(NOT_BY_ROW)
    axis = axis_of(1 + (node.op[0] == "r"), "dims" if node.op in ("flip", "roll") else "dim", None)
    row = row_of(first)
    places = [*range(row.shape[axis])]
    if node.op == "flip" and len(node.args) <= 2:
        places.reverse()
    elif node.op == "roll" and type(shift := node.argument(1, "shifts")) is int:
        places = [(place - shift) % len(places) for place in places]
    elif node.op == "repeat_interleave":
        places = [place for place in places for _ in range(int(result.shape[lead + axis]) // len(places))]
    elif node.op in ("narrow", "select") and len(node.args) > 2:
        places = places[node.args[2] :][: int(result.shape[lead + axis]) if node.op == "narrow" else 1]
    else:
        raise Refused(NOT_BY_ROW)
    return shaped(row.picked(axis, places))


def _put(node: Node, lead: int, record: Record, index: list[Any], row_of: Callable[[Node], Row]) -> Row:
    base, _, value = node.args
    given = record[value] if isinstance(value, Node) else None
    is_whole = all(part == slice(None) for part in index[:lead]) and isinstance(given, Meta)
    rank = sum(type(part) is not int for part in index)
    if (
        not is_whole
        or given is None
        or len(given.shape) != rank
        or not same(given.shape[:lead], record[base].shape[:lead])
    ):
        raise Refused(NOT_BY_ROW)
    row, values = row_of(base), row_of(value)
    places, items = _indexed(numbered(row.shape), index[lead:]).items, [*row.items]
    if len(places) != len(values.items):
        raise Refused(NOT_BY_ROW)
    for place, item in zip(places, values.items, strict=True):
        items[place] = item
    return Row(row.shape, items)
