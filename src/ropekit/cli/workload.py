"""The jobs that are timed: their inputs, ropekit's calls, the same in plain PyTorch, and the check of a result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..axes import chunked
from ..options import QKNorm, Store
from ..rope import Rope
from ..rotation import rotate
from .timing import Case, Clock, graph_clock, host_clock, host_us

BASE, EPS, PAGE_SIZE = 10_000.0, 1e-6, 16
FIRST_POSITION = 1000  # Position 0 would rotate nothing.
TABLE_ROWS = 32_768
MROPE_SECTIONS = (16, 24, 24)
CACHED_TOKENS = 256  # Up to here one input is reused, as it would be in a GPU's L2 after its projection.
COLD_BYTES = 400e6  # Larger inputs take turns on a GPU until this much has passed, which is several times L2.
CHECKED_TOKENS = 64
CPU_ROUND_US = 30_000
FP8 = torch.float8_e4m3fn

Rotation = Callable[[int], Sequence[Any]]  # runs on one set, and returns q and k in any shape, tokens before heads


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    pairing: str = "half"


class Job(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    layout: str = "packed"  # slices of one qkv; "dense"; "BHSD": head-major; "MLA": the ends of wider heads
    inplace: bool = True
    norm: tuple[str, ...] | None = None  # "bias", and the flags of QKNorm that are set
    store: str | None = None  # "k kept", "k dropped", or "FP8", which drops k and has q in FP8 too
    angles: str = "consecutive"  # or "decoding": scattered while tokens are few; "M-RoPE"; "by token"; "by head"


@functools.lru_cache(maxsize=8)
def _table(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    inv_freq = BASE ** -(torch.arange(0, width, 2, device=device).double() / width)
    angles = torch.arange(rows, device=device)[:, None] * inv_freq
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


class Workload:
    """Random inputs of a job. q, k and v, `[tokens, heads, head_dim]`, and the caches are lists: an entry a set."""

    def __init__(self, job: Job, tokens: int, device: torch.device, sets: int | None = None) -> None:
        self.job, self.shape, self.dtype, self.tokens, self.device = job, job.shape, job.dtype, tokens, device
        shape, self.interleaved = job.shape, job.shape.pairing == "interleaved"
        whole_heads = not job.inplace or job.norm is not None
        self.elements = tokens * (shape.q_heads + shape.k_heads) * (shape.head_dim if whole_heads else shape.rotary_dim)
        cold = device.type == "cuda" and tokens > CACHED_TOKENS
        self.sets = sets or (min(math.ceil(COLD_BYTES / (self.elements * job.dtype.itemsize)), 200) if cold else 1)
        # Not the default generator, which a rival's failed graph capture would leave unusable.
        self._generator = torch.Generator(device).manual_seed(0)
        self.qkv, self.q, self.k, self.v = zip(*[self._one_set() for _ in range(self.sets)], strict=True)

        # Each token has a page of its own while decoding. Otherwise they fill pages in turn.
        self.decodes = job.angles in ("decoding", "M-RoPE") and tokens <= CACHED_TOKENS
        self.positions = FIRST_POSITION + torch.arange(tokens, device=device)
        if self.decodes:
            self.positions = self._shuffled(TABLE_ROWS // PAGE_SIZE)[:tokens] * PAGE_SIZE + PAGE_SIZE - 1
        self.pages = self._shuffled(tokens + 1 if self.decodes else (FIRST_POSITION + tokens) // PAGE_SIZE + 2)
        own_pages = self.pages[:tokens] if self.decodes else self.pages[self.positions // PAGE_SIZE]
        self.slots = own_pages * PAGE_SIZE + self.positions % PAGE_SIZE
        self.scale = torch.full((1,), 0.5, device=device)
        size = (2, len(self.pages), PAGE_SIZE, shape.k_heads, shape.head_dim)
        dtype = FP8 if job.store == "FP8" else job.dtype
        self.caches = [torch.zeros(size, dtype=dtype, device=device).unbind() for _ in self.q if job.store]
        self.axes = chunked(MROPE_SECTIONS) if job.angles == "M-RoPE" else None
        if self.axes:
            self.positions = torch.stack([self.positions, self.positions // 7, self.positions % 7])

        flags = job.norm or ()
        sizes = [(n, shape.head_dim)[0 if "across_heads" in flags else 1 :] for n in (shape.q_heads, shape.k_heads)]
        self.weights = [1 + self.random(*size) / 10 for size in sizes if job.norm is not None]
        self.weights += [self.random(*size) / 10 for size in sizes if "bias" in flags]

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=self.dtype, device=self.device)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)

    def _one_set(self) -> tuple[Any, ...]:
        (q_heads, k_heads, head_dim, *_), tokens = self.shape, self.tokens
        if self.job.layout == "MLA":
            q, k = self.random(tokens, q_heads, 192), self.random(tokens, k_heads, 576)
            return None, q[..., -head_dim:], k[..., -head_dim:], None
        if self.job.layout == "BHSD":
            return None, *[self.random(n, tokens, head_dim).transpose(0, 1) for n in (q_heads, k_heads)], None
        if self.job.layout == "dense":
            return None, self.random(tokens, q_heads, head_dim), self.random(tokens, k_heads, head_dim), None
        qkv = self.random(tokens, q_heads + 2 * k_heads, head_dim)
        return qkv.flatten(1), *qkv.split([q_heads, k_heads, k_heads], 1)

    def table(self, dtype: torch.dtype) -> Tensor:
        """`[rows, rotary_dim]`: cosines, then sines."""
        return _table(max(TABLE_ROWS, FIRST_POSITION + self.tokens), self.shape.rotary_dim, dtype, self.device)

    def per_pair(self, dtype: torch.dtype, tokens: Any = slice(None)) -> list[Tensor]:
        """cos and sin, `[tokens, rotary_dim / 2]`. Where angles differ by head, the heads come between."""
        table, positions = self.table(dtype), self.positions[..., tokens]
        if self.axes:
            rows = table.gather(0, positions[list(self.axes * 2)].T)
        elif self.job.angles == "by head":
            rows = table[positions[:, None] - torch.arange(self.shape.q_heads, device=self.device)]
        else:
            rows = table[positions]
        return [half.contiguous() for half in rows.chunk(2, -1)]

    def per_value(self, dtype: torch.dtype) -> list[Tensor]:
        """As `per_pair`, but `rotary_dim` wide."""
        return [t.repeat_interleave(2, -1) if self.interleaved else torch.cat([t, t], -1) for t in self.per_pair(dtype)]

    def bytes_moved(self) -> int:
        """Read and written. Tables count only if they have a row for each head."""
        job, size = self.job, self.dtype.itemsize
        q, k = (self.tokens * heads * self.shape.head_dim for heads in self.shape[:2])
        if job.store:
            return (q + 2 * k) * (size + (1 if job.store == "FP8" else size)) + k * size * (job.store == "k kept")
        return 2 * self.elements * size + (job.angles == "by head") * q * size

    def clock(self, call: Case) -> Clock:
        if self.device.type != "cuda":
            return host_clock(call, max(1, round(CPU_ROUND_US / host_us(call, 1, 1))))
        return graph_clock(call, self.sets, 200 if self.tokens <= CACHED_TOKENS else 20 if self.elements < 5e7 else 4)

    def fault(self, call: Rotation, tolerance: float) -> str | None:
        """Run a call on the first set. What is wrong with all that it wrote, at some evenly spread tokens; or None."""
        spread = torch.linspace(0, self.tokens - 1, min(self.tokens, CHECKED_TOKENS), dtype=torch.float64)
        sample, job = spread.round().long().to(self.device), self.job
        inputs = [self.q[0][sample].double(), self.k[0][sample].double()]
        q, k = formula(job, *inputs, *self.per_pair(torch.float64, sample), *[w.double() for w in self.weights])
        for cache in self.caches[0] if job.store else ():
            cache.zero_()
        before = self.q[0].clone(), self.k[0].clone()
        try:
            return self._fault_in(call(0), sample, q, k, tolerance)
        finally:
            self.q[0].copy_(before[0])
            self.k[0].copy_(before[1])

    def _fault_in(self, results: Sequence[Any], sample: Tensor, q: Tensor, k: Tensor, tolerance: float) -> str | None:
        job = self.job
        found = {"q": (results[0].reshape(self.q[0].shape), sample, q)}
        if job.store in (None, "k kept"):
            found["k"] = results[1].reshape(self.k[0].shape), sample, k
        if job.store:
            k_cache, v_cache = (cache.flatten(0, 1) for cache in self.caches[0])
            found["the k cache"] = k_cache, self.slots[sample], k
            found["the v cache"] = v_cache, self.slots[sample], self.v[0][sample].double()
            if any(cache[self.pages[-1]].float().any() for cache in self.caches[0] if self.decodes):
                return "a page that no token has was written"
        for name, (tensor, rows, right) in found.items():
            is_fp8 = tensor.dtype == FP8
            values = tensor.view(torch.uint8)[rows].view(FP8).double() * self.scale if is_fp8 else tensor[rows].double()
            error, allowed = float((values - right).abs().max() / right.abs().max()), tolerance + is_fp8 / 16
            if not error <= allowed or (job.store == "FP8" and not is_fp8):
                return f"off by {error:.2g} of the largest value in {name}, where {allowed:.2g} is allowed"
        return None


def formula(job: Job, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> list[Tensor]:
    """A job's norm and rotation, as model code writes them. cos and sin are as `per_pair` or `per_value` gives them."""
    flags, results = job.norm or (), []
    if cos.dim() == 2:
        cos, sin = cos[:, None], sin[:, None]
    for side, x in enumerate((q, k)):
        if "after_rotation" in flags:
            x = _rotated(job.shape, x, cos, sin)
        if job.norm is not None:
            over = (-2, -1) if "across_heads" in flags else -1
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            wide = wide - wide.mean(over, keepdim=True) if "subtract_mean" in flags else wide
            x = (wide * (wide.square().mean(over, keepdim=True) + EPS).rsqrt()).to(x.dtype) * weights[side]
            x = x + weights[2 + side] if "bias" in flags else x
        results.append(x if "after_rotation" in flags else _rotated(job.shape, x, cos, sin))
    return results


