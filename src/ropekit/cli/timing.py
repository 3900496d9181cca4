"""The two clocks behind every figure: a call's time on the GPU, and its time on the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

Case = Callable[[int], object]  # runs once on the input set with this number


def graph_us(call: Case, sets: int = 1, launches: int = 20, replays: int = 7) -> float:
    """Median GPU microseconds a call, from replays of a CUDA graph of `launches` calls that cycle through the sets."""
    launches = max(launches, sets)
    for index in range(min(sets, 2)):
        call(index)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also collect garbage and empty the allocator, which takes longer than the timing.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for index in range(launches):
                call(index % sets)
        finally:
            graph.capture_end()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # With work queued ahead of it, the timed replay starts without a gap.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / launches)
    return statistics.median(times)


def host_us(call: Case, calls: int = 500, rounds: int = 7) -> float:
    """Median wall-clock microseconds an eager call, after one round of warm-up. Works without a GPU too."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times = []
    for _ in range(rounds + 1):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call(0)
        wait()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])
