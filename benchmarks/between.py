"""The main measure: the GPU time that a job adds between a qkv projection and a matmul that reads q.

    python benchmarks/between.py --json FILE

The weights alternate, so they do not stay in L2. "Rope again" is the same call in a second graph: its distance from
"Rope" is the noise. Inductor runs for the usual shape only.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

import harness
import jobs
import torch
from harness import GPU, Row
from rivals import compiled, rivals
from workloads import Workload

from ropekit import rotate
from ropekit.cli.timing import Clock, graph_clock, read_in_rounds
from ropekit.cli.workload import CACHED_TOKENS, Rotation

JOBS = ("RoPE", "norm + RoPE", "RoPE + store")
TOKENS = (1, 8, 32, 128, 256, 512, 1024, 2048, 16384)
FEWER_TOKENS = (1, 32, 256, 2048, 16384)  # for the jobs with a norm or a store
CASES = {name: jobs.SERVING[name] for name in JOBS} | jobs.ODD
HIDDEN, OUT, LAYERS = 4096, 1024, 6


class Layers:
    def __init__(self, x: Workload) -> None:
        self.x, self.hidden = x, x.random(x.tokens, HIDDEN)
        self.first = [x.random(x.qkv[0].shape[1], HIDDEN) / HIDDEN**0.5 for _ in range(LAYERS)]
        self.second = [x.random(OUT, x.q[0][0].numel()) for _ in range(LAYERS)]
        self.result = x.random(x.tokens, OUT)

    def clock(self, call: Rotation | None) -> Clock:
        def layer(i: int) -> None:
            torch.mm(self.hidden, self.first[i].T, out=self.x.qkv[0])
            q = self.x.q[0] if call is None else call(0)[0]
            torch.mm(q.flatten(1), self.second[i].T, out=self.result)

        if self.x.tokens > 4096:
            return graph_clock(layer, 2, 2)
        return graph_clock(layer, LAYERS, LAYERS * (4 if self.x.tokens <= CACHED_TOKENS else 1))

    def medians(self, calls: dict[str, Rotation], builds: int = 3, rounds: int = 9) -> dict[str, float]:
        """Of each call's readings, less that of the matmuls alone in the same round; and of those, as "matmuls"."""
        added: dict[str, list[float]] = {}
        for _ in range(builds):  # A graph's time depends a little on where it happens to lie.
            readings = read_in_rounds({who: self.clock(call) for who, call in ({"": None} | calls).items()}, rounds)
            alone = readings.pop("")
            added.setdefault("matmuls", []).extend(alone)
            for who, own in readings.items():
                added.setdefault(who, []).extend(a - b for a, b in zip(own, alone, strict=True))
        return {who: round(statistics.median(own), 3) for who, own in added.items()}


def contenders(x: Workload) -> dict[str, Rotation]:
    calls = jobs.ours(x) | rivals(x) | ({} if x.job in jobs.ODD.values() else {"Inductor": compiled(x)})
    calls.pop("Liger", None)  # It cannot rotate the projection's own output without a copy.
    if "LMDeploy" in calls:  # It is handed each token's cos and sin, and so is this call.
        rows, span = x.per_pair(x.dtype), {"rotary_dim": x.shape.rotary_dim, "pairing": x.shape.pairing}
        calls["rotate, rows"] = lambda i: rotate(x.q[i], x.k[i], *rows, **span, inplace=True)
    return calls | {"Rope again": calls["Rope"], "Rope, PDL": jobs.always_dependent(calls["Rope"])}


def prepare(case: tuple[str, int]) -> Callable[[], list[Row]]:
    name, tokens = case
    x = Workload(CASES[name], tokens, GPU, sets=1)
    calls, left_out = jobs.checked(x, contenders(x))

    def measure() -> list[Row]:
        times = Layers(x).medians(calls)
        return [{"job": name, "tokens": tokens, "matmuls": times.pop("matmuls"), "us": times, "left_out": left_out}]

    return measure


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    cases = [(name, n) for name in CASES for n in (FEWER_TOKENS if name in JOBS[1:] else TOKENS)]
    harness.measure(prepare, cases, arguments.json, arguments.workers)
