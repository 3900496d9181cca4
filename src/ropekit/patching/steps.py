"""Which steps can join work that is put off, and which launch then does it all. No tensor enters here.

Each rule takes a `State` and gives the next, or None if the step cannot join. Being pure, the rules are remembered: a
patched forward runs each once for a shape, and from then on only looks the answer up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..call.operands import FLOATS
from .norms import NormForm
from .recipes import Formula, Recipe, Rounding

RESHAPES = ("view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze")
PERMUTES = ("transpose", "swapaxes", "permute")
Steps = tuple[tuple[str, Any], ...]  # the names and arguments of methods of a tensor
_CONTIGUOUS: Steps = (("contiguous", ()),)


class Norm(NamedTuple):
    form: NormForm
    eps: float
    covers: tuple[Any, ...]  # the last axis, which one statistic covers; before it the heads, if each has own weights
    dtype: torch.dtype  # of the result
    after_rotation: bool


class Turn(NamedTuple):
    formula: Formula
    axes: tuple[int | None, ...]  # for each leading axis of the tables, the axis of `State.shape` that it follows
    rounding: Rounding


class State(NamedTuple):
    """An input, then a norm and a rotation, in either order and each optional, with views and casts around them.

    The kernel takes the input in `shape`, before any transpose. `views` make of its result what the model expects.
    """

    input_shape: Any
    input_dtype: torch.dtype
    sizes: Any  # as the model sees the value now
    dtype: torch.dtype
    shape: Any
    out_dtype: torch.dtype  # of the kernel's result
    order: tuple[int, ...] | None = None  # after a transpose, the axis of `shape` at each place
    views: Steps = ()
    written: Steps = ()  # the steps before any rotation as the model wrote them, with "norm" for the norm
    norm: Any = None
    turn: Any = None
    sealed: bool = False  # whether it is too late for a norm after the rotation

    # As a key, a state stands for itself. Hashing its fields would take longer than the rules do.
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment, misc]

    def but(self, **changes: Any) -> State:
        """torch 2.11 cannot carry a result of `_replace` across a graph break."""
        return State(**{**dict(zip(State._fields, self)), **changes})  # noqa: B905


def directly(rule: Callable[..., Any], *arguments: Any) -> Any:
    return rule(*arguments)


remembered = functools.lru_cache(maxsize=4096)(directly)


def started(shape: Any, dtype: torch.dtype, width: Any = None) -> State:
    """`width` is that of a projection's result."""
    shape = tuple(shape) if width is None else (*shape[:-1], width)
    return State(shape, dtype, shape, dtype, shape, dtype)


def viewed(state: State, name: str, arguments: tuple[Any, ...]) -> State | None:
    step = ((name, arguments),)
    if name == "contiguous":
        return state.but(views=state.views + step, written=state.written + step)
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)):
        arguments = tuple(arguments[0])
    if name in PERMUTES:
        return _permuted(state, step, _order(len(state.sizes), name, arguments))
    sizes = _sizes(state.sizes, name, arguments)
    if sizes is not None and state.turn is not None:
        return state.but(sizes=sizes, views=state.views + step, sealed=True)
    if sizes is None or state.order is not None:
        return None
    return state.but(sizes=sizes, shape=sizes, written=state.written + step)


def _order(rank: int, name: str, arguments: tuple[Any, ...]) -> list[int]:
    order = [*range(rank)]
    if name == "permute":
        return [order[axis] for axis in arguments]
    a, b = arguments
    order[a], order[b] = order[b], order[a]
    return order


def _permuted(state: State, step: Steps, order: list[int]) -> State | None:
    sizes, keeps_last = tuple([state.sizes[axis] for axis in order]), order[-1] == len(state.sizes) - 1
    state = state.but(sizes=sizes, views=state.views + step, sealed=state.sealed or not keeps_last)
    if state.turn is not None:
        return state
    order = order if state.order is None else [state.order[axis] for axis in order]
    return state.but(order=tuple(order), written=state.written + step) if keeps_last else None


