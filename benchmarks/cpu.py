"""Race the CPU backend against `neg_` on the same bytes, ONNX Runtime, torch.compile and eager PyTorch.

    python benchmarks/cpu.py [--json] [--threads N] [--rounds N] [--no-compile]

32 + 8 heads of 128. ropekit and `neg_` work in place. The contenders take turns.
ONNX Runtime needs `pip install onnx onnxruntime`, and torch.compile a C++ compiler.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ropekit
from ropekit.cli.machine import device_name

Q_HEADS, K_HEADS, HEAD_DIM = 32, 8, 128
TOKENS = (1, 128, 4096)
SCALING_TOKENS = (20480, 204800)
TURN_SECONDS, BATCH_SECONDS = 0.1, 0.0005
RESULTS = Path(__file__).parent / "results" / "cpu.json"
ROPE = ropekit.Rope(HEAD_DIM, base=500_000)

FIRST_CALL = """
import time, torch, ropekit
q, rope, positions = torch.ones(1, 32, 128, dtype=torch.bfloat16), ropekit.Rope(128), torch.arange(1)
for options in ({}, {"norm": ropekit.QKNorm(None, None)}):
    start = time.perf_counter()
    rope(q, q[:, :8], positions, **options)
    print(time.perf_counter() - start)
"""


def take_turns(contenders, rounds):
    """Microseconds a call: the median over the rounds of each turn's best. A shared host has rare quiet moments."""
    turns, order = {name: [] for name in contenders}, random.Random(0)
    for call in contenders.values():
        call()
    for _ in range(rounds):
        # In a fixed order, one contender would always follow ONNX Runtime's spinning threads.
        for name, call in order.sample(list(contenders.items()), len(contenders)):
            best, end = float("inf"), time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                count = max(1, int(BATCH_SECONDS / best))
                for _ in range(count):
                    call()
                best = min(best, (time.perf_counter() - start) / count)
            turns[name].append(best)
    return {name: statistics.median(seconds) * 1e6 for name, seconds in turns.items()}


def eager(q, k, cos, sin):
    return [x * cos + torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1) * sin for x in (q, k)]


def by_halves(q, k, cos, sin):
    """The spelling that Inductor vectorises best."""
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1))]


