"""The limit: a kernel that only negates as many contiguous bytes as the job reads and writes."""

import torch
import triton
import triton.language as tl
from workloads import Inputs


@triton.jit
def negate(source, destination, size, BLOCK: tl.constexpr, PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(destination + at, -tl.load(source + at, at < size), at < size)


def limit_us(x: Inputs) -> float:
    """The best of several launch shapes, with and without programmatic dependent launch."""
    sources = torch.randn(x.sets, x.elements, dtype=x.shape.dtype, device="cuda").unbind()
    destinations = sources if x.shape.inplace else [torch.empty_like(source) for source in sources]

    def time(block: int, pdl: bool) -> float:
        launch = negate[(triton.cdiv(x.elements, block),)]
        return x.time(lambda i: launch(sources[i], destinations[i], x.elements, block, pdl, launch_pdl=pdl), 3)

    return min(time(1024, False), time(1024, True), time(4096, True))
