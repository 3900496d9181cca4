"""Race ropekit against the rivals and the limit, by the GPU time of calls that run back to back.

python benchmarks/race.py --json FILE [--only serving norms shapes]
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import NamedTuple

import harness
import jobs
from harness import GPU, Row
from rivals import compiled, rivals
from workloads import Job, Workload

from ropekit.cli.limit import limit_clock
from ropekit.cli.timing import read_in_rounds
from ropekit.cli.workload import CACHED_TOKENS, Rotation

TOKENS = (1, 8, 32, 256, 2048, 16384)
# A small call's time depends on where its buffers and its graph happen to lie, so each is built several times.
BUILDS, ROUNDS = 3, 3


class Case(NamedTuple):
    part: str
    name: str
    job: Job
    lengths: tuple[int, ...]


CASES = [Case("norms", name, job, (n,)) for name, (job, most) in jobs.NORMS.items() for n in (1, 32, 1024, most)]
CASES += [Case("serving", name, job, TOKENS) for name, job in jobs.SERVING.items()]
CASES += [Case("shapes", name, job, TOKENS) for name, job in (jobs.FITTED | jobs.HELD_OUT).items()]


def contenders(case: Case, x: Workload) -> dict[str, Rotation]:
    ours = jobs.ours(x)
    if case.part == "norms":
        return ours | {"torch.compile": compiled(x)}
    small = ours if x.tokens <= CACHED_TOKENS else {}
    return ours | {f"{name}, PDL": jobs.always_dependent(call) for name, call in small.items()} | rivals(x)


def race(case: Case, tokens: int) -> Row:
    readings: dict[str, list[float]] = {}
    left_out, kept = {}, []
    for build in range(BUILDS if tokens <= CACHED_TOKENS else 1):
        kept.append(x := Workload(case.job, tokens, GPU))
        calls = contenders(case, x)
        if build == 0:
            left_out = jobs.checked(x, calls)[1]
        clocks = {name: x.clock(call) for name, call in calls.items() if name not in left_out}
        for name, own in read_in_rounds({"limit": limit_clock(x, 1), **clocks}, ROUNDS).items():
            readings.setdefault(name, []).extend(own)
    times = {name: round(statistics.median(own), 3) for name, own in readings.items()}
    row = {"part": case.part, "job": case.name, "tokens": tokens, "limit": times.pop("limit"), "us": times}
    return row | {"left_out": left_out} if left_out else row


def prepare(case: Case) -> Callable[[], list[Row]]:
    for tokens in case.lengths[:3]:  # The rivals' Triton kernels are specialised on these three kinds.
        x = Workload(case.job, tokens, GPU, sets=1)
        jobs.checked(x, contenders(case, x))
    limit_clock(Workload(jobs.USUAL, 1, GPU), 1)
    return lambda: [race(case, tokens) for tokens in case.lengths]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=("serving", "norms", "shapes"))
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.part in (arguments.only or [case.part])]
    harness.measure(prepare, cases, arguments.json, arguments.workers)
