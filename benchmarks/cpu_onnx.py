"""Race the CPU kernel against ONNX Runtime's: python benchmarks/cpu_onnx.py --json FILE [--threads N...]

Both rotate 32 + 8 heads of 128 in float32, with a table, into given outputs. Each reading follows a pause, in which the
other's threads stop spinning, and a warm-up. It needs `pip install onnx onnxruntime`.
"""

import argparse
import statistics
import time
from pathlib import Path

import onnxruntime
import torch
from cpu import HEAD_DIM, K_HEADS, Q_HEADS, ROPE, check, expected, machine, ratio, settled_clock
from harness import save
from onnx import TensorProto, helper

import ropekit
from ropekit.cli.timing import read_in_rounds

TOKENS, RUNS, ROUNDS, PAUSE = (1, 128, 1024, 4096), 5, 3, 0.06


def onnx_runtime(q, k, cos, sin, positions):
    """One RotaryEmbedding over q's and k's heads, with its inputs and output bound beforehand."""
    x = torch.cat([q, k], 1).view(1, len(q), -1)
    inputs, y = {"x": x, "cos": cos, "sin": sin, "positions": positions[None]}, torch.empty_like(x)
    results = y.view(len(q), -1, HEAD_DIM).split([Q_HEADS, K_HEADS], 1)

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

    def call(_, keep_alive=inputs):
        session.run_with_iobinding(binding)
        return results

    return call


def after_a_pause(call):
    clock = settled_clock(call, tuple)

    def read():
        time.sleep(PAUSE)
        call(0)
        return clock()

    return read


def race(tokens):
    """One run, on new tensors."""
    q, k, positions = (
        torch.randn(tokens, Q_HEADS, HEAD_DIM),
        torch.randn(tokens, K_HEADS, HEAD_DIM),
        torch.arange(tokens) + 5,
    )
    (cos, sin), out = ROPE.cos_sin(torch.arange(tokens + 5)), (torch.empty_like(q), torch.empty_like(k))
    calls = {
        "rotate": lambda _: ropekit.rotate(q, k, cos, sin, positions, out=out),
        "ONNX Runtime": onnx_runtime(q, k, cos, sin, positions),
    }
    right = [expected("rotate", x, positions) for x in (q, k)]
    for name, call in calls.items():
        check(name, call(0), right)
    return read_in_rounds({name: after_a_pause(call) for name, call in calls.items()}, ROUNDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    arguments, rows = parser.parse_args(), []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for tokens in TOKENS:
            runs = [race(tokens) for _ in range(RUNS)]
            times = {name: statistics.median(us for run in runs for us in run[name]) for name in runs[0]}
            rows.append(
                {"threads": threads, "tokens": tokens, "us": times, "speed": ratio(runs, "ONNX Runtime", "rotate")}
            )
            save(arguments.json, rows, machine())
            print(rows[-1], flush=True)
