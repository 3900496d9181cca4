"""The forms in which models hand cos and sin to a rotation. Each is read through views alone."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..call import private

# How many arguments each packing takes, and how many last axes of its tensors hold one token's angles.
PACKINGS = {
    "apart": (2, 1),  # cos, sin
    "pair": (1, 1),  # (cos, sin)
    "joined": (1, 1),  # cat([cos, sin], -1)
    "complex": (1, 1),  # cos + i sin
    "stacked": (1, 2),  # stack([cos, sin], -1)
    "matrix": (1, 3),  # [[cos, -sin], [sin, cos]] for each pair
}
# Which of a table's columns count. All but "pairs", with a value for each pair, are as wide as what rotates.
COLUMNS = ("all", "first half", "even", "even and odd", "pairs")


class Tables(NamedTuple):
    packing: str
    sin_first: bool
    columns: str

    def rotary_dim(self, shape: Any) -> Any:
        width = shape[-PACKINGS[self.packing][1]]
        return (width // 2 if self.packing == "joined" else width) * (2 if self.columns == "pairs" else 1)

    def read(self, first: Tensor, second: Any) -> tuple[Tensor, Tensor]:
        """cos and sin, from what `unpacked` gives."""
        if self.packing == "joined":
            first, second = first.chunk(2, -1)
        elif self.packing == "complex":
            first, second = torch.view_as_real(first).unbind(-1)
        elif self.packing == "stacked":
            first, second = first.unbind(-1)
        elif self.packing == "matrix":
            first, second = first[..., 0].unbind(-1)
        cos, sin = (second, first) if self.sin_first else (first, second)
        if self.columns == "first half":
            return cos[..., : cos.shape[-1] // 2], sin[..., : cos.shape[-1] // 2]
        if self.columns in ("even", "even and odd"):
            return cos[..., 0::2], sin[..., int(self.columns != "even") :: 2]
        return cos, sin


def packed(packing: str, first: Tensor, second: Tensor) -> tuple[Any, ...]:
    """A rotation's arguments, in new tensors."""
    if packing == "joined":
        return (torch.cat([first, second], -1),)
    if packing == "complex":
        return (torch.complex(first, second),)
    if packing == "stacked":
        return (torch.stack([first, second], -1),)
    if packing == "matrix":
        return (torch.stack([first, -second, second, first], -1).unflatten(-1, (2, 2)),)
    return (first.clone(), second.clone()) if packing == "apart" else ((first.clone(), second.clone()),)


def unpacked(packing: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The one or two tensors in a rotation's arguments. The first is None if they are not of that packing."""
    first = arguments[0]
    if packing == "apart" or packing == "pair":
        both = arguments if packing == "apart" else first
        if not isinstance(both, (tuple, list, Tensor)) or len(both) != 2:
            return None, None
        first, second = both
        alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape
        return (first, second) if alike and first.dtype == second.dtype else (None, None)
    if not isinstance(first, Tensor) or first.dim() < PACKINGS[packing][1]:
        return None, None
    if packing == "complex":
        return first.resolve_conj(), None
    if packing == "matrix":
        return first if first.shape[-2:] == (2, 2) and _holds_rotations(first) else None, None
    fits = first.shape[-1] == 2 if packing == "stacked" else first.shape[-1] % 2 == 0
    return first if fits else None, None


_checked: list[Any] = []  # the last few tables of matrices that held rotations


def _holds_rotations(matrices: Tensor) -> bool:
    """Only their first columns are read. A model makes its table once a step, so that is how often this waits."""
    if matrices.requires_grad and torch.is_grad_enabled():
        return False
    if is_compiling() or any([each() is matrices for each in _checked]):
        return True
    has_values = type(matrices) is Tensor and not matrices.is_meta and not private.is_wrapper(matrices)
    if not has_values or private.mode_is_active() or (matrices.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    if ((a != d) | (b + c != 0)).any():
        return False
    _checked[:] = [weakref.ref(matrices), *_checked[:3]]
    return True
