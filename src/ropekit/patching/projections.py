"""Taking the projections of q, k and v into their launch, be they three layers or cuts of one."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

from torch import Tensor

from ..call.description import Call
from ..proof import Refused, allowed, rows
from ..proof.graph import Node, Path, equal
from ..proof.outline import origins
from ..proof.record import Meta, Record, at_most, holds, same
from ..proof.rotations import is_needed
from ..torch_ops.projection import Cut, joined_token_limit, project, token_limit
from . import launches
from .launches import Launch, Settings


class Columns(NamedTuple):
    """Of a linear layer's result, as a node holds them."""

    linear: Node
    row: rows.Row
    head_axis: int | None  # after a transpose has put the heads among the tokens' axes

    def cut(self, head_dim: int) -> Cut:
        items, heads = self.row.items, len(self.row.items) // head_dim
        stride = items[head_dim] - items[0] if heads > 1 else head_dim
        if stride < head_dim or items != [items[0] + h * stride + i for h in range(heads) for i in range(head_dim)]:
            raise Refused("cuts its projection by other than strides")
        return Cut(heads, head_dim, items[0], stride)


def columns_of(node: Node, views: list[Node], record: Record) -> Columns:
    """After these further views."""
    *steps, linear = origins(node)
    if linear.op != "linear" or record[linear].dtype != record[node].dtype:
        raise Refused("does not come from a linear layer")
    lead, head_axis = len(record[linear].shape) - 1, None
    row = rows.numbered(record[linear].shape[lead:])
    steps = [each for each in (*reversed(steps), *views) if isinstance(record[each], Meta)]
    for step, then in itertools.zip_longest(steps, steps[1:]):
        if head_axis is None and then and {step.op, then.op} <= allowed.RESHAPES:
            continue  # Only the last of several counts.
        if step.op in allowed.COPIES | {"neg"} or not holds(record[step].dtype, record[linear].dtype):
            raise Refused("changes its projection's values")
        if head_axis is not None:  # Each head is cut alike.
            one = rows.numbered(row.shape[-1:])
            if len((kept := rows.moved(step, lead + 1, record, lambda _, one=one: one)).shape) != 1:  # type: ignore[misc]
                raise Refused(rows.NOT_BY_ROW)
            row = row.picked(1, kept.items)
        elif step.op in allowed.PERMUTES and len(row.shape) == 2:
            order = rows.order_of(step, lead + 2)
            if [axis for axis in order if axis != lead] != [*range(lead), lead + 1] or order[-1] == lead:
                raise Refused(rows.NOT_BY_ROW)
            head_axis = order.index(lead)
        elif step.op in allowed.RESHAPES and same(record[step].shape[:lead], record[linear].shape[:lead]):
            row = rows.Row(tuple(map(int, record[step].shape[lead:])), row.items)
        else:
            row = rows.moved(step, lead, record, lambda _, row=row: row)  # type: ignore[misc]
    return Columns(linear, row, head_axis)


