"""Forward and backward together, by GPU time and peak memory: python benchmarks/training.py --json FILE"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import harness
import jobs
import torch
from harness import GPU, Row
from rivals import libraries
from workloads import Workload, formula, norm_of

import ropekit
from ropekit.cli.limit import limit_clock
from ropekit.cli.timing import graph_clock, medians
from ropekit.cli.workload import BASE

CASES = {"no norm": (jobs.NORMS["Qwen3: RMS"][0]._replace(norm=None), 16384), **jobs.NORMS}
TOLERANCE = 0.02


def steps(x: Workload) -> dict[str, Callable[[int], Any]]:
    """Each returns the gradients of q, k and the norm's parameters."""
    job, tables = x.job, x.per_pair(x.dtype if x.job.angles == "by head" else torch.float32)
    span = {"rotary_dim": x.shape.rotary_dim, "pairing": x.shape.pairing}
    rope, compiled = ropekit.Rope(x.shape.head_dim, BASE, **span), torch.compile(formula, dynamic=False)
    grads = [[x.random(*t.shape) for t in pair] for pair in zip(x.q, x.k, strict=True)]

    def step(forward: Callable[..., Any], q: Any = x.q, k: Any = x.k, grads: Any = grads) -> Callable[[int], Any]:
        def call(i: int) -> Any:
            leaves = [t.detach().requires_grad_() for t in (q[i], k[i], *x.weights)]
            return torch.autograd.grad(forward(*leaves), leaves, grads[i])

        return call

    calls = {
        "eager": step(lambda q, k, *w: formula(job, q, k, *tables, *w)),
        "torch.compile": step(lambda q, k, *w: compiled(job, q, k, *tables, *w)),
        "rotate": step(lambda q, k, *w: ropekit.rotate(q, k, *tables, **span, norm=norm_of(job, w))),
    }
    if job.angles != "by head":
        calls["Rope"] = step(lambda q, k, *w: rope(q, k, x.positions, norm=norm_of(job, w)))
    if job.norm is None:  # It overwrites its inputs and gradients, so it gets its own.
        own = [[t.clone() for t in each] for each in (x.q, x.k)], [[t.clone() for t in pair] for pair in grads]
        calls["Liger"] = step(functools.partial(_liger, x.per_value(x.dtype)), *own[0], own[1])
    return calls


def _liger(tables: list[torch.Tensor], *heads: torch.Tensor) -> list[torch.Tensor]:
    results = libraries().liger_rope.LigerRopeFunction.apply(*[t[None].transpose(1, 2) for t in heads], *tables)
    return [result.transpose(1, 2).squeeze(0) for result in results]


def prepare(name: str) -> Callable[[], list[Row]]:
    job, tokens = CASES[name]
    for who, call in steps(Workload(job, tokens, GPU, sets=1)).items():
        if who != "eager":
            call(0)

    def measure() -> list[Row]:
        x = Workload(job, tokens, GPU, sets=1)  # One set is several times L2 already.
        calls, peaks = steps(x), {}
        expected = calls["eager"](0)
        for who, call in calls.items():
            for grad, right in zip(call(0), expected, strict=True):
                assert (grad - right).norm(dtype=torch.float32) < TOLERANCE * right.norm(dtype=torch.float32), who
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call(0)
            peaks[who] = round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)
        torch.cuda.empty_cache()
        clocks = {who: graph_clock(call, 1, 1 if who == "eager" else 4) for who, call in calls.items()}
        times = {who: round(us, 2) for who, us in medians({"limit": limit_clock(x, 1), **clocks}, 5).items()}
        # The backward moves what the forward does, and a norm's reads q and k again.
        passes = 2 + (job.norm is not None) * x.elements * x.dtype.itemsize / x.bytes_moved()
        return [
            {
                "job": name,
                "tokens": tokens,
                "limit": round(times.pop("limit") * passes, 2),
                "us": times,
                "peak_mib": peaks,
            }
        ]

    return measure


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.measure(prepare, list(CASES), arguments.json, arguments.workers)
