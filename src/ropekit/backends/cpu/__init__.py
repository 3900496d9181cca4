"""The CPU backend: vector kernels, compiled on first use by Numba's LLVM and run on PyTorch's threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ...call.layout import Binder, Launch, Layout
from .. import IN_EVERY_KERNEL, PastLimit
from . import jit, kernel, threads
from .variant import Variant, split

IMPLEMENTS = IN_EVERY_KERNEL
MAX_HEAD_DIM = 4096  # A few copies of a head must fit a thread's stack.


def prepare(layout: Layout) -> Binder:
    _check_limits(layout)
    variant, pack = split(layout, threads.POOL_ADDRESS, threads.grain(layout))
    function = _compiled(variant)

    def bind(stream: int, numbers: Sequence[int]) -> Launch:
        arguments = pack(numbers)

        def launch() -> None:
            if function(arguments):
                raise IndexError("a position or a slot is out of range")

        return launch

    return bind


@functools.cache
def _compiled(variant: Variant) -> jit.Kernel:
    return jit.load(kernel.source(variant))


def _check_limits(layout: Layout) -> None:
    options, views = layout.options, layout.views
    if any(view.shape[-1] > MAX_HEAD_DIM for view in layout.sides.values()):
        raise PastLimit(f"the CPU kernel takes heads of at most {MAX_HEAD_DIM} values")
    if not jit.converts_float16() and any(view.dtype == torch.float16 for view in views.values()):
        raise PastLimit("this processor has no instructions that convert float16")
    if options.pairing == "two_tensors" and (options.out_pairing or {"slots", "q_out_scale", "k_out_scale"} & {*views}):
        raise PastLimit("the CPU kernel cannot store, quantise or regroup pairs that span two tensors")
