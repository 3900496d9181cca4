"""Race ropekit against the rivals and the limit, by GPU time: python benchmarks/race.py

Every contender's result is checked against the reference before it is timed.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import RESULTS, compile_in_parallel, save
from limit import limit_us
from rivals import libraries, rivals
from workloads import FITTED, HELD_OUT, JOBS, USUAL, Inputs, Shape, ours

import ropekit

JOB_TOKENS = (1, 32, 256, 2048, 16384)
USUAL_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384, 131072)
SHAPE_TOKENS = (1, 7, 32, 255, 2048, 16385, 131072)
TOLERANCE = 0.02  # of the relative error; passes bfloat16 tables and fast sines, fails any wrong angle


def contenders(job: str, x: Inputs) -> dict[str, Callable[[int], Any]]:
    return {**ours(job, x), **rivals(job, x)}


def warm_up(item: tuple[str, Shape, tuple[int, ...]]) -> None:
    job, shape, lengths = item
    for tokens in [tokens for tokens in lengths if tokens in (1, 7, 32)]:  # Triton specialises on these three kinds.
        x = Inputs(shape, tokens)
        limit_us(x)
        for call in contenders(job, x).values():
            attempt(call, 0)


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except RuntimeError as error:  # A rival may refuse a shape.
        return str(error).strip().splitlines()[0][:100]


def check(job: str, x: Inputs) -> dict[str, str]:
    """Why a contender is left out, for each one that is. The last tokens stand for all."""
    before = [t.clone() for t in (x.q[0], x.k[0])]
    tail = slice(-64, None)
    sample = Inputs(x.shape, min(x.tokens, 64))
    sample.positions, sample.weight = x.positions[tail], x.weight
    for t, values in zip((sample.q[0], sample.k[0]), before, strict=True):
        t.copy_(values[tail])
    with ropekit.use_backend("torch"):
        expected = ours(job, sample)["Rope"](0)
    faults = {}
    for name, call in contenders(job, x).items():
        x.q[0].copy_(before[0]), x.k[0].copy_(before[1])
        results = attempt(call, 0)
        if isinstance(results, str):
            faults[name] = results
            continue
        for result, right in zip(results, expected, strict=True):
            if right is not None and not (result[tail].float() - right).norm() < TOLERANCE * right.float().norm():
                faults[name] = "wrong result"
    return faults


def race(job: str, shape: Shape, tokens: int) -> dict[str, Any]:
    x = Inputs(shape, tokens)
    left_out = check(job, x)
    times = {name: round(x.time(call, 5), 3) for name, call in contenders(job, x).items() if name not in left_out}
    row = {"job": job, "shape": str(shape), "tokens": tokens, "limit": round(limit_us(x), 3), "us": times}
    rival = min([time for name, time in times.items() if name not in ("Rope", "rotate")], default=math.nan)
    figures = [row["limit"], times["Rope"], times["rotate"], rival]
    print(f"{job:25}{shape!s:40}{tokens:7}", *[f"{us:8.2f}" for us in figures], *left_out, flush=True)
    return {**row, "left_out": left_out} if left_out else row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usual", action="store_true", help="only the usual shape")
    parser.add_argument("--json", type=Path, default=RESULTS / "race.json")
    arguments = parser.parse_args()
    items = [(job, USUAL, USUAL_TOKENS if job == "rope" else JOB_TOKENS) for job in JOBS]
    if not arguments.usual:
        items += [("rope", shape, SHAPE_TOKENS) for shape in (*FITTED[1:], *HELD_OUT)]
    compile_in_parallel(warm_up, items)
    libraries()
    for _ in range(3):  # A process's first few timings come out a tenth faster, which would favour whoever is first.
        race("rope", USUAL, 1)
    print(f"{'µs':72}", *[f"{name:>8}" for name in ("limit", "Rope", "rotate", "rival")], "left out")
    rows = []
    for job, shape, lengths in items:
        rows += [race(job, shape, tokens) for tokens in lengths]
        save(arguments.json, rows)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