def _rotated(shape: Shape, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width, interleaved = shape.rotary_dim, shape.pairing == "interleaved"
    if width < x.shape[-1]:
        return torch.cat([_rotated(shape, x[..., :width], cos, sin), x[..., width:]], -1)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)

    def joined(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], -1).flatten(-2) if interleaved else torch.cat([first, second], -1)

    if cos.shape[-1] == width:
        return (x * cos + joined(-b, a) * sin).to(x.dtype)
    return joined(a * cos - b * sin, b * cos + a * sin).to(x.dtype)


def norm_of(job: Job, weights: Sequence[Tensor]) -> QKNorm | None:
    if job.norm is None:
        return None
    options: dict[str, Any] = {flag: True for flag in job.norm if flag != "bias"}
    options |= dict(zip(("q_bias", "k_bias"), weights[2:], strict=False))
    return QKNorm(weights[0], weights[1], eps=EPS, **options)


def _options(x: Workload) -> list[dict[str, Any]]:
    """For each set."""
    options: list[dict[str, Any]] = [{"inplace": x.job.inplace, "norm": norm_of(x.job, x.weights)} for _ in x.q]
    scale = x.scale if x.job.store == "FP8" else None
    for own, (k_cache, v_cache), q, v in zip(options, x.caches, x.q, x.v, strict=False):
        own["store"] = Store(
            k_cache=k_cache,
            v_cache=v_cache,
            v=v,
            slots=x.slots,
            k_scale=scale,
            v_scale=scale,
            keep_k=x.job.store == "k kept",
        )
        if scale is not None:
            own |= {"inplace": False, "out": (q.to(FP8), None), "out_scale": (scale, None)}
    return options


def rope(x: Workload) -> Rotation:
    shape, options = x.shape, _options(x)
    module = Rope(shape.head_dim, BASE, rotary_dim=shape.rotary_dim, pairing=shape.pairing, axes=x.axes)
    return lambda i: module(x.q[i], x.k[i], x.positions, **options[i])


def with_table(x: Workload, dtype: torch.dtype = torch.float32) -> Rotation:
    tables = x.per_pair(dtype) if x.job.angles.startswith("by") else [*x.table(dtype).chunk(2, -1), x.positions]
    span: dict[str, Any] = {"rotary_dim": x.shape.rotary_dim, "pairing": x.shape.pairing, "axes": x.axes}
    options = [own | span for own in _options(x)]
    return lambda i: rotate(x.q[i], x.k[i], *tables, **options[i])


def eager(x: Workload) -> Rotation:
    tables = x.per_value(x.dtype)
    return lambda i: formula(x.job, x.q[i], x.k[i], *tables, *x.weights)
