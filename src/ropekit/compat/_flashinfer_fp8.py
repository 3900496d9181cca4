"""FlashInfer's FP8 call. It takes two launches, and the second must not raise once the first has written."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call.description import Call, Options
from ..call.operands import FP8
from ..call.validate import shown, validate
from ..plans import overlap
from ..torch_ops.router import run
from ._shared import as_float, check_rank, check_tensors, needs_grad, pairing, unpack_float32

_INPUTS = ("q_rope", "k_rope", "q_nope", "k_nope")
_NAMES = (*_INPUTS, *[f"{name}_out" for name in _INPUTS], "cos_sin_cache", "pos_ids")
_MAX_CHECKED = 1024
_checked: set[tuple[object, ...]] = set()


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, ...]:
    """Rotate q_rope and k_rope, and return them, q_nope and k_nope in FP8, times their scale and saturated.

    Keys may be `[tokens, dim]`, as in MLA. Results go to the `_out` tensors that are given. A rotated value is rounded
    to its own dtype before FP8. `enable_pdl` and `backend` choose how FlashInfer launches, and have no effect here.
    """
    if backend not in ("cuda", "cutile"):
        raise ValueError(f"backend is {shown(backend)}, expected 'cuda' or 'cutile'")
    check_rank("q_rope", q_rope, 3, "[tokens, heads, rotary_dim]")
    given = (q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    for name, x in zip(_NAMES[1:8], (k_rope, q_nope, k_nope, *given)):  # noqa: B905
        if not isinstance(x, Tensor) and (x is not None or name == "k_rope"):
            check_tensors(**{name: x})
    dtype = quantize_dtype or next((out.dtype for out in given if out is not None), torch.float8_e4m3fn)
    if dtype not in FP8 or any(out is not None and out.dtype != dtype for out in given):
        raise TypeError(f"quantize_dtype is {shown(dtype)}; it and every output's dtype must be the same one of {FP8}")
    inputs = (
        q_rope,
        k_rope,
        q_rope[..., :0] if q_nope is None else q_nope,
        k_rope[..., :0] if k_nope is None else k_nope,
    )
    outs = tuple(
        [x.new_empty(x.shape, dtype=dtype) if out is None else out for x, out in zip(inputs, given, strict=True)]
    )

    # A launch takes one v, so q_nope goes beside q_rope, and k_nope beside k_rope.
    sides = []
    for side, (name, scale) in enumerate((("quant_scale_q", quant_scale_q), ("quant_scale_kv", quant_scale_kv))):
        scale = scale if type(scale) is float else as_float(name, scale)
        if not 2.0**-126 <= scale <= 2.0**126:
            raise ValueError(f"{name} is {scale}, expected a positive number whose reciprocal is a normal float32")
        divisor = torch.full((), 1 / scale, dtype=torch.float32, device=q_rope.device)
        sides.append((*inputs[side::2], *outs[side::2], cos_sin_cache, pos_ids, divisor))
    if q_rope_out is not None or q_nope_out is not None:
        _check_ahead(is_neox, (*inputs, *outs, cos_sin_cache, pos_ids), sides[1])
    for tensors in sides:
        run(_describe_quantized, (is_neox,), tensors)
    return outs


def _describe_quantized(
    is_neox: bool,
    rope: Tensor,
    nope: Tensor,
    rope_out: Tensor,
    nope_out: Tensor,
    table: Tensor,
    positions: Tensor,
    divisor: Tensor,
) -> Call:
    for x, out in ((rope, rope_out), (nope, nope_out)):
        if out.shape != x.shape:
            raise ValueError(f"an output has shape {list(out.shape)}, expected its input's, {list(x.shape)}")
    rope, nope, rope_out, nope_out = [x.unsqueeze(1) if x.dim() == 2 else x for x in (rope, nope, rope_out, nope_out)]
    cos, sin = unpack_float32(table)
    options = Options(rotary_dim=table.shape[1], pairing=pairing(is_neox))
    call = Call(options, rope, None, cos, sin, positions, q_out=rope_out, q_out_scale=divisor)
    return call._replace(v=nope, v_out=nope_out, v_out_scale=divisor) if nope.shape[-1] else call


def _check_ahead(is_neox: bool, tensors: tuple[Tensor, ...], keys: tuple[Tensor, ...]) -> None:
    """`tensors` are those of `_NAMES`, and `keys` the second launch's. A layout that passed is not checked again."""
    if needs_grad(*keys):
        raise RuntimeError("an input requires grad, but FP8 results are not differentiable; call under torch.no_grad()")
    if torch.compiler.is_compiling() or {*map(type, tensors)} != {Tensor}:
        validate(_describe_quantized(is_neox, *keys))
        return
    storages = [*map(Tensor.untyped_storage, tensors)]
    layout = (
        *map(storages.index, storages),
        *[(x.storage_offset(), x.shape, x.stride(), x.dtype, x.device) for x in tensors],
    )
    if layout not in _checked:
        validate(_describe_quantized(is_neox, *keys))
        named = {name: x for name, x in zip(_NAMES, tensors, strict=True) if x.numel()}
        overlap.check_named(named, [name for name in named if name.endswith("_out")])
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        _checked.add(layout)
