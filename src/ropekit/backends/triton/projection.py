"""The projection kernel: q, k and v are computed from the hidden states, and then take the rotation kernel's steps.

A block needs a whole head, but a model has fewer heads than a GPU has cores. So for few tokens a cluster of blocks
shares a head: each multiplies a part of the hidden size for all the tokens, and then finishes some of the tokens.
"""

import triton
import triton.language as tl

from .access import at_token, columns, load_heads, locate, padded, rows_of
from .angles import coefficients, load_constants, load_positions
from .casts import from_fp8, narrow, widen
from .cluster import enter_cluster, leave_cluster, publish_sums, totals
from .ordering import wait_for_inputs
from .spec import Angles, SideArguments, Tokens
from .steps import add, finish, load_parameters


@triton.jit
def project_kernel(
    q: SideArguments, k: SideArguments, v: SideArguments, angles: Angles, tokens: Tokens, S: tl.constexpr
) -> None:
    Q: tl.constexpr = S.first
    K: tl.constexpr = S.second
    V: tl.constexpr = S.third
    M: tl.constexpr = S.matmul
    program = tl.program_id(0).to(tl.uint32)
    group, block = program // S.blocks, program % S.blocks
    enter_cluster(M)
    if block < Q.blocks:
        _project(q, angles, tokens, group, block, Q, S)
    elif block < Q.blocks + K.blocks:
        _project(k, angles, tokens, group, block - Q.blocks, K, S)
    else:
        _project(v, angles, tokens, group, block - (Q.blocks + K.blocks), V, S)
    leave_cluster(M)


