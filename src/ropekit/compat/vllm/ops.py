"""The RoPE functions of `vllm._custom_ops`. Each is one launch, works in place and returns None."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...core.call import Call, Options
from ...core.dispatch import run
from .._shared import flat_call, pairing, same_dtype, unpack


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Overwrite query and key with their rotation.

    Rounding is stepwise, as in vLLM's `forward_native`, if the table has query's dtype, and single otherwise.

    Args:
        positions: `[tokens]` or `[batch, seq]`.
        query, key: Those axes, then `[heads * head_size]` or `[heads, head_size]`, of any strides.
        cos_sin_cache: `[rows, rotary_dim]`: cosines, then sines.
        rope_dim_offset: The first value of a head that rotates.
        inverse: Negates sin.
    """
    run(_describe, (head_size, is_neox, rope_dim_offset, inverse, None), (positions, query, key, cos_sin_cache, None))


def rotary_embedding_neox(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor
) -> None:
    """`rotary_embedding` with `is_neox=True`, under its first name."""
    run(_describe, (head_size, True, 0, False, None), (positions, query, key, cos_sin_cache, None))


def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:
    """`rotary_embedding` from row `positions + cos_sin_cache_offsets`. The offsets are flat, or shaped as positions."""
    run(
        _describe,
        (head_size, is_neox, 0, False, rot_dim),
        (positions, query, key, cos_sin_cache, cos_sin_cache_offsets),
    )


def _describe(settings: Any, positions: Tensor, query: Tensor, key: Any, table: Tensor, offsets: Any) -> Call:
    head_size, is_neox, start, inverse, rot_dim = settings
    cos, sin = unpack(table)
    if rot_dim is not None and rot_dim != table.shape[1]:
        raise ValueError(f"rot_dim is {rot_dim}, but cos_sin_cache has shape {list(table.shape)}")
    options = Options(
        q_start=start,
        k_start=start,
        pairing=pairing(is_neox),
        inverse=bool(inverse),
        stepwise=same_dtype(query, table),
        inplace=True,
    )
    return flat_call(options, head_size, positions, query, key, cos, sin, offsets)
