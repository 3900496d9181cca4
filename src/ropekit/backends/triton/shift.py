"""Device functions: `shift`'s rounding, as `reference/shift.py` defines it."""

import triton
import triton.language as tl

from .. import formats
from .access import columns
from .casts import widen

COLUMN_STEP, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (formats.COLUMN_STEP, formats.FIRST_MIX, formats.SECOND_MIX))


@triton.jit
def dithered(new: tl.tuple, old: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Both are the pairs' first members, and their second. The results are float32 values that k's dtype holds."""
    bits = [widen(part, S).to(tl.uint32, bitcast=True) >> 13 for part in old]
    seed = tl.sum(bits[0] * bits[0] + bits[1] * bits[1], 1, keep_dims=True)
    first = columns(S.pairs, S.pair_vector)[0].to(tl.uint32) * (2 if S.reads_adjacent else 1)
    second = first + (1 if S.reads_adjacent else S.pairs)
    return _cut(new[0], seed + first * COLUMN_STEP, S), _cut(new[1], seed + second * COLUMN_STEP, S)


@triton.jit
def _cut(x: tl.tensor, mixed: tl.tensor, S: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = S.dither
    TINY: tl.constexpr = 1.0 / (1 << (FORMAT.bias - 1))
    mixed = (mixed ^ mixed >> 16) * FIRST_MIX
    noise = ((mixed ^ mixed >> 15) * SECOND_MIX >> 16).to(tl.int32)
    noise -= noise * (2**16 - noise) >> (17 + FORMAT.mantissa)
    anchor = tl.where(tl.abs(x) < TINY, tl.where(x < 0, -TINY, TINY), 0.0)
    bits = ((x + anchor).to(tl.int32, bitcast=True) + (noise << 7 >> FORMAT.mantissa)) & -(1 << (23 - FORMAT.mantissa))
    return tl.where(x == x, bits.to(tl.float32, bitcast=True) - anchor, x)