@triton.jit
def _project(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = side.x.pointer.dtype.element_ty
    M: tl.constexpr = S.matmul
    index, head, live = rows_of(group, block, tokens, H, S)
    wait_for_inputs(S)
    if M.split_k > 1:
        # With few tokens, these arrive while the matmul runs. With many, they would crowd its registers.
        angle, parameters, biases, slot = _load_operands(side, angles, tokens, index, head, live, H, S)
        value = tl.arange(0, padded(H.dim))[None, :]
        sums, alive = _multiply(side, tokens, group, block, (value,), (value < H.dim,), S)
        published = publish_sums(sums[0], alive, M)
        parts = totals(published, (block % M.split_k).to(tl.int32) * H.rows, live, H, S)
    else:
        places, exists = _places(H, S)
        parts, _ = _multiply(side, tokens, group, block, places, exists, S)
        angle, parameters, biases, slot = _load_operands(side, angles, tokens, index, head, live, H, S)
        if H.pairs > 0:
            parts = _with_pairs_split(parts, H)
    if len(biases) > 0:
        parts = add(parts, [widen(bias, S) for bias in biases])
    parts = _as_if_loaded([narrow(part, DTYPE, S) for part in parts], side, head, tokens, H, S)
    finish(side, (parts,), angle, parameters, index, head, (live,), slot, tokens, DTYPE, H, S)


@triton.jit
def _load_operands(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    index: tl.tuple,
    head: tl.tensor,
    live: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    DTYPE: tl.constexpr = side.x.pointer.dtype.element_ty
    slot = head if side.cache is None else tl.load(at_token(tokens.slots, index), live, other=-1).to(tl.int64)
    parameters = load_parameters(side, head, H, S)
    biases: tl.tuple = ()
    if side.matrix_bias is not None:
        row = side.matrix_bias.pointer + head * side.matrix_bias.strides[0]
        biases = load_heads(row, side.matrix_bias.strides[1], live, S.reads_adjacent, H, S)
    angle: tl.tuple = ((),)
    if H.pairs > 0:
        constants, positions = load_constants(angles, index, live, S), load_positions(angles, index, live, S)
        angle = coefficients(angles, constants, positions, index, head, (live,), DTYPE, H, S)
    return angle, parameters, biases, slot


@triton.jit
def _as_if_loaded(
    parts: tl.tuple, side: SideArguments, head: tl.tensor, tokens: Tokens, H: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The same values, through a load that never runs. Triton then keeps them in the threads that will store them."""
    row = tl.multiple_of(side.x.pointer + head * side.matrix.strides[0], [16, 16])
    never = head > tokens.total + H.heads
    loaded: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        column, _ = columns(parts[part].shape[1], S.pair_vector if part < 2 and H.pairs > 0 else S.vector)
        loaded = loaded + (tl.load(row + column, never, other=parts[part]),)
    return loaded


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
def _with_pairs_split(spans: tl.tuple, H: tl.constexpr) -> tl.tuple:
    first, second = tl.split(tl.reshape(spans[0], (H.rows, padded(H.pairs), 2)))
    parts: tl.tuple = (first, second)
    for span in tl.static_range(1, len(spans)):
        parts = parts + (spans[span],)
    return parts


@triton.jit
def _multiply(
    side: SideArguments,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    places: tl.tuple,
    exists: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """For each span, this block's share of the product, [tokens, values]; and which of the tokens exist."""
    M: tl.constexpr = S.matmul
    RAGGED: tl.constexpr = M.split_k * M.split_size > M.hidden
    STEPS: tl.constexpr = M.split_size // M.block_k
    TOKENS: tl.constexpr = S.group
    SWAPPED: tl.constexpr = TOKENS < 64  # Hopper's faster instruction needs 64 rows, and the weights have them.
    index, live = locate(group.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tokens, S)
    hidden, matrix = at_token(tokens.hidden, index), side.matrix
    head, begin = (block // M.split_k).to(tl.int64), (block % M.split_k).to(tl.int32) * M.split_size
    rows = [matrix.pointer + head * matrix.strides[0] + place * matrix.strides[1] for place in places]
    sums = [tl.zeros((row.shape[1], TOKENS) if SWAPPED else (TOKENS, row.shape[1]), tl.float32) for row in rows]
    scales = _load_scales(side, tokens, index, live, head, places, exists, _step_start(0, begin, head, M), SWAPPED, M)
    # The compiler would unroll a known count. In a model the code comes from memory, and more of it is slower.
    for step in range(STEPS + (tokens.total < 0).to(tl.int32)):
        at = _step_start(step, begin, head, M) + tl.arange(0, M.block_k)
        x = _load_factor(hidden + at[None, :], live & (at[None, :] < M.hidden) if RAGGED else live, S)
        if M.scale_group > 0:
            following = _step_start(step + 1, begin, head, M)
            own, scales = scales, _load_scales(side, tokens, index, live, head, places, exists, following, SWAPPED, M)
        added: tl.tuple = ()
        for span in tl.static_range(len(rows)):
            inside = exists[span] & (at[:, None] < M.hidden) if RAGGED else exists[span]
            w = _load_factor(rows[span] + at[:, None], inside, S)
            a, b = (w.T, x.T) if SWAPPED else (x, w)
            if M.scale_group > 0:
                added = added + (tl.fma(tl.dot(a, b), own[span][0] * own[span][1], sums[span]),)
            else:
                added = added + (tl.dot(a, b, sums[span]),)
        sums = added
    results: tl.tuple = ()
    for span in tl.static_range(len(rows)):
        total = sums[span]
        if M.fp8 is not None and M.scale_group == 0:
            total *= scales[span][0] * scales[span][1]
        results = results + (total.T if SWAPPED else total,)
    return results, live


@triton.jit
def _step_start(step: tl.tensor, begin: tl.tensor, head: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """Within the hidden size. Heads start at different steps, which spreads their reads over the memory's channels."""
    return begin + (step + head.to(tl.int32)) % (M.split_size // M.block_k) * M.block_k


@triton.jit
def _load_factor(pointer: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """In a dtype that the target can multiply."""
    M: tl.constexpr = S.matmul
    if M.fp8 is not None and S.native_fp8:
        pointer = pointer.to(tl.pointer_type(tl.float8e4nv))
    x = tl.load(pointer, exists, other=0.0)
    if x.dtype == tl.uint8:
        x = from_fp8(x, M.fp8, S).to(tl.float16)
    return widen(x, S) if S.interpreted else x  # The interpreter cannot multiply bfloat16.


@triton.jit
def _load_scales(
    side: SideArguments,
    tokens: Tokens,
    index: tl.tuple,
    live: tl.tensor,
    head: tl.tensor,
    places: tl.tuple,
    exists: tl.tuple,
    at: tl.tensor,
    SWAPPED: tl.constexpr,
    M: tl.constexpr,
) -> tl.tuple:
    """For each span, the FP8 scales of its tokens and of its rows, at this place of the hidden size."""
    scales: tl.tuple = ()
    if M.fp8 is not None:
        by_token, by_row = tokens.hidden_scale, side.matrix_scale
        group = tl.minimum(at, M.hidden - 1) // M.scale_group if M.scale_group > 0 else 0
        of_tokens = tl.load(at_token(by_token, index) + group * by_token.strides[1], live, other=0)
        for span in tl.static_range(len(places)):
            where = head * by_row.strides[0] + places[span] * by_row.strides[1] + group * by_row.strides[2]
            of_rows = tl.load(by_row.pointer + where, exists[span], other=0)
            scales = scales + ((of_tokens.T, of_rows.T) if SWAPPED else (of_tokens, of_rows),)
    return scales
