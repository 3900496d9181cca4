"""What each value of a row is: a sum of products of x's values and tables' values, and how it was rounded."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..call.operands import FLOATS
from . import Refused, allowed, rows
from .graph import Node, Path, equal
from .record import Meta, Record, holds, same
from .rows import Row

OTHER = "computes something else than a rotation"


class Entry(NamedTuple):
    """A value in each row of a table. A complex table counts as real, with one more axis."""

    table: Node
    lead: int  # how many of its axes are leading ones
    place: int


class Term(NamedTuple):
    sign: int
    x: int | None
    entry: Entry | None


class Value(NamedTuple):
    terms: tuple[Term, ...]
    rounded_to: torch.dtype | None = None  # after the sum
    arithmetic: frozenset[torch.dtype | None] = frozenset()  # None for steps whose rounding depends on the device


class Complex(NamedTuple):
    real: Value
    imag: Value


class Values:
    """The rows of the nodes that follow from x. With `deep`, tables are followed back through copies too."""

    def __init__(self, path: Path, record: Record, x: Node, deep: bool) -> None:
        self.record, self.x, self.deep = record, x, deep
        self.lead = record[x].shape[:-1]
        self.dependent = {x}
        for node in path.nodes:
            if self.dependent.intersection(node.data):
                self.dependent.add(node)
        self.tables: list[Node] = []
        self.row = functools.cache(self._row)

    def _row(self, node: Node) -> Row:
        meta, lead = self.record[node], len(self.lead)
        if not isinstance(meta, Meta) or not same(meta.shape[:lead], self.lead):
            raise Refused(rows.NOT_BY_ROW)
        if node is self.x:
            return rows.numbered(meta.shape[lead:], lambda place: Value((Term(1, place, None),)))
        if node.op == "empty_like":
            return rows.numbered(meta.shape[lead:], lambda _: Value(()))
        if node not in self.dependent:
            raise Refused(OTHER)
        if node.op in ("add", "sub", "mul", "addcmul", "sum"):
            return self._computed(node, meta)
        return self._moved(node, lead, lambda each: self._cast(self.row(each), self.record[each].dtype, meta.dtype))

    def _moved(self, node: Node, lead: int, row_of: Any) -> Row:
        if node.op not in ("neg", "view_as_complex", "view_as_real", "complex", "real", "imag"):
            if node.op not in allowed.MOVES:
                raise Refused(f"has {node.op} inside its rotation")
            return rows.moved(node, lead, self.record, row_of)
        if len(self.record[node].shape) < lead or not all(isinstance(each, Node) for each in node.args):
            raise Refused(rows.NOT_BY_ROW)
        items, *others = [row_of(each).items for each in node.args]
        if node.op == "neg":
            items = [*map(_negated, items)]
        elif node.op in ("view_as_complex", "complex"):
            if others and not same(*[self.record[each].shape for each in node.args]):
                raise Refused(rows.NOT_BY_ROW)
            items = [*map(Complex, *([items, *others] if others else [items[::2], items[1::2]]))]
        elif not isinstance(items[0], Complex) or len(self.record[node.args[0]].shape) < lead:
            raise Refused(OTHER)
        else:
            items = [part for z in items for part in (z if node.op == "view_as_real" else [getattr(z, node.op)])]
        return Row(tuple(map(int, self.record[node].shape[lead:])), items)

    def _cast(self, row: Row, old: torch.dtype, new: torch.dtype) -> Row:
        if _real(new) not in FLOATS:
            raise Refused(f"casts to {new}")
        if holds(_real(new), _real(old)):
            return row

        def narrowed(value: Any) -> Value:
            if isinstance(value, Value) and len(value.terms) == 2 and value.rounded_to in (None, new):
                return value._replace(rounded_to=new)
            is_x = isinstance(value, Value) and not value.arithmetic
            if is_x and (not value.terms or holds(new, self.record[self.x].dtype)):
                return value
            raise Refused("rounds inside its rotation")

        return Row(row.shape, [*map(narrowed, row.items)])

    def _computed(self, node: Node, meta: Meta) -> Row:
        dtype, lead = _real(meta.dtype), len(self.lead)
        if node.op == "sum":
            given = self.row(node.args[0])
            if node.argument(1, "dim") != -1 or given.shape[-1:] != (2,) or node.kwargs.keys() - {"dim"}:
                raise Refused(OTHER)
            pairs = zip(given.items[::2], given.items[1::2], strict=True)
            return Row(tuple(map(int, meta.shape[lead:])), [_sum(a, b, dtype) for a, b in pairs])
        if node.kwargs or not all(isinstance(each, Node) for each in node.args):
            raise Refused(OTHER)
        operands = [self._operand(each, meta) for each in node.args]
        shape = tuple(map(int, meta.shape[lead:]))
        a, b, *c = [row.spread(shape).items for row in operands]
        if node.op == "mul":
            return Row(shape, [_product(*pair, dtype) for pair in zip(a, b, strict=True)])
        if node.op == "addcmul":
            b = [_product(*pair, None) for pair in zip(b, c[0], strict=True)]
        return Row(shape, [_sum(u, _negated(v) if node.op == "sub" else v, dtype) for u, v in zip(a, b, strict=True)])

    def _operand(self, node: Node, result: Meta) -> Row:
        meta = self.record[node]
        if not isinstance(meta, Meta) or meta.device != result.device:
            raise Refused(OTHER)
        if node not in self.dependent:
            if not holds(_real(result.dtype), _real(meta.dtype)):
                raise Refused(OTHER)
            return self._table(node, max(len(meta.shape) - len(result.shape) + len(self.lead), 0))
        if len(meta.shape) != len(result.shape):
            raise Refused(rows.NOT_BY_ROW)
        return self.row(node)

    def _table(self, node: Node, lead: int) -> Row:
        meta = self.record[node]

        def operand(each: Node) -> Row:
            if not holds(_real(meta.dtype), _real(self.record[each].dtype)):
                raise Refused("rounds a table")
            if meta.dtype.is_complex != self.record[each].dtype.is_complex and node.op in allowed.CASTS:
                raise Refused(OTHER)
            return self._table(each, lead)

        try:
            if (self.deep and node.op != "clone") or node.op not in allowed.COPIES:
                return self._moved(node, lead, operand)
        except Refused:
            pass  # The model's own steps make it.

        self.tables.append(node)
        table = next((each for each in self.tables if equal(each, node)), node)  # The code may make it twice.

        def value(place: int) -> Value:
            return Value((Term(1, None, Entry(table, lead, place)),))

        if meta.dtype.is_complex:
            return rows.numbered(meta.shape[lead:], lambda place: Complex(value(2 * place), value(2 * place + 1)))
        return rows.numbered(meta.shape[lead:], value)


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real()


def _negated(value: Any) -> Any:
    if isinstance(value, Complex):
        return Complex(*map(_negated, value))
    return value._replace(terms=tuple([Term(-sign, x, entry) for sign, x, entry in value.terms]))


def _product(a: object, b: object, dtype: torch.dtype | None) -> Any:
    if isinstance(a, Complex) and isinstance(b, Complex):
        rr, ii, ri, ir = (_product(a[i], b[j], None) for i, j in ((0, 0), (1, 1), (0, 1), (1, 0)))
        return Complex(_sum(rr, _negated(ii), dtype), _sum(ri, ir, dtype))
    x, table = _single([a, b])
    x, table = (table, x) if x.x is None else (x, table)
    if x.x is None or x.entry is not None or table.x is not None:
        raise Refused(OTHER)
    return Value((Term(x.sign * table.sign, x.x, table.entry),), None, frozenset([dtype]))


def _sum(a: Any, b: Any, dtype: torch.dtype | None) -> Value:
    terms = _single([a, b])
    if any(term.x is None or term.entry is None for term in terms):
        raise Refused(OTHER)
    return Value(tuple(terms), None, a.arithmetic | b.arithmetic | {dtype})


def _single(values: Sequence[Any]) -> list[Term]:
    if not all(isinstance(value, Value) and len(value.terms) == 1 for value in values):
        raise Refused(OTHER)
    return [value.terms[0] for value in values]
