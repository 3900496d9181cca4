"""flash-attn's functions, and the in-place call behind them and its layer."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...call import private
from ...call.description import Call, Options
from ...call.validate import check_dtype, shown, validate
from ...plans import choice
from ...torch_ops.gradients import save_tensors
from ...torch_ops.router import run
from .._segments import check_offsets, packed_positions
from .._shared import as_integer, check_rank, check_tensors, needs_grad, pairing
from ._pieces import is_piece, overwrite_piece


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate x, `[batch, seq, heads, head_dim]`, or `[tokens, heads, head_dim]` with `cu_seqlens`, `[batch + 1]`.

    `max_seqlen` sizes flash-attn's grid, and is not needed here.
    """
    if cu_seqlens is None:
        check_rank("x", x, 4, "[batch, seq, heads, head_dim]")
        angles = angles_of(x, cos, sin, seqlen_offsets)
    else:
        positions = packed_positions(x, cu_seqlens, seqlen_offsets, ("x", "cu_seqlens", "seqlen_offsets"))
        angles = cos, sin, positions, None
    if inplace:
        return overwrite(Packing(interleaved, "q"), x, angles)
    return run(_describe_new, (interleaved,), (x, *angles))[0]


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Overwrite q and k in qkv, `[batch, seq, 3, heads, head_dim]`, and return it. `cos_k` and `sin_k` are k's tables.

    With `num_heads_q`, qkv may be `[batch, seq, num_heads_q + 2 * kv_heads, head_dim]`.
    """
    check_tensors(qkv=qkv)
    k_angles = None
    if cos_k is not None or sin_k is not None:
        k_angles = angles_of(qkv, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    return overwrite(Packing(interleaved, "qkv", num_heads_q), qkv, angles_of(qkv, cos, sin, seqlen_offsets), k_angles)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Overwrite k in kv, `[batch, seq, 2, heads, head_dim]`, and return kv."""
    check_tensors(kv=kv)
    return overwrite(Packing(interleaved, "kv"), kv, angles_of(kv, cos, sin, seqlen_offsets))


Angles = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # cos, sin, positions, offsets


class Packing(NamedTuple):
    """How an in-place call reads its tensor."""

    interleaved: bool
    holds: str  # "q", "kv" or "qkv"
    q_heads: int | None = None
    rotates: str = "qk"  # or one of the two


Launches = list[tuple[Packing, Angles]]


def angles_of(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor) -> Angles:
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.dim() == sin.dim() == 2):
        check_rank("cos", cos, 2, "[rows, rotary_dim / 2]")
        check_rank("sin", sin, 2, "[rows, rotary_dim / 2]")
    if x.dim() < 4:
        raise ValueError(f"the input has shape {list(x.shape)}, expected [batch, seq, ..., heads, head_dim]")
    seq = x.shape[1]
    if isinstance(offsets, Tensor):
        return cos, sin, None if seq == 1 else torch.arange(seq, device=x.device), offsets  # Decoding needs no arange.
    if type(offsets) is not int:
        offsets = as_integer("seqlen_offsets", offsets)
    if offsets < 0 or offsets + seq > cos.shape[0]:
        raise IndexError(
            f"seqlen_offsets {shown(offsets)} and {seq} tokens reach outside the {cos.shape[0]} rows of cos"
        )
    # Slices move only pointers. As a setting, each new offset would need a new plan.
    return cos[offsets : offsets + seq], sin[offsets : offsets + seq], None, None


def overwrite(packing: Packing, x: Tensor, angles: Angles, k_angles: Angles | None = None) -> Tensor:
    """Rotate x where it lies, and return it. `k_angles` are for the k of a qkv."""
    launches = [(packing, angles)]
    if k_angles is not None:
        launches = [(packing._replace(rotates="q"), angles), (packing._replace(rotates="k"), k_angles)]
        # The second launch must not raise once the first has written: it gets the longer table, and is checked now.
        launches = launches[::-1] if k_angles[0].shape[0] < angles[0].shape[0] else launches
        validate(_describe(launches[1][0], x, None, None, *launches[1][1]))
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _launch(launches, x)
    if any(needs_grad(*own[:2]) for _, own in launches):
        raise RuntimeError("cos or sin requires grad, which an in-place call cannot give; use apply_rotary_emb")
    with private.unseen_by_checkpoints(x):
        return _in_training(launches, x)


def overwrite_both(
    interleaved: bool, q: Tensor, kv: Tensor, angles: Angles, k_angles: Angles | None
) -> tuple[Tensor, Tensor]:
    if k_angles is None and not ((q.requires_grad or kv.requires_grad) and torch.is_grad_enabled()):
        run(_describe, (Packing(interleaved, "q"),), (q, kv, None, *angles))
        return q, kv
    validate(_describe(Packing(interleaved, "q"), q, None, None, *angles))
    check_dtype("kv", kv, [q.dtype])  # The tables are rounded for q.
    kv = overwrite(Packing(interleaved, "kv"), kv, k_angles or angles)
    return overwrite(Packing(interleaved, "q"), q, angles), kv


