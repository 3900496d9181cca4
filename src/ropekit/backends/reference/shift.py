"""Moving rotated keys, with a rounding whose errors cancel over many moves.

A slow pair moves by less than a narrow dtype's spacing, so rounding to nearest would undo every step. Instead, 16 bits
of noise are added below the kept bits, and the sum is cut off. The noise is a hash of the column and of the head's
rotating values: it needs no state, and is new at each move since the fast pairs have changed.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...call import private
from ...call.description import Call, arithmetic_dtype
from ..formats import COLUMN_STEP, FIRST_MIX, FORMATS, SECOND_MIX
from .forward import forward, heads_last, span

_WORD = 2**32 - 1


def shifted(call: Call) -> Tensor:
    """The new rotating values of k, with heads last, in the arithmetic's dtype. k's dtype holds them exactly."""
    side = call.side("k")
    wide = call.k.to(arithmetic_dtype(side.dtype))
    old, new = (span(call, side, heads_last(call, x)) for x in (wide, forward(call._replace(k=wide))[1]))
    if side.dtype not in FORMATS:  # Wider dtypes resolve the slowest pair's step.
        return new
    kept, tiny, noise = FORMATS[side.dtype].mantissa, torch.finfo(side.dtype).tiny, _noise(old)
    noise = noise - (noise * (2**16 - noise) >> (17 + kept))  # Unbiased rounding would make the squares grow.
    anchor = ((new.abs() < tiny).float() * tiny).copysign(new)  # With it added, a subnormal is cut like the rest.
    bits = (_view(new + anchor, torch.int32) + (noise << 7 >> kept)) & -(1 << (23 - kept))
    return torch.where(new.isnan(), new, _view(bits, torch.float32) - anchor)


class _BatchedView(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype).clone()

    @staticmethod
    def setup_context(*_: object) -> None:
        pass

    @staticmethod
    def vmap(_: object, axes: tuple[int | None, ...], x: Tensor, dtype: torch.dtype) -> tuple[Tensor, int | None]:
        return _view(x, dtype), axes[0]


def _view(x: Tensor, dtype: torch.dtype) -> Tensor:
    """jit.trace cannot record the usual spelling, and up to torch 2.11 vmap cannot batch it."""
    if private.functorch_is_active():
        return _BatchedView.apply(x, dtype)
    return torch.ops.prims.view_of_dtype(x, dtype) if torch.jit.is_tracing() else x.view(dtype)


def _noise(x: Tensor) -> Tensor:
    bits = (_view(x, torch.int32).long() & _WORD) >> 13
    mixed = (bits * bits).sum(-1, keepdim=True) + torch.arange(x.shape[-1], device=x.device) * COLUMN_STEP & _WORD
    mixed = (mixed ^ mixed >> 16) * FIRST_MIX & _WORD
    return (((mixed ^ mixed >> 15) * SECOND_MIX & _WORD) >> 16).int()
