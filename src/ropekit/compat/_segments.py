"""Positions of sequences that are packed one after another."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call.operands import INDICES
from ..call.validate import check_dtype, shown
from ._shared import check_rank


def check_offsets(name: str, offsets: Tensor, batch: int) -> None:
    check_rank(name, offsets, 1, f"[{batch}]: one for each sequence")
    check_dtype(name, offsets, INDICES)
    if offsets.shape[0] != batch:
        raise ValueError(f"{name} has shape {list(offsets.shape)}, expected [{batch}]: one for each sequence")


def packed_positions(x: Tensor, boundaries: Tensor, offsets: Tensor | int, names: tuple[str, str, str]) -> Tensor:
    """Each token's index within its sequence, plus that sequence's offset. It never waits for the device.

    x is `[tokens, heads, head_dim]`, and sequence i is its tokens `boundaries[i]` to `boundaries[i + 1]`. Tokens
    outside every sequence, such as a CUDA graph's padding, get position 0. `names` are the caller's, for errors.
    """
    check_rank(names[0], x, 3, "[tokens, heads, head_dim]")
    check_rank(names[1], boundaries, 1, "[batch + 1]")
    check_dtype(names[1], boundaries, INDICES)
    if boundaries.shape[0] == 0:
        raise ValueError(f"{names[1]} is empty, expected [batch + 1]")
    if not isinstance(offsets, int):
        check_offsets(names[2], offsets, boundaries.shape[0] - 1)
    elif abs(offsets) >= 2**63:
        raise ValueError(f"{names[2]} is {shown(offsets)}, expected a position that fits 64 bits")
    for name, tensor in zip(names[1:], (boundaries, offsets), strict=True):
        if isinstance(tensor, Tensor) and tensor.device != x.device:
            raise ValueError(f"{name} is on device {tensor.device}, expected {names[0]}'s device, {x.device}")
    if boundaries.is_cpu and not torch.compiler.is_compiling():  # Looking is free here.
        ends = boundaries.tolist()
        if ends != sorted(ends) or ends[0] < 0 or ends[-1] > x.shape[0]:
            raise ValueError(f"{names[1]} must not fall, and must lie between 0 and the {x.shape[0]} tokens")

    index = torch.arange(x.shape[0], device=x.device)
    passed = torch.searchsorted(boundaries.contiguous(), index, right=True)
    shifts = F.pad(offsets - boundaries[:-1], (1, 1))
    return (index + shifts[passed]).masked_fill_(passed % boundaries.shape[0] == 0, 0)
