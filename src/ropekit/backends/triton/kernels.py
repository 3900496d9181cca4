"""The forward kernel, which transposed is also plain rotation's backward, and the norm's backward kernel."""

import triton
import triton.language as tl

from .access import at_head, at_token, load_heads, load_span, rows_of, store_heads, store_span
from .angles import coefficients, first_angle_reads, load_constants, load_positions
from .casts import constant, divide_for_fp8, narrow, to_fp8, widen
from .ordering import issue_loads, wait_for_inputs
from .spec import Angles, Heads, Tokens


@triton.jit
def rotate_kernel(q: Heads, k: Heads, v: Heads, angles: Angles, tokens: Tokens, S: tl.constexpr) -> None:
    """Each group of tokens gets some blocks for q, some for k and some for v."""
    Q: tl.constexpr = S.q
    K: tl.constexpr = S.k
    V: tl.constexpr = S.v
    program = tl.program_id(0).to(tl.uint32)
    if S.by_head:
        groups = tl.num_programs(0).to(tl.uint32) // S.blocks
        group, block = program % groups, program // groups
    else:
        group, block = program // S.blocks, program % S.blocks
    if S.across:
        _rotate_across(q, k, angles, tokens, group, block, Q, S)
    elif block < Q.blocks:
        _forward(q, angles, tokens, group, block, Q, S)
    elif S.k is not None:
        if block < Q.blocks + K.blocks:
            _forward(k, angles, tokens, group, block - Q.blocks, K, S)
        elif S.v is not None:
            _forward(v, angles, tokens, group, block - (Q.blocks + K.blocks), V, S)


@triton.jit
def norm_backward_kernel(q: Heads, k: Heads, v: Heads, angles: Angles, tokens: Tokens, S: tl.constexpr) -> None:
    """Each block keeps to the same heads and walks over one chunk of the tokens, so no sum needs an atomic."""
    Q: tl.constexpr = S.q
    K: tl.constexpr = S.k
    program = tl.program_id(0).to(tl.uint32)
    chunk, block = program // S.blocks, program % S.blocks
    if block < Q.blocks:
        _norm_backward(q, angles, tokens, chunk, block, Q, S)
    elif S.k is not None:
        _norm_backward(k, angles, tokens, chunk, block - Q.blocks, K, S)


