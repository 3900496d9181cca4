"""The projection kernel: q, k and v are computed from the hidden states, and then take the rotation kernel's steps.

A block needs a whole head, but a model has fewer heads than a GPU has cores. So on Hopper a cluster of blocks shares a
head: each multiplies a part of the hidden size, and the first adds up their sums, in order, and goes on alone.
"""

import triton
import triton.language as tl

from .access import at_token, padded, rows_of
from .angles import coefficients, load_constants, load_positions
from .casts import narrow, widen
from .cluster import enter_cluster, gather_sums, leave_cluster
from .ordering import let_next_start, prefetch_rows, wait_for_inputs
from .spec import Angles, SideArguments, Tokens
from .steps import finish, load_parameters


@triton.jit
def project_kernel(
    q: SideArguments, k: SideArguments, v: SideArguments, angles: Angles, tokens: Tokens, S: tl.constexpr
) -> None:
    Q: tl.constexpr = S.first
    K: tl.constexpr = S.second
    V: tl.constexpr = S.third
    M: tl.constexpr = S.matmul
    program, share = tl.program_id(0).to(tl.uint32) // M.shares, tl.program_id(0) % M.shares
    groups = tl.num_programs(0).to(tl.uint32) // S.blocks
    group, head = program % groups, program // groups
    enter_cluster(M)
    if head < Q.heads:
        _project(q, angles, tokens, group, head, share, Q, S)
    elif head < Q.heads + K.heads:
        _project(k, angles, tokens, group, head - Q.heads, share, K, S)
    else:
        _project(v, angles, tokens, group, head - (Q.heads + K.heads), share, V, S)
    leave_cluster(M)


@triton.jit
def _project(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    share: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = tokens.hidden.pointer.dtype.element_ty
    M: tl.constexpr = S.matmul
    index, head, live = rows_of(group, block, tokens, H, S)
    places, exists = _places(H, S)
    matrix, begin = side.matrix, share * M.share_size
    rows = [matrix.pointer + block.to(tl.int64) * matrix.strides[0] + place * matrix.strides[1] for place in places]
    prefetch_rows(rows, exists, begin, M)
    constants: tl.tuple = ()
    if H.pairs > 0:
        constants = load_constants(angles, index, live, S)
    wait_for_inputs((), tokens, S)

    slot = head if side.cache is None else tl.load(at_token(tokens.slots, index), live, other=-1).to(tl.int64)
    parameters = load_parameters(side, head, H, S)
    angle: tl.tuple = ((),)
    if H.pairs > 0:
        angle = coefficients(
            angles, constants, load_positions(angles, index, live, S), index, head, (live,), DTYPE, H, S
        )
    biases: tl.tuple = ()
    if side.matrix_bias is not None:
        bias_row = side.matrix_bias.pointer + block.to(tl.int64) * side.matrix_bias.strides[0]
        for span in tl.static_range(len(places)):
            biases = biases + (tl.load(bias_row + places[span] * side.matrix_bias.strides[1], exists[span], other=0),)

    sums = _multiply(at_token(tokens.hidden, index), live, rows, exists, begin, S)
    let_next_start("loaded", S)
    sums = gather_sums(sums, share, live, M)
    if share == 0:
        parts: tl.tuple = ()
        for span in tl.static_range(len(sums)):
            values = narrow(sums[span] + widen(biases[span], S) if len(biases) > 0 else sums[span], DTYPE, S)
            if span == 0 and H.pairs > 0:
                first, second = tl.split(tl.reshape(values, (H.rows, padded(H.pairs), 2)))
                parts = (first, second)
            else:
                parts = parts + (values,)
        finish(side, (parts,), angle, parameters, index, head, (live,), slot, tokens, DTYPE, H, S)


@triton.jit
def _places(H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """For each span of a head, where its values lie in the head, as [1, a power of two], and which exist.

    The first span has each pair's members side by side, where a matmul leaves them in one thread.
    """
    END: tl.constexpr = H.start + 2 * H.pairs
    places: tl.tuple = ()
    exists: tl.tuple = ()
    if H.pairs > 0:
        column = tl.arange(0, 2 * padded(H.pairs))[None, :]
        places = (H.start + (column if S.reads_adjacent else column // 2 + column % 2 * H.pairs),)
        exists = (column < 2 * H.pairs,)
    if H.start > 0:
        before = tl.arange(0, padded(H.start))[None, :]
        places, exists = places + (before,), exists + (before < H.start,)
    if H.dim > END:
        after = END + tl.arange(0, padded(H.dim - END))[None, :]
        places, exists = places + (after,), exists + (after < H.dim,)
    return places, exists


@triton.jit
def _multiply(
    hidden: tl.tensor, live: tl.tensor, rows: tl.tuple, exists: tl.tuple, begin: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """For each span, this block's share of the product, [tokens, values]."""
    M: tl.constexpr = S.matmul
    RAGGED: tl.constexpr = M.shares * M.share_size > M.hidden
    sums = [tl.zeros((hidden.shape[0], shaped.shape[1]), tl.float32) for shaped in rows]
    for step in range(M.share_size // M.depth):
        at = begin + step * M.depth + tl.arange(0, M.depth)
        x = tl.load(hidden + at[None, :], live & (at[None, :] < M.hidden) if RAGGED else live, other=0)
        added: tl.tuple = ()
        for span in tl.static_range(len(rows)):
            w = tl.load(
                rows[span] + at[:, None], exists[span] & (at[:, None] < M.hidden) if RAGGED else exists[span], other=0
            )
            # The interpreter cannot multiply bfloat16.
            added = added + (
                tl.dot(widen(x, S), widen(w, S), sums[span]) if S.interpreted else tl.dot(x, w, sums[span]),
            )
        sums = added
    return sums
