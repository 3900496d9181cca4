"""The job that is timed: its inputs, ropekit's calls, the same in plain PyTorch, and the check of a result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rope import Rope
from ..rotation import rotate
from .timing import Case, Clock, graph_clock, host_clock

BASE = 10_000.0
FIRST_POSITION = 1000  # Position 0 would rotate nothing.
TABLE_ROWS = 32_768
CACHED_TOKENS = 256  # Up to here one input is reused, as it would be in a GPU's L2 after its projection.
COLD_BYTES = 400e6  # Larger inputs alternate on a GPU until this much has passed, which is several times L2.
CHECKED_TOKENS = 64
CPU_ROUND_US = 30_000

Rotation = Callable[[int], Sequence[Tensor]]  # runs on one set, and returns q and k in any shape, tokens before heads


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    pairing: str = "half"


@functools.lru_cache(maxsize=8)
def _table(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    inv_freq = BASE ** -(torch.arange(0, width, 2, device=device).double() / width)
    angles = torch.arange(rows, device=device)[:, None] * inv_freq
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


class Workload:
    """Random inputs. qkv, and its slices q, k and v, `[tokens, heads, head_dim]`, have an entry for each set."""

    inplace = True  # whether the limit overwrites what it reads

    def __init__(self, shape: Shape, dtype: torch.dtype, tokens: int, device: torch.device, sets: int = 0) -> None:
        self.shape, self.dtype, self.tokens, self.device = shape, dtype, tokens, device
        self.interleaved = shape.pairing == "interleaved"
        self.elements = tokens * (shape.q_heads + shape.k_heads) * self.width_moved()
        cold = device.type == "cuda" and tokens > CACHED_TOKENS
        self.sets = sets or (min(math.ceil(COLD_BYTES / (self.elements * dtype.itemsize)), 200) if cold else 1)
        # Not the default generator, which a rival's failed graph capture would leave unusable.
        self.generator = torch.Generator(device).manual_seed(0)
        self.qkv, self.q, self.k, self.v = zip(*[self.one_set() for _ in range(self.sets)], strict=True)
        self.positions = FIRST_POSITION + torch.arange(tokens, device=device)

    def width_moved(self) -> int:
        return self.shape.rotary_dim

    def bytes_moved(self) -> int:
        """Read and written."""
        return 2 * self.elements * self.dtype.itemsize

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self.generator, dtype=self.dtype, device=self.device)

    def one_set(self) -> tuple[Tensor, ...]:
        q_heads, k_heads, head_dim, *_ = self.shape
        qkv = self.random(self.tokens, q_heads + 2 * k_heads, head_dim)
        return qkv.flatten(1), *qkv.split([q_heads, k_heads, k_heads], 1)

    def table(self, dtype: torch.dtype) -> Tensor:
        """`[rows, rotary_dim]`: cosines, then sines."""
        return _table(max(TABLE_ROWS, FIRST_POSITION + self.tokens), self.shape.rotary_dim, dtype, self.device)

    def per_pair(self, dtype: torch.dtype, tokens: Tensor | slice = slice(None)) -> list[Tensor]:
        """cos and sin, `[tokens, rotary_dim / 2]`."""
        return [half.contiguous() for half in self.table(dtype)[self.positions[tokens]].chunk(2, -1)]

    def per_value(self, dtype: torch.dtype) -> list[Tensor]:
        """As `per_pair`, but `rotary_dim` wide."""
        return [_joined(self.shape, table, table) for table in self.per_pair(dtype)]

    def clock(self, call: Case) -> Clock:
        if self.device.type != "cuda":
            call(0)
            return host_clock(call, max(1, round(CPU_ROUND_US / host_clock(call, 1)())))
        return graph_clock(call, self.sets, 200 if self.tokens <= CACHED_TOKENS else 20 if self.elements < 5e7 else 4)

    def fault(self, call: Rotation, tolerance: float) -> str | None:
        """Run a call on the first set. What is wrong with its results, at some evenly spread tokens; or None."""
        spread = torch.linspace(0, self.tokens - 1, min(self.tokens, CHECKED_TOKENS), dtype=torch.float64)
        sample, before = spread.round().long().to(self.device), (self.q[0].clone(), self.k[0].clone())
        try:
            for name, (found, right) in self.found_and_right(call, sample).items():
                error = float((found - right).abs().max() / right.abs().max())
                if not error <= tolerance:
                    return f"off by {error:.2g} of the largest value in {name}, where {tolerance:.2g} is allowed"
            return None
        finally:
            self.q[0].copy_(before[0])
            self.k[0].copy_(before[1])

    def found_and_right(self, call: Rotation, sample: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        cos, sin = (table[:, None] for table in self.per_pair(torch.float64, sample))
        right = [rotated(self.shape, x[0][sample].double(), cos, sin) for x in (self.q, self.k)]
        q, k = (result.reshape(self.tokens, -1, self.shape.head_dim)[sample] for result in call(0))
        return {"q": (q, right[0]), "k": (k, right[1])}


def _members(shape: Shape, x: Tensor) -> Sequence[Tensor]:
    return (x[..., ::2], x[..., 1::2]) if shape.pairing == "interleaved" else x.chunk(2, -1)


def _joined(shape: Shape, a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2) if shape.pairing == "interleaved" else torch.cat([a, b], -1)


def rotated(shape: Shape, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As model code writes it. The tables have a value for each pair, or for each element."""
    width = shape.rotary_dim
    if width < x.shape[-1]:
        return torch.cat([rotated(shape, x[..., :width], cos, sin), x[..., width:]], -1)
    a, b = _members(shape, x)
    if cos.shape[-1] == width:
        return (x * cos + _joined(shape, -b, a) * sin).to(x.dtype)
    return _joined(shape, a * cos - b * sin, b * cos + a * sin).to(x.dtype)


def rope(x: Workload, inplace: bool) -> Rotation:
    module = Rope(x.shape.head_dim, BASE, rotary_dim=x.shape.rotary_dim, pairing=x.shape.pairing)
    return lambda i: module(x.q[i], x.k[i], x.positions, inplace=inplace)


def with_table(x: Workload, inplace: bool) -> Rotation:
    (cos, sin), (*_, width, pairing) = x.table(torch.float32).chunk(2, -1), x.shape
    return lambda i: rotate(x.q[i], x.k[i], cos, sin, x.positions, rotary_dim=width, pairing=pairing, inplace=inplace)


def eager(x: Workload, inplace: bool) -> Rotation:
    cos, sin = (table[:, None] for table in (x.per_pair if inplace else x.per_value)(x.dtype))

    def overwritten(heads: Tensor) -> Tensor:
        a, b = _members(x.shape, heads[..., : x.shape.rotary_dim])
        a_sin = a * sin
        a.mul_(cos).addcmul_(b, sin, value=-1)
        torch.addcmul(a_sin, b, cos, out=b)
        return heads

    return lambda i: [overwritten(t) if inplace else rotated(x.shape, t, cos, sin) for t in (x.q[i], x.k[i])]
