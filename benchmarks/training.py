"""Forward and backward in the usual shape, by GPU time and peak memory: python benchmarks/training.py"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import RESULTS, save
from limit import limit_us
from rivals import EPS, libraries
from torch import Tensor
from workloads import BASE, USUAL, Inputs

import ropekit

PASSES = {"rope": 4, "norm + rope": 5}  # over q and k; the limit kernel makes two
TOLERANCE = 0.02


def eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> list[Tensor]:
    """As Qwen3's attention computes it."""
    heads = [q, k]
    for index, weight in enumerate(weights):
        wide = heads[index].float()
        heads[index] = weight * (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(q.dtype)
    half = q.shape[-1] // 2
    return [x * cos[:, None] + torch.cat([-x[..., half:], x[..., :half]], -1) * sin[:, None] for x in heads]


def steps(job: str, x: Inputs) -> dict[str, Callable[[int], Any]]:
    """Each returns the gradients of q, k and any weights."""
    cos, sin = (half.repeat(1, 2) for half in x.table[x.positions].chunk(2, -1))
    rope, compiled = ropekit.Rope(x.shape.head_dim, BASE), torch.compile(eager, dynamic=False)
    grads = [[torch.randn_like(t) for t in pair] for pair in zip(x.q, x.k, strict=True)]
    weights = [x.weight, x.weight] if "norm" in job else []

    def step(forward: Callable[..., Any], q: Any = x.q, k: Any = x.k) -> Callable[[int], Any]:
        def call(i: int) -> Any:
            leaves = [t.detach().requires_grad_() for t in (q[i], k[i], *weights)]
            return torch.autograd.grad(forward(*leaves), leaves, grads[i])

        return call

    def norm(weights: tuple[Tensor, ...]) -> ropekit.QKNorm | None:
        return ropekit.QKNorm(*weights, eps=EPS) if weights else None

    def liger(*heads: Tensor) -> list[Tensor]:
        results = libraries().liger_rope.LigerRopeFunction.apply(*[t[None].transpose(1, 2) for t in heads], cos, sin)
        return [result.transpose(1, 2).squeeze(0) for result in results]

    calls = {
        "eager": step(lambda q, k, *w: eager(q, k, cos, sin, *w)),
        "torch.compile": step(lambda q, k, *w: compiled(q, k, cos, sin, *w)),
        "Rope": step(lambda q, k, *w: rope(q, k, x.positions, norm=norm(w))),
        "rotate": step(lambda q, k, *w: ropekit.rotate(q, k, cos, sin, norm=norm(w))),
    }
    if not weights:  # Last, since it overwrites its inputs and gradients.
        calls["Liger"] = step(liger, *[[t.contiguous() for t in heads] for heads in (x.q, x.k)])
    return calls


def measure(job: str, tokens: int) -> dict[str, Any]:
    x = Inputs(USUAL, tokens)
    calls, peaks = steps(job, x), {}
    expected = [grad.float() for grad in calls["eager"](0)]
    for name, call in calls.items():
        for grad, right in zip(call(0), expected, strict=True):
            assert (grad - right).norm() < TOLERANCE * right.norm(), f"{name} gives a wrong gradient"
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(0)
        peaks[name] = round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)
    times = {name: round(x.time(call, 5), 2) for name, call in calls.items()}
    limit = round(limit_us(x) * PASSES[job] / 2, 2)
    return {"job": job, "tokens": tokens, "limit": limit, "us": times, "peak_mib": peaks}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS / "training.json")
    path, rows = parser.parse_args().json, [measure(job, 16384) for job in PASSES]
    print(*rows, sep="\n")
    save(path, rows)
