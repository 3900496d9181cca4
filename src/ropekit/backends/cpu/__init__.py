"""The CPU backend: vector kernels, compiled on first use by Numba's LLVM and run on PyTorch's threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ...call.layout import Binder, Launch, Layout
from .. import PastLimit
from . import jit, kernel, threads
from .variant import Variant, split

# fmt: off
IMPLEMENTS = {
    "head_axis", "rotary_dim", "q_start", "k_start", "pairing", "out_pairing", "axes", "frequencies",
    "position_divisor", "inverse", "transpose", "stepwise", "inplace", "keep_k", "out_dtype", "eps", "weight_offset",
    "subtract_mean", "across_heads", "after_rotation", "shift", "v_eps", "v_weight_offset", "angles_by_head",
    "q", "k", "v", "cos", "sin", "positions", "offsets", "inv_freq", "q_weight", "k_weight", "q_out", "k_out", "v_out",
    "v_weight", "k_cache", "v_cache", "slots", "k_scale", "v_scale", "q_grad", "k_grad", "q_sums", "k_sums",
    "q_bias", "k_bias", "q_bias_sums", "k_bias_sums", "q_out_scale", "k_out_scale", "v_out_scale",
    "float16", "bfloat16", "float32", "float64", "int32", "int64", "float8_e4m3fn", "float8_e5m2",
    "float8_e4m3fnuz", "float8_e5m2fnuz",
}
# fmt: on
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