def _sizes(old: Any, name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None if they do not hold the old number of values, or there are none."""
    axes, sizes = range(len(old) + (name == "unsqueeze")), arguments
    if name == "unflatten":
        sizes = (*old[: axes[arguments[0]]], *arguments[1], *old[axes[arguments[0]] + 1 :])
    elif name == "flatten":
        start, end = arguments + (0, -1)[len(arguments) :]
        sizes = (*old[: axes[start]], -1, *old[axes[end] + 1 :])
    elif name == "unsqueeze":
        sizes = (*old[: axes[arguments[0]]], 1, *old[axes[arguments[0]] :])
    elif name == "squeeze":
        sizes = tuple([old[axis] for axis in axes if axis not in [axes[dim] for dim in arguments] or old[axis] != 1])
    if len(sizes) == 0 or not all([isinstance(size, (int, torch.SymInt)) for size in sizes]):
        return None
    total, known = _product(old), _product(sizes)
    if known < 0:
        sizes = tuple([total // -known if size < 0 else size for size in sizes])
    return sizes if total != 0 and _product(sizes) == total else None


def _product(sizes: Any) -> Any:
    product = 1
    for size in sizes:
        product = product * size
    return product


def _keeps_norm(norm: Norm, sizes: Any) -> bool:
    """Whether each statistic still covers a head, or the heads of a token."""
    if len(sizes) < 2 or len(norm.covers) == 2:
        return sizes[-2:] == norm.covers
    return sizes[-1] == norm.covers[0] or sizes[-2] * sizes[-1] == norm.covers[0]


def cast(state: State, dtype: torch.dtype) -> State | None:
    if dtype not in FLOATS or (state.norm is None and state.turn is None):
        return None
    step = (("to", (dtype,)),)
    if state.turn is None or dtype == state.dtype:
        return state.but(dtype=dtype, written=state.written + step)
    if state.out_dtype == state.dtype == torch.float32 and dtype != torch.float64 and not state.sealed:
        return state.but(dtype=dtype, out_dtype=dtype)  # The kernel rounds the same float32 value.
    return state.but(dtype=dtype, views=state.views + step, sealed=True)


def normed(form: NormForm, state: State, eps: Any, shape: Any, parameter_dtype: Any) -> State | None:
    """`shape` is the weight's, or None."""
    eps, after = form.default_eps if eps is None else eps, state.turn is not None
    covers = state.sizes[-1:] if shape is None else tuple(shape)
    dtypes = [dtype for key, dtype in form.dtypes if key == (state.dtype, parameter_dtype)]
    if not dtypes or not isinstance(eps, (int, float)) or state.norm is not None:
        return None
    if not 0 < len(covers) <= 2 <= len(state.sizes) or covers != state.sizes[-len(covers) :]:
        return None
    if (len(covers) == 2 and (after or state.order is not None)) or (after and (state.sealed or form.subtract_mean)):
        return None
    return state.but(
        norm=Norm(form, float(eps), covers, dtypes[0], after),
        dtype=dtypes[0],
        out_dtype=dtypes[0],
        views=state.views + _CONTIGUOUS * form.contiguous,
        written=(*state.written, ("norm", ())),
    )


def turned(recipe: Recipe, state: Any, table_shape: Any, table_dtype: torch.dtype, exact_only: bool) -> State | None:
    """None too if the probes did not cover such a call."""
    layout = recipe.layouts.get((len(state.sizes), len(table_shape)))
    rounding, given_sizes = recipe.roundings.get((state.dtype, table_dtype)), state.sizes
    if layout is None or rounding is None or (exact_only and not rounding.exact) or state.turn is not None:
        return None
    if layout.flat and (state := viewed(state, "unflatten", (-1, (table_shape[layout.axes.index(2)], -1)))) is None:
        return None
    if state.norm is not None and not _keeps_norm(state.norm, state.shape):
        return None
    for size, axis in zip(table_shape, layout.axes):  # noqa: B905
        if (axis is None or size != state.sizes[axis]) and size != 1:
            return None
    width, head_dim = recipe.formula.tables.rotary_dim(table_shape), state.sizes[-1]
    if not (width == head_dim if recipe.formula.span == "whole" else width <= head_dim) or width == 0 or width % 2 != 0:
        return None

    axes = tuple([axis if axis is None or state.order is None else state.order[axis] for axis in layout.axes])
    state = state.but(
        turn=Turn(recipe.formula, axes, rounding),
        dtype=rounding.dtype,
        out_dtype=rounding.dtype,
        views=state.views + _CONTIGUOUS * recipe.contiguous,  # Strides choose the attention kernel, and so its bits.
    )
    return viewed(state, "reshape", given_sizes) if layout.flat else state


class Settings(NamedTuple):
    """All that `work.describe` needs besides tensors. No size is in it, so one plan serves every length."""

    formula: Formula
    axes: tuple[int | None, ...]
    stepwise: bool
    out_dtype: torch.dtype
    norm: tuple[Any, ...]  # eps, weight_offset, subtract_mean, across_heads, after_rotation; or nothing
    knows_heads: bool  # whether they must be on the last axis but one


def launched(q: State, k: State | None, v: State | None) -> Settings | None:
    """None unless they fit in one launch. With v, all three are projections of one input."""
    norm = q.norm
    options: tuple[Any, ...] = ()
    if norm is not None:
        across_heads = True if norm.covers[-1] != q.shape[-1] else False  # noqa: SIM210 (Sizes may be symbolic.)
        options = norm.eps, norm.form.weight_offset, norm.form.subtract_mean, across_heads, norm.after_rotation
    knows_heads = v is not None or any([_knows_heads(each) for each in (q, k) if each is not None])
    stepwise = q.turn.rounding.stepwise and norm is None
    settings = Settings(q.turn.formula, q.turn.axes, stepwise, q.out_dtype, options, knows_heads)
    if k is None:
        return settings

    other: Any = launched(k, None, None)
    if q.turn != k.turn or q.input_dtype != k.input_dtype or len(q.shape) != len(k.shape) or other[:5] != settings[:5]:
        return None
    unequal, heads = differing(q.shape, k.shape), len(q.shape) - 2
    if len(unequal) > 1 or any([axis > heads or (knows_heads and axis != heads) for axis in unequal]):
        return None
    if v is None:
        return settings
    has_heads = all([each.shape[-2] * each.shape[-1] == each.input_shape[-1] for each in (q, k)])
    return settings if has_heads and v.input_shape[-1] % q.shape[-1] == 0 else None


def _knows_heads(state: State) -> bool:
    return state.norm is not None and state.norm.covers != state.shape[-1:]


def differing(a: Any, b: Any) -> list[int]:
    return [axis for axis in range(len(a)) if a[axis] != b[axis]]
