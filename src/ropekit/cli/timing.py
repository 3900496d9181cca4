"""The clocks behind every figure: a call's time on the GPU and on the host, read in rounds."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Case = Callable[[int], object]  # runs once on the input set with this number
Clock = Callable[[], float]  # takes one reading, in microseconds a call

_order = random.Random(0)


def graph_clock(call: Case, sets: int = 1, launches: int = 20) -> Clock:
    """Reads GPU time, by replaying a CUDA graph of `launches` calls that cycle through the sets."""
    launches = max(launches, sets)
    for index in range(min(sets, 2)):
        call(index)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    held: dict[int, object] = {}  # so that new outputs alternate in memory as the inputs do
    # torch.cuda.graph would also collect garbage and empty the allocator, which takes longer than the timing.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for index in range(launches):
                held[index % sets] = call(index % sets)
        finally:
            graph.capture_end()

    def read() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # With work queued ahead of it, the timed replay starts without a gap.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / launches

    read.inputs = call  # type: ignore[attr-defined]  # A graph does not keep its tensors alive.
    return read


def host_clock(call: Case, calls: int = 500) -> Clock:
    """Reads the wall-clock time of eager calls. Works without a GPU too."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None

    def read() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call(0)
        wait()
        return (time.perf_counter() - start) * 1e6 / calls

    return read


def read_in_rounds(clocks: Mapping[str, Clock], rounds: int) -> dict[str, list[float]]:
    """Each clock's readings. Every round has a new random order, and the first only warms up."""
    readings: dict[str, list[float]] = {name: [] for name in clocks}
    for _ in range(rounds + 1):
        for name in _order.sample(list(clocks), len(clocks)):
            readings[name].append(clocks[name]())
    return {name: own[1:] for name, own in readings.items()}


def medians(clocks: Mapping[str, Clock], rounds: int) -> dict[str, float]:
    return {name: statistics.median(own) for name, own in read_in_rounds(clocks, rounds).items()}
