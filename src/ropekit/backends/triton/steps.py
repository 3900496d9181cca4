"""Device functions: normalise, rotate, quantise and write. They take values, so any kernel can end with them."""

import triton
import triton.language as tl

from .access import at_head, at_slot, columns_that_exist, heads_that_exist, load_heads, store_heads
from .casts import constant, divide_for_fp8, narrow, product, to_fp8, widen
from .shift import dithered
from .spec import SideArguments, Tokens


@triton.jit
def finish(
    side: SideArguments,
    inputs: tl.tuple,
    angle: tl.tuple,
    parameters: tl.tuple,
    index: tl.tuple,
    head: tl.tensor,
    lives: tl.tuple,
    slot: tl.tensor,
    tokens: Tokens,
    DTYPE: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """All the steps, on each pass's values, angles and parameters. Without a cache, `slot` is not used."""
    REPEAT: tl.constexpr = H.repeat
    if H.after_rotation:
        rotated: tl.tuple = ()
        for nth in tl.static_range(REPEAT):
            rotated = rotated + (rotate(inputs[nth], angle[nth], S.transpose, DTYPE, S),)
        inputs = rotated
    if H.across_heads:
        mean, scale = statistics(inputs, lives, H, S)
    for nth in tl.static_range(REPEAT):
        parts, own = inputs[nth], head + nth * H.step
        if H.has_norm:
            if not H.across_heads:
                mean, scale = statistics((parts,), (lives[nth],), H, S)
            parts = normalise(parts, mean, scale, parameters[nth], H, S)
        if H.pairs > 0 and not H.after_rotation:
            parts = rotate(parts, angle[nth], S.transpose, DTYPE, S)
        if S.dither is not None:
            parts = dithered(parts, inputs[nth], S)
        write_out(side, parts, parameters[nth], index, own, lives[nth], DTYPE, H, S)
        if side.cache is not None:
            write_to_cache(side, parts, parameters[nth], slot, tokens, own, lives[nth], DTYPE, H, S)


@triton.jit
def load_parameters(side: SideArguments, head: tl.tensor, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """For each pass: the weights, the biases, the output's scale and the cache's scale. A missing one is empty."""
    REPEAT: tl.constexpr = H.repeat
    ADJACENT: tl.constexpr = S.writes_adjacent if H.after_rotation else S.reads_adjacent
    exists = heads_that_exist(head, tl.full((1, 1), 1, tl.int1), H)
    passes: tl.tuple = ()
    for nth in tl.static_range(REPEAT):
        own = head + nth * H.step
        nothing: tl.tuple = ()
        weights, biases, out_scale, scale = nothing, nothing, nothing, nothing
        if side.weight is not None:
            row = side.weight.pointer + own * side.weight.strides[0]
            weights = load_heads(row, side.weight.strides[1], exists[nth], ADJACENT, H, S)
        if side.bias is not None:
            row = side.bias.pointer + own * side.bias.strides[0]
            biases = load_heads(row, side.bias.strides[1], exists[nth], ADJACENT, H, S)
        if side.out_scale is not None:
            out_scale = (tl.load(side.out_scale.pointer + own * side.out_scale.strides[0], exists[nth], other=1),)
        if side.scale is not None:
            scale = (tl.load(side.scale.pointer + own * side.scale.strides[0], exists[nth], other=1),)
        passes = passes + ((weights, biases, out_scale, scale),)
    return passes


@triton.jit
def statistics(passes: tl.tuple, lives: tl.tuple, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The mean, and the factor that gives the centred values a mean square of 1, each [rows, 1].

    `passes` holds all that one statistic covers: one head, or all of a token's.
    """
    passes = [[widen(part, S) for part in parts] for parts in passes]
    mean = mean_of(passes, H, S) if H.subtract_mean else constant(0.0, S)
    squares: tl.tuple = ()
    for nth in tl.static_range(len(passes)):
        parts = passes[nth]
        own: tl.tuple = ()
        for part in tl.static_range(len(parts)):
            x = parts[part]
            if H.subtract_mean:
                exists = columns_that_exist(H)[part]
                x = tl.where(exists & lives[nth] if H.across_heads else exists, x - mean, 0)
            own = own + (product(x, x, S),)
        squares = squares + (own,)
    mean_square = mean_of(squares, H, S) + constant(H.eps, S)
    return mean, 1 / tl.sqrt(mean_square) if S.double else tl.rsqrt(mean_square)


@triton.jit
def mean_of(passes: tl.tuple, H: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The order of the additions depends on the heads' number and size alone, never on the batch."""
    parts = passes[0]
    for nth in tl.static_range(1, len(passes)):
        parts = add(parts, passes[nth])
    if H.pairs == 0:
        total = _sum_in_order(parts[0])
    elif H.sums_in_place:
        total = _sum_in_place(parts[0] + parts[1])
        for rest in tl.static_range(2, len(parts)):
            total = tl.max(total, 1, keep_dims=True) + tl.max(_sum_in_place(parts[rest]), 1, keep_dims=True)
    else:
        total = _sum_in_order(parts[0] + parts[1])
        for rest in tl.static_range(2, len(parts)):
            total += _sum_in_order(parts[rest])
    if H.across_heads:  # The rows are one token's. A scalar leaves each value in the thread that has it.
        total = tl.full((1, 1), tl.sum(_sum_in_order(tl.reshape(total, (1, H.rows)))), total.dtype)
    return product(total, constant(1 / (H.dim * (H.heads if H.across_heads else 1)), S), S)


@triton.jit
def _sum_in_order(x: tl.tensor) -> tl.tensor:
    """Adds neighbours repeatedly. tl.sum's order depends on the tile, so a token's bits would depend on its batch."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.constexpr_function
def _halvings(width: int) -> int:
    return width.bit_length() - 1


@triton.jit
def _sum_in_place(x: tl.tensor) -> tl.tensor:
    """The same sum in every column. Where more sums follow, Triton would otherwise give each thread a whole head."""
    STEPS: tl.constexpr = _halvings(x.shape[1])
    cube = tl.reshape(x, [x.shape[0]] + [2] * STEPS)
    total = cube
    for step in tl.static_range(STEPS):
        total = tl.sum(total, STEPS - step, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, cube.shape), x.shape)


@triton.jit
def normalise(
    parts: tl.tuple, mean: tl.tensor, scale: tl.tensor, parameters: tl.tuple, H: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    parts = weighted(standardise(parts, mean, scale, H, S), parameters, H, S)
    if H.has_bias:
        parts = add(parts, [widen(bias, S) for bias in parameters[1]])
    return parts


@triton.jit
def standardise(parts: tl.tuple, mean: tl.tensor, scale: tl.tensor, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return [product(widen(part, S) - mean if H.subtract_mean else widen(part, S), scale, S) for part in parts]


@triton.jit
def weighted(parts: tl.tuple, parameters: tl.tuple, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    if H.has_weight:
        weights = [widen(weight, S) for weight in parameters[0]]
        if H.weight_offset != 0:
            weights = [weight + constant(H.weight_offset, S) for weight in weights]
        parts = multiply(parts, weights, S)
    return parts


@triton.jit
def multiply(a: tl.tuple, b: tl.tuple, S: tl.constexpr) -> tl.tuple:
    products: tl.tuple = ()
    for part in tl.static_range(len(a)):
        products = products + (product(a[part], b[part], S),)
    return products


@triton.jit
def add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for part in tl.static_range(len(a)):
        sums = sums + (a[part] + b[part],)
    return sums


@triton.jit
def rotate(parts: tl.tuple, angle: tl.tuple, TRANSPOSE: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    cos1, cos2, sin1, sin2 = angle
    if TRANSPOSE:
        sin1, sin2 = sin2, sin1
    x1, x2 = widen(parts[0], S), widen(parts[1], S)
    terms = multiply((x1, x2, x2, x1), (cos1, sin1, cos2, sin2), S)
    if S.stepwise:
        terms = [widen(narrow(term, DTYPE, S), S) for term in terms]
    if S.inverse != TRANSPOSE:
        rotated: tl.tuple = (terms[0] + terms[1], terms[2] - terms[3])
    else:
        rotated = (terms[0] - terms[1], terms[2] + terms[3])
    for rest in tl.static_range(2, len(parts)):
        rotated = rotated + (parts[rest],)
    return rotated


@triton.jit
def quantise(parts: tl.tuple, scale: tl.tuple, FORMAT: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """With a scale, values are first rounded to DTYPE, as they would be between two kernels."""
    if FORMAT is not None:
        if len(scale) > 0:
            parts = [divide_for_fp8(widen(narrow(part, DTYPE, S), S), widen(scale[0], S), S) for part in parts]
        parts = [to_fp8(part, FORMAT, S) for part in parts]
    return parts


@triton.jit
def write_out(
    side: SideArguments,
    parts: tl.tuple,
    parameters: tl.tuple,
    index: tl.tuple,
    head: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = H.out_fp8
    out = side.x if H.in_place else side.out
    if out is not None:
        parts = quantise(parts, parameters[2], FORMAT, DTYPE, S)
        store_heads(at_head(out, index, head), out.strides[1], live, parts, S.writes_adjacent, H, S)


@triton.jit
def write_to_cache(
    side: SideArguments,
    parts: tl.tuple,
    parameters: tl.tuple,
    slot: tl.tensor,
    tokens: Tokens,
    head: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The slot of a token that does not exist is negative."""
    FORMAT: tl.constexpr = H.cache_fp8
    stored = slot.to(tl.uint64) < tokens.capacity.to(tl.uint64)
    if H.repeat * H.step > H.heads:
        stored &= live
    parts = quantise(parts, parameters[3], FORMAT, DTYPE, S)
    row = at_slot(side.cache, slot, tokens, head, H)
    store_heads(row, side.cache.strides[3], stored, parts, S.writes_adjacent, H, S)
