"""What a call costs besides its kernel: python benchmarks/overheads.py --json FILE

Host time, the first call's compile time, and how many kernels all lengths need.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import harness
import jobs
import torch
from harness import GPU
from rivals import libraries
from workloads import Workload

import ropekit
from ropekit.backends.triton import compiler
from ropekit.cli.timing import Clock, host_clock, medians
from ropekit.cli.workload import BASE
from ropekit.compat import vllm

CALLS, ROUNDS = 200, 31
FIRST_CALL = """
import time, torch, ropekit
q, positions = torch.ones(8, 48, 128, dtype=torch.bfloat16, device="cuda"), torch.arange(8, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
ropekit.Rope(128)(q[:, :32], q[:, 32:40], positions, inplace=True)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def host_times() -> dict[str, Any]:
    x, lib = Workload(jobs.SERVING["norm + RoPE + store"], 32, GPU), libraries()
    q, k, positions, table, table32 = x.q[0], x.k[0], x.positions, x.table(x.dtype), x.table(torch.float32)
    rope, norm, (cos, sin) = ropekit.Rope(128, BASE), ropekit.QKNorm(*x.weights), table.chunk(2, -1)
    store = ropekit.Store(k_cache=x.caches[0][0], v_cache=x.caches[0][1], v=x.v[0], slots=x.slots)
    few, rows = x.random(20_000, 2, 128), torch.arange(7000, device=GPU)  # One head keeps the GPU ahead of the host.
    vllm_op, sglang = torch.ops._C.rotary_embedding.default, lib.sglang_rope.half_128_bf16
    flashinfer = lib.flashinfer.apply_rope_pos_ids_cos_sin_cache
    calls = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions, inplace=True),
        "Rope": lambda _: rope(q, k, positions, inplace=True),
        "compat.vllm.rotary_embedding": lambda _: vllm.rotary_embedding(positions, q, k, 128, table, True),
        "rotate, allocating": lambda _: ropekit.rotate(q, k, cos, sin, positions),
        "Rope, norm + store": lambda _: rope(q, k, positions, norm=norm, store=store, inplace=True),
        "vLLM": lambda _: vllm_op(positions, q, k, 128, table, True),
        "SGLang": lambda _: sglang(q, k, table32, positions),
        "FlashInfer": lambda _: flashinfer(q, k, q, k, table32, positions, False),
    }
    clocks = {name: host_clock(call, CALLS) for name, call in calls.items()}
    clocks["Rope, ever-new token counts"] = _ever_new(
        lambda n: (few[:n, :1], few[:n, 1:], rows[:n]), lambda given: rope(*given, inplace=True)
    )
    clocks["rotate, allocating, ever-new [B, H, S, D]"] = _ever_new(
        lambda n: _batch(few, table, 2 + n % 16, 2 + n // 16), lambda given: ropekit.rotate(*given, head_axis=1)
    )
    with harness.exclusive():
        times = medians(clocks, ROUNDS)
    return {"what": "host", "us": {name: round(us, 2) for name, us in times.items()}}


def _ever_new(arguments: Callable[[int], Any], call: Callable[[Any], Any]) -> Clock:
    """No size comes twice. A reading's tensors are made just before it, as a server's are."""
    sizes = itertools.count(2)

    def read() -> float:
        given = iter([arguments(next(sizes)) for _ in range(CALLS)])
        return host_clock(lambda _: call(next(given)), CALLS)()

    return read


def _batch(memory: torch.Tensor, table: torch.Tensor, batch: int, seq: int) -> list[torch.Tensor]:
    heads = [part.view(batch, 2, seq, 128) for part in memory.view(-1, 128)[: 4 * batch * seq].chunk(2)]
    return [*heads, table[:seq], table[:seq]]


def first_call() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache, harness.exclusive():
        command, environment = [sys.executable, "-c", FIRST_CALL], {**os.environ, "TRITON_CACHE_DIR": cache}
        seconds = {name: float(subprocess.check_output(command, env=environment)) for name in ("cold", "cached")}
    return {"what": "first call", "seconds": {name: round(value, 2) for name, value in seconds.items()}}


def kernels_for_all_lengths() -> dict[str, Any]:
    x, rope, before = Workload(jobs.USUAL, 32768, GPU, sets=1), ropekit.Rope(128, BASE), len(compiler._compiled)
    with harness.compiling():
        for n in range(1, x.tokens + 1):
            rope(x.q[0][:n], x.k[0][:n], x.positions[:n], inplace=True)
        torch.cuda.synchronize()
    return {"what": "kernels", "lengths": x.tokens, "compiled": len(compiler._compiled) - before}


if __name__ == "__main__":
    path, rows = harness.parser(__doc__).parse_args().json, []
    for measure in (kernels_for_all_lengths, host_times, first_call):
        rows.append(measure())
        harness.save(path, rows)
