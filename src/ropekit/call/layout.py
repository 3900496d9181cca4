"""A call without its tensors: the dtypes, sizes and strides from which a backend prepares a launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .description import Call, Options
from .operands import OPERANDS, PARTS, Kind


@dataclasses.dataclass(frozen=True)
class Growing:
    """A size or stride that differs from launch to launch: `unit` times some of the plan's variable sizes."""

    unit: int
    sizes: tuple[int, ...]  # by their number

    def __repr__(self) -> str:
        """As a Python expression in the variable sizes, `n0`, `n1` and so on."""
        return " * ".join([str(self.unit)] * (self.unit != 1) + [f"n{size}" for size in self.sizes])


def unit_of(number: int | Growing) -> int:
    """What the number is always a multiple of."""
    return number.unit if isinstance(number, Growing) else number


class View(NamedTuple):
    """One operand, in the axes that its `Kind` gives. Strides count elements, and are 0 along every axis of size 1.

    Any stride may be `Growing`, and so may a table's rows and the chunks of sums.
    """

    dtype: torch.dtype
    token_strides: tuple[Any, ...]  # one for each axis of Layout.token_shape; () if it does not follow tokens
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


class Layout(NamedTuple):
    options: Options
    device: torch.device
    pairs: int
    token_shape: tuple[int | Growing, ...]  # at least one axis; axes that every operand walks evenly are merged
    views: dict[str, View]  # by Call's names
    sides: dict[str, View]  # where each of q, k and v is read from; its last axes are [heads, dim]
    in_place: frozenset[str]  # the sides whose output is their input
    growing: tuple[Growing, ...] = ()  # each one that is in token_shape or a view

    def part(self, side: str, part: str) -> View | None:
        return self.views.get(PARTS[side].get(part, ""))

    def start(self, side: str) -> int:
        """Of the values that rotate."""
        return {"q": self.options.q_start, "k": self.options.k_start, "v": 0}[side]

    def is_backward(self) -> bool:
        return any(self.part(side, "grad") for side in self.sides)

    def reads_cache(self) -> bool:
        return self.options.shift and "slots" in self.views

    def angles_by_head(self) -> bool:
        return "cos" in self.views and "positions" not in self.views and self.views["cos"].shape[0] > 1

    def features(self) -> set[str]:
        """What a backend must implement: options that are not at their defaults, operands, and dtypes."""
        options = {name for name, default in Options._field_defaults.items() if getattr(self.options, name) != default}
        dtypes = {str(view.dtype).removeprefix("torch.") for view in self.views.values()}
        return {*options, *self.views, *dtypes, *["angles_by_head"] * self.angles_by_head()}


# Runs the call. Where it finds an index out of range, it writes nothing and raises IndexError.
Launch = Callable[[], None]
# Takes the stream, and the numbers of a launch: its tokens (never 0), each view's address, and each growing value.
Binder = Callable[[int, tuple[int, ...]], Launch]


def no_launch() -> None:
    """The launch of a call with nothing to do."""


def layout_of(call: Call, device: torch.device) -> Layout:
    """Lay out a valid call whose outputs are spelled out."""
    tokens = call.token_shape()
    views = {name: _view(call, name, len(tokens)) for name in call.tensors()}
    walked = [view.token_strides for view in views.values() if view.token_strides]

    sizes: list[int] = []
    kept: list[int] = []
    for axis in sorted(range(len(tokens)), key=lambda axis: -views[call.lead()].token_strides[axis]):
        if tokens[axis] == 1:
            continue
        if kept and all(strides[kept[-1]] == strides[axis] * tokens[axis] for strides in walked):
            sizes[-1] *= tokens[axis]
            kept[-1] = axis
        else:
            sizes.append(tokens[axis])
            kept.append(axis)
    for name, view in views.items():
        if view.token_strides:
            views[name] = view._replace(token_strides=tuple([view.token_strides[axis] for axis in kept]) or (0,))
    sides = {side.name: views[PARTS[side.name]["cache" if side.x is None else "x"]] for side in call.sides()}
    in_place = frozenset(side.name for side in call.sides() if side.out is side.x)
    return Layout(call.options, device, call.pairs(), tuple(sizes) or (1,), views, sides, in_place)


def _view(call: Call, name: str, token_rank: int) -> View:
    tensor, (kind, side, *_) = getattr(call, name), OPERANDS[name]
    axes = [(size, stride * (size != 1)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    dims = call.token_dims(name)
    token_strides = [0] * (max(token_rank, 1) - len(dims)) + [axes[dim][1] for dim in dims]
    rest = [axis for dim, axis in enumerate(axes) if dim not in dims]
    follows_tokens = kind in (Kind.HEADS, Kind.POSITIONS, Kind.INDEX) or (kind is Kind.TABLE and call.positions is None)

    if kind is Kind.TABLE:
        rest = [(1, 0), *rest][-2:]
    elif kind is Kind.POSITIONS:
        rest = rest or [(1, 0)]
    elif kind is Kind.SCALE:
        rest = [(call.side(str(side)).heads, rest[0][1] if rest else 0)]
    elif kind is Kind.WEIGHT and len(rest) == 1:
        (_, heads, dim, *_), (size, stride) = call.side(str(side)), rest[0]
        rest = [(heads, 0 if size == dim else dim * stride), (dim, stride)]
    elif kind is Kind.CACHE:
        (pages, page_stride), (page_size, slot_stride) = [(1, 0), *rest][-4:-2]
        if page_size == 1:
            slot_stride = page_stride
        flat = pages == 1 or page_stride == page_size * slot_stride
        rest = [(1, 0), (pages * page_size, slot_stride), *rest[-2:]] if flat else rest
    shape, strides = zip(*rest, strict=True) if rest else ((), ())
    return View(tensor.dtype, tuple(token_strides) if follows_tokens else (), shape, strides)
