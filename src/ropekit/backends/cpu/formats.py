"""Between each dtype's bits and the floats that kernels compute in. Every cast rounds as PyTorch's does."""

from __future__ import annotations

import functools
import math
from dataclasses import astuple

import torch

from ...call.operands import FP8
from ..formats import FORMATS
from .ir import Value

_BFLOAT16_NAN = 0xFFFF  # what PyTorch's vectorised cast makes of every NaN
_HIGH_HALF = 0xFFFF0000


def storage_kind(dtype: torch.dtype) -> str:
    return f"i{8 * dtype.itemsize}"


def float_kind(dtype: torch.dtype) -> str:
    return "double" if dtype == torch.float64 else "float"


def decode(bits: Value, dtype: torch.dtype) -> Value:
    """The exact value: a float, a double, or for integers an i64."""
    if dtype == torch.bfloat16:
        return (bits.cast("zext", "i32") << 16).view("float")
    if dtype == torch.float16:
        return bits.view("half").to("float")
    if dtype in FP8:
        return _from_fp8(bits.cast("zext", "i32"), dtype)
    return bits.view(float_kind(dtype)) if dtype.is_floating_point else bits.cast("sext", "i64")


def encode(x: Value, dtype: torch.dtype) -> Value:
    x = x.to(float_kind(dtype))
    if dtype == torch.bfloat16:
        return (_round_high_half(x) >> 16).cast("trunc", "i16")
    if dtype in FP8:
        return _saturate_to_fp8(x, dtype)
    return (x.to("half") if dtype == torch.float16 else x).bits()


def rounded(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (_round_high_half(x.to("float")) & _HIGH_HALF).view("float")
    return decode(encode(x, dtype), dtype)


def evens_then_odds(x: Value) -> Value:
    return x.pick([*range(0, x.lanes, 2), *range(1, x.lanes, 2)])


def decode_split(bits: Value, dtype: torch.dtype) -> Value:
    """As `decode`, with the even elements first. bfloat16 comes apart that way with a shift and a mask."""
    if dtype != torch.bfloat16:
        return evens_then_odds(decode(bits, dtype))
    words = bits.view("i32")
    return (words << 16).join(words & _HIGH_HALF).view("float")


def encode_split(x: Value, dtype: torch.dtype) -> Value:
    """The way back, for results of arithmetic: their NaNs are quiet, and so show in the high half."""
    if dtype != torch.bfloat16:
        return encode(x.pick([lane // 2 + lane % 2 * (x.lanes // 2) for lane in range(x.lanes)]), dtype)
    # Rounding the halves of both vectors together takes fewer instructions than `_round_high_half` on each.
    even, odd = x.to("float").bits().halves()
    high, low = _blend(even >> 16, odd), _blend(even, odd << 16)
    round_up = low.call("usub.sat", (high & 1) ^ 1) >> 15  # An even result needs more than half.
    return (high + round_up).replace((high & 0x7FFF).test(">", 0x7F80), _BFLOAT16_NAN)


def guess_split(results: list[Value]) -> tuple[list[Value], Value]:
    """bfloat16's `encode_split` in half the instructions, and whether it may be wrong: at a tie, or for a NaN."""
    raised = [(x.bits() + 0x8000).halves() for x in results]
    # Both leave a zero in the low half of a word.
    words = [half for halves in raised for half in halves]
    words += [even.test("ordered", odd).cast("sext", "i32") for even, odd in map(Value.halves, results)]
    lowest = functools.reduce(lambda a, b: a.call("umin", b), [word.view("i16") for word in words])
    is_zero = lowest.test("==", 0).cast("sext", "i16").view("i8").test("<", 0)  # x86 gathers a bit from each byte
    return [_blend(even >> 16, odd) for even, odd in raised], is_zero.any(range(0, is_zero.lanes, 4))


def _blend(a: Value, b: Value) -> Value:
    """The low half of each of a's words, and the high half of b's."""
    a, b = a.view("i16"), b.view("i16")
    return a.pick([lane + lane % 2 * a.lanes for lane in range(a.lanes)], b)


def _round_high_half(x: Value) -> Value:
    """Bits whose high half is the nearest bfloat16, ties to even."""
    bits = x.bits()
    return (bits + ((bits >> 16) & 1) + 0x7FFF).replace(x.test("!=", x), _BFLOAT16_NAN << 16)


def _saturate_to_fp8(x: Value, dtype: torch.dtype) -> Value:
    mantissa, bias, largest, unsigned_zero = astuple(FORMATS[dtype])
    size, dropped = x.call("fabs").at_most(largest), 23 - mantissa

    bits = size.bits() - ((127 - bias) << 23)
    code = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
    # Adding a float whose last bit is worth the smallest subnormal does the rounding.
    anchor = size.like(2.0 ** (1 - bias + dropped))
    code = code.replace(size.test("<", 2.0 ** (1 - bias)), (size + anchor).bits() - anchor.bits())
    sign, is_nan = (x.bits() >> 24) & 0x80, x.test("!=", x)
    if unsigned_zero:
        return (code | sign).replace(code.test("<", 1), 0).replace(is_nan, 0x80).cast("trunc", "i8")
    return (code.replace(is_nan, 0x7F) | sign).cast("trunc", "i8")


def _from_fp8(byte: Value, dtype: torch.dtype) -> Value:
    mantissa, bias, largest, unsigned_zero = astuple(FORMATS[dtype])
    code = byte & 0x7F
    size = ((code + ((127 - bias) << mantissa)) << (23 - mantissa)).view("float")
    size = size.replace(code.test("<", 1 << mantissa), code.to("float") * 2.0 ** (1 - bias - mantissa))
    if unsigned_zero:
        size = size.replace(byte.test("==", 0x80), math.nan)
    else:
        size = size.replace(size.test(">", largest), math.nan)
    if dtype == torch.float8_e5m2:
        size = size.replace(code.test("==", 0x7C), math.inf)
    return (size.bits() | ((byte & 0x80) << 24)).view("float")
