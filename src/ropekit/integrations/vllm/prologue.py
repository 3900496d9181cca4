"""The prologue of attention, as one call: from a packed qkv to a rotated q, with k and v in the cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.description import Call, Options
from ...compat._shared import split_qkv, unpack
from ...torch_ops.projection import projecting


class Form(NamedTuple):
    """What one layer's prologue computes."""

    q_heads: int
    kv_heads: int
    head_size: int
    options: Options
    columns: int | None  # how many of cos's and sin's count; None where positions and a table take their place
    cache_dtype: torch.dtype | None = None  # of a cache that vLLM holds as bytes


class Operands(NamedTuple):
    qkv: Tensor  # [tokens, all heads * head_size], perhaps with a batch axis of 1
    q_out: Tensor  # [tokens, q_heads, head_size]
    first: Tensor  # positions, or cos
    second: Tensor  # their table, or sin
    q_weight: Any
    k_weight: Any
    cache: Tensor  # [pages, kv_heads, page_size, 2 * head_size]
    slots: Tensor
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    hidden: Any = None  # With this, qkv is not read: the launch projects it.
    matrix: Any = None
    matrix_bias: Any = None


def variant(first: Tensor) -> int:
    """What tells a layer's forms apart: the width of cos, or the rank of positions."""
    return first.shape[-1] if first.is_floating_point() else first.dim()


def describe(form: Form, *tensors: Any) -> Call:
    given = Operands(*tensors)
    q, k, v = split_qkv(given.qkv.flatten(0, -2), form.q_heads, form.kv_heads, form.kv_heads, form.head_size)
    if form.columns is None:
        positions, (cos, sin) = given.first, unpack(given.second)
    else:
        positions, cos, sin = None, given.first[0, :, : form.columns], given.second[0, :, : form.columns]
    cache = given.cache if form.cache_dtype is None else given.cache.view(form.cache_dtype)
    k_cache, v_cache = cache.transpose(1, 2).split(form.head_size, -1)
    call = Call(
        form.options,
        q,
        k,
        cos,
        sin,
        positions,
        q_weight=given.q_weight,
        k_weight=given.k_weight,
        v=v,
        q_out=given.q_out,
        q_out_scale=given.q_scale,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=given.slots,
        k_scale=given.k_scale,
        v_scale=given.v_scale,
    )
    if given.hidden is None:
        return call
    widths = [side.heads * side.dim for side in call.sides()]
    biases = (None,) * 3 if given.matrix_bias is None else given.matrix_bias.split(widths)
    return projecting(call, given.hidden.flatten(0, -2), given.matrix.split(widths), biases, packed=True)
