"""The limit: the fastest way found to read and write as many contiguous bytes as a job does, and nothing more."""

from __future__ import annotations

import torch

from ..plans import choice
from .timing import Case, Clock, medians
from .workload import Workload

# 32-bit words a block, warps, and whether the launch is a dependent one
SHAPES = [(64, 1), (128, 2), (256, 2), (256, 4), (512, 4), (1024, 4), (1024, 8), (2048, 4), (2048, 8), (4096, 8)]
LAUNCHES = [(*shape, True) for shape in SHAPES] + [(512, 4, False), (1024, 4, False)]


def limit_clock(x: Workload, rounds: int = 3) -> Clock:
    """The clock of the best candidate. Its readings are taken anew, so they do not profit from having been the best."""
    clocks = {name: x.clock(case) for name, case in _candidates(x).items()}
    times = medians(clocks, rounds)
    return clocks[min(times, key=times.__getitem__)]


def _candidates(x: Workload) -> dict[str, Case]:
    sources = [x.random(-(-x.bytes_moved() // 32) * 16 // x.dtype.itemsize) for _ in range(x.sets)]
    ends = sources if x.inplace else [torch.empty_like(source) for source in sources]
    cases: dict[str, Case] = {"neg_": lambda i: torch.neg(sources[i], out=ends[i])}
    if x.device.type != "cuda" or torch.version.hip or choice.unavailable("triton", x.device):
        return cases
    from ..backends.triton.copying import copier

    def case(words: int, warps: int, dependent: bool) -> Case:
        copy = copier(words, warps, dependent, x.device)
        return lambda i: copy(sources[i], ends[i])

    # Small blocks start too slowly for large inputs.
    return cases | {str(launch): case(*launch) for launch in LAUNCHES if launch[0] >= 512 or sources[0].nbytes < 4e6}
