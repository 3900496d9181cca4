"""From the table entries that a rotation multiplies with, to cos and sin as views of the model's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import Refused, rows
from .graph import Node, equal
from .record import Meta, Record
from .values import Entry


class View(NamedTuple):
    """How to read a table. No size of its leading axes is in it."""

    new_axes: tuple[int, ...]  # of size 1, put in first
    places: tuple[int | tuple[int, int, int], ...]  # of its last axes: one slice, and integers

    def of(self, table: Tensor, rank: int) -> Tensor:
        for axis in self.new_axes:
            table = table.unsqueeze(axis)
        table = table[(..., *[part if isinstance(part, int) else slice(*part) for part in self.places])]
        return table[(None,) * (rank - table.dim())]


class Table(NamedTuple):
    node: Node
    view: View
    lead: tuple[Any, ...]  # the sizes of the leading axes that the view has
    dtype: torch.dtype

    def equals(self, other: Table) -> bool:
        return self.view == other.view and equal(self.node, other.node)


def table_of(entries: Sequence[Entry], record: Record) -> Table:
    """The view whose columns they are."""
    node, lead, _ = entries[0]
    if not all(each[:2] == (node, lead) for each in entries):
        raise Refused("takes its angles from several tables")
    meta = record[node]
    shape = tuple(map(int, meta.shape[lead:])) + (2,) * meta.dtype.is_complex
    places = [_unravelled(each.place, shape) for each in entries]
    varying = [axis for axis in range(len(shape)) if len({place[axis] for place in places}) > 1]
    if len(varying) > 1 or not shape:
        raise Refused("reads a table by other than strides")
    axis = varying[0] if varying else len(shape) - 1
    columns = [place[axis] for place in places]
    step = columns[1] - columns[0] if len(columns) > 1 else 1
    if step < 1 or columns != [*range(columns[0], columns[-1] + 1, step)]:
        raise Refused("reads a table by other than strides")
    index: Any = (*places[0][:axis], (columns[0], columns[-1] + 1, step), *places[0][axis + 1 :])
    node, new_axes = _before_new_axes(node, record)
    if meta.dtype.is_complex:
        node = Node("view_as_real", _as_real, (node,))
    return Table(node, View(new_axes, index), meta.shape[:lead], meta.dtype.to_real())


def _unravelled(place: int, shape: Sequence[int]) -> tuple[int, ...]:
    return (*_unravelled(place // shape[-1], shape[:-1]), place % shape[-1]) if shape else ()


def _before_new_axes(node: Node, record: Record) -> tuple[Node, tuple[int, ...]]:
    """A launch's plan does these steps once, where a call would do them each time."""
    given, meta = record.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None, record[node]
    axes: list[int] | None = None
    if isinstance(given, Meta) and (given.dtype, given.device) == (meta.dtype, meta.device):
        if node.op in ("to", "float", "type_as"):
            axes = []
        elif node.op == "unsqueeze":
            axes = [node.argument(1, "dim") % len(meta.shape)]
        elif node.op == "getitem" and type(node.args[1]) is tuple:  # noqa: SIM102
            if all(part is None or part is ... or equal(part, slice(None)) for part in node.args[1]):
                index = rows.spelled_out(node.args[1], len(given.shape))
                axes = [axis for axis, part in enumerate(index) if part is None]
    if axes is None:
        return node, ()
    node, earlier = _before_new_axes(node.args[0], record)
    return node, (*earlier, *axes)


def gathered(first: Table, second: Table, signs: tuple[int, int], is_interleaved: bool) -> Table:
    """A new table with a value for each element, from one for each pair's first member and one for its second."""
    if first.lead != second.lead or first.dtype != second.dtype:
        raise Refused("takes its angles from tables of different kinds")
    width, rank = 2 * len(range(*next(each for each in first.view.places if isinstance(each, tuple)))), len(first.lead)
    node = Node(
        "gather", _gathered, ((first.node, second.node), (first.view, second.view), signs, rank, is_interleaved)
    )
    return Table(node, View((), ((0, width, 1),)), first.lead, first.dtype)


def _gathered(tables: Any, views: Any, signs: Any, rank: int, is_interleaved: bool) -> Tensor:
    halves = [view.of(table, rank + 1) for table, view in zip(tables, views, strict=True)]
    halves = [half if sign > 0 else -half for half, sign in zip(halves, signs, strict=True)]
    return torch.stack(halves, -1).flatten(-2) if is_interleaved else torch.cat(halves, -1)


def _as_real(table: Tensor) -> Tensor:
    return torch.view_as_real(table.resolve_conj())
