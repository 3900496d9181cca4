"""A kernel that only moves bytes, launched as the others are. Benchmarks measure them against it."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from . import driver
from .compiler import target_of


@triton.jit
def negate_kernel(source: tl.tensor, end: tl.tensor, size: tl.tensor, WORDS: tl.constexpr, PDL: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    tl.store(end + at, ~tl.load(source + at, at < size), at < size)


@functools.cache
def copier(words: int, warps: int, dependent: bool, device: torch.device) -> Callable[..., None]:
    """A function from one dense tensor to another, whose size is a multiple of 16 bytes. For NVIDIA only."""
    target = target_of(device)
    dependent &= target.arch >= 90
    types = {"source": "*i32", "end": "*i32", "size": "i64", "WORDS": "constexpr", "PDL": "constexpr"}
    divisible = {(index,): [["tt.divisibility", unit]] for index, unit in enumerate((16, 16, 4))}
    source = ASTSource(negate_kernel, types, {(3,): words, (4,): dependent}, divisible)
    compiled = triton.compile(source, target=target, options={"num_warps": warps, "launch_pdl": dependent})
    if reason := driver.unsupported(compiled, 3):
        raise RuntimeError(f"the limit's kernel cannot be launched: {reason}")
    kernel = driver.load(compiled, 3, 1, device.index)

    def copy(source: torch.Tensor, end: torch.Tensor) -> None:
        size, stream = source.nbytes // 4, torch.cuda.current_stream(device).cuda_stream
        kernel(-(-size // words), stream, (source.data_ptr(), end.data_ptr(), size), dependent)()

    return copy
