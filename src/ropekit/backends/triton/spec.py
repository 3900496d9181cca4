"""What the kernels are told: compile-time specs, and the shape of their run-time arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..formats import Format


@dataclass(frozen=True)
class SideSpec:
    """One of q, k and v. A block takes `rows` rows, drawn from a group of consecutive tokens.

    A row is `repeat` heads of one token, `step` heads apart, and it takes one in each pass.
    """

    heads: int
    repeat: int
    step: int
    dim: int
    rows: int
    blocks: int  # for each group of tokens
    start: int  # of the rotated values
    pairs: int  # 0 for v
    moves_rest: bool  # whether the values that do not rotate are read at all
    # Triton 3.6 tells calls of a device function apart by their tensors and constants, and overlooks empty tuples.
    has_weight: bool
    has_bias: bool
    in_place: bool
    out_fp8: Format | None
    cache_fp8: Format | None
    paged: bool  # whether the cache's slots are unevenly spaced
    fence: bool  # whether one thread may write what another has yet to read

    has_norm: bool
    eps: float
    weight_offset: float
    subtract_mean: bool
    across_heads: bool
    after_rotation: bool
    sums_in_place: bool  # whether a head's sum keeps the head's shape, which costs more where heads have several parts


@dataclass(frozen=True)
class MatmulSpec:
    hidden: int
    block_k: int  # how much of it a step takes
    split_k: int  # the blocks of a cluster
    split_size: int  # of the hidden size: whole steps
    fp8: Format | None  # of the hidden states and the matrices
    scale_group: int  # how much of the hidden size shares a scale; 0 for all
    values: int  # room for a head's
    sum_bytes: int  # of shared memory, for a block's sums


@dataclass(frozen=True)
class Spec:
    first: SideSpec  # These are the sides that the call has, in order.
    second: SideSpec | None
    third: SideSpec | None
    matmul: MatmulSpec | None
    pairs: int
    group: int  # tokens
    blocks: int  # for each group
    by_head: bool  # whether rows step through tokens before heads
    positions_first: bool
    keeps_table: bool
    stages: int
    small_index: bool  # whether a token's number fits 32 bits
    vector: int  # elements in a thread's access
    pair_vector: int  # the same, for accesses that take one element of each pair

    two_tensors: bool  # whether q holds each pair's first member and k its second
    reads_adjacent: bool  # whether a pair's members are neighbours in the input
    writes_adjacent: bool
    shift: bool
    reads_cache: bool
    dither: Format | None  # of a shift's results, unless they round to nearest
    table_per_element: bool
    table_adjacent: bool
    cos_phase: int | None  # for a table that is every other value of aligned rows, as a complex one is: which
    sin_phase: int | None
    angles_by_head: bool
    n_axes: int
    inverse: bool
    transpose: bool
    stepwise: bool
    double: bool  # float64 arithmetic
    factor: float
    position_divisor: float

    nvidia: bool
    pdl: bool
    native_fp8: bool
    pairs_floats: bool  # whether the target has instructions on two float32 values at once
    interpreted: bool


# No type checker can follow these: the host and a kernel see different types, and the spec says which are None.
Number = Any  # or address: a `Parameter` on the host, a Triton value in a kernel, or an int that is compiled in
Operand = Any  # a `Strided`


class Strided(NamedTuple):
    """A `View` at run time."""

    pointer: Number
    token_strides: tuple[Number, ...]
    strides: tuple[Number, ...]


class SideArguments(NamedTuple):
    """A `Side`'s parts; None where there is none, and for `out` in place."""

    x: Operand
    out: Operand
    weight: Operand
    bias: Operand
    cache: Operand
    out_scale: Operand
    scale: Operand
    grad: Operand
    sums: Operand
    bias_sums: Operand
    matrix: Operand
    matrix_bias: Operand
    matrix_scale: Operand


class Angles(NamedTuple):
    cos: Operand
    sin: Operand
    rows: Number  # of cos and sin
    positions: Operand
    offsets: Operand
    inv_freq: Operand  # radians a position
    turns: Number  # full circles a position, in 64-bit fixed point: all low words, then all high words
    axes: Number


class Tokens(NamedTuple):
    total: Number
    inner_sizes: tuple[Number, ...]  # of every token axis but the first
    slots: Operand
    capacity: Number  # of the caches
    page_size: Number
    chunks: Number  # of the weights' gradients; without those, enough for one group of tokens each
    hidden: Operand
    hidden_scale: Operand
