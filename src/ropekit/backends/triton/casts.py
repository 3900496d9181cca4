"""Device functions: conversions and arithmetic that round to nearest even on every target."""

import triton
import triton.language as tl


@triton.jit
def constant(VALUE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """A number in the arithmetic's dtype. A bare literal would be rounded to float32."""
    return tl.full((1, 1), VALUE, tl.float64 if S.double else tl.float32)


@triton.jit
def widen(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """To the arithmetic's dtype."""
    if S.interpreted and x.dtype == tl.bfloat16:  # The interpreter's own bfloat16 casts are inexact.
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float64 if S.double else tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """To a stored dtype. A value that has it already keeps its bits."""
    if x.dtype != DTYPE:
        x = widen(x, S)
        if tl.float64 != DTYPE:
            x = x.to(tl.float32)
        if S.interpreted and tl.bfloat16 == DTYPE:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        x = x.to(DTYPE)
    return x


@triton.jit
def product(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rounded before it is added. CUDA 12.9's assembler fuses paired float32 instructions even if told not to."""
    if S.pairs_floats and not S.double:
        a, b = tl.broadcast(a, b)
        result = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        result = a * b
    return result


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is for float64 only."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float64:
        quotient = a / b
    else:
        quotient = tl.div_rn(a, b)
    return quotient


@triton.jit
def divide_for_fp8(x: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """x / scale in float32, correctly rounded wherever FP8 neither saturates nor flushes to zero."""
    if S.nvidia and not S.double:
        # One division a row and a correction a value: a division a value would double a small call's time.
        boost = tl.where(tl.abs(scale) < 2.0**-60, 2.0**64, tl.where(tl.abs(scale) > 2.0**60, 2.0**-64, 1.0))
        x, scale = x * boost, scale * boost
        inverse = tl.broadcast_to(divide(constant(1.0, S), scale), x.shape)
        rough = x * inverse
        exact = tl.fma(tl.fma(rough, tl.broadcast_to(-scale, x.shape), x), inverse, rough)
        quotient = tl.where((tl.abs(rough) > 2.0**-20) & (tl.abs(rough) < 2.0**20), exact, rough)
    else:
        quotient = divide(x, scale).to(tl.float32)
    return quotient


@triton.jit
def to_fp8(x: tl.tensor, FORMAT: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The bytes of float32 values as FP8, saturated."""
    if S.native_fp8 and not FORMAT.fnuz:
        byte = x.to(tl.float8e4nv if FORMAT.mantissa == 3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT.mantissa
        size = tl.minimum(tl.abs(x), FORMAT.largest)
        bits = size.to(tl.int32, bitcast=True)
        rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
        # Adding this power of two leaves a subnormal's rounded mantissa in the lowest bits.
        subnormal = (size + 1.0 * (1 << (24 - FORMAT.bias - FORMAT.mantissa))).to(tl.int32, bitcast=True) & 0x7F
        is_subnormal = size < 1.0 / (1 << (FORMAT.bias - 1))
        code = tl.where(is_subnormal, subnormal, rounded - ((127 - FORMAT.bias) << FORMAT.mantissa))
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if FORMAT.fnuz:
            byte = tl.where(x == x, tl.where(code == 0, 0, code | sign), 0x80).to(tl.uint8)
        else:
            byte = (tl.where(x == x, code, 0x7F) | sign).to(tl.uint8)
    return byte


@triton.jit
def from_fp8(byte: tl.tensor, FORMAT: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The float32 values of FP8 bytes."""
    if S.native_fp8 and not FORMAT.fnuz:
        x = byte.to(tl.float8e4nv if FORMAT.mantissa == 3 else tl.float8e5, bitcast=True).to(tl.float32)
    else:
        code = byte.to(tl.int32) & 0x7F
        normal = ((code + ((127 - FORMAT.bias) << FORMAT.mantissa)) << (23 - FORMAT.mantissa)).to(
            tl.float32, bitcast=True
        )
        subnormal = code.to(tl.float32) * (1.0 / (1 << (FORMAT.bias - 1 + FORMAT.mantissa)))
        size = tl.where(code < (1 << FORMAT.mantissa), subnormal, normal)
        if FORMAT.fnuz:
            size = tl.where(byte == 0x80, float("nan"), size)
        else:
            is_infinite = code == (0x7C if FORMAT.mantissa == 2 else -1)
            size = tl.where(size > FORMAT.largest, tl.where(is_infinite, float("inf"), float("nan")), size)
        x = (size.to(tl.int32, bitcast=True) | ((byte.to(tl.int32) & 0x80) << 24)).to(tl.float32, bitcast=True)
    return x