@triton.jit
def _forward(
    heads: Heads, angles: Angles, tokens: Tokens, group: tl.tensor, block: tl.tensor, H: tl.constexpr, S: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = heads.x.pointer.dtype.element_ty
    REPEAT: tl.constexpr = H.repeat
    index, head, live = rows_of(group, block, tokens, H, S)
    first_reads: tl.tuple = (at_head(heads.x, index, head),)
    if H.pairs > 0:
        constants = load_constants(angles, index, live, S)
        first_reads = first_reads + first_angle_reads(angles, index)
    if heads.cache is not None:
        first_reads = first_reads + (at_token(tokens.slots, index),)
    wait_for_inputs(first_reads, tokens, S)

    if H.pairs > 0 and S.positions_first:
        positions = load_positions(angles, index, live, S)
    inputs: tl.tuple = ()
    for turn in tl.static_range(REPEAT):
        row = at_head(heads.x, index, head + turn * H.step)
        inputs = inputs + (load_heads(row, heads.x.strides[1], live, S.reads_adjacent, H, S),)
    issue_loads(S)
    if H.pairs > 0 and not S.positions_first:
        positions = load_positions(angles, index, live, S)
    if heads.cache is not None:
        slot = tl.load(at_token(tokens.slots, index), live, other=-1).to(tl.int64)
    if heads.weight is not None:
        weights: tl.tuple = ()
        for turn in tl.static_range(REPEAT):
            weights = weights + (_load_weights(heads, head + turn * H.step, H, S),)
    if H.pairs > 0:
        angle = coefficients(angles, constants, positions, index, live, DTYPE, S)
    if H.fence:
        tl.debug_barrier()

    for turn in tl.static_range(REPEAT):
        parts, own = inputs[turn], head + turn * H.step
        if H.pairs > 0:
            if S.eps is not None:
                parts = [widen(part, S) for part in parts]
                scale = _inverse_rms(parts, H, S)
                parts = [part * scale for part in parts]
            if heads.weight is not None:
                parts = _multiply(parts, weights[turn])
            parts = _rotate(parts, angle, DTYPE, S)
        out = heads.x if H.inplace else heads.out
        if out is not None:
            store_heads(at_head(out, index, own), out.strides[1], live, parts, S.writes_adjacent, H, S)
        if heads.cache is not None:
            _store_cache(heads, [narrow(part, DTYPE, S) for part in parts], slot, tokens, own, H, S)


@triton.jit
def _rotate_across(
    q: Heads,
    k: Heads,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    index, head, live = rows_of(group, block, tokens, H, S)
    constants = load_constants(angles, index, live, S)
    wait_for_inputs((), tokens, S)
    parts = [load_span(at_head(x, index, head), x.strides[1], live, 0, H.pairs, S.vector) for x in (q.x, k.x)]
    angle = coefficients(angles, constants, load_positions(angles, index, live, S), index, live, parts[0].dtype, S)
    parts = _rotate(parts, angle, parts[0].dtype, S)
    if H.fence:
        tl.debug_barrier()
    outs = (q.x, k.x) if H.inplace else (q.out, k.out)
    for member in tl.static_range(2):
        out = outs[member]
        y = narrow(parts[member], out.pointer.dtype.element_ty, S)
        store_span(at_head(out, index, head), out.strides[1], live, y, 0, H.pairs, S.vector)


@triton.jit
def _norm_backward(
    heads: Heads, angles: Angles, tokens: Tokens, chunk: tl.tensor, block: tl.tensor, H: tl.constexpr, S: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = heads.x.pointer.dtype.element_ty
    index, head, live = rows_of(chunk, block, tokens, H, S)
    constants = load_constants(angles, index, live, S)
    wait_for_inputs((), tokens, S)
    if heads.weight is not None:
        weights = _load_weights(heads, head, H, S)
        sums = [tl.zeros_like(weight) for weight in weights]

    group = chunk.to(tl.int64)
    while group * S.group < tokens.total:
        index, head, live = rows_of(group, block, tokens, H, S)
        x = load_heads(at_head(heads.x, index, head), heads.x.strides[1], live, S.writes_adjacent, H, S)
        grad = load_heads(at_head(heads.grad, index, head), heads.grad.strides[1], live, S.reads_adjacent, H, S)
        angle = coefficients(angles, constants, load_positions(angles, index, live, S), index, live, DTYPE, S)
        grad_normed = _rotate([widen(part, S) for part in grad], angle, DTYPE, S)
        wide = [widen(part, S) for part in x]
        scale = tl.where(live, _inverse_rms(wide, H, S), 0)
        unit = [part * scale for part in wide]
        if heads.weight is not None:
            sums = _add_products(sums, grad_normed, unit)
            grad_normed = _multiply(grad_normed, weights)
        mean = _row_sum(_multiply(grad_normed, unit)) * constant(-1 / H.dim, S)
        dx = _add_products(grad_normed, unit, (mean, mean, mean, mean))
        dx = [part * scale for part in dx]
        store_heads(at_head(heads.out, index, head), heads.out.strides[1], live, dx, S.writes_adjacent, H, S)
        group += tokens.chunks

    if heads.weight is not None:
        HEADS: tl.constexpr = H.rows // S.group
        totals = [tl.sum(tl.reshape(part, (HEADS, S.group, part.shape[1])), 1) for part in sums]
        own = block.to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
        row = heads.sums.pointer + chunk.to(tl.int64) * heads.sums.strides[0] + own * heads.sums.strides[1]
        store_heads(row, heads.sums.strides[2], own < H.step, totals, S.writes_adjacent, H, S)


@triton.jit
def _rotate(parts: tl.tuple, angle: tl.tuple, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    cos1, cos2, sin1, sin2 = angle
    x1, x2 = widen(parts[0], S), widen(parts[1], S)
    terms: tl.tuple = (x1 * cos1, x2 * sin1, x2 * cos2, x1 * sin2)
    if S.stepwise:
        terms = [widen(narrow(term, DTYPE, S), S) for term in terms]
    if S.negate_sin:
        rotated: tl.tuple = (terms[0] + terms[1], terms[2] - terms[3])
    else:
        rotated = (terms[0] - terms[1], terms[2] + terms[3])
    for rest in tl.static_range(2, len(parts)):
        rotated = rotated + (parts[rest],)
    return rotated


@triton.jit
def _load_weights(heads: Heads, head: tl.tensor, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    row = heads.weight.pointer + head * heads.weight.strides[0]
    ADJACENT: tl.constexpr = S.reads_adjacent if heads.grad is None else S.writes_adjacent
    weights = load_heads(row, heads.weight.strides[1], tl.full((1, 1), 1, tl.int1), ADJACENT, H, S)
    weights = [widen(weight, S) for weight in weights]
    if S.weight_offset != 0:
        weights = [weight + constant(S.weight_offset, S) for weight in weights]
    return weights


@triton.jit
def _multiply(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    products: tl.tuple = ()
    for part in tl.static_range(len(a)):
        products = products + (a[part] * b[part],)
    return products


@triton.jit
def _add_products(totals: tl.tuple, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    results: tl.tuple = ()
    for part in tl.static_range(len(a)):
        results = results + (tl.fma(a[part], tl.broadcast_to(b[part], a[part].shape), totals[part]),)
    return results


@triton.jit
def _row_sum(parts: tl.tuple) -> tl.tensor:
    total = _sum_in_order(parts[0] + parts[1])
    for rest in tl.static_range(2, len(parts)):
        total += _sum_in_order(parts[rest])
    return total


@triton.jit
def _sum_in_order(x: tl.tensor) -> tl.tensor:
    """Adds neighbours repeatedly. tl.sum's order depends on the tile, so a token's bits would depend on its batch."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def _inverse_rms(parts: tl.tuple, H: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    mean_square = _row_sum(_multiply(parts, parts)) * constant(1 / H.dim, S) + constant(S.eps, S)
    if S.double:
        scale = 1 / tl.sqrt(mean_square)
    else:
        scale = tl.rsqrt(mean_square)
    return scale


@triton.jit
def _store_cache(
    heads: Heads,
    parts: tl.tuple,
    slot: tl.tensor,
    tokens: Tokens,
    head: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    cache, slot = heads.cache, slot.to(tl.uint64)
    if H.paged:
        page_size = tl.cast(tokens.page_size, tl.uint64)
        place = (slot // page_size).to(tl.int64) * cache.strides[0]
        place += (slot % page_size).to(tl.int64) * cache.strides[1]
    else:
        place = slot.to(tl.int64) * cache.strides[1]
    if H.fp8_mantissa:
        scale = widen(tl.load(heads.scale.pointer + head * heads.scale.strides[0]), S)
        parts = [to_fp8(divide_for_fp8(widen(part, S), scale, S), H.fp8_mantissa, S) for part in parts]
    row = cache.pointer + place + head * cache.strides[2]
    store_heads(row, cache.strides[3], slot < tokens.capacity.to(tl.uint64), parts, S.writes_adjacent, H, S)
