"""Proving that one node is a rotation of another, and reading the options from that."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..call.description import arithmetic_dtype
from ..call.operands import FLOATS
from . import Refused, allowed
from .graph import Node, Path, ancestors, nodes_in
from .outline import Outline, followers
from .record import Meta, Record, same
from .tables import Table, gathered, table_of
from .values import OTHER, Term, Value, Values

_PAIRINGS = (("half", "half"), ("interleaved", "interleaved"), ("interleaved", "half"))


class Formula(NamedTuple):
    """As in `Options`."""

    pairing: str
    out_pairing: str
    start: int
    rotary_dim: int
    inverse: bool


class Rotation(NamedTuple):
    x: Node
    result: Node  # It has x's leading axes, and may have its last one in another shape.
    formula: Formula
    cos: Table
    sin: Table
    is_exact: bool  # whether the kernel gives the very bits
    stepwise: bool


def rotations_at(outline: Outline, path: Path, record: Record) -> Iterator[Rotation]:
    """Those that take in the most steps come first. Raises, at the end, with the reason why there is no other."""
    reason = Refused(OTHER)
    results = [node for node in reversed(followers(path, outline.total)) if _is_float(record[node])]
    # The backward pass may read x, and code that clones a tensor may go on to overwrite it.
    last = next((place for place, node in enumerate(outline.origins) if node.op == "clone"), None)
    for x in [node for node in outline.origins[last::-1] if _is_float(record[node]) and len(record[node].shape) > 1]:
        shape = record[x].shape
        values = [Values(path, record, x, deep) for deep in (True, False)]
        for result, each in itertools.product(results, values):
            own = record[result].shape
            if not same(own[: len(shape) - 1], shape[:-1]) or not same(math.prod(own[len(shape) - 1 :]), shape[-1]):
                continue
            try:
                rotation = _read(each.row(result).items, x, result, record)
            except Refused as refusal:
                reason = refusal
                continue
            if not is_needed(outline.total, path, {result}):
                yield rotation
    raise reason


def is_needed(node: Node, path: Path, replaced: set[Node]) -> bool:
    """Whether the path's outputs read it, other than through those nodes."""
    return (
        node in ancestors(nodes_in(path.outputs), lambda each: () if each in replaced else each.data).keys() - replaced
    )


def _is_float(meta: object) -> bool:
    return isinstance(meta, Meta) and meta.dtype in FLOATS


def _read(items: Sequence[Value], x: Node, result: Node, record: Record) -> Rotation:
    rotated = [place for place, item in enumerate(items) if item.terms != (Term(1, place, None),)]
    start, width = (rotated or [0])[0], len(rotated)
    span = items[start : start + width]
    if not width or width % 2 or rotated[-1] != start + width - 1 or any(len(item.terms) != 2 for item in span):
        raise Refused(OTHER)
    given, dtype = record[x].dtype, record[result].dtype
    if any(item.rounded_to not in (None, dtype) for item in span):
        raise Refused("rounds twice after its rotation")
    for pairing, out_pairing in _PAIRINGS:
        blocks = [
            [{term.x: term for term in items[out].terms}.get(each) for out in outs for each in pair]
            for pair, outs in zip(_pairs(pairing, start, width), _pairs(out_pairing, start, width), strict=True)
        ]
        if not any(None in block for block in blocks):
            cos, sin, inverse = _tables([*zip(*blocks, strict=True)], out_pairing == "interleaved", record)
            steps = frozenset().union(*[item.arithmetic for item in span])
            stepwise = steps == {given} and given == dtype == cos.dtype != arithmetic_dtype(given)
            formula = Formula(pairing, out_pairing, start, width, inverse)
            return Rotation(
                x, result, formula, cos, sin, stepwise or steps == {arithmetic_dtype(given, dtype)}, stepwise
            )
    raise Refused(OTHER)


def _pairs(pairing: str, start: int, width: int) -> list[tuple[int, int]]:
    if pairing == "half":
        return [(start + i, start + i + width // 2) for i in range(width // 2)]
    return [(start + i, start + i + 1) for i in range(0, width, 2)]


def _tables(corners: Sequence[Sequence[Any]], is_interleaved: bool, record: Record) -> tuple[Table, Table, bool]:
    """From the four corners of each pair's matrix: cos, -sin, sin and cos."""
    signs = [corner[0].sign for corner in corners]
    if any(term.sign != sign for sign, corner in zip(signs, corners, strict=True) for term in corner):
        raise Refused(OTHER)
    entries = [[term.entry for term in corner] for corner in corners]
    if signs in ([1, -1, 1, 1], [1, 1, -1, 1]):
        pairs = (entries[0], entries[3]), (entries[1], entries[2])
        if not all(a == b for a, b in pairs):
            pairs = [([*itertools.chain(*zip(a, b, strict=True))] if is_interleaved else a + b,) for a, b in pairs]  # type: ignore[assignment]
        with contextlib.suppress(Refused):
            cos, sin = [table_of(each[0], record) for each in pairs]
            if same(cos.lead, sin.lead) and cos.dtype == sin.dtype:
                return cos, sin, signs[1] > 0
    a, b, c, d = [table_of(each, record) for each in entries]
    cos, sin = (
        gathered(a, d, (signs[0], signs[3]), is_interleaved),
        gathered(b, c, (-signs[1], signs[2]), is_interleaved),
    )
    if not same(cos.lead, sin.lead) or cos.dtype != sin.dtype:
        raise Refused("takes its angles from tables of different kinds")
    return cos, sin, False


def views_between(node: Node, stop: Any) -> tuple[Node, list[Node]]:
    """Back through views and casts until `stop(node)`: the node that is reached, and those steps in their order."""
    steps: list[Node] = []
    while not stop(node) and node.op in allowed.RESHAPES | allowed.PERMUTES | allowed.CASTS:
        steps.insert(0, node)
        node = node.args[0]
    return node, steps
