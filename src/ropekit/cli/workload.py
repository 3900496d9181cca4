"""The job that `ropekit bench` times: its inputs, its right result, and the calls that need no other library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rope import Rope
from ..rotation import rotate
from .timing import Case

BASE = 10_000.0
FIRST_POSITION = 1000  # Position 0 would rotate nothing.
CACHED_TOKENS = 256  # Up to here one input is reused, as it would be in a GPU's L2 after its projection.
COLD_BYTES = 400e6  # Larger inputs take turns on a GPU until this much has passed, which is several times L2.
CHECKED_TOKENS = 64

Rotation = Callable[[int], Sequence[Tensor]]  # rotates one set, and returns q and k in any shape, tokens before heads


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    pairing: str


class Workload:
    """Random q and k, `[tokens, heads, head_dim]`, sliced from a packed qkv. Both are lists, with an entry a set."""

    def __init__(self, shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.tokens, self.dtype, self.device = shape, tokens, dtype, device
        self.interleaved = shape.pairing == "interleaved"
        self.elements = tokens * (shape.q_heads + shape.k_heads) * shape.rotary_dim
        cold = device.type == "cuda" and tokens > CACHED_TOKENS
        self.sets = min(math.ceil(COLD_BYTES / (self.elements * dtype.itemsize)), 200) if cold else 1
        # Not the default generator, which a rival's failed graph capture would leave unusable.
        self._generator = torch.Generator(device).manual_seed(0)
        heads = [shape.q_heads, shape.k_heads, shape.k_heads]
        sets = [self.random(tokens, sum(heads), shape.head_dim).split(heads, 1) for _ in range(self.sets)]
        self.q, self.k = [qkv[0] for qkv in sets], [qkv[1] for qkv in sets]

        rows = torch.arange(FIRST_POSITION + tokens, device=device)
        self.positions = rows[FIRST_POSITION:].clone()
        inv_freq = BASE ** -(torch.arange(0, shape.rotary_dim, 2, device=device).double() / shape.rotary_dim)
        angles = rows[:, None] * inv_freq
        self._table = torch.cat([angles.cos(), angles.sin()], -1)

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=self.dtype, device=self.device)

    def table(self, dtype: torch.dtype) -> Tensor:
        """`[rows, rotary_dim]`: cosines, then sines."""
        return self._table.to(dtype)

    def per_pair(self, dtype: torch.dtype) -> list[Tensor]:
        """cos and sin, `[tokens, rotary_dim / 2]`."""
        return [half.to(dtype).contiguous() for half in self._table[FIRST_POSITION:].chunk(2, -1)]

    def per_value(self, dtype: torch.dtype) -> list[Tensor]:
        """cos and sin, `[tokens, rotary_dim]`."""
        return [t.repeat_interleave(2, -1) if self.interleaved else t.repeat(1, 2) for t in self.per_pair(dtype)]

    def error(self, call: Rotation) -> float:
        """Run a call on the first set, before any other has: its largest error from float64, over the largest value."""
        spread = torch.linspace(0, self.tokens - 1, min(self.tokens, CHECKED_TOKENS), dtype=torch.float64)
        sample = spread.round().long().to(self.device)
        cos, sin = (t[sample, None] for t in self.per_value(torch.float64))
        inputs = self.q[0], self.k[0]
        expected = torch.cat([_formula(t[sample].double(), cos, sin, self.interleaved) for t in inputs], 1)
        results = [result.reshape(t.shape)[sample] for result, t in zip(call(0), inputs, strict=True)]
        return float((torch.cat(results, 1).double() - expected).abs().max() / expected.abs().max())


def rope(x: Workload) -> Rotation:
    module = Rope(x.shape.head_dim, BASE, rotary_dim=x.shape.rotary_dim, pairing=x.shape.pairing)
    return lambda i: module(x.q[i], x.k[i], x.positions, inplace=True)


def with_table(x: Workload) -> Rotation:
    cos, sin = x.table(torch.float32).chunk(2, -1)
    width, pairing = x.shape.rotary_dim, x.shape.pairing
    return lambda i: rotate(x.q[i], x.k[i], cos, sin, x.positions, rotary_dim=width, pairing=pairing, inplace=True)


def eager(x: Workload) -> Rotation:
    cos, sin = (t[:, None] for t in x.per_value(x.dtype))
    return lambda i: [_formula(t, cos, sin, x.interleaved) for t in (x.q[i], x.k[i])]


def limit(x: Workload) -> Case:
    """Only moves the bytes: it negates as many as rotate, contiguous and in place."""
    buffers = [x.random(x.elements) for _ in range(x.sets)]
    return lambda i: buffers[i].neg_()


def _formula(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE as model code writes it."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([_formula(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    return x * cos + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin
