"""From proved rotations to launches. A q and a k that fit share one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..call.description import Call, Options, Outputs
from ..proof.graph import Node, ancestors
from ..proof.match import Match
from ..proof.record import Meta, Record, same
from ..proof.tables import View
from ..torch_ops.router import run


class Settings(NamedTuple):
    """All that `describe` needs besides tensors. No length is in it, so one plan serves them all."""

    options: Options
    cos: View
    sin: View


class Launch(NamedTuple):
    sides: tuple[Match, ...]  # q, and perhaps k
    settings: Settings

    def operands(self) -> tuple[Node | None, ...]:
        """What `describe` takes after q and k."""
        rotation, norms = self.sides[0].rotation, [*[side.norm for side in self.sides], None][:2]
        return rotation.cos.node, rotation.sin.node, *[n and getattr(n, part) for n in norms for part in _PARAMETERS]


_PARAMETERS = ("weight", "bias")


def describe(settings: Settings, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *parameters: Any) -> Call:
    call = Call(settings.options, q, k, settings.cos.of(cos, q.dim()), settings.sin.of(sin, q.dim()))
    return call._replace(q_weight=parameters[0], q_bias=parameters[1], k_weight=parameters[2], k_bias=parameters[3])


def grouped(matches: Sequence[Match], record: Record) -> list[Launch]:
    launches, waiting = [], [*matches]
    # With as many rotations before each side, no launch can wait for itself.
    results = {each.result for each in matches}
    depth = {result: len(results.intersection(ancestors([result], lambda n: n.operands))) for result in results}
    while waiting:
        q = waiting.pop(0)
        pairs = (_launch(record, q, k) for k in waiting if depth[k.result] == depth[q.result])
        launch = next(filter(None, pairs), None) or _launch(record, q)
        assert launch is not None
        waiting = [each for each in waiting if each is not launch.sides[-1]]
        launches.append(launch)
    return launches


def options_of(match: Match, record: Record) -> Options:
    formula, norm, dtype = match.rotation.formula, match.norm, record[match.result].dtype
    options = Options(
        rotary_dim=formula.rotary_dim,
        q_start=formula.start,
        k_start=formula.start,
        pairing=formula.pairing,
        out_pairing=None if formula.out_pairing == formula.pairing else formula.out_pairing,
        inverse=formula.inverse,
        stepwise=match.rotation.stepwise and norm is None,
        out_dtype=None if dtype == record[match.x].dtype else dtype,
    )
    if norm is None:
        return options
    options = options._replace(eps=norm.eps, weight_offset=norm.weight_offset, subtract_mean=norm.subtract_mean)
    return options._replace(across_heads=match.across_heads, after_rotation=match.after_rotation)


def _launch(record: Record, *sides: Match) -> Launch | None:
    """None if two do not fit in one."""
    q, k = sides[0], sides[-1]
    options, (a, b) = options_of(q, record), [record[side.rotation.x].shape for side in (q, k)]
    if q is not k:
        others = options_of(k, record)._replace(q_start=options.q_start)
        options = options._replace(k_start=others.k_start)
        x, y = record[q.x], record[k.x]
        if options != others or (x.dtype, x.device) != (y.dtype, y.device) or len(a) != len(b):
            return None
        if not (q.rotation.cos.equals(k.rotation.cos) and q.rotation.sin.equals(k.rotation.sin)):
            return None
    axes = {axis for axis in range(len(a) - 1) if not same(a[axis], b[axis])}
    axes |= {side.head_axis for side in sides if side.head_axis is not None}
    if len(axes) > 1:
        return None
    options = options._replace(head_axis=axes.pop() if axes else _free_head_axis(a, q.rotation.cos.lead))
    return Launch(sides, Settings(options, q.rotation.cos.view, q.rotation.sin.view))


def _free_head_axis(shape: tuple[Any, ...], table: tuple[Any, ...]) -> int:
    """Any choice is right. One along which the angles stay the same is fastest."""
    table = (1,) * (len(shape) - 1 - len(table)) + table
    shared = [axis for axis in range(1, len(shape) - 1) if same(table[axis], 1)]
    return ([axis for axis in shared if not same(shape[axis], 1)] or shared or [0])[-1]


def replacements(launch: Launch, record: Record) -> dict[Node, Node]:
    """For each side's result, the node that gives it from the launch."""
    q, k = [*[viewed(side.x, side.views, record) for side in launch.sides], None][:2]
    results = Node("launch", _rotate, (launch.settings, q, k, *launch.operands()))
    return {
        side.result: as_result(Node("getitem", operator.getitem, (results, place)), side, record)
        for place, side in enumerate(launch.sides)
    }


def _rotate(settings: Settings, *tensors: Tensor | None) -> Outputs:
    return run(describe, (settings,), tensors)


def viewed(node: Node, views: Sequence[Node], record: Record) -> Node:
    """The same views of another tensor, whose strides may differ."""
    for view in views:
        if view.op in ("transpose", "swapaxes", "permute"):
            node = Node(view.op, view.target, (node, *view.args[1:]), view.kwargs)
        elif view.op != "contiguous":
            node = Node("reshape", "reshape", (node, record[view].shape))
    return node


def as_result(node: Node, match: Match, record: Record) -> Node:
    """In the shape and the order of axes that the model's code gives. Strides choose later kernels, and so bits."""
    wanted, shape = record[match.result], record[match.rotation.result].shape
    if not same(shape, record[match.rotation.x].shape):
        node = Node("reshape", "reshape", (node, shape))
    node = viewed(node, match.views_after, record)
    if order := _order(wanted):
        return Node("restride", _in_order, (node, tuple(order)))
    return Node("contiguous", "contiguous", (node,))


def _order(meta: Meta) -> list[int] | None:
    """Of a dense tensor's axes, from the outermost in memory. None if that is their own order."""
    inner: list[int] = []
    size, axes = 1, [axis for axis, n in enumerate(meta.shape) if not same(n, 1)]
    while found := [axis for axis in axes if axis not in inner and same(meta.strides[axis], size)]:
        inner.insert(0, found[-1])
        size = size * meta.shape[found[-1]]
    if inner == axes or len(inner) < len(axes):
        return None
    return [axis for axis in range(len(meta.shape)) if axis not in axes] + inner


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    outermost_first = tensor.permute(order)
    return (
        tensor
        if outermost_first.is_contiguous()
        else outermost_first.contiguous().movedim((*range(len(order)),), order)
    )
