"""MLA's steps before attention, beside vLLM's and FlashInfer's kernels: python benchmarks/mla.py --json FILE

DeepSeek V3's sizes. The job is the latent's norm and the rotation of q's end and of k, each written out, and the write
of `[latent | k]` to a paged cache. "Absorbed" is the job of FlashInfer's one MLA kernel: no norm, and a q of 576
values that goes to FP8, as the cache does. Calls are timed back to back beside the limit, and between two matmuls.
"""

from __future__ import annotations

from collections.abc import Callable

import harness
import jobs
import torch
from between import Layers
from harness import GPU, Row
from rivals import libraries
from torch import Tensor
from workloads import EPS, FP8, PAGE_SIZE, Job, Workload

from ropekit import Rope, Store, VNorm
from ropekit.cli.limit import limit_clock
from ropekit.cli.timing import medians
from ropekit.cli.workload import BASE, Rotation, Shape, rotated

LATENT, ROTARY = 512, 64
TOKENS = (1, 32, 256, 2048, 16384)
MOST_BETWEEN = 2**26  # values of q; with more, the matmuls' noise hides the job


def _job(heads: int, head_dim: int, store: str = "k kept", inplace: bool = True) -> Job:
    return Job(Shape(heads, 1, head_dim, ROTARY, "interleaved"), inplace=inplace, store=store, angles="decoding")


JOBS = {
    "16 heads": _job(16, 192),
    "128 heads": _job(128, 192),
    "16 heads, FP8 cache": _job(16, 192, "FP8"),
    "16 heads, absorbed": _job(16, LATENT + ROTARY, "FP8", inplace=False),
}


