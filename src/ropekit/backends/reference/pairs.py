"""Taking pairs apart, and putting them together."""

from __future__ import annotations

import torch
from torch import Tensor

from ...call import private

Pair = tuple[Tensor, Tensor]


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`movedim`, for which the tracing ONNX exporter writes an invalid file if an axis is negative."""
    source, destination = source % x.dim(), destination % x.dim()
    return x if source == destination else x.movedim(source, destination)


def split(x: Tensor, pairing: str) -> Pair:
    if pairing == "interleaved":
        return x[..., 0::2], x[..., 1::2]
    half = x.shape[-1] // 2
    return x.narrow(-1, 0, half), x.narrow(-1, half, half)


def join(first: Tensor, second: Tensor, pairing: str) -> Tensor:
    if pairing == "interleaved":
        return torch.stack([first, second], -1).reshape(*first.shape[:-1], 2 * first.shape[-1])
    return torch.cat([first, second], -1)


def swapped(x: Tensor, pairing: str) -> Tensor:
    """A new tensor in which each pair's members have changed places."""
    if private.is_decomposing():  # Inductor needs no buffer for this form.
        shape, axis = ((2, -1), -2) if pairing == "half" else ((-1, 2), -1)
        return x.unflatten(-1, shape).flip(axis).flatten(-2)
    return x.roll(x.shape[-1] // 2, -1) if pairing == "half" else join(*split(x, pairing)[::-1], pairing)


def stored(a: Tensor, b: Tensor) -> Pair:
    """The two as they are. Unless they reach memory, Inductor skips their rounding, and computes them for each use."""
    return torch.stack([a, b]).unbind() if private.is_decomposing() else (a, b)  # type: ignore[return-value]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # Even a `to` that does nothing costs as much as a small product.
