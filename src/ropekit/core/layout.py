"""A call without its tensors: the dtypes, sizes and strides from which a backend prepares a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .call import HEADED, Call, Options


class View(NamedTuple):
    """One operand. Strides count elements, and are 0 along every axis of size 1.

    After the token axes come, whatever the caller's form was:

        q, k, v, their outputs and gradients   [heads, dim]
        cos, sin                               [rows, width]; one row without positions
        positions                              [n_axes]; one axis without axes
        offsets, slots                         []
        inv_freq                               [pairs]
        weights                                [heads, dim]; head stride 0 if shared
        caches                                 [pages, page_size, heads, dim]; one page if slots are evenly spaced
        scales                                 [heads]
        sums                                   [chunks, heads, dim]
    """

    dtype: torch.dtype
    token_strides: tuple[int, ...]  # one for each axis of Layout.token_shape; () if it does not follow tokens
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Layout(NamedTuple):
    options: Options
    device: torch.device
    pairs: int
    token_shape: tuple[int, ...]  # at least one axis; axes that every operand walks evenly are merged
    views: dict[str, View]  # by Call's names. In place, q_out and k_out repeat q and k.
    stacked_axes: bool = False  # whether the stride between position axes is each call's number of tokens


# Runs the call. A true result means that an index was out of range and nothing was written.
Launch = Callable[[], object]
# Takes each view's address, the stream and the number of tokens. That number is never 0, and differs from
# token_shape only where token_shape has one axis.
Binder = Callable[[Sequence[int], int, int], Launch]


def token_dims(call: Call, name: str) -> list[int]:
    """The axes of an operand that follow the last of q's token axes."""
    rank = getattr(call, name).dim()
    if name in HEADED:
        return [dim for dim in range(rank - 1) if dim != call.options.head_axis % rank]
    if name in ("cos", "sin") and call.positions is None:
        return list(range(rank - 1))
    if name in ("positions", "offsets", "slots"):
        return list(range(name == "positions" and call.options.axes is not None, rank))
    return []


def layout_of(call: Call, device: torch.device) -> Layout:
    """Lay out a valid call whose outputs are spelled out."""
    tokens = call.token_shape()
    views = {name: _view(call, name, len(tokens)) for name in call.tensors()}
    walked = [view.token_strides for view in views.values() if view.token_strides]

    sizes: list[int] = []
    kept: list[int] = []
    for axis in sorted(range(len(tokens)), key=lambda axis: -views["q"].token_strides[axis]):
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
    return Layout(call.options, device, call.pairs(), tuple(sizes) or (1,), views)


def _view(call: Call, name: str, token_rank: int) -> View:
    tensor = getattr(call, name)
    axes = [(size, stride * (size != 1)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    dims = token_dims(call, name)
    token_strides = [0] * (max(token_rank, 1) - len(dims)) + [axes[dim][1] for dim in dims]
    rest = [axis for dim, axis in enumerate(axes) if dim not in dims]
    follows_tokens = name in (*HEADED, "positions", "offsets", "slots")

    if name in ("cos", "sin") and call.positions is None:
        follows_tokens, rest = True, [(1, 0), *rest]
    elif name == "positions":
        rest = rest or [(1, 0)]
    elif name.endswith(("_weight", "_scale")):
        heads = getattr(call, name[0]).shape[call.options.head_axis]
        if name.endswith("_scale"):
            rest = [(heads, rest[0][1] if rest else 0)]
        elif len(rest) == 1:
            rest = [(heads, 0), *rest]
    elif name.endswith("_cache"):
        (pages, page_stride), (page_size, slot_stride) = [(1, 0), *rest][-4:-2]
        if page_size == 1:
            slot_stride = page_stride
        flat = pages == 1 or page_stride == page_size * slot_stride
        rest = [(1, 0), (pages * page_size, slot_stride), *rest[-2:]] if flat else rest
    shape, strides = zip(*rest, strict=True) if rest else ((), ())
    return View(tensor.dtype, tuple(token_strides) if follows_tokens else (), shape, strides)
