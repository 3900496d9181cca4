"""Device functions: each row's cos and sin, from a table or from its position.

Every row loads or computes its own copy. Sharing one between rows would move it through shared memory, which costs
more than it saves.
"""

import math

import triton
import triton.language as tl

from .access import at_head, at_token, columns, load_pairs, load_span
from .casts import constant, divide, narrow, widen
from .spec import Angles

TAU = tl.constexpr(2 * math.pi)


@triton.jit
def load_constants(angles: Angles, index: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each pair's turns and axis, [rows, pairs]. No kernel writes them, so they may be read before the wait."""
    pair, exists = columns(S.pairs, S.pair_vector)
    pair = tl.broadcast_to(pair, (live.shape[0], pair.shape[1]))
    low, high, axis = pair, pair, pair
    if angles.turns is not None:
        POLICY: tl.constexpr = "evict_last" if S.keeps_table else ""
        low = tl.load(angles.turns + pair, exists, other=0, eviction_policy=POLICY)
        high = tl.load(angles.turns + S.pairs + pair, exists, other=0, eviction_policy=POLICY)
    if angles.axes is not None:
        axis = tl.load(angles.axes + pair, exists, other=0)
    return low, high, axis


@triton.jit
def load_positions(angles: Angles, index: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """[rows, 1] for each axis; none without positions."""
    AXES: tl.constexpr = S.n_axes
    positions: tl.tuple = ()
    for axis in tl.static_range(AXES):
        where = at_token(angles.positions, index) + axis * angles.positions.strides[0]
        position = tl.load(where, live, other=0, eviction_policy="evict_last" if S.keeps_table else "")
        if angles.offsets is not None:
            position = position.to(tl.int64) + tl.load(at_token(angles.offsets, index), live, other=0)
        positions = positions + (position,)
    return positions


@triton.jit
def coefficients(
    angles: Angles,
    constants: tl.tuple,
    positions: tl.tuple,
    index: tl.tuple,
    head: tl.tensor,
    lives: tl.tuple,
    DTYPE: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """For each pass: cos for the first and second member of each pair, then sin for them."""
    if angles.cos is None:
        cos, sin = _computed(angles, constants, positions, lives[0], S)
        if S.factor != 1:
            cos, sin = cos * constant(S.factor, S), sin * constant(S.factor, S)
        if S.stepwise:
            cos, sin = widen(narrow(cos, DTYPE, S), S), widen(narrow(sin, DTYPE, S), S)
        angle: tl.tuple = (cos, cos, sin, sin)
    elif angles.positions is not None:
        angle = _looked_up(angles, constants[2], positions, lives[0], S)
    elif not S.angles_by_head:
        angle = _table_rows(angles, at_token(angles.cos, index), at_token(angles.sin, index), lives[0], S)
    passes: tl.tuple = ()
    for nth in tl.static_range(len(lives)):
        if S.angles_by_head:
            own = head + nth * H.step
            angle = _table_rows(angles, at_head(angles.cos, index, own), at_head(angles.sin, index, own), lives[nth], S)
        passes = passes + (angle,)
    return passes


@triton.jit
def _table_rows(angles: Angles, cos: tl.tensor, sin: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """From the addresses of a row of each table. Zeros for rows that are not live."""
    cosines = _table_row(cos, angles.cos.strides[1], live, S.cos_phase, S)
    return cosines + _table_row(sin, angles.sin.strides[1], live, S.sin_phase, S)


@triton.jit
def _table_row(row: tl.tensor, stride: tl.tensor, live: tl.tensor, PHASE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    if PHASE is not None:
        # Whole aligned vectors are loaded, and every other value is dropped.
        first = load_pairs(tl.multiple_of(row - PHASE, [16, 16]), 1, live, 0, True, S)[PHASE]
        second = first
    elif not S.table_per_element:
        first = load_span(row, stride, live, 0, S.pairs, S.pair_vector, S.keeps_table)
        second = first
    else:
        first, second = load_pairs(row, stride, live, 0, S.table_adjacent, S)
    return widen(first, S), widen(second, S)


@triton.jit
def _looked_up(angles: Angles, pair_axis: tl.tensor, positions: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    inside = live
    for axis in tl.static_range(len(positions)):
        row = positions[axis].to(tl.int64)
        inside &= row.to(tl.uint64) < angles.rows.to(tl.uint64)
        cos, sin = angles.cos.pointer + row * angles.cos.strides[0], angles.sin.pointer + row * angles.sin.strides[0]
        c1, c2, s1, s2 = _table_rows(angles, cos, sin, inside, S)
        if axis == 0:
            cos1, cos2, sin1, sin2 = c1, c2, s1, s2
        else:
            follows = pair_axis == axis
            cos1, cos2 = tl.where(follows, c1, cos1), tl.where(follows, c2, cos2)
            sin1, sin2 = tl.where(follows, s1, sin1), tl.where(follows, s2, sin2)
    fine = inside == live
    return tl.where(fine, cos1, float("nan")), tl.where(fine, cos2, float("nan")), sin1, sin2


@triton.jit
def _computed(angles: Angles, constants: tl.tuple, positions: tl.tuple, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    low, high, pair_axis = constants
    position = positions[0]
    for axis in tl.static_range(1, len(positions)):
        position = tl.where(pair_axis == axis, positions[axis], position)

    if angles.turns is not None:
        # Whole turns overflow away, so the product's top word is the angle in [-pi, pi), exactly.
        turns = (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)
        angle = ((position.to(tl.int64) * turns) >> 32).to(tl.int32).to(tl.float32) * (TAU / 2**32)
    else:
        row = tl.broadcast_to(angles.inv_freq.pointer, (live.shape[0], 1))
        inv_freq = load_span(row, angles.inv_freq.strides[0], live, 0, S.pairs, S.pair_vector)
        if inv_freq.dtype != tl.float64:
            inv_freq = widen(inv_freq, S).to(tl.float32)
        position = position.to(inv_freq.dtype)
        if S.position_divisor != 1:
            position = divide(position, tl.full((1, 1), S.position_divisor, inv_freq.dtype))
        angle = (position * inv_freq).to(tl.float64)
        if not S.double:
            cycles = angle * tl.full((1, 1), 1 / TAU, tl.float64)
            angle = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * TAU

    if S.nvidia and not S.double:  # within 4e-7 on [-pi, pi]
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return cos, sin
