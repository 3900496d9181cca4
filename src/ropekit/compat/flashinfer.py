"""The calls of `flashinfer.rope`. q and k are `[tokens, heads, head_dim]`, and rounding is single.

A function whose name ends in `_inplace` overwrites q and k and returns None. Its twin returns new tensors.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..call import private
from ..call.call import Call, Options
from ..call.operands import FP8
from ..call.validate import validate
from ..rope import Rope
from ..scaling import Linear, Llama3
from ..torch_ops.router import run
from ._segments import packed_positions
from ._shared import check_rank, check_tensors, flat_call, pairing, run_on_copies, unpack

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "mla_rope_quantize_fp8",
    "rope_quantize_fp8",
]

_NAMES = ("q", "indptr", "offsets")


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotate by pos_ids, `[tokens]`, with every frequency divided by `rope_scale`. No table is needed."""
    return run(_describe, (rotary_dim, interleave, rope_scale, rope_theta, None, False), (q, k, pos_ids))


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids` in place."""
    run(_describe, (rotary_dim, interleave, rope_scale, rope_theta, None, True), (q, k, pos_ids))


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` for sequences bounded by indptr, `[batch + 1]`, starting at offsets, `[batch]`."""
    pos_ids = packed_positions(q, indptr, offsets, _NAMES)
    return apply_rope_pos_ids(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope` in place."""
    pos_ids = packed_positions(q, indptr, offsets, _NAMES)
    apply_rope_pos_ids_inplace(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """Rotate by pos_ids, `[tokens]`, with Llama 3.1's scaled frequencies."""
    bands = (low_freq_factor, high_freq_factor, old_context_len)
    return run(_describe, (rotary_dim, interleave, rope_scale, rope_theta, bands, False), (q, k, pos_ids))


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids` in place."""
    bands = (low_freq_factor, high_freq_factor, old_context_len)
    run(_describe, (rotary_dim, interleave, rope_scale, rope_theta, bands, True), (q, k, pos_ids))


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_llama31_rope_pos_ids` for sequences bounded by indptr, `[batch + 1]`, starting at offsets, `[batch]`."""
    pos_ids = packed_positions(q, indptr, offsets, _NAMES)
    bands = (low_freq_factor, high_freq_factor, old_context_len)
    return apply_llama31_rope_pos_ids(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, *bands)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope` in place."""
    pos_ids = packed_positions(q, indptr, offsets, _NAMES)
    bands = (low_freq_factor, high_freq_factor, old_context_len)
    apply_llama31_rope_pos_ids_inplace(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, *bands)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Rotate query and key, `[tokens, heads * head_size]`, by a float32 table `[rows, rotary_dim]`: cos, then sin."""
    return run_on_copies(_describe_tabled, (head_size, is_neox), (positions, query, key, cos_sin_cache, None))


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`apply_rope_with_cos_sin_cache` in place."""
    run(_describe_tabled, (head_size, is_neox), (positions, query, key, cos_sin_cache, None, None, None))


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, ...]:
    """Rotate q_rope and k_rope, and return them, q_nope and k_nope in FP8, times their scale and saturated.

    Keys may be `[tokens, dim]`, as in MLA. Results go to the `_out` tensors that are given. A rotated value is rounded
    to its own dtype before FP8. `enable_pdl` and `backend` choose how FlashInfer launches, and have no effect here.
    """
    if backend not in ("cuda", "cutile"):
        raise ValueError(f"backend is {backend!r}, expected 'cuda' or 'cutile'")
    check_rank("q_rope", q_rope, 3, "[tokens, heads, rotary_dim]")
    check_tensors(k_rope=k_rope)
    given = (q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    dtype = quantize_dtype or next((out.dtype for out in given if out is not None), torch.float8_e4m3fn)
    if dtype not in FP8 or any(out is not None and out.dtype != dtype for out in given):
        raise TypeError(f"quantize_dtype is {dtype}; it and every output's dtype must be the same one of {FP8}")
    inputs = (
        q_rope,
        k_rope,
        q_rope[..., :0] if q_nope is None else q_nope,
        k_rope[..., :0] if k_nope is None else k_nope,
    )
    outs = tuple(
        [x.new_empty(x.shape, dtype=dtype) if out is None else out for x, out in zip(inputs, given, strict=True)]
    )

    # A launch takes one v, so q_nope goes beside q_rope, and k_nope beside k_rope.
    sides = []
    for side, (name, scale) in enumerate((("quant_scale_q", quant_scale_q), ("quant_scale_kv", quant_scale_kv))):
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} is {scale}, expected a positive number")
        divisor = torch.full((), 1 / scale, dtype=torch.float32, device=q_rope.device)
        sides.append((*inputs[side::2], *outs[side::2], cos_sin_cache, pos_ids, divisor))
    if q_rope_out is not None or q_nope_out is not None:  # Bad keys must raise before the caller's tensors are written.
        validate(_describe_quantized(is_neox, *sides[1]))
    for tensors in sides:
        run(_describe_quantized, (is_neox,), tensors)
    return outs


mla_rope_quantize_fp8 = rope_quantize_fp8


@private.assume_constant_result
def _frequencies(rotary_dim: int, scale: float, theta: float, bands: Any) -> str:
    if bands is None:
        return Rope(rotary_dim, theta, scaling=Linear(scale))._frequencies()
    low, high, length = bands
    return Rope(
        rotary_dim, theta, scaling=Llama3(scale, length, low_freq_factor=low, high_freq_factor=high)
    )._frequencies()


def _describe(
    rotary_dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    bands: Any,
    inplace: bool,
    q: Tensor,
    k: Tensor,
    positions: Tensor,
) -> Call:
    check_rank("q", q, 3, "[tokens, heads, head_dim]")
    rotary_dim = operator.index(q.shape[-1] if rotary_dim is None else rotary_dim)
    frequencies = _frequencies(rotary_dim, scale, theta, bands)
    options = Options(rotary_dim=rotary_dim, pairing=pairing(not interleave), frequencies=frequencies, inplace=inplace)
    return Call(options, q, k, positions=positions)


def _float32_table(table: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = unpack(table)
    if table.dtype != torch.float32:
        raise ValueError(f"cos_sin_cache has dtype {table.dtype}, expected float32")
    return cos, sin


def _describe_tabled(
    head_size: int,
    is_neox: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    table: Tensor,
    offsets: None,
    q_out: Any,
    k_out: Any,
) -> Call:
    options = Options(pairing=pairing(is_neox), inplace=q_out is None)
    return flat_call(Call(options, query, key, *_float32_table(table), positions, q_out=q_out, k_out=k_out), head_size)


def _describe_quantized(
    is_neox: bool, rope: Any, nope: Any, rope_out: Any, nope_out: Any, table: Tensor, positions: Tensor, divisor: Tensor
) -> Call:
    for x, out in ((rope, rope_out), (nope, nope_out)):
        if out.shape != x.shape:
            raise ValueError(f"an output has shape {list(out.shape)}, expected its input's, {list(x.shape)}")
    rope, nope, rope_out, nope_out = [x.unsqueeze(1) if x.dim() == 2 else x for x in (rope, nope, rope_out, nope_out)]
    cos, sin = _float32_table(table)
    options = Options(rotary_dim=table.shape[1], pairing=pairing(is_neox))
    call = Call(options, rope, None, cos, sin, positions, q_out=rope_out, q_out_scale=divisor)
    return call._replace(v=nope, v_out=nope_out, v_out_scale=divisor) if nope.shape[-1] else call
