"""`ropekit bench`'s workload with more to do: other layouts and angles, a norm, and a cache to write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit import QKNorm, Rope, Store, rotate
from ropekit.axes import chunked
from ropekit.cli import workload as plain
from ropekit.cli.workload import BASE, CACHED_TOKENS, FIRST_POSITION, TABLE_ROWS, Rotation, Shape, rotated

EPS, PAGE_SIZE = 1e-6, 16
MROPE_SECTIONS = (16, 24, 24)
FP8 = torch.float8_e4m3fn


class Job(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    layout: str = "packed"  # slices of one qkv; "dense"; "BHSD": head-major; "MLA": the ends of wider heads
    inplace: bool = True
    norm: tuple[str, ...] | None = None  # "bias", and the flags of QKNorm that are set
    store: str | None = None  # "k kept", "k dropped", or "FP8", which drops k and has q in FP8 too
    angles: str = "consecutive"  # or "decoding": scattered while tokens are few; "M-RoPE"; "by token"; "by head"


class Workload(plain.Workload):
    """Random inputs of a job. The caches, too, have an entry for each set."""

    def __init__(self, job: Job, tokens: int, device: torch.device, sets: int | None = None) -> None:
        self.job, self.inplace, shape = job, job.inplace, job.shape
        super().__init__(shape, job.dtype, tokens, device, sets or 0)

        # Each token has a page of its own while decoding. Otherwise they fill pages in order.
        self.decodes = job.angles in ("decoding", "M-RoPE") and tokens <= CACHED_TOKENS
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

    def width_moved(self) -> int:
        return self.shape.head_dim if not self.job.inplace or self.job.norm is not None else self.shape.rotary_dim

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def one_set(self) -> tuple[Any, ...]:
        (q_heads, k_heads, head_dim, *_), tokens = self.shape, self.tokens
        if self.job.layout == "MLA":
            q, k = self.random(tokens, q_heads, 192), self.random(tokens, k_heads, 576)
            return None, q[..., -head_dim:], k[..., -head_dim:], None
        if self.job.layout == "BHSD":
            return None, *[self.random(n, tokens, head_dim).transpose(0, 1) for n in (q_heads, k_heads)], None
        if self.job.layout == "dense":
            return None, self.random(tokens, q_heads, head_dim), self.random(tokens, k_heads, head_dim), None
        return super().one_set()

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

    def bytes_moved(self) -> int:
        """Read and written. Tables count only if they have a row for each head."""
        job, size = self.job, self.dtype.itemsize
        q, k = (self.tokens * heads * self.shape.head_dim for heads in self.shape[:2])
        if job.store:
            return (q + 2 * k) * (size + (1 if job.store == "FP8" else size)) + k * size * (job.store == "k kept")
        return 2 * self.elements * size + (job.angles == "by head") * q * size

    def fault(self, call: Rotation, tolerance: float) -> str | None:
        for cache in self.caches[0] if self.job.store else ():
            cache.zero_()
        if fault := super().fault(call, tolerance + (self.job.store == "FP8") / 16):
            return fault
        if self.job.store and self.decodes and any(cache[self.pages[-1]].float().any() for cache in self.caches[0]):
            return "a page that no token has was written"
        return None

    def found_and_right(self, call: Rotation, sample: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        job, inputs = self.job, [self.q[0][sample].double(), self.k[0][sample].double()]
        q, k = formula(job, *inputs, *self.per_pair(torch.float64, sample), *[w.double() for w in self.weights])
        results = call(0)
        found = {"q": (results[0].reshape(self.q[0].shape), sample, q)}
        if job.store in (None, "k kept"):
            found["k"] = results[1].reshape(self.k[0].shape), sample, k
        if job.store:
            k_cache, v_cache = (cache.flatten(0, 1) for cache in self.caches[0])
            found["the k cache"] = k_cache, self.slots[sample], k
            found["the v cache"] = v_cache, self.slots[sample], self.v[0][sample].double()
        return {name: (self._values(tensor, rows), right) for name, (tensor, rows, right) in found.items()}

    def _values(self, tensor: Tensor, rows: Tensor) -> Tensor:
        if tensor.dtype == FP8:
            return tensor.view(torch.uint8)[rows].view(FP8).double() * self.scale
        return tensor[rows].double() * (torch.nan if self.job.store == "FP8" else 1)  # It skipped part of the job.


def formula(job: Job, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> list[Tensor]:
    """A job's norm and rotation, as model code writes them. cos and sin are as `per_pair` or `per_value` gives them."""
    flags, results = job.norm or (), []
    if cos.dim() == 2:
        cos, sin = cos[:, None], sin[:, None]
    for side, x in enumerate((q, k)):
        if "after_rotation" in flags:
            x = rotated(job.shape, x, cos, sin)
        if job.norm is not None:
            over = (-2, -1) if "across_heads" in flags else -1
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            wide = wide - wide.mean(over, keepdim=True) if "subtract_mean" in flags else wide
            x = (wide * (wide.square().mean(over, keepdim=True) + EPS).rsqrt()).to(x.dtype) * weights[side]
            x = x + weights[2 + side] if "bias" in flags else x
        results.append(x if "after_rotation" in flags else rotated(job.shape, x, cos, sin))
    return results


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
