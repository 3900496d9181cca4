"""Race the CPU backend against `neg` on the same bytes, torch.compile and eager PyTorch.

    python benchmarks/cpu.py [--json [FILE]] [--threads N] [--runs N] [--no-compile]

32 + 8 heads of 128. A race is between calls that write to the same kind of place. Each run has new tensors, checks
every output against float64, and times the contenders in random order. Figures are the median run, with the
lowest and the highest. torch.compile needs a C++ compiler.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import ropekit
from ropekit.cli.machine import device_name
from ropekit.cli.timing import host_clock, read_in_rounds

Q_HEADS, K_HEADS, HEAD_DIM, BASE, EPS = 32, 8, 128, 500_000, 1e-6
DTYPES, TOKENS = (torch.float32, torch.bfloat16), (1, 128, 4096)
SCALING_TOKENS = (20480, 204800)
ROUNDS, READING_US = 3, 8000
CHECKED_TOGETHER = 32  # tokens; more would make checking slower than timing
RESULTS = Path(__file__).parent / "results" / "cpu.json"
ROPE = ropekit.Rope(HEAD_DIM, BASE)
OURS = ("rotate", "Rope", "Rope + norm")

FIRST_CALL = """
import torch, ropekit
from ropekit.cli.timing import host_clock
q, rope, positions = torch.ones(1, 32, 128, dtype=torch.bfloat16), ropekit.Rope(128), torch.arange(1)
for options in ({}, {"norm": ropekit.QKNorm(None, None)}):
    print(host_clock(lambda _: rope(q, q[:, :8], positions, **options), 1)() / 1e6)
"""


def eager(x, cos, sin):
    """As transformers writes it. The tables hold a value per element."""
    return x * cos + torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1) * sin


def eager_in_place(x, cos, sin):
    partner = torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1)
    return x.mul_(cos).addcmul_(partner, sin)


def by_halves(x, cos, sin):
    """The spelling that Inductor vectorises best. The tables hold a value per pair."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def normed(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


@torch.compile(dynamic=False)
def compiled(q, k, cos, sin):
    return [by_halves(x, cos, sin) for x in (q, k)]


@torch.compile(dynamic=False)
def compiled_in_place(q, k, cos, sin):
    return [x.copy_(by_halves(x, cos, sin)) for x in (q, k)]


def contenders(q, k, positions, weight, with_compile):
    """By where the results go, then by name: a function that returns q's and k's results."""
    cos, sin = ROPE.cos_sin(torch.arange(int(positions.max()) + 1))
    narrow = [table[positions, None].to(q.dtype) for table in (cos, sin)]
    wide = [table.repeat(1, 1, 2) for table in narrow]
    norm, out = ropekit.QKNorm(weight, weight, eps=EPS), (torch.empty_like(q), torch.empty_like(k))
    in_place = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions, inplace=True),
        "Rope": lambda _: ROPE(q, k, positions, inplace=True),
        "Rope + norm": lambda _: ROPE(q, k, positions, norm=norm, inplace=True),
        "neg": lambda _: (q.neg_(), k.neg_()),
        "eager": lambda _: (eager_in_place(q, *wide), eager_in_place(k, *wide)),
    }
    given = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions, out=out),
        "neg": lambda _: (torch.neg(q, out=out[0]), torch.neg(k, out=out[1])),
    }
    new = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions),
        "neg": lambda _: (q.neg(), k.neg()),
        "eager": lambda _: (eager(q, *wide), eager(k, *wide)),
    }
    if with_compile:
        in_place["torch.compile"] = lambda _: compiled_in_place(q, k, *narrow)
        new["torch.compile"] = lambda _: compiled(q, k, *narrow)
    return {"in place": in_place, "given outputs": given, "new tensors": new}


def expected(name, x, positions, weight=None):
    """Computed in float64, and returned in float32."""
    if name == "neg":
        return -x.float()
    angles = positions[:, None, None] * BASE ** -(torch.arange(0, HEAD_DIM, 2, dtype=torch.float64) / HEAD_DIM)
    parts = []
    for part, own in zip(x.split(CHECKED_TOGETHER), angles.split(CHECKED_TOGETHER), strict=True):
        part = normed(part.double(), weight) if name == "Rope + norm" else part.double()
        parts.append(by_halves(part, own.cos(), own.sin()).float())
    return torch.cat(parts)


def check(name, results, right):
    for result, wanted in zip(results, right, strict=True):
        tolerance = 8 * torch.finfo(result.dtype).eps
        parts = zip(result.split(CHECKED_TOGETHER), wanted.split(CHECKED_TOGETHER), strict=True)
        if not all((own - other).abs_().div_(other.abs().add_(1)).max() <= tolerance for own, other in parts):
            raise SystemExit(f"{name} is wrong in {result.dtype} at {len(result)} tokens")


def settled_clock(call, refill):
    """Each reading starts from the first values, and not in the caches or beside the threads that a rival left."""
    calls = 1
    for _ in range(2):  # One call alone is slower than the same among many.
        calls = max(1, int(READING_US / host_clock(call, calls)()))
        if calls == 1:
            break
    clock = host_clock(call, calls)

    def read():
        refill()
        if calls > 1:
            clock()
        return clock()

    return read


