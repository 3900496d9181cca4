"""What the kernels are told: compile-time specs, and the shape of their run-time arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class HeadsSpec:
    """One of q, k and v. A block takes `rows` rows, drawn from a group of consecutive tokens.

    A row is `repeat` heads of one token, `step` heads apart. They share its cos and sin.
    """

    repeat: int
    step: int
    dim: int
    rows: int
    blocks: int  # for each group of tokens
    start: int  # of the rotated values
    pairs: int  # 0 for v
    moves_rest: bool  # whether the values that do not rotate are read at all
    inplace: bool
    fp8_mantissa: int  # bits, of an FP8 cache; else 0
    paged: bool  # whether the cache's slots are unevenly spaced
    fence: bool  # whether one thread may write what another has yet to read


@dataclass(frozen=True)
class Spec:
    q: HeadsSpec
    k: HeadsSpec | None
    v: HeadsSpec | None
    group: int  # tokens
    blocks: int  # for each group
    by_head: bool  # whether rows step through tokens before heads
    positions_first: bool
    small_index: bool  # whether a token's number fits 32 bits
    vector: int  # elements in a thread's access
    pair_vector: int  # the same, for accesses that take one element of each pair

    across: bool  # whether q holds each pair's first member and k its second
    reads_adjacent: bool  # whether a pair's members are neighbours in the input
    writes_adjacent: bool
    table_per_element: bool
    table_adjacent: bool
    n_axes: int
    negate_sin: bool
    transpose: bool
    stepwise: bool
    double: bool  # float64 arithmetic
    factor: float
    position_divisor: float
    eps: float | None
    weight_offset: float

    nvidia: bool
    pdl: bool
    native_fp8: bool
    interpreted: bool


class Operand(NamedTuple):
    """A `View` at run time."""

    pointer: Any
    token_strides: Any
    strides: Any


class Heads(NamedTuple):
    """The operands of one of q, k and v; None where there is none."""

    x: Any
    out: Any
    weight: Any
    cache: Any
    scale: Any
    grad: Any
    sums: Any


class Angles(NamedTuple):
    cos: Any
    sin: Any
    rows: Any  # of cos and sin
    positions: Any
    offsets: Any
    inv_freq: Any  # radians a position
    turns: Any  # turns a position in 64-bit fixed point: each pair's low word, then each pair's high word
    axes: Any


class Tokens(NamedTuple):
    total: Any
    inner_sizes: Any  # of every token axis but the first
    slots: Any
    capacity: Any  # of the caches
    page_size: Any
    chunks: Any  # of the weights' gradients; without those, enough for one group of tokens each
