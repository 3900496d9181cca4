"""Checks of a call's shapes, dtypes and devices, and on request of its indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .call import FP8, Call, count_frequencies

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
POSITIONS = (*INDICES, torch.float32, torch.float64)
PAIRINGS = ("half", "interleaved")


def validate(call: Call) -> None:
    """Raise unless every backend can run the call. Sizes may be symbolic."""
    if call.q is None:
        raise TypeError("q must be a tensor, got None")
    for name, tensor in call.tensors().items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a nested or {tensor.layout} one")
        if tensor.device != call.q.device:
            raise ValueError(f"{name} is on device {tensor.device}, expected q's device, {call.q.device}")
    _check_heads(call)
    _check_span(call)
    _check_angles(call)
    _check_norm(call)
    _check_outputs(call)
    _check_store(call)
    if call.v is not None and call.k is None:
        raise ValueError("v was given, but k is None")


def check_indices(call: Call) -> None:
    """Raise IndexError for a position outside the table or a slot past the cache. Waits for the device."""
    if call.cos is not None and call.positions is not None:
        rows = call.positions if call.offsets is None else call.positions.long() + call.offsets
        outside = rows[(rows < 0) | (rows >= len(call.cos))]
        if outside.numel():
            raise IndexError(f"positions holds {int(outside[0])}, but cos and sin have {len(call.cos)} rows")
    if call.slots is not None:
        capacity = call.k_cache.shape[:-2].numel()
        outside = call.slots[call.slots.long() >= capacity]
        if outside.numel():
            raise IndexError(f"slots holds {int(outside[0])}, but the cache has {capacity} slots")


def check_dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, allowed))}")


def check_integer(name: str, value: Any) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")


def check_pairing(pairing: Any) -> None:
    if pairing not in PAIRINGS:
        raise ValueError(f"pairing is {pairing!r}, expected 'half' or 'interleaved'")


def check_span(head_dim: int, rotary_start: int, rotary_dim: int | None) -> None:
    width = head_dim - rotary_start if rotary_dim is None else rotary_dim
    if rotary_start < 0 or width <= 0 or rotary_start + width > head_dim:
        raise ValueError(
            f"rotary_start {rotary_start} and rotary_dim {width} must select some of a head's {head_dim} values"
        )
    if width % 2:
        raise ValueError(
            f"rotary_dim is {width} (head_dim {head_dim}), expected an even number: values rotate in pairs"
        )


def check_axes(axes: Sequence[int], pairs: int) -> None:
    if len(axes) != pairs:
        raise ValueError(f"axes has {len(axes)} entries, expected one for each of the {pairs} pairs")
    if not all(type(axis) is int and axis >= 0 for axis in axes):
        raise ValueError(f"axes must hold non-negative ints, got {axes}")


def check_position_axes(positions: Tensor, axes: Sequence[int]) -> None:
    if positions.dim() == 0 or positions.shape[0] <= max(axes):
        raise ValueError(
            f"positions has shape {list(positions.shape)}, expected [n_axes, ...] with n_axes > {max(axes)}, "
            "the largest entry of axes"
        )


def _check_shape(name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
    if not any(len(shape) == tensor.dim() and tuple(tensor.shape) == tuple(shape) for shape in allowed):
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected}")


def _check_follows(name: str, shape: Sequence[int], tokens: Sequence[int], match_last: bool = True) -> None:
    fits = len(shape) <= len(tokens) and all(
        size == full or size == 1 for size, full in zip(shape[::-1], tokens[::-1], strict=False)
    )
    if not fits or (match_last and len(tokens) > 0 and (len(shape) == 0 or shape[-1] != tokens[-1])):
        raise ValueError(
            f"{name} has token axes {list(shape)}, expected q's token axes {list(tokens)}; "
            "only leading ones may be 1 or left out (is head_axis right?)"
        )


def _check_heads(call: Call) -> None:
    q, head_axis = call.q, call.options.head_axis
    check_dtype("q", q, FLOATS)
    if q.dim() < 2:
        raise ValueError(f"q has shape {list(q.shape)}, expected [tokens..., heads, head_dim]")
    if not -q.dim() <= head_axis < q.dim() - 1 or head_axis == -1:
        raise ValueError(f"head_axis is {head_axis}, expected an axis of q {list(q.shape)} other than the last")
    for name, x in (("k", call.k), ("v", call.v)):
        if x is None:
            continue
        check_dtype(name, x, [q.dtype])
        if x.dim() != q.dim() or call._replace(q=x).token_shape() != call.token_shape():
            raise ValueError(
                f"{name} has shape {list(x.shape)}, expected the token axes of q {list(q.shape)}, "
                f"whose heads are on axis {head_axis}"
            )


def _check_span(call: Call) -> None:
    options = call.options
    if options.pairing == "across":
        _check_shape("k", call.k, call.q.shape)
        return
    check_pairing(options.pairing)
    check_span(call.q.shape[-1], options.q_start, options.rotary_dim)
    if call.k is not None:
        check_span(call.k.shape[-1], options.k_start, 2 * call.pairs())


def _check_angles(call: Call) -> None:
    options, tokens, pairs = call.options, call.token_shape(), call.pairs()
    tabled = options.frequencies is None and call.inv_freq is None
    if tabled:
        _check_tables(call)
    elif call.inv_freq is not None:
        check_dtype("inv_freq", call.inv_freq, FLOATS)
        _check_shape("inv_freq", call.inv_freq, [pairs])
    elif options.frequencies is not None and count_frequencies(options.frequencies) != pairs:
        raise ValueError(f"frequencies must hold one value for each of the {pairs} pairs")

    if call.positions is None:
        if not tabled or options.axes is not None or call.offsets is not None:
            raise TypeError("positions must be a tensor, got None: only cos and sin without axes can do without it")
        return
    check_dtype("positions", call.positions, INDICES if tabled or call.offsets is not None else POSITIONS)
    shape = call.positions.shape
    if options.axes is not None:
        check_axes(options.axes, pairs)
        if len(shape) != len(tokens) + 1:
            raise ValueError(f"positions has shape {list(shape)}; with axes, expected [n_axes] + {list(tokens)}")
        check_position_axes(call.positions, options.axes)
        shape = shape[1:]
    _check_follows("positions", shape, tokens)
    if call.offsets is not None:
        check_dtype("offsets", call.offsets, INDICES)
        _check_follows("offsets", call.offsets.shape, tokens, match_last=False)


def _check_tables(call: Call) -> None:
    cos, pairs = call.cos, call.pairs()
    for name, table in (("cos", cos), ("sin", call.sin)):
        if table is None:
            raise TypeError(f"{name} must be a tensor, got None")
        check_dtype(name, table, FLOATS)
        if call.options.stepwise and table.dtype != call.q.dtype:
            raise TypeError(f"{name} has dtype {table.dtype}; rounding='stepwise' needs q's dtype, {call.q.dtype}")
    if cos.dim() == 0 or not (cos.shape[-1] == pairs or cos.shape[-1] == 2 * pairs):
        raise ValueError(
            f"cos has shape {list(cos.shape)}, expected a width of {pairs} or {2 * pairs} for rotary_dim {2 * pairs}"
        )
    _check_shape("sin", call.sin, cos.shape)
    if call.positions is None:
        _check_follows("cos", cos.shape[:-1], call.token_shape())
    elif cos.dim() != 2:
        raise ValueError(f"cos has shape {list(cos.shape)}; with positions, expected a table [rows, width]")


def _check_norm(call: Call) -> None:
    options = call.options
    if options.eps is None:
        return
    if options.stepwise:
        raise ValueError("rounding='stepwise' cannot be combined with norm; use rounding='single'")
    if not options.eps >= 0:
        raise ValueError(f"eps is {options.eps}, expected a number that is not negative")
    for name, weight, x in (("q_weight", call.q_weight, call.q), ("k_weight", call.k_weight, call.k)):
        if weight is None:
            continue
        if x is None:
            raise ValueError("k_weight was given, but k is None")
        check_dtype(name, weight, FLOATS)
        _check_shape(name, weight, [x.shape[-1]], [x.shape[options.head_axis], x.shape[-1]])


def _check_outputs(call: Call) -> None:
    for name, out, x in (("q", call.q_out, call.q), ("k", call.k_out, call.k), ("v", call.v_out, call.v)):
        if out is None:
            continue
        if x is None:
            raise ValueError(f"out holds a tensor for {name}, but {name} is None")
        check_dtype(f"out for {name}", out, [call.options.out_dtype or x.dtype])
        _check_shape(f"out for {name}", out, x.shape)


def _check_store(call: Call) -> None:
    if call.slots is None and call.k_cache is None:
        return
    if call.k is None or call.slots is None or call.k_cache is None:
        raise ValueError("store needs k, k_cache and slots, but one of them is None")
    if (call.v is None) != (call.v_cache is None):
        raise ValueError("store needs both v and v_cache, or neither")
    if call.v is None and call.v_scale is not None:
        raise ValueError("v_scale was given, but v is None")
    tokens = call.token_shape()
    check_dtype("slots", call.slots, INDICES)
    if call.slots.dim() > len(tokens) or (1,) * (len(tokens) - call.slots.dim()) + tuple(call.slots.shape) != tokens:
        raise ValueError(f"slots has shape {list(call.slots.shape)}, expected one slot a token: {list(tokens)}")
    _check_cache("k", call.k, call.k_cache, call.k_scale, call.options.head_axis)
    if call.v is not None:
        _check_cache("v", call.v, call.v_cache, call.v_scale, call.options.head_axis)
        _check_shape("v_cache", call.v_cache, [*call.k_cache.shape[:-2], *call.v_cache.shape[-2:]])


def _check_cache(name: str, x: Tensor, cache: Tensor, scale: Tensor | None, head_axis: int) -> None:
    heads, dim = x.shape[head_axis], x.shape[-1]
    check_dtype(f"{name}_cache", cache, [x.dtype, *FP8])
    if cache.dim() not in (3, 4) or tuple(cache.shape[-2:]) != (heads, dim):
        raise ValueError(
            f"{name}_cache has shape {list(cache.shape)}, "
            f"expected [slots, {heads}, {dim}] or [pages, page_size, {heads}, {dim}]"
        )
    if cache.dtype in FP8 and scale is None:
        raise ValueError(f"{name}_cache has dtype {cache.dtype}, so it needs {name}_scale")
    if scale is not None:
        if cache.dtype not in FP8:
            raise ValueError(f"{name}_scale applies to FP8 caches only, but {name}_cache has dtype {cache.dtype}")
        check_dtype(f"{name}_scale", scale, FLOATS)
        _check_shape(f"{name}_scale", scale, [], [1], [heads])
