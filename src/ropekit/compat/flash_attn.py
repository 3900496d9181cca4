"""The calls of `flash_attn.layers.rotary`. All are differentiable, and rounding is single.

cos and sin are `[rows, rotary_dim / 2]`. `seqlen_offsets`, an int or a `[batch]` tensor, is each sequence's first row.
After an in-place call, go on with the tensor that it returns: only that one carries the rotation's gradient.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..call.call import Call, Options
from ..call.validate import validate
from ..plans import choice
from ..rope import Rope
from ..torch_ops.router import run
from ._segments import check_offsets, packed_positions
from ._shared import check_rank, check_tensors, needs_grad, pairing

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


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
        angles = _angles(x, cos, sin, seqlen_offsets)
    else:
        positions = packed_positions(x, cu_seqlens, seqlen_offsets, ("x", "cu_seqlens", "seqlen_offsets"))
        angles = cos, sin, positions, None
    if inplace:
        return _overwrite(_Form(interleaved), x, None, angles, None)[0]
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
        k_angles = _angles(qkv, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    form = _Form(interleaved, packed=True, q_heads=num_heads_q)
    return _overwrite(form, qkv, None, _angles(qkv, cos, sin, seqlen_offsets), k_angles)[0]


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Overwrite k in kv, `[batch, seq, 2, heads, head_dim]`, and return kv."""
    check_tensors(kv=kv)
    return _overwrite(_Form(interleaved, part="k"), None, kv, _angles(kv, cos, sin, seqlen_offsets), None)[1]


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` values of each head. `scale_base` turns xPos on.

    Its tables grow with the longest sequence seen, on the input's device and in its dtype, so `device` is not needed.
    They are computed in float64. As in flash-attn, xPos is centred on the middle of the table.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10_000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self._rope = Rope(dim, self.base)
        # Models that subclass flash-attn's layer use these names.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    @property
    def inv_freq(self) -> Tensor:
        """Read-only: float64, on the CPU."""
        return self._rope.inv_freq

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Overwrite and return qkv, as `apply_rotary_emb_qkv_` does; with kv, the first is q, and both are returned.

        With a tensor for `seqlen_offset`, `max_seqlen` says how many rows the tables need.
        """
        check_tensors(qkv=qkv)
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor and there are no tables yet, so max_seqlen is needed")
        angles, k_angles = _angles(qkv, self._cos_cached, self._sin_cached, seqlen_offset), None
        if self.scale_base is not None:
            k_angles = _angles(qkv, self._cos_k_cached, self._sin_k_cached, seqlen_offset)
        if kv is None:
            return _overwrite(_Form(self.interleaved, True, num_heads_q), qkv, None, angles, k_angles)[0]
        check_tensors(kv=kv)
        if kv.shape[:2] != qkv.shape[:2]:
            tables = (
                (self._cos_cached, self._sin_cached) if k_angles is None else (self._cos_k_cached, self._sin_k_cached)
            )
            kv = apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)
            return _overwrite(_Form(self.interleaved), qkv, None, angles, None)[0], kv
        return _overwrite(_Form(self.interleaved), qkv, kv, angles, k_angles)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype):
            return
        dtype = dtype or torch.float32
        with torch.inference_mode(False):  # A later training step saves the tables for its backward.
            positions = torch.arange(seqlen, device=device)
            cos, sin = self._rope.cos_sin(positions, torch.float64)
            if self.scale_base is not None:
                decay = (torch.arange(0, self.dim, 2, device=device).double() + 0.4 * self.dim) / (1.4 * self.dim)
                scale = decay ** ((positions[:, None] - seqlen // 2).double() / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / scale).to(dtype), (sin / scale).to(dtype)
                cos, sin = cos * scale, sin * scale
            self._cos_cached, self._sin_cached, self._seq_len_cached = cos.to(dtype), sin.to(dtype), seqlen


_Angles = tuple[Any, ...]  # cos, sin, positions, offsets


class _Form(NamedTuple):
    """How an in-place call reads its two tensors, x and kv."""

    interleaved: bool
    packed: bool = False  # x holds q, k and v, not just q
    q_heads: int | None = None
    part: str = "qk"  # which of the two to rotate
    inverse: bool = False


def _angles(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor) -> _Angles:
    check_rank("cos", cos, 2, "[rows, rotary_dim / 2]")
    check_rank("sin", sin, 2, "[rows, rotary_dim / 2]")
    if x.dim() < 4:
        raise ValueError(f"the input has shape {list(x.shape)}, expected [batch, seq, ..., heads, head_dim]")
    seq = x.shape[1]
    if isinstance(offsets, Tensor):
        return cos, sin, None if seq == 1 else torch.arange(seq, device=x.device), offsets  # Decoding needs no arange.
    if offsets < 0 or offsets + seq > cos.shape[0]:
        raise IndexError(f"seqlen_offsets {offsets} and {seq} tokens reach outside the {cos.shape[0]} rows of cos")
    # Slices move only pointers. As a setting, each new offset would need a new plan.
    return cos[offsets : offsets + seq], sin[offsets : offsets + seq], None, None


def _overwrite(form: _Form, x: Any, kv: Any, angles: _Angles, k_angles: _Angles | None) -> tuple[Any, Any]:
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
    if not torch.compiler.is_compiling():
        return _Overwrite.apply(steps, x, kv)
    for step, tables in steps:  # The compiler cannot trace an autograd function that writes its inputs.
        call = _describe(step, x, kv, None, None, *tables)
        for target in (call.q, call.k):
            if target is not None:
                target.copy_(run(_describe_new, (step.interleaved,), (target, *tables))[0])
    return x, kv


class _Overwrite(torch.autograd.Function):
    """Like flash-attn's, it does not mark its inputs dirty, so it takes leaves and costs views no extra copy."""

    @staticmethod
    def forward(ctx: Any, steps: list[tuple[_Form, _Angles]], x: Any, kv: Any) -> tuple[Any, ...]:
        for step, tables in steps:
            run(_describe, (step,), (x, kv, None, None, *tables))
        ctx.forms, ctx.backend = [step for step, _ in steps], choice.chosen.get()
        ctx.save_for_backward(*[tensor for _, tables in steps for tensor in tables])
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


def _split(form: _Form, x: Any, kv: Any) -> tuple[Any, Any, Any]:
    """The views that are the core's q, k and v."""
    q, k, v = x, None, None
    if kv is not None:
        if kv.dim() != 5 or kv.shape[2] != 2:
            raise ValueError(f"kv has shape {list(kv.shape)}, expected [batch, seq, 2, heads, head_dim]")
        k, v = kv[:, :, 0], kv[:, :, 1]
    elif form.packed and x.dim() == 5 and x.shape[2] == 3:
        q, k, v = x[:, :, 0], x[:, :, 1], x[:, :, 2]
    elif form.packed:
        if x.dim() != 4 or not form.q_heads or not 0 < form.q_heads < x.shape[2] or (x.shape[2] - form.q_heads) % 2:
            raise ValueError(
                f"qkv has shape {list(x.shape)} and num_heads_q is {form.q_heads}, expected "
                "[batch, seq, 3, heads, head_dim] or [batch, seq, num_heads_q + 2 * kv_heads, head_dim]"
            )
        v_start = (x.shape[2] + form.q_heads) // 2
        q, k, v = x[:, :, : form.q_heads], x[:, :, form.q_heads : v_start], x[:, :, v_start:]
    return {"qk": (q, k, v), "q": (q, None, None), "k": (None, k, v)}[form.part]


def _describe_new(interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor, positions: Any, offsets: Any) -> Call:
    check_rank("cos", cos, 2, "[rows, rotary_dim / 2]")
    if offsets is not None:
        check_offsets("seqlen_offsets", offsets, x.shape[0])
        positions, offsets = (offsets[:, None], None) if positions is None else (positions, offsets[:, None])
    options = Options(rotary_dim=2 * cos.shape[1], pairing=pairing(not interleaved))
    return Call(options, x, None, cos, sin, positions, offsets)


def _describe(form: _Form, x: Any, kv: Any, x_out: Any, kv_out: Any, *angles: Any) -> Call:
    """In place, or, for gradients, into the two outputs, which get a copy of v too."""
    q, k, v = _split(form, x, kv)
    call = _describe_new(form.interleaved, k if q is None else q, *angles)._replace(q=q, k=k)
    if x_out is None and kv_out is None:
        return call._replace(options=call.options._replace(inplace=True))
    q_out, k_out, v_out = _split(form, x_out, kv_out)
    return call._replace(
        options=call.options._replace(inverse=form.inverse), q_out=q_out, k_out=k_out, v=v, v_out=v_out
    )
