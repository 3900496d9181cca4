"""One matmul for several linear layers of one input. Their weights are laid side by side once, and not on each call."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import SlowPathWarning
from ..call import private
from .operators import LIBRARY

_ROWS_FROM_HERE = "_ropekit_rows"  # on each weight's storage: its rows, and those of the weights after it
_ALIGNMENT = 16  # bytes, which compiled code counts on
_APART = (
    "q, k and v take a matmul each, which is slower: their weights do not lie side by side. Calling "
    "ropekit.patch(model, fuse_projection=True) again moves any parameters that are not tied or held by a state dict"
)


def join(parameters: Sequence[Tensor | None]) -> None:
    """Move these weights, or these biases, into one allocation, unless that could be noticed.

    Each gets a storage of its own for its part of the memory, so whatever saves or copies it sees no sharing.
    """
    movable = [each for each in parameters if type(each) is nn.Parameter and _can_move(each)]
    kinds = {(each.dtype, each.device, each.shape[1:], each.is_inference()) for each in movable}
    if len({*movable}) < len(parameters) or len(kinds) > 1 or joined(movable) is not None:
        return
    with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(movable[0].is_inference()), torch.no_grad():
        rows = torch.cat([each.data for each in movable])
        memory, start = rows.untyped_storage(), 0
        for each in movable:
            own = memory[start : (start := start + each.nbytes)]
            vars(own)[_ROWS_FROM_HERE], rows = rows, rows[len(each) :]
            each.data = rows.new_empty(0).set_(own).view(each.shape)


def _can_move(parameter: Tensor) -> bool:
    is_whole = parameter.is_contiguous() and parameter.nbytes == parameter.untyped_storage().nbytes()
    return is_whole and parameter.nbytes % _ALIGNMENT == 0 and not private.shares_storage(parameter)


def joined(tensors: Sequence[Tensor | None]) -> Tensor | None:
    """What `torch.cat` would give, if they still lie as `join` left them."""
    rows = None if tensors[0] is None else vars(tensors[0].untyped_storage()).get(_ROWS_FROM_HERE)
    if rows is None:
        return None
    address, count, kind = rows.data_ptr(), 0, (rows.dtype, rows.stride(), rows.shape[1:])
    for each in tensors:
        if each is None or each.data_ptr() != address or (each.dtype, each.stride(), each.shape[1:]) != kind:
            return None
        address, count = address + each.nbytes, count + each.shape[0]
    return rows[:count] if count <= rows.shape[0] else None


def _linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    """The layers' results side by side. Compiled code cannot guard where its inputs lie, so each call looks."""
    weight, bias = joined(weights), joined(biases)
    if weight is not None and (bias is not None or all([each is None for each in biases])):
        return F.linear(x, weight, bias).contiguous()
    warnings.warn(_APART, SlowPathWarning, stacklevel=1)
    return torch.cat([F.linear(x, *each) for each in zip(weights, biases, strict=True)], -1).contiguous()


def _fake_linear(x: Tensor, weights: Sequence[Tensor], _: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum([each.shape[0] for each in weights]))


LIBRARY.define(
    "joined_linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
LIBRARY.impl("joined_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("ropekit::joined_linear", _fake_linear, lib=LIBRARY)
linear = torch.ops.ropekit.joined_linear.default
