"""The RoPE calls of vLLM-Kunlun. Importing this module patches nothing, and reads no environment variable.

Every `cos_sin_cache` may have any of Kunlun's three layouts:

    "packed"       [rows, rotary_dim]          cosines, then sines
    "multi_lora"   [1, 1, rows, rotary_dim]    the same
    "fused"        [2, 1, rows, rotary_dim]    the cosines twice; the sines twice
"""

from __future__ import annotations

from operator import index
from typing import Any

import torch
from torch import Tensor

from .. import axes
from ..call.description import Call, Options
from ..call.validate import shown
from ..torch_ops.router import run
from ._shared import (
    Sections,
    as_float,
    check_tensors,
    needs_grad,
    run_allocating,
    run_on_contiguous,
    run_on_copies,
    split_qkv,
    table_call,
    unpack,
)
from .vllm._forward import sections_of, table_of

__all__ = [
    "Split_Norm_Rope",
    "batched_rotary_embedding",
    "convert_table",
    "mrotary_embedding_fwd_v0",
    "rotary_embedding",
    "vllm_kunlun_forward_cuda",
    "vllm_kunlun_mrope_forward_cuda",
]


def Split_Norm_Rope(
    qkv: Tensor,
    cos_sin_cache: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    positions: Tensor,
    max_position_embeddings: int,
    q_head_num: int,
    kv_head_num: int,
    head_dim: int,
    partial_rotary_factor: float = 1.0,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split qkv into new q, k and v, `[tokens, heads * head_dim]`, normalising and rotating q and k, in one launch.

    qkv is `[tokens, (q_head_num + 2 * kv_head_num) * head_dim]`, the weights `[head_dim]` and positions `[tokens]`.
    Pairs are NeoX's, and rounding is single. The table's shape gives its rows, so `max_position_embeddings` is not
    needed. The vendor's call has no epsilon, and its value is not published: pass the model's if it is not 1e-6.
    """
    settings = (q_head_num, kv_head_num, head_dim, partial_rotary_factor, eps)
    tensors = (qkv, cos_sin_cache, q_norm_weight, k_norm_weight, positions)
    if needs_grad(*tensors):
        call = _describe_split(*settings, *tensors)
        q, k = run_allocating(call)
        return q.flatten(1), k.flatten(1), call.v.flatten(1).clone()
    try:
        q = qkv.new_empty((*qkv.shape[:1], index(q_head_num) * index(head_dim)))
        k = qkv.new_empty((*qkv.shape[:1], index(kv_head_num) * head_dim))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        _describe_split(*settings, *tensors)  # names the cause
        raise
    v = torch.empty_like(k)
    run(_describe_split, settings, (*tensors, q, k, v))
    return q, k, v


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> tuple[Tensor, Tensor | None]:
    """Rotate query and key, with the shapes and rounding of vLLM's `rotary_embedding`, and return the results.

    Each of the two is overwritten if it is contiguous. Otherwise its result is a new, contiguous tensor.
    """
    settings = (head_size, is_neox_style, None, None)
    return run_on_contiguous(_describe, settings, (positions, query, key, cos_sin_cache, None))


def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
    rot_dim: int,
    offsets: Tensor,
) -> None:
    """Overwrite query and key, whatever their strides, with their rotation by row `positions + offsets`."""
    tensors = (positions, query, key, cos_sin_cache, offsets, None, None)
    run(_describe, (head_size, is_neox_style, rot_dim, None), tensors)


def mrotary_embedding_fwd_v0(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    mrope_interleaved: bool,
    head_size: int,
    rotary_dim: int,
    section_t: int,
    section_h: int,
    section_w: int,
) -> tuple[Tensor, Tensor]:
    """New query and key, rotated in NeoX's pairs by positions `[3, tokens]`, rounded as in `rotary_embedding`."""
    sections = axes.interleaved if mrope_interleaved else axes.chunked, (section_t, section_h, section_w)
    return run_on_copies(
        _describe, (head_size, True, rotary_dim, sections), (positions, query, key, cos_sin_cache, None)
    )


def vllm_kunlun_forward_cuda(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A `forward` for a `RotaryEmbedding`, vLLM's or ropekit's, on `rotary_embedding` and its batched form."""
    arguments = (positions, query, key, self.head_size, table_of(self, query), self.is_neox_style)
    if offsets is None:
        return rotary_embedding(*arguments)
    batched_rotary_embedding(*arguments, self.rotary_dim, offsets)
    return query, key


def vllm_kunlun_mrope_forward_cuda(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A `forward` for an `MRotaryEmbedding` that returns new tensors. It keeps the layer's pairing and interleaving."""
    settings = (self.head_size, self.is_neox_style, self.rotary_dim, sections_of(self, positions))
    return run_on_copies(_describe, settings, (positions, query, key, table_of(self, query), None))


def convert_table(cos_sin_cache: Tensor, layout: str) -> Tensor:
    """A new table with the same values, scaled frequencies included, as "packed", "multi_lora" or "fused"."""
    cos, sin = _cos_sin(cos_sin_cache, None)
    if layout == "fused":
        return torch.stack([cos, sin]).repeat(1, 1, 2).unsqueeze(1)
    if layout not in ("packed", "multi_lora"):
        raise ValueError(f"layout is {shown(layout)}, expected 'packed', 'multi_lora' or 'fused'")
    packed = torch.cat([cos, sin], -1)
    return packed if layout == "packed" else packed[None, None]


def _cos_sin(table: Tensor, rotary_dim: int | None) -> tuple[Tensor, Tensor]:
    check_tensors(cos_sin_cache=table)
    if table.dim() < 2 or tuple(table.shape[:-2]) not in ((), (1, 1), (2, 1)):
        raise ValueError(
            f"cos_sin_cache has shape {list(table.shape)}, "
            "expected [rows, rotary_dim], [1, 1, rows, rotary_dim] or [2, 1, rows, rotary_dim]"
        )
    if rotary_dim is not None and table.shape[-1] != rotary_dim:
        raise ValueError(f"cos_sin_cache has shape {list(table.shape)}, but rotary_dim is {shown(rotary_dim)}")
    if table.dim() == 4 and table.shape[0] == 2:
        return unpack(table[0, 0])[0], unpack(table[1, 0])[0]
    return unpack(table if table.dim() == 2 else table[0, 0])


def _describe(
    head_size: int,
    is_neox: bool,
    rotary_dim: int | None,
    sections: Sections | None,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    table: Tensor,
    offsets: Tensor | None,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    cos_sin = _cos_sin(table, rotary_dim)
    return table_call(head_size, is_neox, sections, positions, query, key, cos_sin, offsets, q_out, k_out)


def _describe_split(
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    share: float,
    eps: float,
    qkv: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    *outs: Tensor,
) -> Call:
    check_tensors(q_norm_weight=q_weight, k_norm_weight=k_weight, positions=positions)
    q, k, v = split_qkv(qkv, q_heads, kv_heads, kv_heads, head_dim)
    if not 0 < as_float("partial_rotary_factor", share) <= 1:
        raise ValueError(f"partial_rotary_factor is {shown(share)}, expected a number above 0 and at most 1")
    rotary_dim = int(head_dim * float(share))
    options = Options(rotary_dim=rotary_dim, eps=as_float("eps", eps))
    call = Call(options, q, k, *_cos_sin(table, rotary_dim), positions, q_weight=q_weight, k_weight=k_weight, v=v)
    if not outs:
        return call
    return call._replace(q_out=outs[0].view(q.shape), k_out=outs[1].view(k.shape), v_out=outs[2].view(v.shape))
