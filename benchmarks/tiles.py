"""Time candidate tiles, from which `tiles_for` is fitted: python benchmarks/tiles.py --json FILE"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import between
import harness
import jobs
import projection
import torch
from harness import GPU, Row
from workloads import Job, Workload, norm_of

import ropekit
from ropekit.backends.triton import tiles
from ropekit.backends.triton.tiles import Matmul, Tile
from ropekit.cli.limit import limit_clock
from ropekit.cli.timing import Clock, graph_clock, medians
from ropekit.plans import cache

SIZES = [(4, 16, 1), (8, 16, 1), (4, 32, 1), (4, 32, 2), (4, 32, 4), (8, 32, 1), (4, 64, 2), (4, 64, 4)]
TILES = [Tile(*size, positions_first) for size in SIZES for positions_first in (False, True)]
MATMULS = [
    Tile(4, 16, by_head=True, stages=stages, matmul=Matmul(16, block_k, split_k))
    for block_k, stages, split_k in itertools.product((64, 128), (3, 4, 5), (1, 2, 4))
]


class Sweep(NamedTuple):
    measure: str  # "alone", "between", "backward" or "projection"
    name: str
    job: Any
    lengths: tuple[int, ...]
    candidates: list[Tile]
    verb: str = "rotate"


@contextlib.contextmanager
def using(tile: Tile, backward: bool = False) -> Iterator[None]:
    rule = tiles.tiles_for

    def one_tile(layout: Any) -> Any:
        return [(math.inf, tile)] if layout.is_backward() == backward else rule(layout)

    with mock.patch.object(tiles, "tiles_for", one_tile), mock.patch.dict(cache._plans, clear=True):
        yield


def _backward(x: Workload) -> Callable[[int], Any]:
    tables, span = x.per_pair(torch.float32), {"rotary_dim": x.shape.rotary_dim, "pairing": x.shape.pairing}

    def step(i: int) -> Any:
        q, k, *weights = leaves = [t.detach().requires_grad_() for t in (x.q[i], x.k[i], *x.weights)]
        results = ropekit.rotate(q, k, *tables, **span, norm=norm_of(x.job, weights))
        return torch.autograd.grad(results, leaves, [result.detach() for result in results])

    return step


def setting(
    sweep: Sweep, tokens: int, warm_up: bool
) -> tuple[Any, Callable[[], Clock], dict[str, Callable[[], Clock]]]:
    """The call, and what makes its clock and those that it is compared with."""
    if sweep.measure == "projection":
        problem = projection.Problem(sweep.job, tokens, 1 if warm_up else None)
        calls = problem.contenders()
        others = {"base": int, "packed": problem.packed, "three": calls["three matmuls + rotation"]}
        makers = {name: lambda call=call: problem.clock(call) for name, call in others.items()}
        return lambda _: problem.check(calls["at every size"]), lambda: problem.clock(calls["at every size"]), makers
    x = Workload(sweep.job, tokens, GPU, sets=None if sweep.measure == "alone" else 1)
    call = _backward(x) if sweep.measure == "backward" else jobs.ours(x)[sweep.verb]
    if sweep.measure == "between" and not warm_up:
        layers = between.Layers(x)
        return call, lambda: layers.clock(call), {"base": lambda: layers.clock(None)}
    make = (lambda: graph_clock(call, 1, 3)) if sweep.measure == "backward" else lambda: x.clock(call)
    return call, make, {"limit": lambda: limit_clock(x, 1)}


def compile_one(case: tuple[Sweep, Tile]) -> Callable[[], list[Row]]:
    sweep, tile = case
    with using(tile, sweep.measure == "backward"):
        for tokens in {min(sweep.lengths[0], 33), 33}:
            setting(sweep, tokens, True)[0](0)
    return list


def prepare(sweep: Sweep) -> Callable[[], list[Row]]:
    def measure(tokens: int) -> Row:
        call, make, others = setting(sweep, tokens, False)
        clocks = {name: other() for name, other in others.items()}
        for tile in sweep.candidates:
            with using(tile, sweep.measure == "backward"), contextlib.suppress(RuntimeError, AssertionError):
                call(0)
                clocks[describe(tile)] = make()
        times = {name: round(us, 3) for name, us in medians(clocks, 9 if sweep.measure == "between" else 3).items()}
        return {"measure": sweep.measure, "job": sweep.name, "verb": sweep.verb, "tokens": tokens, "us": times}

    limit_clock(Workload(jobs.USUAL, 1, GPU), 1)
    return lambda: [measure(tokens) for tokens in sweep.lengths]


def describe(tile: Tile) -> str:
    changed = {name: value for name, value in tile._asdict().items() if value != Tile._field_defaults.get(name)}
    return " ".join(f"{name}={tuple(value) if name == 'matmul' else value}" for name, value in changed.items())


def run(sweeps: list[Sweep], arguments: Any) -> None:
    cases = [(sweep, tile) for sweep in sweeps for tile in sweep.candidates]
    with ropekit.use_backend("triton"):  # A tile that cannot be built then raises.
        harness.measure(compile_one, cases, arguments.json, arguments.workers)
        harness.measure(prepare, sweeps, arguments.json, arguments.workers)


def _alone(name: str, job: Job, verb: str) -> Sweep:
    by_head = [tile._replace(by_head=True) for tile in TILES] * (job.layout == "BHSD")
    return Sweep("alone", name, job, (1, 8, 32, 256, 2048, 16384), TILES + by_head, verb)


if __name__ == "__main__":
    sweeps = [_alone(*named, verb) for named in (jobs.SERVING | jobs.FITTED).items() for verb in ("Rope", "rotate")]
    sweeps += [Sweep("projection", name, model, (1, 16), MATMULS) for name, model in projection.TUNED.items()]
    run(sweeps, harness.parser(__doc__).parse_args())