class Mla(Workload):
    """One projection's output holds q, then k, which here is a whole row `[latent | k]`."""

    def __init__(self, job: Job, tokens: int, device: torch.device, sets: int | None = None) -> None:
        super().__init__(job, tokens, device, sets)
        size, dtype = (len(self.pages), PAGE_SIZE, LATENT + ROTARY), self.caches[0][0].dtype
        self.caches = [torch.zeros(size, dtype=dtype, device=device).unsqueeze(0) for _ in self.q]
        self.q_outs = [q if job.inplace else torch.empty(q.shape, dtype=FP8, device=device) for q in self.q]
        self.weight = self.random(LATENT).sign()  # Any other size would compound from call to call.
        self.normed = self.random(tokens, LATENT)  # The rivals' norms write here, and not in place.

    def one_set(self) -> tuple[Tensor, ...]:
        heads, _, head_dim, *_ = self.shape
        packed = self.random(self.tokens, heads * head_dim + LATENT + ROTARY)
        q, row = packed.split([heads * head_dim, LATENT + ROTARY], 1)
        return packed, q.unflatten(1, (heads, head_dim)), row[:, None], row[:, :LATENT]

    def bytes_moved(self) -> int:
        q, row = self.shape.q_heads * self.width_moved(), LATENT + ROTARY
        return self.tokens * ((q + row) * 4 + row * self.caches[0].itemsize if self.inplace else (q + row) * 3)

    def found_and_right(self, call: Rotation, sample: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        cos, sin = (table[:, None] for table in self.per_pair(torch.float64, sample))
        q, row = self.q[0][sample].double(), self.k[0][sample].double()
        for x in (q, row):
            x[..., -ROTARY:] = rotated(self.shape, x[..., -ROTARY:], cos, sin)
        if self.inplace:
            row[..., :LATENT] = torch.rms_norm(row[..., :LATENT], (LATENT,), self.weight.double(), EPS)
        call(0)
        cached = self._values(self.caches[0].view(-1, 1, LATENT + ROTARY), self.slots[sample])
        if self.inplace:
            k = self.k[0][sample, :, LATENT:], row[..., LATENT:]
            return {"q": (self.q[0][sample], q), "k": k, "the cache": (cached, row)}
        return {"q": (self._values(self.q_outs[0], sample), q), "the cache": (cached, row)}

    def steps(self, *steps: Callable[..., object]) -> Rotation:
        """Each step gets a set's q, its row and cache, their parts, and q's output, by name."""
        sets = []
        for q, row, (cache,), q_out in zip(self.q, self.k, self.caches, self.q_outs, strict=True):
            parts = {"q_end": q[..., -ROTARY:], "latent": row[:, 0, :LATENT], "k": row[..., LATENT:]}
            sets.append(parts | {"q": q, "row": row, "cache": cache, "q_out": q_out})

        def call(i: int) -> tuple[Tensor]:
            for step in steps:
                step(**sets[i])
            return (self.q[i],)

        return call


def ours(x: Mla) -> Rotation:
    scale = x.scale if x.job.store == "FP8" else None
    rope = Rope(ROTARY, BASE, pairing="interleaved")
    whole = Rope(LATENT + ROTARY, BASE, rotary_start=LATENT, pairing="interleaved")

    def in_place(q_end, row, k, cache, **_):
        v_cache, k_cache = cache[:, :, None].split([LATENT, ROTARY], -1)
        store = Store(k_cache=k_cache, v_cache=v_cache, v=row[..., :LATENT], slots=x.slots, v_norm=VNorm(x.weight, EPS))
        store.k_scale = store.v_scale = scale
        rope(q_end, k, x.positions, store=store, inplace=True)

    def absorbed(q, row, cache, q_out, **_):
        store = Store(k_cache=cache[:, :, None], slots=x.slots, k_scale=scale, keep_k=False)
        whole(q, row, x.positions, store=store, out=(q_out, None), out_scale=(scale, None))

    return x.steps(in_place if x.inplace else absorbed)


def vllm(x: Mla) -> dict[str, Rotation]:
    ops, caching, table = torch.ops._C, torch.ops._C_cache_ops, x.table(x.dtype)
    kind = "fp8" if x.job.store == "FP8" else "auto"

    def norm(latent, **_):
        ops.rms_norm(x.normed, latent, x.weight, EPS)

    def rotate(q_end, k, **_):
        ops.rotary_embedding(x.positions, q_end, k, ROTARY, table, False)

    def store(k, cache, **_):
        caching.concat_and_cache_mla(x.normed, k[:, 0], cache, x.slots, kind, x.scale)

    def both(q_end, k, cache, **_):
        caching.concat_and_cache_mla_rope_fused(
            x.positions, q_end, k[:, 0], x.normed, table, False, x.slots, cache, kind, x.scale
        )

    return {"vLLM": x.steps(norm, rotate, store), "vLLM, two launches": x.steps(norm, both)}


def flashinfer(x: Mla) -> Rotation:
    """It takes requests and their pages in place of slots: here one request, which has every page."""
    lib, table, slots = libraries().flashinfer, x.table(torch.float32), x.slots.int()
    pages, request = torch.arange(len(x.pages), device=x.device).int(), torch.zeros_like(slots)
    bounds, last, nothing = pages.new_tensor([0, len(pages)]), pages.new_tensor([PAGE_SIZE]), x.weight.new_empty(0)

    def in_three(q_end, latent, k, cache, **_):
        lib.rmsnorm(x.normed, latent, x.weight, EPS, True)
        lib.apply_rope_pos_ids_cos_sin_cache(q_end, k, q_end, k, table, x.positions, True)
        caches = cache.split([LATENT, ROTARY], -1)
        lib.append_paged_mla_kv_cache(x.normed, k[:, 0], request, slots, *caches, pages, bounds, last)

    def absorbed(q, q_end, row, k, cache, q_out, **_):
        inputs = (q_end, k, q[..., :LATENT], row[..., :LATENT], nothing, q_out[..., LATENT:], q_out[..., :LATENT])
        caches = (nothing, nothing, *cache.split([LATENT, ROTARY], -1), pages, bounds, request, slots)
        lib.rope_quantize_append_paged_kv_cache(
            *inputs, table, x.positions, *caches, 0, PAGE_SIZE, inverse_scale, inverse_scale, True, True
        )

    inverse_scale = 1 / float(x.scale)
    return x.steps(in_three if x.inplace else absorbed)


def contenders(x: Mla) -> dict[str, Rotation]:
    """FlashInfer writes an FP8 cache only along with an absorbed q, and vLLM's kernels here have no such q."""
    libraries()
    calls = {"Rope": ours(x)} | (vllm(x) if x.inplace else {})
    return calls if x.inplace and x.job.store == "FP8" else calls | {"FlashInfer": flashinfer(x)}


def prepare(case: tuple[str, int]) -> Callable[[], list[Row]]:
    name, tokens = case
    x = Mla(JOBS[name], tokens, GPU, sets=1)
    calls, left_out = jobs.checked(x, contenders(x))
    limit_clock(Workload(jobs.USUAL, 1, GPU), 1)

    def measure() -> list[Row]:
        cold = Mla(JOBS[name], tokens, GPU)
        clocks = {who: cold.clock(call) for who, call in contenders(cold).items() if who in calls}
        times = {who: round(us, 3) for who, us in medians(clocks | {"limit": limit_clock(cold, 1)}, 5).items()}
        row = {"job": name, "tokens": tokens, "limit": times.pop("limit"), "us": times, "left_out": left_out}
        return [row | {"between": Layers(x).medians(calls)} if x.q[0].numel() <= MOST_BETWEEN else row]

    return measure


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.measure(prepare, [(name, n) for name in JOBS for n in TOKENS], arguments.json, arguments.workers)
