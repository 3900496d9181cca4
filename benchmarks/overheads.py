"""What a call costs besides its kernel: python benchmarks/overheads.py

Host time, the time added after a qkv matmul, the first call's compile time, and how many kernels all lengths need.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import RESULTS, save
from rivals import libraries, rivals
from workloads import BASE, USUAL, Inputs, Shape, ours

import ropekit
from ropekit.backends.triton import compiler
from ropekit.cli.timing import host_us
from ropekit.compat import vllm

HIDDEN = 4096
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
    """Contenders take turns, since a host's speed drifts."""
    x, lib, rope = Inputs(USUAL, 32), libraries(), ropekit.Rope(USUAL.head_dim, BASE)
    q, k, positions, table, table32 = x.q[0], x.k[0], x.positions, x.table, x.table32
    cos, sin = table.chunk(2, -1)
    norm = ropekit.QKNorm(x.weight, x.weight)
    store = ropekit.Store(k_cache=x.caches(False)[0][0], v_cache=x.caches(False)[0][1], v=x.v[0], slots=x.slots)
    # Few heads keep the GPU ahead of the host, and there are more lengths than ropekit remembers launches.
    shard = Inputs(Shape(4, 1, 128), 5000)
    lengths = itertools.cycle([(shard.q[0][:n], shard.k[0][:n], shard.positions[:n]) for n in range(2, 5000)])
    vllm_op, sglang = torch.ops._C.rotary_embedding.default, lib.sglang_rope.half_128_bf16
    flashinfer = lib.flashinfer.apply_rope_pos_ids_cos_sin_cache
    calls = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions, inplace=True),
        "Rope": lambda _: rope(q, k, positions, inplace=True),
        "compat.vllm.rotary_embedding": lambda _: vllm.rotary_embedding(positions, q, k, 128, table, True),
        "rotate, allocating": lambda _: ropekit.rotate(q, k, cos, sin, positions),
        "Rope, norm + store": lambda _: rope(q, k, positions, norm=norm, store=store, inplace=True),
        "Rope, ever-new token counts": lambda _: rope(*next(lengths), inplace=True),
        "vLLM": lambda _: vllm_op(positions, q, k, 128, table, True),
        "vLLM, as its layers call it": lambda _: torch.ops._C.rotary_embedding(positions, q, k, 128, table, True),
        "SGLang": lambda _: sglang(q, k, table32, positions),
        "FlashInfer": lambda _: flashinfer(q, k, q, k, table32, positions, False),
    }
    rounds = [{name: host_us(call, rounds=1) for name, call in calls.items()} for _ in range(15)]
    return {"what": "host", "us": {name: round(statistics.median(r[name] for r in rounds), 2) for name in calls}}


def after_matmul(tokens: int) -> dict[str, Any]:
    """Liger is left out: it cannot rotate the projection's own output without a copy."""
    x = Inputs(USUAL, tokens)
    hidden = torch.randn(tokens, HIDDEN, dtype=USUAL.dtype, device="cuda")
    weight = torch.randn(x.qkv[0].shape[1], HIDDEN, dtype=USUAL.dtype, device="cuda") / HIDDEN**0.5
    calls = {name: call for name, call in (ours("rope", x) | rivals("rope", x)).items() if name != "Liger"}

    def layer(call: Any, i: int) -> None:
        torch.mm(hidden, weight.T, out=x.qkv[i])
        call(i)

    time = functools.partial(x.time, replays=3)
    added: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3):
        alone = time(functools.partial(layer, int))
        for name, call in calls.items():
            added[name].append(time(functools.partial(layer, call)) - alone)
    us = {name: round(statistics.median(times), 2) for name, times in added.items()}
    return {"what": "after matmul", "tokens": tokens, "matmul": round(alone, 2), "us": us}


def first_call() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", FIRST_CALL], {**os.environ, "TRITON_CACHE_DIR": cache}
        seconds = {name: float(subprocess.check_output(command, env=environment)) for name in ("cold", "cached")}
    return {"what": "first call", "seconds": {name: round(value, 2) for name, value in seconds.items()}}


def kernels_for_all_lengths() -> dict[str, Any]:
    x, rope, before = Inputs(USUAL, 32768), ropekit.Rope(USUAL.head_dim, BASE), len(compiler._compiled)
    for n in range(1, x.tokens + 1):
        rope(x.q[0][:n], x.k[0][:n], x.positions[:n], inplace=True)
    return {"what": "kernels", "lengths": x.tokens, "compiled": len(compiler._compiled) - before}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS / "overheads.json")
    path, rows = parser.parse_args().json, []
    matmuls = [functools.partial(after_matmul, tokens) for tokens in (1, 32, 256, 2048)]
    for measure in (kernels_for_all_lengths, host_times, *matmuls, first_call):
        rows.append(measure())
        print(rows[-1], flush=True)
        save(path, rows)