def replacements(launch: Launch, path: Path, record: Record, inputs: dict[str, Any]) -> dict[Node, Node]:
    """For q's and k's results and for v, the nodes that give them. Empty where one launch is not the fastest way."""
    options = launch.settings.options
    try:
        if len(launch.sides) != 2 or options.across_heads or options.out_dtype is not None:
            return {}
        q, k = [columns_of(side.x, [*side.views], record) for side in launch.sides]
        v_node, v = _third(path, record, q, k, {side.result for side in launch.sides})
        cuts = tuple([each.cut(q.row.shape[-1]) for each in (q, k, v)])
    except Refused:
        return {}
    x, lead = q.linear.args[0], len(record[q.linear].shape) - 1
    head_axis = lead if q.head_axis is None else q.head_axis
    if len(q.row.shape) != 2 or k.row.shape[1:] != q.row.shape[1:] or k.head_axis != q.head_axis:
        return {}
    if any(side.head_axis not in (None, head_axis) for side in launch.sides):
        return {}
    linears = [*dict.fromkeys([*sorted((q.linear, k.linear), key=path.nodes.index), v.linear])]
    parameters = _parameters(linears)
    if any(each is not None and each.op != "input" for each in parameters):
        return {}
    given = [each and inputs[each.target] for each in parameters]
    weights, biases, tokens = given[: len(linears)], given[len(linears) :], math.prod(record[x].shape[:-1])
    most = token_limit(record[x].dtype, weights, biases, cuts[0].head_dim, packed=len(linears) == 1)
    if is_joined := not most:
        most = joined_token_limit(record[x].dtype, weights, biases)
        starts = dict(zip(linears, itertools.accumulate([0, *[each.shape[0] for each in weights]]), strict=False))
        cuts = tuple([c._replace(first=c.first + starts[each.linear]) for c, each in zip(cuts, (q, k, v), strict=True)])
    else:
        parameters = _parameters([q.linear, k.linear, v.linear])
    if not most or not at_most(tokens, most) or same(tokens, 0) or not same(record[x].strides[-1], 1):
        return {}

    rotation = launch.settings._replace(options=options._replace(head_axis=-2))
    settings = _Projection(rotation, cuts, head_axis, is_joined, len(parameters) // 2)
    results = Node("launch", _project, (settings, x, *parameters, *launch.operands()))
    found = {}
    for place, columns in enumerate((q, k, v)):
        node = Node("getitem", operator.getitem, (results, place))
        if len(columns.row.shape) != 2 or columns.row.shape[1] != cuts[0].head_dim:
            node = Node("reshape", "reshape", (node, (*record[x].shape[:-1], *columns.row.shape)))
        if columns.head_axis is not None:
            node = Node("movedim", "movedim", (node, -2, columns.head_axis))
        if place == 2:
            found[v_node] = node
        else:
            found[launch.sides[place].result] = launches.as_result(node, launch.sides[place], record)
    return found


def _parameters(linears: list[Node]) -> list[Any]:
    """Their weights, and then their biases."""
    return [each.argument(*place) for place in ((1, "weight"), (2, "bias")) for each in linears]


def parameter_lists(linears: list[Node]) -> list[str]:
    """Code that lists their weights, and code that lists their biases, if the model holds those."""
    sources = [each.target if each and each.op == "input" else "None" for each in _parameters(linears)]
    lists = sources[: len(linears)], sources[len(linears) :]
    return [f"[{', '.join(each)}]" for each in lists if len(each) > 1 and not any(map(str.isidentifier, each))]


def _third(path: Path, record: Record, q: Columns, k: Columns, results: set[Node]) -> tuple[Node, Columns]:
    """The node that, with q and k, leaves no use for their layers: v, or a gate beside q."""
    x = q.linear.args[0]
    for node in path.nodes:
        root = origins(node)[-1]
        if root.op == "linear" and isinstance(record[node], Meta) and is_needed(node, path, results):
            if not all(equal(each.args[0], x) for each in (root, k.linear)):
                continue
            if any(is_needed(each, path, {node, *results}) for each in (root, q.linear, k.linear)):
                continue
            found = columns_of(node, [], record)
            is_new = not any(each.linear is root and {*each.row.items} & {*found.row.items} for each in (q, k))
            if is_new and len(found.row.items) % q.row.shape[-1] == 0:
                return node, found
    raise Refused("has no third projection of the same input")


class _Projection(NamedTuple):
    rotation: Settings
    cuts: tuple[Cut, ...]
    table_heads: int  # the axis of the tables that follows the heads
    is_joined: bool
    layers: int


def _project(settings: _Projection, x: Tensor, *tensors: Any) -> list[Tensor]:
    n = settings.layers
    weights, biases, others = tensors[:n], tensors[n : 2 * n], tensors[2 * n :]
    return project(x, weights, biases, settings.cuts, _describe, (settings,), others, settings.is_joined)


def _describe(settings: _Projection, *tensors: Any) -> Call:
    call = launches.describe(settings.rotation, *tensors)
    cos, sin = [table.movedim(settings.table_heads, -2) for table in (call.cos, call.sin)]
    return call._replace(cos=cos, sin=sin)
