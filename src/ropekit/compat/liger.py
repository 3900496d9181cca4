"""The RoPE functions of `liger_kernel.transformers`. All are differentiable, and return new tensors.

Rounding is stepwise, as in transformers, if the tables have q's dtype, and single otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..axes import chunked
from ..call.description import Call, Options
from ..call.validate import check_integer, shown
from ..torch_ops.router import run
from ._shared import as_integer, as_sections, check_rank, check_tensors, same_dtype

__all__ = [
    "liger_multimodal_rotary_pos_emb",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
]


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, `[batch, heads, seq, head_dim]`, by the first `rotary_dim / 2` columns of cos and sin.

    The tables are `[1 or batch, seq, width]`, and `rotary_dim` is by default their width. `position_ids` is unused, as
    in Liger and transformers: the tables already have a row for each token.
    """
    return run(_describe, (unsqueeze_dim, rotary_dim, True), (q, k, cos, sin))


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`liger_rotary_pos_emb` over whole heads, with tables `head_dim / 2` wide."""
    check_tensors(q=q)
    return run(_describe, (1, q.shape[-1], True), (q, k, cos, sin))


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k, `[tokens, heads, head_dim]`, by tables `[tokens, head_dim]`. Rounding is always single."""
    return run(_describe, (1, None, False), (q, k, cos, sin))


def liger_multimodal_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """M-RoPE: each run of `mrope_section` pairs follows its own plane of cos and sin, `[3, batch, seq, head_dim]`."""
    check_rank("cos", cos, 4, "[3, batch, seq, head_dim]")
    check_tensors(sin=sin)
    planes, batch, seq, _ = cos.shape
    rows = torch.arange(planes * batch * seq, device=cos.device)
    sections = tuple(mrope_section) if type(mrope_section) is list else as_sections(mrope_section)
    return run(_describe_planes, (unsqueeze_dim, sections), (q, k, cos.contiguous(), sin.contiguous(), rows))


def _first_columns(cos: Tensor, sin: Tensor, rotary_dim: int) -> tuple[Tensor, Tensor]:
    if 2 * cos.shape[-1] < rotary_dim:
        raise ValueError(f"cos is {cos.shape[-1]} wide, expected at least rotary_dim / 2 = {shown(rotary_dim // 2)}")
    return cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]


def _describe(
    head_axis: int, rotary_dim: int | None, stepwise: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> Call:
    check_tensors(q=q, cos=cos, sin=sin)
    check_integer("unsqueeze_dim", head_axis)
    if cos.dim() == q.dim():  # already unsqueezed
        cos, sin = cos.squeeze(head_axis), sin.squeeze(head_axis)
    if rotary_dim is None:
        rotary_dim = min(cos.shape[-1], q.shape[-1])
    rotary_dim = as_integer("rotary_dim", rotary_dim)
    options = Options(head_axis=head_axis, rotary_dim=rotary_dim, stepwise=stepwise and same_dtype(q, cos, sin))
    return Call(options, q, k, *_first_columns(cos, sin, rotary_dim))


def _describe_planes(
    head_axis: int, sections: tuple[int, ...], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rows: Tensor
) -> Call:
    """The planes become one table, in which each axis of a token has its own row."""
    check_integer("unsqueeze_dim", head_axis)
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {list(sin.shape)}, expected that of cos, {list(cos.shape)}")
    check_rank("q", q, 4, "[batch, heads, seq, head_dim]")
    if 2 * len(axes := chunked(sections)) != q.shape[-1]:
        raise ValueError(
            f"mrope_section is {shown(list(sections))}, expected a sum of head_dim / 2 = {q.shape[-1] // 2}"
        )
    options = Options(head_axis=head_axis, axes=axes, stepwise=same_dtype(q, cos, sin))
    tables = _first_columns(cos.flatten(0, 2), sin.flatten(0, 2), q.shape[-1])
    return Call(options, q, k, *tables, rows.view(cos.shape[:3]))
