"""flash-attn's functions, and the in-place call behind them and its layer."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...call import private
from ...call.description import Call, Options
from ...call.validate import shown, validate
from ...plans import choice
from ...torch_ops.gradients import save_tensors
from ...torch_ops.operators import LIBRARY
from ...torch_ops.router import run
from .._segments import check_offsets, packed_positions
from .._shared import as_integer, check_rank, check_tensors, needs_grad, pairing, warn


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
        return overwrite(Form(interleaved), x, None, angles, None)[0]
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
    form = Form(interleaved, packed=True, q_heads=num_heads_q)
    return overwrite(form, qkv, None, angles_of(qkv, cos, sin, seqlen_offsets), k_angles)[0]


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Overwrite k in kv, `[batch, seq, 2, heads, head_dim]`, and return kv."""
    check_tensors(kv=kv)
    return overwrite(Form(interleaved, part="k"), None, kv, angles_of(kv, cos, sin, seqlen_offsets), None)[1]


_Angles = tuple[Any, ...]  # cos, sin, positions, offsets


class Form(NamedTuple):
    """How an in-place call reads its two tensors, x and kv."""

    interleaved: bool
    packed: bool = False  # x holds q, k and v, not just q
    q_heads: int | None = None
    part: str = "qk"  # which of the two to rotate
    inverse: bool = False


def angles_of(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor) -> _Angles:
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


def overwrite(form: Form, x: Any, kv: Any, angles: _Angles, k_angles: _Angles | None) -> tuple[Any, Any]:
    if k_angles is None:
        steps = [(form, angles)]
    else:
        steps = [(form._replace(part="q"), angles), (form._replace(part="k"), k_angles)]
        # The second launch must not raise once the first has written: it gets the longer table, and is checked now.
        if k_angles[0].shape[0] < angles[0].shape[0]:
            steps.reverse()
        validate(_describe(steps[1][0], x, kv, None, None, *steps[1][1]))
    if not needs_grad(x, kv):
        for step, tables in steps:
            run(_describe, (step,), (x, kv, None, None, *tables))
        return x, kv
    if any(table.requires_grad for _, tables in steps for table in tables[:2]):
        raise RuntimeError("cos or sin requires grad, which an in-place call cannot give; use apply_rotary_emb")
    if kv is None and not form.packed and _must_stay(x):
        return run(_describe_new, (form.interleaved,), (x, *angles))[0], None
    x, kv = [each.clone() if each is not None and _must_stay(each) else each for each in (x, kv)]
    if not torch.compiler.is_compiling() and not private.transform_is_active():
        return _Overwrite.apply(steps, x, kv)
    for step, tables in steps:  # Neither can follow an autograd function that writes its inputs.
        call = _describe(step, x, kv, None, None, *tables)
        for target in (call.q, call.k):
            if target is not None:
                target.copy_(run(_describe_new, (step.interleaved,), (target, *tables))[0])
    return x, kv


def _must_stay(x: Tensor) -> bool:
    """Whether overwriting x, which is in training, would do harm.

    Autograd refuses all the pieces of a split once one is written, and hiding the write from it would let a saved
    activation change unnoticed. Selective checkpointing may have kept a projection, which would be rotated twice.
    """
    if torch.compiler.is_dynamo_compiling():
        stays = torch.ops.ropekit.is_piece(x).numel() > 0
    else:
        stays = private.is_piece(x) or private.is_checkpointing_selectively()
    if stays:
        warn(
            "in training, an in-place call cannot overwrite a piece from split, chunk or unbind, or anything under "
            "selective checkpointing, so it returns a new tensor: go on with that one"
        )
    return stays


# torch.compile cannot ask that itself, but it runs an operator on stand-ins and reads the result's size.
LIBRARY.define("is_piece(Tensor x) -> Tensor")
LIBRARY.impl("is_piece", lambda x: x.new_empty(int(private.is_piece(x))), "CompositeImplicitAutograd")


class _Overwrite(torch.autograd.Function):
    """Like flash-attn's, it does not mark its inputs dirty, so it takes leaves and costs views no extra copy."""

    @staticmethod
    def forward(ctx: Any, steps: list[tuple[Form, _Angles]], x: Any, kv: Any) -> tuple[Any, ...]:
        for step, tables in steps:
            run(_describe, (step,), (x, kv, None, None, *tables))
        ctx.forms, ctx.backend = [step for step, _ in steps], choice.chosen.get()
        save_tensors(ctx, [tensor for _, tables in steps for tensor in tables])
        return tuple([None if tensor is None else tensor.detach() for tensor in (x, kv)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        outs = [None if grad is None else grad.new_empty(grad.shape) for grad in grads]
        saved = ctx.saved_tensors
        with choice.use_backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            for index, form in enumerate(ctx.forms):
                run(_describe, (form._replace(inverse=True),), (*grads, *outs, *saved[4 * index : 4 * index + 4]))
        return None, *outs


def _split(form: Form, x: Any, kv: Any) -> tuple[Any, Any, Any]:
    """The views that are the core's q, k and v."""
    q, k, v = x, None, None
    if kv is not None:
        if kv.dim() != 5 or kv.shape[2] != 2:
            raise ValueError(f"kv has shape {list(kv.shape)}, expected [batch, seq, 2, heads, head_dim]")
        k, v = kv[:, :, 0], kv[:, :, 1]
    elif form.packed and x.dim() == 5 and x.shape[2] == 3:
        q, k, v = x[:, :, 0], x[:, :, 1], x[:, :, 2]
    elif form.packed:
        q_heads = 0 if form.q_heads is None else as_integer("num_heads_q", form.q_heads)
        if x.dim() != 4 or not 0 < q_heads < x.shape[2] or (x.shape[2] - q_heads) % 2:
            raise ValueError(
                f"qkv has shape {list(x.shape)} and num_heads_q is {shown(form.q_heads)}, expected "
                "[batch, seq, 3, heads, head_dim] or [batch, seq, num_heads_q + 2 * kv_heads, head_dim]"
            )
        v_start = (x.shape[2] + q_heads) // 2
        q, k, v = x[:, :, :q_heads], x[:, :, q_heads:v_start], x[:, :, v_start:]
    return {"qk": (q, k, v), "q": (q, None, None), "k": (None, k, v)}[form.part]


def _describe_new(interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor, positions: Any, offsets: Any) -> Call:
    check_rank("cos", cos, 2, "[rows, rotary_dim / 2]")
    if offsets is not None:
        check_offsets("seqlen_offsets", offsets, x.shape[0])
        positions, offsets = (offsets[:, None], None) if positions is None else (positions, offsets[:, None])
    options = Options(rotary_dim=2 * cos.shape[1], pairing=pairing(not interleaved))
    return Call(options, x, None, cos, sin, positions, offsets)


def _describe(form: Form, x: Any, kv: Any, x_out: Any, kv_out: Any, *angles: Any) -> Call:
    """In place, or, for gradients, into the two outputs, which get a copy of v too."""
    q, k, v = _split(form, x, kv)
    call = _describe_new(form.interleaved, k if q is None else q, *angles)._replace(q=q, k=k)
    if x_out is None and kv_out is None:
        return call._replace(options=call.options._replace(inplace=True))
    q_out, k_out, v_out = _split(form, x_out, kv_out)
    return call._replace(
        options=call.options._replace(inverse=form.inverse), q_out=q_out, k_out=k_out, v=v, v_out=v_out
    )
