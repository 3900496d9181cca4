"""Quantising results, and writing them to outputs and caches."""

from __future__ import annotations

import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...call import private
from ...call.description import Call, Side, arithmetic_dtype
from ...call.operands import FP8, PARTS, SCALE_GROUP
from .backward import norm_backward
from .forward import forward, forward_into, heads_last, span, v_result
from .pairs import cast, stored
from .shift import shifted


def run_on_memory(call: Call) -> None:
    """`run` for plain tensors that nothing watches."""
    options = call.options
    has_more = (
        call.slots is not None or call.v is not None or call.is_backward() or options.after_rotation or options.shift
    )
    if has_more or options.pairing == "two_tensors" or call.q_out_scale is not None or call.k_out_scale is not None:
        run(call)
    else:
        forward_into(call)


def run(call: Call) -> None:
    """Carry out a call whose outputs are spelled out."""
    if call.is_backward():
        _write_gradients(call)
        return
    if call.reads_cache():
        if not call.k_cache.numel() or not call.slots.numel():
            return
        cache, places = _places(call.k_cache, call.slots)
        keys = cache[places].view(call.k_cache.dtype)
        _shift(call._replace(options=call.options._replace(head_axis=-2), k=keys, k_out=keys, k_cache=None, slots=None))
        _store(keys, call.k_cache, call.slots)
        return
    if call.options.shift:
        _shift(call)
        return
    if call.hidden is not None:
        call = call._replace(**{side.name: _projected(call, side) for side in call.sides()})  # type: ignore[arg-type]
    results = dict(zip("qkv", (*forward(call), v_result(call))))  # noqa: B905
    for side in call.sides():
        x = results[side.name]
        if side.out is not None and side.out.dtype in FP8:
            heads_last(call, side.out).copy_(_quantised(heads_last(call, x), side.out.dtype, side.out_scale))
        elif side.out is not None:
            side.out[:] = x  # The tracing ONNX exporter cannot copy_ into a new tensor.
        if side.cache is not None and x.numel() and side.cache.numel():
            _store(_quantised(heads_last(call, x), side.cache.dtype, side.scale), side.cache, call.slots)


def _shift(call: Call) -> None:
    """A token that does not move keeps its bits."""
    keys, moves = span(call, call.side("k"), heads_last(call, call.k_out)), call.positions != 0
    new = _quantised(shifted(call), keys.dtype, None)
    if keys.dtype in FP8:
        keys, new = keys.view(torch.uint8), new.view(torch.uint8)
    keys.copy_(torch.where((moves if call.options.axes is None else moves.any(0))[..., None, None], new, keys))


def _projected(call: Call, side: Side) -> Tensor:
    hidden, matrix = _scaled(call.hidden, call.hidden_scale), _scaled(side.matrix, side.matrix_scale)
    bias = None if side.matrix_bias is None else side.matrix_bias.flatten().to(matrix.dtype)
    return F.linear(hidden.squeeze(-2), matrix.flatten(0, 1), bias).unflatten(-1, (side.heads, side.dim)).to(side.dtype)


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    if scale is not None and scale.shape[-1] > 1:
        scale = scale.repeat_interleave(SCALE_GROUP, -1)[..., : x.shape[-1]]
    return x if scale is None else x.float() * scale


def _write_gradients(call: Call) -> None:
    grads = norm_backward(call)
    for side in call.sides():
        side.out.copy_(grads[side.name])
        for sums, part in ((side.sums, "weight"), (side.bias_sums, "bias")):
            if sums is not None:
                sums.zero_()[:1] = grads[PARTS[side.name][part]]


def _quantised(x: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype not in FP8:
        return cast(x, dtype)
    if scale is not None:
        exact = arithmetic_dtype(x.dtype)
        x = stored(x, torch.zeros_like(x))[0].to(exact) / scale.to(exact).reshape(-1, 1)
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)


def _places(cache: Tensor, slots: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The cache in a dtype that can be indexed, and each slot's row, after any page. Skipped ones get slot 0's."""
    cache = cache.view(torch.uint8) if cache.dtype in FP8 else cache
    slots = slots.long() * _is_stored(cache, slots)
    return cache, (slots,) if cache.dim() == 3 else (slots // cache.shape[1], slots % cache.shape[1])


def _is_stored(cache: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots.long() < math.prod(cache.shape[:-2]))


def _store(x: Tensor, cache: Tensor, slots: Tensor) -> None:
    # A mask would wait for the device, so skipped tokens repeat a stored one, or rewrite slot 0 as it is.
    x, slots = x.reshape(-1, *x.shape[-2:]), slots.reshape(-1)
    is_stored = _is_stored(cache, slots)
    tokens = torch.where(is_stored, torch.arange(slots.shape[0], device=slots.device), is_stored.int().argmax())
    indexed, places = _places(cache, slots[tokens])
    x = x.view(torch.uint8) if x.dtype in FP8 else x
    x = torch.where(is_stored.any(), x[tokens], indexed[(0,) * len(places)])
    if private.is_decomposing():
        _put_in_base(cache, places, x.view(cache.dtype))
    else:
        indexed[places] = x


def _put_in_base(cache: Tensor, places: tuple[Tensor, ...], x: Tensor) -> None:
    """`cache[places] = x`. For a write through a view, Inductor would copy the whole buffer."""
    base = private.functional_base(cache)
    if base is None or base.dtype != cache.dtype or not base.is_contiguous():
        cache[places] = x
        return
    heads, values = (torch.arange(size, device=x.device) for size in x.shape[1:])
    index = [*[place[:, None, None] for place in places], heads[:, None], values]
    offset = sum(map(operator.mul, index, cache.stride())) + cache.storage_offset() - base.storage_offset()
    base[tuple([offset // max(stride, 1) % size for size, stride in zip(base.shape, base.stride(), strict=True)])] = x
