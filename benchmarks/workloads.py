"""The shapes that are measured, their inputs, and ropekit's call for each job."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import ropekit
from ropekit.cli.timing import Case, graph_us
from ropekit.cli.workload import CACHED_TOKENS, COLD_BYTES

BASE = 500_000.0
JOBS = ("rope", "norm + rope", "rope + store", "norm + rope + store only", "norm + rope + fp8", "mrope")
TABLE_ROWS = 131_072
PAGE_SIZE = 16
MROPE_SECTIONS = (16, 24, 24)


@dataclasses.dataclass(frozen=True)
class Shape:
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int = 0  # 0: the whole head
    pairing: str = "half"
    dtype: torch.dtype = torch.bfloat16
    layout: str = "packed"  # slices of one qkv; "BHSD": dense and head-major; "MLA": the ends of wider heads
    inplace: bool = True

    def __str__(self) -> str:
        words = [f"{self.q_heads}+{self.k_heads} x {self.head_dim}"]
        words += [f"rotating {self.rotary_dim}"] * bool(self.rotary_dim)
        words += [self.pairing] * (self.pairing != "half")
        words += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.bfloat16)
        words += [self.layout] * (self.layout != "packed") + ["out of place"] * (not self.inplace)
        return ", ".join(words)

    @property
    def width(self) -> int:
        return self.rotary_dim or self.head_dim


USUAL = Shape(32, 8, 128)
# The tile rule was fitted to these, and checked on the ones after.
FITTED = [
    USUAL,
    Shape(14, 2, 64),
    Shape(28, 4, 128),
    Shape(64, 1, 64),
    Shape(32, 32, 128),
    Shape(4, 1, 128),
    Shape(32, 32, 80),
    Shape(32, 32, 96),
    Shape(16, 8, 192),
    Shape(16, 8, 256),
    Shape(32, 32, 80, 32),
    Shape(32, 8, 128, pairing="interleaved"),
    Shape(128, 1, 64, pairing="interleaved", layout="MLA"),
    Shape(32, 8, 128, dtype=torch.float32),
    Shape(32, 8, 128, layout="BHSD"),
    Shape(32, 8, 128, inplace=False),
]
HELD_OUT = [
    Shape(64, 8, 128, dtype=torch.float16),
    Shape(9, 3, 64),
    Shape(40, 10, 128),
    Shape(71, 1, 64),
    Shape(8, 1, 256),
    Shape(32, 2, 128, 64, "interleaved"),
    Shape(16, 2, 256, 64),
    Shape(16, 1, 64, pairing="interleaved", layout="MLA"),
    Shape(16, 8, 128, layout="BHSD", inplace=False),
    Shape(24, 8, 96, inplace=False),
]


@functools.cache
def tables(width: int, dtype: torch.dtype) -> torch.Tensor:
    """[rows, cos then sin]."""
    return torch.cat(ropekit.Rope(width, BASE).cos_sin(torch.arange(TABLE_ROWS, device="cuda"), dtype), -1)


class Inputs:
    """Random inputs of one shape and length. q, k, v and the caches are lists, with an entry for each set."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        self.shape, self.tokens = shape, tokens
        self.elements = tokens * (shape.q_heads + shape.k_heads) * (shape.width if shape.inplace else shape.head_dim)
        cold = tokens > CACHED_TOKENS
        self.sets = min(max(2, int(COLD_BYTES / (self.elements * shape.dtype.itemsize))), 200) if cold else 1
        self.qkv, self.q, self.k, self.v = zip(*[self._one_set() for _ in range(self.sets)], strict=True)
        positions = torch.arange(tokens) if cold else torch.randint(TABLE_ROWS, (tokens,))
        self.positions = positions.cuda()
        self.table, self.table32 = tables(shape.width, shape.dtype), tables(shape.width, torch.float32)
        self.weight = 1 + self._random(shape.head_dim) / 10
        self.slot_count = 2 * PAGE_SIZE * -(-tokens // PAGE_SIZE)
        self.slots = torch.randperm(self.slot_count)[:tokens].cuda()
        self.scale = torch.ones(1, device="cuda")
        self.caches = functools.cache(self._caches)

    def _random(self, *size: int) -> torch.Tensor:
        return torch.randn(size, dtype=self.shape.dtype, device="cuda")

    def _one_set(self) -> tuple[Any, ...]:
        shape, tokens = self.shape, self.tokens
        if shape.layout == "MLA":
            q, k = self._random(tokens, shape.q_heads, 192), self._random(tokens, shape.k_heads, 576)
            return None, q[..., -shape.head_dim :], k[..., -shape.head_dim :], None
        if shape.layout == "BHSD":
            q, k = (self._random(heads, tokens, shape.head_dim) for heads in (shape.q_heads, shape.k_heads))
            return None, q.transpose(0, 1), k.transpose(0, 1), None
        qkv = self._random(tokens, shape.q_heads + 2 * shape.k_heads, shape.head_dim)
        return qkv.flatten(1), *qkv.split([shape.q_heads, shape.k_heads, shape.k_heads], 1)

    def _caches(self, fp8: bool) -> list[tuple[torch.Tensor, ...]]:
        size = (2, self.slot_count // PAGE_SIZE, PAGE_SIZE, self.shape.k_heads, self.shape.head_dim)
        dtype = torch.float8_e4m3fn if fp8 else self.shape.dtype
        return [torch.zeros(size, dtype=dtype, device="cuda").unbind() for _ in range(self.sets)]

    @functools.cached_property
    def three_positions(self) -> torch.Tensor:
        return torch.stack([self.positions, self.positions // 7, self.positions % 7])

    def time(self, call: Case, replays: int = 7) -> float:
        """GPU microseconds a call."""
        held: dict[int, object] = {}  # so that new outputs take turns in memory as the inputs do

        def hold(index: int) -> None:
            held[index] = call(index)

        launches = 200 if self.tokens <= CACHED_TOKENS else 20 if self.elements < 2e8 else 4
        return graph_us(hold, self.sets, launches, replays)


def ours(job: str, x: Inputs) -> dict[str, Callable[[int], Any]]:
    """ropekit's calls for a job: "rope" or "mrope", joined by + with "norm", "store", "store only" or "fp8"."""
    shape, steps = x.shape, job.split(" + ")
    axes = tuple(axis for axis, size in enumerate(MROPE_SECTIONS) for _ in range(size)) if "mrope" in steps else None
    positions = x.positions if axes is None else x.three_positions
    geometry = {"rotary_dim": shape.width, "pairing": shape.pairing, "axes": axes}
    rope = ropekit.Rope(shape.head_dim, BASE, **geometry)
    options: list[dict[str, Any]] = [{"inplace": shape.inplace} for _ in range(x.sets)]
    for index, chosen in enumerate(options):
        if "norm" in steps:
            chosen["norm"] = ropekit.QKNorm(x.weight, x.weight)
        if steps[-1] in ("store", "store only", "fp8"):
            k_cache, v_cache = x.caches("fp8" in steps)[index]
            scales = {"k_scale": x.scale, "v_scale": x.scale} if "fp8" in steps else {}
            chosen["store"] = ropekit.Store(
                k_cache=k_cache, v_cache=v_cache, v=x.v[index], slots=x.slots, keep_k="store" in steps, **scales
            )
    cos, sin = x.table.chunk(2, -1)
    return {
        "Rope": lambda i: rope(x.q[i], x.k[i], positions, **options[i]),
        "rotate": lambda i: ropekit.rotate(x.q[i], x.k[i], cos, sin, positions, **geometry, **options[i]),
    }
