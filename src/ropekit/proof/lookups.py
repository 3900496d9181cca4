"""Proving that a rotation's cos and sin are rows of a table, picked by positions. The kernel can then pick them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from . import Refused, allowed
from .graph import Node, ancestors, equal
from .record import Meta, same
from .rotations import Formula, Rotation
from .samples import Sampler, evaluated
from .tables import Table, View

_TOKENS = 3
_PICKING = allowed.RESHAPES | allowed.CASTS | allowed.CUTS | {"cat", "stack", "repeat_interleave", "where", "unpack"}


class Lookup(NamedTuple):
    table: Node  # [rows, width] with positions, and else a row for each token
    view: View
    positions: Node | None = None  # [tokens], or [axes, tokens]
    axes: tuple[int, ...] | None = None  # for each column


def angles_of(rotation: Rotation, sampler: Sampler) -> tuple[Lookup, Lookup]:
    """cos and sin. They have no positions where the code's own steps must give each token's row."""
    if not same(tuple([size for size in rotation.cos.lead if not same(size, 1)]), (sampler.tokens,)):
        raise Refused("its angles are not one row for each token")
    cos, sin = [_lookup(each, rotation.formula, sampler) for each in (rotation.cos, rotation.sin)]
    if cos and sin and cos.axes == sin.axes and equal(cos.positions, sin.positions):
        return cos, sin
    return Lookup(*rotation.cos[:2]), Lookup(*rotation.sin[:2])


def _lookup(angles: Table, formula: Formula, sampler: Sampler) -> Lookup | None:
    """The steps after the lookup only pick values, so running them on each value's number shows which they pick."""
    record = sampler.record
    steps = ancestors([angles.node], lambda node: () if _operands(node, sampler) else node.data)
    found = [node for node in steps if _operands(node, sampler)]
    if len(found) != 1 or not all(node in record and node.op != "input" for node in steps):
        return None
    (table, positions), picked = _operands(found[0], sampler), {found[0]}
    shape = [sampler.sized(size, _TOKENS) for size in record[found[0]].shape]
    values = {found[0]: torch.arange(math.prod(shape), device=record[table].device).view(shape)}

    def value_of(each: object) -> Any:
        return values[each] if isinstance(each, Node) else sampler.sized(each, _TOKENS)

    for node in [each for each in steps if each is not found[0]]:
        if picked.intersection(node.data):
            if node.op not in _PICKING or picked.intersection(node.data) != {*node.data[node.op == "where" :]}:
                return None
            picked.add(node)
        if not picked.union(values).issuperset(node.operands):
            return None
        values[node] = (
            values[node.args[0]] if node.op in allowed.CASTS and node in picked else evaluated(node, value_of)
        )

    numbers = angles.view.of(values[angles.node], 0).reshape(_TOKENS, -1).cpu()
    if numbers.shape[1] == formula.rotary_dim:  # a value for each member of a pair, where the table has one for both
        numbers, seconds = numbers.chunk(2, 1) if formula.out_pairing == "half" else (numbers[:, ::2], numbers[:, 1::2])
        if not torch.equal(numbers, seconds):
            return None
    axes, columns = (numbers[0] // (_TOKENS * shape[-1])).tolist(), (numbers[0] % shape[-1]).tolist()
    span = columns[0], columns[-1] + 1, columns[1] - columns[0] if len(columns) > 1 else 1
    by_token = numbers[0] + shape[-1] * torch.arange(_TOKENS)[:, None]
    is_first = (numbers[0] // shape[-1] % _TOKENS == 0).all()
    if span[2] < 1 or columns != [*range(*span)] or not is_first or not torch.equal(numbers, by_token):
        return None
    return Lookup(table, View((), (span,)), positions, tuple(axes) if len(shape) == 3 else None)


def _operands(node: Node, sampler: Sampler) -> tuple[Node, ...]:
    """The table and the positions, if the node looks up one row for each token, perhaps for several axes."""
    is_select = node.op == "index_select" and len(node.args) == 3 and node.args[1] == 0
    if not (is_select or node.op == "getitem") or not isinstance(node.args[-1], Node):
        return ()
    table, positions = sampler.record.get(node.args[0]), sampler.record.get(node.args[-1])
    if not isinstance(table, Meta) or not isinstance(positions, Meta) or len(table.shape) != 2:
        return ()
    if len(positions.shape) not in (1, 2) or not same(positions.shape[-1], sampler.tokens):
        return ()
    return _unchanged(node.args[0], sampler, True), _unchanged(node.args[-1], sampler, False)


def _unchanged(node: Node, sampler: Sampler, may_round: bool) -> Node:
    """Before steps that change nothing. A table is taken before it was rounded."""
    is_slice = node.op == "getitem" and isinstance(node.args[1], slice)
    if is_slice or node.op in allowed.RESHAPES or (may_round and node.op in allowed.CASTS):
        old, new = sampler.record[node.args[0]], sampler.record[node]
        is_alike = isinstance(old, Meta) and same(old.shape, new.shape) and old.device == new.device
        if is_alike and (old.dtype == new.dtype or (node.op in allowed.CASTS and old.dtype.is_floating_point)):
            return _unchanged(node.args[0], sampler, may_round)
    return node
