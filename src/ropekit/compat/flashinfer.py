"""The calls of `flashinfer.rope`. q and k are `[tokens, heads, head_dim]`, and rounding is single.

A function whose name ends in `_inplace` overwrites q and k and returns None. Its twin returns new tensors.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from ..call import private
from ..call.description import Call, Options
from ..rope import Rope
from ..scaling import Linear, Llama3
from ..torch_ops.router import run
from ._flashinfer_fp8 import rope_quantize_fp8
from ._segments import packed_positions
from ._shared import as_integer, check_rank, flat_call, pairing, run_on_copies, unpack_float32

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
    rotary_dim = operator.index(q.shape[-1] if rotary_dim is None else as_integer("rotary_dim", rotary_dim))
    frequencies = _frequencies(rotary_dim, scale, theta, bands)
    options = Options(rotary_dim=rotary_dim, pairing=pairing(not interleave), frequencies=frequencies, inplace=inplace)
    return Call(options, q, k, positions=positions)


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
    return flat_call(Call(options, query, key, *unpack_float32(table), positions, q_out=q_out, k_out=k_out), head_size)