def race(dtype, tokens, with_compile):
    """One run: for each kind of destination, each contender's readings."""
    first = [torch.randn(tokens, heads, HEAD_DIM, dtype=dtype) for heads in (Q_HEADS, K_HEADS)]
    (q, k), positions = map(torch.clone, first), torch.arange(tokens) + 5
    weight = torch.randint(2, (HEAD_DIM,)).to(dtype) * 2 - 1  # Any other size would compound from call to call.
    right = functools.cache(lambda name: [expected(name, x, positions, weight) for x in first])

    def refill():
        q.copy_(first[0]), k.copy_(first[1])

    readings = {}
    for kind, calls in contenders(q, k, positions, weight, with_compile).items():
        for name, call in calls.items():
            refill()
            results = call(0)
            if kind == "in place":
                results = q, k
            check(f"{name} ({kind})", results, right(name if name in ("neg", "Rope + norm") else "rotate"))
            if kind == "given outputs":  # The next contender must not pass with these.
                results[0].zero_(), results[1].zero_()
        refill()
        clocks = {name: settled_clock(call, refill if kind == "in place" else tuple) for name, call in calls.items()}
        readings[kind] = read_in_rounds(clocks, ROUNDS)
    return readings


def spread(values):
    values = list(values)
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def shown(figure, digits=2):
    return "{median:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(digits, **figure)


def ratio(runs, above, below):
    """Readings are divided round by round, so a change in the machine's load touches both."""
    return spread(statistics.median(a / b for a, b in zip(run[above], run[below], strict=True)) for run in runs)


def races(runs, with_compile):
    """A case's runs lie far apart in time."""
    cases = [(dtype, tokens) for dtype in DTYPES for tokens in TOKENS]
    everything = [{case: race(*case, with_compile) for case in cases} for _ in range(runs)]
    for dtype, tokens in cases:
        for kind in everything[0][dtype, tokens]:
            own = [run[dtype, tokens][kind] for run in everything]
            times = {name: spread(statistics.median(run[name]) for run in own) for name in own[0]}
            speeds = {
                ours: {rival: ratio(own, rival, ours) for rival in times if rival not in OURS}
                for ours in times
                if ours in OURS
            }
            print(f"{dtype}, {tokens} tokens, {kind}\n  µs:", ", ".join(f"{n} {shown(t, 1)}" for n, t in times.items()))
            for ours, ratios in speeds.items():
                print(f"  {ours}'s speed over", ", ".join(f"{n}'s {shown(r)}" for n, r in ratios.items()), flush=True)
            yield {"dtype": str(dtype), "tokens": tokens, "writes": kind, "us": times, "speed_relative_to": speeds}


def scaling(dtype, runs):
    """How the time grows with ten times the tokens, beside `neg_`'s, and what a call allocates.

    The short call is timed over each tenth of the long input, so neither gains from a cache or a shorter sample.
    """
    few, many = SCALING_TOKENS
    first = [torch.randn(CHECKED_TOGETHER, heads, HEAD_DIM, dtype=dtype) for heads in (Q_HEADS, K_HEADS)]
    (q, k), positions = [x.repeat(many // CHECKED_TOGETHER, 1, 1) for x in first], torch.arange(many)
    cos, sin = ROPE.cos_sin(positions)
    steps = {
        "rotate": lambda q, k, positions: ropekit.rotate(q, k, cos, sin, positions, inplace=True),
        "neg": lambda q, k, _: (q.neg_(), k.neg_()),
    }
    clocks = {}
    for tokens in SCALING_TOKENS:
        parts = list(zip(q.split(tokens), k.split(tokens), positions.split(tokens), strict=True))
        for name, step in steps.items():
            clocks[name, tokens] = host_clock(lambda _, step=step, parts=parts: [step(*part) for part in parts], 1)
            ends = [x[-CHECKED_TOGETHER:] for x in (q, k)]
            right = [expected(name, x, positions[-CHECKED_TOGETHER:]) for x in ends]
            clocks[name, tokens]()
            check(name, ends, right)
    readings = read_in_rounds(clocks, runs)
    growth = {
        name: spread(a / b * many / few for a, b in zip(readings[name, many], readings[name, few], strict=True))
        for name in steps
    }
    with torch.profiler.profile(profile_memory=True) as profile:
        clocks["rotate", many]()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    figures = ", ".join(f"{name} {shown(figure)}" for name, figure in growth.items())
    print(f"{dtype}, time for {many} tokens over time for {few}: {figures}; {allocated} bytes allocated", flush=True)
    return {"dtype": str(dtype), "tokens": SCALING_TOKENS, "time_ratio": growth, "bytes_allocated": allocated}


def first_calls(runs):
    """Seconds for a process's first call, which imports Numba, and for a further variant."""
    seconds = {"cold": [], "cached": []}
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            for own in seconds.values():
                environment = os.environ | {"NUMBA_CACHE_DIR": cache}
                own.append(
                    map(float, subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment).split())
                )
    results = {}
    for state, own in seconds.items():
        first, further = map(spread, zip(*own, strict=True))
        results[state] = {"first_call": first, "further_variant": further}
        print(f"{state}: first call {shown(first)} s, a further variant {shown(further, 3)} s")
    return results


def machine():
    packages = filter(importlib.util.find_spec, ("torch", "numba", "onnxruntime"))
    return {
        "processor": device_name(torch.device("cpu")),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, nargs="?", const=RESULTS, metavar="FILE", help="by default in results/")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    if args.runs < 1 or args.threads < 1:
        parser.error("--runs and --threads must be at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)

    results = machine() | {"runs": args.runs}
    print(results, flush=True)
    with ropekit.use_backend("cpu"):
        results["races"] = list(races(args.runs, not args.no_compile))
        results["scaling"] = [scaling(dtype, args.runs) for dtype in DTYPES]
    results["first_call_seconds"] = first_calls(min(args.runs, 3))
    if args.json:
        args.json.parent.mkdir(exist_ok=True)
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
