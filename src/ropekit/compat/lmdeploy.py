"""The RoPE kernels of `lmdeploy.pytorch.kernels`."""

from __future__ import annotations

import math

from torch import Tensor

from ..call.description import Call, Options
from ..call.validate import shown
from ..torch_ops.router import run
from ._shared import as_float, check_tensors, pairing, same_dtype

__all__ = ["apply_rotary_pos_emb", "fused_rotary_emb"]


def fused_rotary_emb(
    q: Tensor,
    k: Tensor,
    position_ids: Tensor,
    inv_freq: Tensor,
    scaling_factor: float,
    out_q: Tensor | None = None,
    out_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, `[batch, seq, heads, head_dim]`, by `position_ids / scaling_factor * inv_freq`, with no table.

    position_ids is `[batch, seq]` and inv_freq `[head_dim / 2]`. Angles are float32; cos and sin are cast to q's
    dtype, and rounding is stepwise. The results go to `out_q` and `out_k`, which may be q and k, or to new tensors.
    """
    if out_q is q and out_k is k:
        run(_describe_fused, (scaling_factor, True), (q, k, position_ids, inv_freq, None, None))
        return q, k
    new_q, new_k = run(_describe_fused, (scaling_factor, False), (q, k, position_ids, inv_freq, out_q, out_k))
    return new_q if out_q is None else out_q, new_k if out_k is None else out_k


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, `[tokens, heads, head_dim]`, by cos and sin with a row of `rotary_dim` for each token.

    The rows may be on any axes, as in `[tokens, 1, rotary_dim]`, and on another device.
    `complex_mode` means interleaved pairs, and tables half as wide. Rounding is stepwise if the tables have q's dtype,
    and single otherwise. The results go to `q_embed` and `k_embed`, which may be q and k, or to new tensors.
    """
    try:
        if q_embed is q and k_embed is k:
            run(_describe_tables, (complex_mode, True), (q, k, cos, sin, None, None))
            return q, k
        new_q, new_k = run(_describe_tables, (complex_mode, False), (q, k, cos, sin, q_embed, k_embed))
        return new_q if q_embed is None else q_embed, new_k if k_embed is None else k_embed
    except _NeedsCopy:
        cos, sin = cos.to(q.device).contiguous(), sin.to(q.device).contiguous()
    return apply_rotary_pos_emb(q, k, cos, sin, q_embed, k_embed, complex_mode)


class _NeedsCopy(Exception):
    """No view of a table will do. Found as the call is described, so that calls with a plan need not look."""


def _describe_fused(
    factor: float,
    inplace: bool,
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    check_tensors(position_ids=positions, inv_freq=inv_freq)
    if not isinstance(factor, (int, float)) or not factor > 0:
        raise ValueError(f"scaling_factor is {shown(factor)}, expected a positive number")
    options = Options(position_divisor=as_float("scaling_factor", factor), stepwise=True, inplace=inplace)
    return Call(options, q, k, positions=positions, inv_freq=inv_freq, q_out=q_out, k_out=k_out)


def _describe_tables(
    complex_mode: bool,
    inplace: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    check_tensors(q=q, cos=cos, sin=sin)
    cos, sin = _by_token("cos", cos, q), _by_token("sin", sin, q)
    options = Options(
        rotary_dim=cos.shape[-1] * (2 if complex_mode else 1),
        pairing=pairing(not complex_mode),
        stepwise=same_dtype(q, cos, sin),
        inplace=inplace,
    )
    return Call(options, q, k, cos, sin, q_out=q_out, k_out=k_out)


def _by_token(name: str, table: Tensor, q: Tensor) -> Tensor:
    """LMDeploy reads a table as one list of rows."""
    if table.device != q.device:
        raise _NeedsCopy
    if table.dim() > 0 and math.prod(table.shape[:-1]) == math.prod(q.shape[:-2]):
        if not table.is_contiguous() and _long_axes(table.shape[:-1]) != _long_axes(q.shape[:-2]):
            raise _NeedsCopy
        return table.view(*q.shape[:-2], table.shape[-1])
    shared = table.squeeze(0) if table.dim() == q.dim() else table  # by the sequences of a batch
    if not 0 < shared.dim() < q.dim():
        raise ValueError(f"{name} has shape {list(table.shape)}, expected a row for each token of q {list(q.shape)}")
    return shared


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
