"""The calls of `flashinfer.rope`. q and k are `[tokens, heads, head_dim]`, and rounding is single.

A function whose name ends in `_inplace` overwrites q and k and returns None. Its twin returns new tensors.
"""

from __future__ import annotations

import operator
from typing import Generic, TypeVar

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
Bands = tuple[float, float, int]  # Llama 3.1's low and high factor, and its trained length
Result = TypeVar("Result")


class _Calls(Generic[Result]):
    """The calls that need no table. One instance gives new tensors, and the other their `_inplace` twins."""

    def __init__(self, inplace: bool) -> None:
        self.inplace = inplace

    def apply_rope_pos_ids(
        self,
        q: Tensor,
        k: Tensor,
        pos_ids: Tensor,
        rotary_dim: int | None = None,
        interleave: bool = False,
        rope_scale: float = 1,
        rope_theta: float = 1e4,
    ) -> Result:
        """Rotate by pos_ids, `[tokens]`, with every frequency divided by `rope_scale`. No table is needed."""
        return self._run((rotary_dim, interleave, rope_scale, rope_theta, None, self.inplace), q, k, pos_ids)

    def apply_rope(
        self,
        q: Tensor,
        k: Tensor,
        indptr: Tensor,
        offsets: Tensor,
        rotary_dim: int | None = None,
        interleave: bool = False,
        rope_scale: float = 1,
        rope_theta: float = 1e4,
    ) -> Result:
        """`apply_rope_pos_ids` for sequences bounded by indptr, `[batch + 1]`, starting at offsets, `[batch]`."""
        pos_ids = packed_positions(q, indptr, offsets, _NAMES)
        return self._run((rotary_dim, interleave, rope_scale, rope_theta, None, self.inplace), q, k, pos_ids)

    def apply_llama31_rope_pos_ids(
        self,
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
    ) -> Result:
        """Rotate by pos_ids, `[tokens]`, with Llama 3.1's scaled frequencies."""
        bands = (low_freq_factor, high_freq_factor, old_context_len)
        return self._run((rotary_dim, interleave, rope_scale, rope_theta, bands, self.inplace), q, k, pos_ids)

    def apply_llama31_rope(
        self,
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
    ) -> Result:
        """`apply_llama31_rope_pos_ids` for sequences, with indptr and offsets as in `apply_rope`."""
        pos_ids = packed_positions(q, indptr, offsets, _NAMES)
        bands = (low_freq_factor, high_freq_factor, old_context_len)
        return self._run((rotary_dim, interleave, rope_scale, rope_theta, bands, self.inplace), q, k, pos_ids)

    def _run(self, settings: tuple[object, ...], *tensors: Tensor) -> Result:
        results = run(_describe, settings, tensors)
        return None if self.inplace else results  # type: ignore[return-value]


_new, _inplace = _Calls[tuple[Tensor, Tensor]](False), _Calls[None](True)
apply_rope_pos_ids, apply_rope_pos_ids_inplace = _new.apply_rope_pos_ids, _inplace.apply_rope_pos_ids
apply_rope, apply_rope_inplace = _new.apply_rope, _inplace.apply_rope
apply_llama31_rope_pos_ids = _new.apply_llama31_rope_pos_ids
apply_llama31_rope_pos_ids_inplace = _inplace.apply_llama31_rope_pos_ids
apply_llama31_rope, apply_llama31_rope_inplace = _new.apply_llama31_rope, _inplace.apply_llama31_rope
mla_rope_quantize_fp8 = rope_quantize_fp8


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


@private.assume_constant_result
def _frequencies(rotary_dim: int, scale: float, theta: float, bands: Bands | None) -> str:
    scaling = Llama3(scale, bands[2], low_freq_factor=bands[0], high_freq_factor=bands[1]) if bands else Linear(scale)
    return Rope(rotary_dim, theta, scaling=scaling)._frequencies()


def _describe(
    rotary_dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    bands: Bands | None,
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
    key: Tensor | None,
    table: Tensor,
    offsets: Tensor | None,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    options = Options(pairing=pairing(is_neox), inplace=q_out is None)
    return flat_call(Call(options, query, key, *unpack_float32(table), positions, q_out=q_out, k_out=k_out), head_size)
