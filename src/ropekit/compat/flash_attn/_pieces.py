"""Overwriting, in training, one of the pieces that `split`, `chunk` or `unbind` gave.

Once autograd sees such a write it refuses all the pieces, v included. So a copy is rotated and returned, its values are
written back unseen, and the checks that autograd then cannot make are made here.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from ...call import private
from ...torch_ops.operators import LIBRARY
from .._shared import needs_grad

_REFUSAL = (
    "an in-place call in training got a piece from split, chunk or unbind {}. "
    "Slices such as qkv[:, :, 0] have no such limit, and neither has a clone or inplace=False"
)


def is_piece(x: Tensor) -> bool:
    return torch.ops.ropekit.is_piece(x).numel() > 0 if torch.compiler.is_dynamo_compiling() else private.is_piece(x)


def overwrite_piece(piece: Tensor, rotate: Callable[[Tensor], Tensor]) -> Tensor:
    result = rotate(torch.ops.ropekit.watched_copy(piece))
    torch.ops.ropekit.write_unseen(piece, result)
    return result


def _watched_copy(piece: Tensor) -> Tensor:
    """A copy. The backward raises if a gradient reaches the piece, or what it was cut from, by another way."""
    if not needs_grad(piece):  # An exported program may run without.
        return piece.clone()
    if not private.is_piece(piece):
        raise RuntimeError(_REFUSAL.format("that was cut outside the compiled function"))
    copy, producer = piece.clone(), private.base_of(piece).grad_fn
    node: Node = copy.grad_fn  # type: ignore[assignment]
    while node is not producer and not isinstance(node, BackwardCFunction):
        parent, output = node.next_functions[0]
        if parent is None or not parent.next_functions:  # A leaf has no history that the write could outdate.
            break
        _expect_only(node, parent, output)
        node = parent
    if not all([private.unshare_result(each, piece) for each in (node, producer)]):
        raise RuntimeError(_REFUSAL.format("of a checkpointed activation that the backward needs unchanged"))
    return copy


def _expect_only(child: Node, parent: Node, output: int) -> None:
    sent: dict[int, Tensor] = {}

    def check(grads: tuple[Tensor, ...]) -> None:
        if grads[output] is not sent.pop(output, None):
            raise RuntimeError(
                _REFUSAL.format(
                    "and only the tensor that it returned has the rotation's gradient, "
                    "but the model also uses the piece, or the tensor that it was cut from"
                )
            )

    child.register_hook(lambda grads, _: sent.update({output: grads[0]}))
    parent.register_prehook(check)


# torch.compile and export cannot trace these, but they run operators on stand-ins, and can read a result's size.
LIBRARY.define("is_piece(Tensor x) -> Tensor")
LIBRARY.impl("is_piece", lambda x: x.new_empty(int(private.is_piece(x))), "CompositeImplicitAutograd")
LIBRARY.define("watched_copy(Tensor x) -> Tensor")
LIBRARY.impl("watched_copy", _watched_copy, "CompositeImplicitAutograd")
LIBRARY.define("write_unseen(Tensor(a!) x, Tensor values) -> ()")
LIBRARY.impl("write_unseen", private.write_unseen, "CompositeImplicitAutograd")
