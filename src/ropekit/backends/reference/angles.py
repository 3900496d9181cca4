"""Each token's cos and sin: computed exactly, or looked up."""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

from ...call import private
from ...call.constants import constant, fixed_point_turns, frequencies_on, traced_constant, unpack_frequencies
from ...call.description import Call, arithmetic_dtype
from .pairs import Pair, cast, join, moved

# Others lack float64 (MPS, some XPUs) or silently make it float32 (Ascend).
FLOAT64_DEVICES = ("cpu", "cuda", "meta")


def exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def cos_sin(frequencies: str, positions: Tensor, axes: tuple[int, ...] | None, dtype: torch.dtype) -> Pair:
    """cos and sin [tokens..., pairs] of exact angles."""
    needed = torch.float64 in (dtype, positions.dtype)
    wide = positions.double() if needed else _in_float64(positions)
    if wide is None:
        angles = _wrapped_angles(frequencies, _per_pair(positions, axes))
    elif exporting_onnx() or _is_plain(wide):
        angles = _per_pair(wide, axes) * _constant(unpack_frequencies(frequencies)[0], torch.float64, wide)
    else:
        angles = _per_pair(wide, axes) * frequencies_on(frequencies, wide.device)
    cos, sin, factor = angles.cos(), angles.sin(), unpack_frequencies(frequencies)[1]
    return (cos.to(dtype), sin.to(dtype)) if factor == 1 else ((cos * factor).to(dtype), (sin * factor).to(dtype))


def _in_float64(positions: Tensor) -> Tensor | None:
    if positions.device.type not in FLOAT64_DEVICES or exporting_onnx():  # Many ONNX runtimes have no float64 cosine.
        return None
    try:
        return positions.double()
    except Exception:  # A mode or a subclass may stand for a device that has none.
        return None


def _wrapped_angles(frequencies: str, positions: Tensor) -> Tensor:
    """In float32 and near zero: whole turns overflow away in an integer product, as in the GPU kernel."""
    whole = positions.floor() if positions.is_floating_point() else positions
    turns = whole.long() * _constant(fixed_point_turns(frequencies), torch.int64, positions)
    angles = turns.float() * (math.tau / 2**64)
    if whole is positions:
        return angles
    return angles + (positions - whole) * _constant(unpack_frequencies(frequencies)[0], torch.float32, positions)


def _constant(values: tuple[float, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return (constant if _is_plain(like) else traced_constant)(values, dtype, like.device)


def _is_plain(x: Tensor) -> bool:
    """Whether no tracer needs to see where a constant comes from."""
    return not (
        torch.compiler.is_compiling() or type(x) is not Tensor or private.mode_is_active() or torch.jit.is_tracing()
    )


def _per_pair(positions: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    if axes is None:
        return positions.unsqueeze(-1)
    each = positions.unbind()
    return torch.stack([each[axis] for axis in axes], -1)


def _positions(call: Call) -> Tensor:
    return call.positions if call.offsets is None else call.positions.long() + call.offsets


def table_pairing(call: Call) -> str:
    return call.options.out_pairing or call.options.pairing


def table_rows(call: Call) -> Tensor:
    """Each table entry's row, [tokens..., 1 or width]."""
    rows = _per_pair(_positions(call).long(), call.options.axes)
    per_element = call.options.axes is not None and call.cos.shape[-1] != call.pairs()
    return join(rows, rows, table_pairing(call)) if per_element else rows


def _look_up(call: Call) -> Pair:
    rows, tables = _positions(call) if call.options.axes is None else table_rows(call), [call.cos, call.sin]
    # Elsewhere it would mean waiting for the device, and Inductor's threads would end the process.
    can_raise = call.cos.device.type == "cpu" and not private.is_decomposing()
    if not can_raise:
        if call.cos.shape[0] == 0:
            tables = [table.new_zeros(1, table.shape[-1]) for table in tables]
        rows = rows.clamp(0, tables[0].shape[0] - 1)
    if call.options.axes is None:
        cos, sin = [torch.embedding(table, rows) for table in tables]
    else:
        cos, sin = [table.gather(0, rows.reshape(-1, rows.shape[-1])).reshape(rows.shape) for table in tables]
    if can_raise:
        return cos, sin
    outside = (_positions(call) < 0) | (_positions(call) >= call.cos.shape[0])
    return cos.masked_fill((outside if call.options.axes is None else outside.any(0))[..., None], torch.nan), sin


def angles_of(call: Call, dtype: torch.dtype) -> Pair:
    """cos and sin as [tokens..., 1 or heads, pairs or 2 * pairs]."""
    options = call.options
    if call.tables_have_heads():
        return moved(call.cos, options.head_axis, -2).to(dtype), moved(call.sin, options.head_axis, -2).to(dtype)
    if options.frequencies is not None:
        cos, sin = cos_sin(options.frequencies, _positions(call), options.axes, dtype)
    elif call.inv_freq is not None:
        exact = arithmetic_dtype(call.inv_freq.dtype)
        positions = _per_pair(_positions(call), options.axes).to(exact)
        angles = positions / torch.full_like(positions, options.position_divisor) * call.inv_freq.to(exact)
        cos, sin = angles.cos(), angles.sin()
    else:
        cos, sin = (call.cos, call.sin) if call.positions is None else _look_up(call)
    return cast(cos, dtype).unsqueeze(-2), cast(sin, dtype).unsqueeze(-2)
