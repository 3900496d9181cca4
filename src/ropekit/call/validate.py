"""Checks of a call's shapes, dtypes and devices."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from . import shape_hints
from .constants import count_frequencies
from .description import Call, Options, Side
from .operands import FLOATS, FP8, INDICES, OPERANDS, PARTS, POSITIONS, SCALE_GROUP, Kind

PAIRINGS = ("half", "interleaved")
MAX_HEAD_DIM = 65_536  # Models have up to 1024.
MAX_FLOAT32 = torch.finfo(torch.float32).max


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of thousands of digits.
        return "a number of many digits" if abs(x) > 10**99 else super().repr_int(x, level)


_SHORT = _Short()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 80, 200


def validate(call: Call) -> None:
    """Raise unless the reference can run the call. Sizes may be symbolic."""
    if call.q is None and call.k is None and not call.reads_cache():
        raise TypeError("q must be a tensor if k is None, got None")
    tensors, lead = call.tensors(), call.lead()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a nested or {tensor.layout} one")
    for name, tensor in tensors.items():
        if tensor.device != tensors[lead].device:
            raise ValueError(f"{name} is on device {tensor.device}, expected {lead}'s device, {tensors[lead].device}")
    _check_integers(call.options)
    _check_sides_exist(call, tensors)
    if call.reads_cache():
        _check_shifted_cache(call)
    else:
        _check_heads(call)
    sides = call.sides()
    _check_span(call, sides)
    _check_angles(call, sides)
    _check_norm(call)
    if call.hidden is not None:
        _check_projection(call, sides)
    for side in sides:
        _check_parts(call, side)
    if call.slots is not None and not call.reads_cache():
        _check_store(call)


def shown(value: object) -> str:
    """For a message, which must stay short whatever it was given."""
    if torch.compiler.is_dynamo_compiling():
        return repr(value)
    return _SHORT.repr(value)


def is_positive_float(value: Any) -> bool:
    """Whether the number, as a float, is positive and finite."""
    try:
        return value > 0 and 0 < float(value) < math.inf
    except OverflowError:
        return False


def check_dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, allowed))}")


def check_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {shown(value)}")


def check_norm_numbers(eps: float, weight_offset: float) -> None:
    if not 0 <= eps <= MAX_FLOAT32:
        raise ValueError(f"eps is {shown(eps)}, expected a number that is not negative, and finite in float32")
    if not abs(weight_offset) <= MAX_FLOAT32:
        raise ValueError(f"weight_offset is {shown(weight_offset)}, expected a finite number in float32")


def check_pairing(pairing: object) -> None:
    if not isinstance(pairing, str) or pairing not in PAIRINGS:
        raise ValueError(f"pairing is {shown(pairing)}, expected 'half' or 'interleaved'")


def check_span(head_dim: int, rotary_start: int, rotary_dim: int | None) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {shown(head_dim)}, above the limit of {MAX_HEAD_DIM}")
    width = head_dim - rotary_start if rotary_dim is None else rotary_dim
    if rotary_start < 0 or width <= 0 or rotary_start + width > head_dim:
        raise ValueError(
            f"rotary_start {shown(rotary_start)} and rotary_dim {shown(width)} must select some of a head's "
            f"{shown(head_dim)} values"
        )
    if width % 2:
        raise ValueError(
            f"rotary_dim is {width} (head_dim {head_dim}), expected an even number: values rotate in pairs"
        )


def check_axes(axes: Sequence[int], pairs: int) -> None:
    if len(axes) != pairs:
        raise ValueError(f"axes has {len(axes)} entries, expected one for each of the {pairs} pairs")
    if not all([type(axis) is int and axis >= 0 for axis in axes]):
        raise ValueError(f"axes must hold non-negative ints, got {shown(axes)}")


def check_position_axes(positions: Tensor, axes: Sequence[int], name: str = "positions") -> None:
    if positions.dim() == 0 or not max(axes) < positions.shape[0]:
        raise ValueError(
            f"{name} has shape {list(positions.shape)}, expected [n_axes, ...] with n_axes > {shown(max(axes))}, "
            "the largest entry of axes"
        )


def _check_shape(name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
    if not any([len(shape) == tensor.dim() and tuple(tensor.shape) == tuple(shape) for shape in allowed]):
        expected = " or ".join(dict.fromkeys([str(list(shape)) for shape in allowed]))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected}")


def _check_integers(options: Options) -> None:
    """Adapters pass these on as they got them, or from a size, which under jit.trace is a tensor."""
    named = {"the head axis": options.head_axis, "rotary_dim": options.rotary_dim, "the rotary offset": options.q_start}
    for name, value in named.items():
        if value is not None and not isinstance(value, (int, torch.SymInt, Integral)) and not torch.jit.is_tracing():
            raise TypeError(f"{name} must be an int, got {shown(value)}")


def _check_sides_exist(call: Call, tensors: dict[str, Tensor]) -> None:
    for name in tensors:
        _, side, part, *_ = OPERANDS[name]
        if side is None or side in tensors or call.reads_cache():
            continue
        if part == "out":
            raise ValueError(f"out holds a tensor for {side}, but {side} is None")
        if part == "cache":
            raise ValueError(f"store needs {'k' if side == 'k' else 'both v and v_cache'}, but {side} is None")
        raise ValueError(f"{name} was given, but {side} is None")


def _check_heads(call: Call) -> None:
    lead, head_axis = call.lead(), call.options.head_axis
    x = getattr(call, lead)
    check_dtype(lead, x, (*FLOATS, *FP8) if call.options.shift else FLOATS)
    if x.dim() < 2:
        raise ValueError(f"{lead} has shape {list(x.shape)}, expected [tokens..., heads, head_dim]")
    if not -x.dim() <= head_axis < x.dim() - 1 or head_axis == -1:
        raise ValueError(
            f"head_axis is {shown(head_axis)}, expected an axis of {lead} {list(x.shape)} other than the last"
        )
    for name in ("k", "v", "hidden"):
        other = getattr(call, name)
        if other is None or name == lead:
            continue
        check_dtype(name, other, FP8[:1] if name == "hidden" and call.hidden_scale is not None else [x.dtype])
        if other.dim() != x.dim() or call.token_shape(name) != call.token_shape():
            raise ValueError(
                f"{name} has shape {list(other.shape)}, expected the token axes of {lead} {list(x.shape)}, "
                f"whose heads are on axis {head_axis}{shape_hints.for_other_side(call, other)}"
            )


def _check_shifted_cache(call: Call) -> None:
    check_dtype("slots", call.slots, INDICES)
    check_dtype("k_cache", call.k_cache, (*FLOATS, *FP8))
    if call.k_cache.dim() not in (3, 4):
        raise ValueError(
            f"k_cache has shape {list(call.k_cache.shape)}; with slots, expected [slots, heads, head_dim] or "
            "[pages, page_size, heads, head_dim]"
        )


def _check_span(call: Call, sides: list[Side]) -> None:
    options = call.options
    if options.pairing == "two_tensors":
        _check_shape("k", call.k, call.q.shape)
        return
    check_pairing(options.pairing)
    for side in sides:
        if side.name != "v":
            check_span(
                side.dim, call.start(side.name), options.rotary_dim if side.name == sides[0].name else 2 * call.pairs()
            )


def _check_angles(call: Call, sides: list[Side]) -> None:
    options, tokens, pairs = call.options, call.token_shape(), call.pairs()
    tabled = options.frequencies is None and call.inv_freq is None
    if tabled:
        _check_tables(call, sides)
    elif call.inv_freq is not None:
        check_dtype("inv_freq", call.inv_freq, FLOATS)
        _check_shape("inv_freq", call.inv_freq, [pairs])
    elif options.frequencies is not None and count_frequencies(options.frequencies) != pairs:
        raise ValueError(f"frequencies must hold one value for each of the {pairs} pairs")

    if call.positions is None:
        if not tabled or options.axes is not None or call.offsets is not None:
            raise TypeError(f"positions must be a tensor, got None{shape_hints.for_no_positions(call)}")
        return
    name = "delta" if options.shift else "positions"
    check_dtype(name, call.positions, INDICES if tabled or call.offsets is not None or options.shift else POSITIONS)
    if options.axes is not None:
        check_axes(options.axes, pairs)
        if call.positions.dim() != len(tokens) + 1:
            raise ValueError(
                f"{name} has shape {list(call.positions.shape)}; with axes, expected [n_axes] + {list(tokens)}"
                f"{shape_hints.for_position_axes(call, name)}"
            )
        check_position_axes(call.positions, options.axes, name)
    _check_follows(call, "positions", name, match_last=not options.shift)
    if call.offsets is not None:
        check_dtype("offsets", call.offsets, INDICES)
        _check_follows(call, "offsets", "offsets", match_last=False)


def _check_follows(call: Call, operand: str, name: str, match_last: bool = True) -> None:
    shape, tokens = call.token_shape(operand), call.token_shape()
    if not shape_hints.follows(shape, tokens, match_last):
        raise ValueError(
            f"{name} has token axes {list(shape)}, expected {call.lead()}'s token axes {list(tokens)}, of which "
            f"{'only leading ones may be 1 or left out' if match_last else 'any may be 1'}"
            f"{shape_hints.for_token_axes(call, operand, name)}"
        )


def _check_tables(call: Call, sides: list[Side]) -> None:
    cos, pairs = call.cos, call.pairs()
    for name, table in (("cos", cos), ("sin", call.sin)):
        if table is None:
            raise TypeError(f"{name} must be a tensor, got None")
        check_dtype(name, table, FLOATS)
        if call.options.stepwise and table.dtype != sides[0].dtype:
            raise TypeError(f"{name} has dtype {table.dtype}; rounding='stepwise' needs q's dtype, {sides[0].dtype}")
    if cos.dim() == 0 or not (cos.shape[-1] == pairs or cos.shape[-1] == 2 * pairs):
        raise ValueError(
            f"cos has shape {list(cos.shape)}, expected a width of {pairs} or {2 * pairs} for rotary_dim {2 * pairs}; "
            "for tables that cover part of a head, pass rotary_dim"
        )
    _check_shape("sin", call.sin, cos.shape)
    if call.positions is not None:
        if cos.dim() != 2:
            raise ValueError(
                f"cos has shape {list(cos.shape)}; with positions, expected a table [rows, width]. "
                "If it already has a row for each token, leave positions out"
            )
        return
    _check_follows(call, "cos", "cos", match_last=not call.tables_have_heads())
    heads = cos.shape[call.options.head_axis] if call.tables_have_heads() else 1
    for side in sides:
        if side.name != "v" and heads != 1 and heads != side.heads:
            raise ValueError(
                f"cos has shape {list(cos.shape)}, with angles for {heads} heads, but {side.name} has {side.heads}"
                f"{shape_hints.for_table_heads(call, side)}"
            )


def _check_norm(call: Call) -> None:
    options = call.options
    if options.v_eps is not None:
        if call.v is None:
            raise ValueError("v_norm was given, but v is None")
        check_norm_numbers(options.v_eps, options.v_weight_offset)
    if options.eps is None:
        return
    if options.stepwise:
        raise ValueError("rounding='stepwise' cannot be combined with norm; use rounding='single'")
    check_norm_numbers(options.eps, options.weight_offset)


def _check_projection(call: Call, sides: list[Side]) -> None:
    *tokens, size = call.hidden.shape
    if any([(side.matrix_scale is None) != (call.hidden_scale is None) for side in sides]):
        raise ValueError("hidden and every matrix need a scale, or none")
    if call.hidden_scale is not None:
        for scale in (call.hidden_scale, *[side.matrix_scale for side in sides]):
            check_dtype("a scale of the projection", scale, [torch.float32])
        _check_shape("hidden_scale", call.hidden_scale, [*tokens, 1], [*tokens, -(-size // SCALE_GROUP)])


def _check_parts(call: Call, side: Side) -> None:
    options, heads, dim = call.options, side.heads, side.dim
    for part, name in PARTS[side.name].items():
        tensor, kind = getattr(side, part), OPERANDS[name].kind
        if tensor is None or part == "x":
            continue
        label = f"out for {side.name}" if part == "out" else name
        if kind is Kind.HEADS:
            _check_shape(label, tensor, side.x.shape)
        elif name == "v_weight":
            _check_shape("v_norm's weight", tensor, [dim])
        elif kind is Kind.WEIGHT:
            _check_shape(name, tensor, [dim], [heads, dim], *[[heads * dim]] * options.across_heads)
        elif kind is Kind.SCALE:
            _check_shape(name, tensor, [], [1], [heads])
        elif kind is Kind.MATRIX:
            _check_shape(name, tensor, [heads, dim, (call.hidden if part == "matrix" else call.hidden_scale).shape[-1]])
        elif kind is Kind.SUMS:
            _check_shape(name, tensor, [*tensor.shape[:1], heads, dim])
        elif tensor.dim() not in (3, 4) or tuple(tensor.shape[-2:]) != (heads, dim):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, expected [slots, {heads}, {dim}] or "
                f"[pages, page_size, {heads}, {dim}]{shape_hints.for_cache(name, tensor, side)}"
            )
        if part not in ("out", "cache"):
            check_dtype(name, tensor, [call.hidden.dtype] if part == "matrix" else FLOATS)
    if not options.shift:
        result = side.dtype if side.name == "v" else options.out_dtype or side.dtype
        _check_destination(f"out for {side.name}", side.out, f"out_scale for {side.name}", side.out_scale, [result])
        stored = [side.dtype, *[torch.bfloat16, torch.float16] * (side.dtype == torch.float32)]
        _check_destination(f"{side.name}_cache", side.cache, f"{side.name}_scale", side.scale, stored)


def _check_destination(name: str, tensor: Any, scale_name: str, scale: Any, dtypes: list[torch.dtype]) -> None:
    if tensor is not None:
        check_dtype(name, tensor, [*dtypes, *FP8])
    quantised = tensor is not None and tensor.dtype in FP8
    if quantised and scale is None:
        raise ValueError(f"{name} has dtype {tensor.dtype}, so it needs {scale_name}")
    if scale is not None and not quantised:
        found = "is None" if tensor is None else f"has dtype {tensor.dtype}"
        raise ValueError(
            f"{scale_name} applies to FP8 {'outputs' if 'out' in name else 'caches'} only, but {name} {found}"
        )


def _check_store(call: Call) -> None:
    if call.v is not None and call.v_cache is None:
        raise ValueError("store needs both v and v_cache, or neither")
    tokens = call.token_shape()
    check_dtype("slots", call.slots, INDICES)
    if call.slots.dim() > len(tokens) or (1,) * (len(tokens) - call.slots.dim()) + tuple(call.slots.shape) != tokens:
        raise ValueError(f"slots has shape {list(call.slots.shape)}, expected one slot a token: {list(tokens)}")
    if call.v_cache is not None:
        _check_shape("v_cache", call.v_cache, [*call.k_cache.shape[:-2], *call.v_cache.shape[-2:]])