def _launch(launches: Launches, x: Tensor) -> Tensor:
    for packing, angles in launches:
        run(_describe, (packing,), (x, None, None, *angles))
    return x


def _in_training(launches: Launches, x: Tensor) -> Tensor:
    if is_piece(x):
        return overwrite_piece(x, lambda copy: _in_training(launches, copy))
    if torch.compiler.is_compiling() or private.transform_is_active():  # Neither can follow _Overwrite.
        for packing, angles in launches:
            for heads in _split(packing, x, None)[:2]:
                if heads is not None:
                    heads.copy_(run(_describe_new, (packing.interleaved,), (heads, *angles))[0])
        return x
    base = private.base_of(x)
    if base.is_leaf or (base is not x and not private.is_plain_view(x)):  # Autograd records no write to these.
        result = _Overwrite.apply(x.clone(), x.shape, launches)
        x.detach().copy_(result.detach())
        return result
    if (
        base is not x
        and (base.nbytes, base.dtype) == (x.nbytes, x.dtype)
        and base.is_contiguous()
        and x.is_contiguous()
    ):
        return _Overwrite.apply(base, x.shape, launches).view(x.shape)  # A view's backward would copy three more times.
    return _Overwrite.apply(x, x.shape, launches)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size, launches: Launches) -> Tensor:
        _launch(launches, x.view(shape))
        ctx.mark_dirty(x)
        ctx.shape, ctx.packings, ctx.backend = shape, [packing for packing, _ in launches], choice.chosen.get()
        save_tensors(ctx, [tensor for _, angles in launches for tensor in angles])
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        given, out, saved = grad.reshape(ctx.shape), grad.new_empty(ctx.shape), ctx.saved_tensors
        with choice.use_backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            for index, packing in enumerate(ctx.packings):
                run(_describe, (packing,), (given, None, out, *saved[4 * index : 4 * index + 4]))
        return out.view(grad.shape), None, None


def _split(packing: Packing, x: Tensor, kv: Tensor | None) -> tuple[Tensor | None, ...]:
    """The views that are the core's q, k and v."""
    q, kv = (None, x) if packing.holds == "kv" else (x, kv)
    k = v = None
    if kv is not None:
        if kv.dim() != 5 or kv.shape[2] != 2:
            raise ValueError(f"kv has shape {list(kv.shape)}, expected [batch, seq, 2, heads, head_dim]")
        k, v = kv[:, :, 0], kv[:, :, 1]
    elif packing.holds == "qkv" and x.dim() == 5 and x.shape[2] == 3:
        q, k, v = x[:, :, 0], x[:, :, 1], x[:, :, 2]
    elif packing.holds == "qkv":
        q_heads = 0 if packing.q_heads is None else as_integer("num_heads_q", packing.q_heads)
        if x.dim() != 4 or not 0 < q_heads < x.shape[2] or (x.shape[2] - q_heads) % 2:
            raise ValueError(
                f"qkv has shape {list(x.shape)} and num_heads_q is {shown(packing.q_heads)}, expected "
                "[batch, seq, 3, heads, head_dim] or [batch, seq, num_heads_q + 2 * kv_heads, head_dim]"
            )
        v_start = (x.shape[2] + q_heads) // 2
        q, k, v = x[:, :, :q_heads], x[:, :, q_heads:v_start], x[:, :, v_start:]
    return {"qk": (q, k, v), "q": (q, None, None), "k": (None, k, v)}[packing.rotates]


def _describe_new(
    interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, offsets: Tensor | None
) -> Call:
    check_rank("cos", cos, 2, "[rows, rotary_dim / 2]")
    if offsets is not None:
        check_offsets("seqlen_offsets", offsets, x.shape[0])
        positions, offsets = (offsets[:, None], None) if positions is None else (positions, offsets[:, None])
    options = Options(rotary_dim=2 * cos.shape[1], pairing=pairing(not interleaved))
    return Call(options, x, None, cos, sin, positions, offsets)


def _describe(packing: Packing, x: Tensor, kv: Tensor | None, grad_out: Tensor | None, *angles: Any) -> Call:
    """In place; or, if x is a gradient, backwards into `grad_out`, which gets a copy of v too."""
    q, k, v = _split(packing, x, kv)
    call = _describe_new(packing.interleaved, x, *angles)._replace(q=q, k=k)
    if grad_out is None:
        return call._replace(options=call.options._replace(inplace=True))
    q_out, k_out, v_out = _split(packing, grad_out, None)
    return call._replace(options=call.options._replace(inverse=True), q_out=q_out, k_out=k_out, v=v, v_out=v_out)
