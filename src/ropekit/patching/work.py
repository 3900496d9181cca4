"""Work that a patched forward has put off, and doing it in as few launches as can be.

Each call of such a forward keeps a list, `held`, of all its `Work`. That is where q's work finds k's and v's.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..call.description import Call
from ..torch_ops.projection import project
from ..torch_ops.router import run
from . import steps
from .norms import normalised
from .recipes import Formula

_NORM_OPTIONS = ("eps", "weight_offset", "subtract_mean", "across_heads", "after_rotation")


class Work:
    """The tensors that the steps of `state` will read."""

    linear: Any = None  # a projection of x that comes first: the module, its weight and its bias
    norm: Any = None  # the module; None once the parameters are copies
    weight: Any = None
    bias: Any = None
    tables: Any = None  # the rotation's, as `tables.unpacked` gives them
    result: Any = None

    def __init__(self, x: Any, width: Any = None) -> None:
        self.x = x
        # Symbolic sizes cannot be keys.
        self.ask: Any = steps.remembered if not is_dynamo_compiling() and type(x) is Tensor else steps.directly
        self.state: steps.State = self.ask(steps.started, x.shape, x.dtype, width)

    def input(self) -> Tensor:
        """In the shape that the kernel takes."""
        x, state = self.x if self.linear is None else self.linear[0](self.x), self.state
        return x if state.shape == state.input_shape else x.reshape(state.shape)

    def take(self, result: Tensor, views: steps.Steps) -> None:
        for name, arguments in views:
            result = getattr(result, name)(*arguments)
        self.result = result
        self.x = self.linear = self.tables = None


def finish(held: list[Work], work: Work) -> None:
    """Give the work its result, and any other that fits in the same launch."""
    if work.tables is None and work.linear is not None:  # It may be the v of a q and a k.
        for other in held:
            if other.tables is not None and other.linear is not None and other.x is work.x:
                finish(held, other)
    if work.tables is not None:
        _launch(*launch_of(held, work))
    elif work.result is None:
        _finish_as_written(work)


def finish_all(held: list[Work]) -> None:
    """Comes before any code that could write to a tensor."""
    for work in held:
        if work.result is None:
            finish(held, work)
    held.clear()


def shield(held: list[Work]) -> None:
    """Comes before a submodule that could write to a tensor. A norm goes on waiting, with copies of what it reads."""
    for work in held:
        if work.state.norm is None or work.state.turn is not None or work.result is not None:
            finish(held, work)
        elif work.norm is not None:
            work.x = work.x.clone() if work.linear is None else work.linear[0](work.x)
            work.weight, work.bias = [None if each is None else each.clone() for each in (work.weight, work.bias)]
            work.linear = work.norm = None


def launch_of(held: list[Work], work: Work) -> tuple[steps.Settings, Work, Any, Any]:
    """For work that has a rotation: the settings, then q, k and v, of which it is one. k and v may be None."""
    (first, second), comes_first = work.tables, True
    for other in held:
        comes_first = comes_first and other is not work
        if other is work or other.tables is None or other.tables[0] is not first or other.tables[1] is not second:
            continue
        q, k = (other, work) if comes_first else (work, other)
        for v in held if q.linear is not None and k.linear is not None and q.x is k.x else ():
            is_third = v.linear is not None and v.x is q.x and v.tables is None and v.state.norm is None
            if is_third and (settings := work.ask(steps.launched, q.state, k.state, v.state)) is not None:
                return settings, q, k, v
        if (settings := work.ask(steps.launched, q.state, k.state, None)) is not None and q.x.device == k.x.device:
            return settings, q, k, None
    return work.ask(steps.launched, work.state, None, None), work, None, None


def operands_of(q: Work, k: Work | None) -> tuple[Any, ...]:
    """What `describe` takes after q and k."""
    (first, second), state = q.tables, q.state
    casts = state.turn.rounding.casts_tables and state.norm is None
    if casts or first.device != q.x.device:
        dtype = state.input_dtype if casts else first.dtype
        first, second = [None if table is None else table.to(q.x.device, dtype) for table in (first, second)]
    return first, second, q.weight, q.bias, None if k is None else k.weight, None if k is None else k.bias


def describe(
    formula: Formula,
    axes: tuple[int | None, ...],
    stepwise: bool,
    dtype: Any,
    norm: tuple[Any, ...],
    knows_heads: bool,
    q: Tensor,
    k: Any,
    first: Tensor,
    second: Any,
    *parameters: Any,
) -> Call:
    # After a graph break, torch.compile may have made them symbolic.
    axes = tuple([axis if axis is None else operator.index(axis) for axis in axes])
    options = dict(zip(_NORM_OPTIONS, norm))  # noqa: B905
    options |= {"stepwise": stepwise, "out_dtype": None if dtype == q.dtype else dtype}
    options["head_axis"] = -2 if knows_heads else _head_axis(axes, q, k, first)
    call = formula.call(axes, q, k, first, second, **options)
    return call._replace(q_weight=parameters[0], q_bias=parameters[1], k_weight=parameters[2], k_bias=parameters[3])


def _head_axis(axes: tuple[int | None, ...], q: Tensor, k: Any, table: Tensor) -> int:
    """Where q and k differ. Else any choice is right, and one along which the angles stay the same is fastest."""
    if k is not None and (differing := steps.differing(q.shape, k.shape)):
        return differing[0]
    shared = [axis for axis in range(1, q.dim() - 1) if axis not in axes or table.shape[axes.index(axis)] == 1]
    return ([axis for axis in shared if q.shape[axis] != 1] or shared or [0])[-1]


def _launch(settings: steps.Settings, q: Work, k: Any, v: Any) -> None:
    operands = operands_of(q, k)
    if v is None:
        results: Any = run(describe, settings, (q.input(), None if k is None else k.input(), *operands))
    else:
        weights, biases = (q.linear[1], k.linear[1], v.linear[1]), (q.linear[2], k.linear[2], v.linear[2])
        shape = q.state.shape
        x = q.x if shape[:-2] == q.state.input_shape[:-1] else q.x.reshape(*shape[:-2], -1)
        results = project(x, weights, biases, int(shape[-1]), describe, settings, operands)
        v.take(results[2] if results[2].shape == v.state.shape else results[2].view(v.state.shape), v.state.views)
    q.take(results[0], q.state.views)
    if k is not None:
        k.take(results[1], k.state.views)


def _finish_as_written(work: Work) -> None:
    """For work that never met a rotation."""
    x, norm = work.x if work.linear is None else work.linear[0](work.x), work.state.norm
    for name, arguments in work.state.written:
        if name != "norm":
            x = getattr(x, name)(*arguments)
        elif work.norm is not None:
            x = work.norm(x)
        else:
            x = normalised(norm.form, x, work.weight, work.bias, norm.eps).to(norm.dtype)
            x = x.contiguous() if norm.form.contiguous else x
    work.take(x, ())
