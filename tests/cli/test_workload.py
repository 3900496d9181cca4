"""The jobs that the benchmarks time, and the check that each contender must pass."""

import importlib.util
from pathlib import Path

import pytest
import torch

from ropekit.cli import timing
from ropekit.cli.workload import Shape

spec = importlib.util.spec_from_file_location("workloads", Path(__file__).parents[2] / "benchmarks" / "workloads.py")
workload = importlib.util.module_from_spec(spec)
spec.loader.exec_module(workload)
Job, Workload = workload.Job, workload.Workload
SHAPE, CPU = Shape(4, 2, 128, 128), torch.device("cpu")
JOBS = [
    Job(SHAPE, angles="M-RoPE"),
    Job(SHAPE._replace(rotary_dim=32, pairing="interleaved"), layout="BHSD", inplace=False),
    Job(SHAPE, norm=("subtract_mean", "bias", "after_rotation"), angles="by token"),
    Job(SHAPE._replace(k_heads=4), layout="dense", norm=("across_heads",), angles="by head"),
    Job(SHAPE, store="k kept"),
    Job(SHAPE, norm=(), store="FP8", angles="decoding"),
]


@pytest.mark.parametrize("job", JOBS)
def test_ropekit_passes_the_check_and_an_idle_call_does_not(job):
    x = Workload(job, 5, CPU)
    assert x.fault(workload.with_table(x), 0.02) is None
    assert job.angles == "by head" or x.fault(workload.rope(x), 0.02) is None
    assert "in q" in x.fault(lambda i: (x.q[i], x.k[i]), 0.02)


@pytest.mark.parametrize(("spoil", "fault"), [(0, "in the k cache"), (1, "in the v cache"), (None, "no token has")])
def test_the_caches_are_checked(spoil, fault):
    x = Workload(Job(SHAPE, store="k dropped", angles="decoding"), 5, CPU)

    def call(i):
        results = workload.rope(x)(i)
        x.caches[i][0][x.pages[-1]].fill_(1) if spoil is None else x.caches[i][spoil].neg_()
        return results

    assert fault in x.fault(call, 0.02)


def test_every_clock_gets_to_go_first():
    order = []
    readings = timing.read_in_rounds({name: lambda name=name: order.append(name) or 1.0 for name in "abc"}, 30)
    assert readings == dict.fromkeys("abc", [1.0] * 30) and set(order[::3]) == set("abc")
