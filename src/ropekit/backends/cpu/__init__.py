"""The CPU backend: vector kernels, compiled on first use by Numba's LLVM and run on PyTorch's threads."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import torch

from ...core.call import HEADED
from ...core.layout import Binder, Launch, Layout
from . import jit, kernel, threads
from .variant import Variant, split

MAX_HEAD_DIM = 4096  # A few copies of a head must fit a thread's stack.


def prepare(layout: Layout) -> Binder | str:
    """A layout's kernel, or the reason why it is left to the reference."""
    if reason := _unsupported(layout):
        return reason
    if "q_grad" in layout.views:  # The gradient goes through the rotation's transpose.
        layout = layout._replace(options=layout.options._replace(transpose=not layout.options.transpose))
    variant, fixed = split(layout, threads.POOL_ADDRESS, threads.grain(layout))
    function, pack = _compiled(variant), struct.Struct(f"{1 + len(layout.views)}q").pack

    def bind(addresses: Sequence[int], stream: int, tokens: int) -> Launch:
        return functools.partial(function, pack(tokens, *addresses) + fixed)

    return bind


@functools.cache
def _compiled(variant: Variant) -> jit.Kernel:
    return jit.load(kernel.source(variant))


def _unsupported(layout: Layout) -> str | None:
    options, views = layout.options, layout.views
    if any(view.shape[-1] > MAX_HEAD_DIM for name, view in views.items() if name in HEADED):
        return f"the CPU kernel takes heads of at most {MAX_HEAD_DIM} values"
    if not jit.converts_float16() and any(view.dtype == torch.float16 for view in views.values()):
        return "this processor has no instructions that convert float16"
    if options.pairing == "across" and (options.eps is not None or options.out_pairing or "slots" in views):
        return "the CPU kernel cannot combine pairs that span two tensors with a norm, a store or another pairing"
    return None