def onnx_runtime(q, k, cos, sin, positions):
    """One RotaryEmbedding over q's and k's heads, with inputs and output bound beforehand; and that output."""
    import onnxruntime
    from onnx import TensorProto, helper

    x = torch.cat([q, k], 1).view(1, len(q), -1)
    inputs, y = {"x": x, "cos": cos, "sin": sin, "positions": positions[None]}, torch.empty_like(x)

    def declare(name):
        return helper.make_tensor_value_info(
            name, TensorProto.INT64 if name == "positions" else TensorProto.FLOAT, None
        )

    node = helper.make_node("RotaryEmbedding", list(inputs), ["y"], num_heads=Q_HEADS + K_HEADS)
    graph = helper.make_graph([node], "rope", [declare(name) for name in inputs], [declare("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_cpu_input(name, tensor.numpy())
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y.numpy()))

    def call(keep_alive=inputs):
        session.run_with_iobinding(binding)

    return call, y.view(len(q), -1, HEAD_DIM)


def inputs(tokens, dtype):
    q, k = (torch.randn(tokens, heads, HEAD_DIM, dtype=dtype) for heads in (Q_HEADS, K_HEADS))
    return q, k, *ROPE.cos_sin(torch.arange(tokens + 5)), torch.arange(tokens) + 5


def race(tokens, dtype, rounds, with_compile):
    q, k, cos, sin, positions = inputs(tokens, dtype)
    narrow = [table[positions, None].to(dtype) for table in (cos, sin)]
    wide = [table.repeat(1, 1, 2) for table in narrow]
    expected = torch.cat(eager(q, k, *wide), 1)

    def check(*results):
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(torch.cat(results, 1), expected, atol=tolerance, rtol=tolerance)

    check(*ropekit.rotate(q.clone(), k.clone(), cos, sin, positions, inplace=True))
    check(*ROPE(q.clone(), k.clone(), positions, inplace=True))
    norm = ropekit.QKNorm(*torch.ones(2, HEAD_DIM, dtype=dtype))
    contenders = {
        "rotate": lambda: ropekit.rotate(q, k, cos, sin, positions, inplace=True),
        "Rope": lambda: ROPE(q, k, positions, inplace=True),
        "Rope + norm": lambda: ROPE(q, k, positions, norm=norm, inplace=True),
        "neg_": lambda: (q.neg_(), k.neg_()),
        "eager": lambda: eager(q, k, *wide),
    }
    if with_compile:
        compiled = torch.compile(by_halves, dynamic=False)
        check(*compiled(q, k, *narrow))
        contenders["torch.compile"] = lambda: compiled(q, k, *narrow)
    if dtype == torch.float32 and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        contenders["ONNX Runtime"], result = onnx_runtime(q, k, cos, sin, positions)
        contenders["ONNX Runtime"]()
        check(result)

    times = take_turns(contenders, rounds)
    rivals = [name for name in times if not name.startswith(("rotate", "Rope"))]
    speed = {ours: {rival: times[rival] / times[ours] for rival in rivals} for ours in ("rotate", "Rope")}
    print(f"{dtype}, {tokens} tokens\n  µs:", ", ".join(f"{name} {us:.1f}" for name, us in times.items()))
    for ours, ratios in speed.items():
        print(f"  {ours}'s speed:", ", ".join(f"{ratio:.2f}x {rival}" for rival, ratio in ratios.items()), flush=True)
    return {"dtype": str(dtype), "tokens": tokens, "us": times, "speed_relative_to": speed}


def scaling(dtype, rounds):
    """How the time grows with ten times the tokens, beside `neg_`'s, and what a call allocates.

    The short call is timed over each tenth of the long input, so neither gains from a cache or a shorter sample.
    """
    few, many = SCALING_TOKENS
    q, k, cos, sin, positions = inputs(many, dtype)
    contenders = {}
    for tokens in SCALING_TOKENS:
        parts = list(zip(q.split(tokens), k.split(tokens), positions.split(tokens), strict=True))
        contenders["rotate", tokens] = lambda parts=parts: [
            ropekit.rotate(q, k, cos, sin, positions, inplace=True) for q, k, positions in parts
        ]
        contenders["neg_", tokens] = lambda parts=parts: [(q.neg_(), k.neg_()) for q, k, _ in parts]
    times = take_turns(contenders, rounds)
    growth = {name: times[name, many] / (times[name, few] * few / many) for name in ("rotate", "neg_")}
    with torch.profiler.profile(profile_memory=True) as profile:
        contenders["rotate", many]()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    shown = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in growth.items())
    print(f"{dtype}, time for {many} tokens over time for {few}: {shown}; {allocated} bytes allocated", flush=True)
    return {"dtype": str(dtype), "tokens": SCALING_TOKENS, "time_ratio": growth, "bytes_allocated": allocated}


def first_calls():
    """Seconds for a process's first call, which imports Numba, and for a further variant."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "cached"):
            output = subprocess.check_output(
                [sys.executable, "-c", FIRST_CALL], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            first, further = map(float, output.split())
            seconds[state] = {"first_call": first, "further_variant": further}
            print(f"{state}: first call {first:.2f} s, a further variant {further:.3f} s")
    return seconds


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
    parser.add_argument("--json", action="store_true", help="write benchmarks/results/cpu.json")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=30, help="turns that each contender takes")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)

    results = machine()
    print(results)
    if "onnxruntime" not in results["versions"]:
        print("ONNX Runtime is not installed, and is left out")
    dtypes = (torch.float32, torch.bfloat16)
    with ropekit.use_backend("cpu"):
        results["races"] = [race(n, dtype, args.rounds, not args.no_compile) for dtype in dtypes for n in TOKENS]
        results["scaling"] = [scaling(dtype, args.rounds) for dtype in dtypes]
    results["first_call_seconds"] = first_calls()
    if args.json:
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
