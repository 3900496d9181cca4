"""The norm's backward kernel."""

import triton
import triton.language as tl

from .access import at_head, heads_that_exist, load_heads, rows_of, store_heads
from .angles import coefficients, load_constants, load_positions
from .casts import widen
from .ordering import wait_for_inputs
from .spec import Angles, SideArguments, Strided, Tokens
from .steps import add, load_parameters, mean_of, multiply, rotate, standardise, statistics, weighted


@triton.jit
def norm_backward_kernel(
    first: SideArguments, second: SideArguments, third: SideArguments, angles: Angles, tokens: Tokens, S: tl.constexpr
) -> None:
    """Each block keeps to the same heads and walks over one chunk of the tokens, so no sum needs an atomic."""
    A: tl.constexpr = S.first
    B: tl.constexpr = S.second
    program = tl.program_id(0).to(tl.uint32)
    chunk, block = program // S.blocks, program % S.blocks
    if block < A.blocks:
        _norm_backward(first, angles, tokens, chunk, block, A, S)
    elif S.second is not None:
        _norm_backward(second, angles, tokens, chunk, block - A.blocks, B, S)


@triton.jit
def _norm_backward(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    chunk: tl.tensor,
    block: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """With more than one stage, Triton copies the next tokens to shared memory while it works on these."""
    REPEAT: tl.constexpr = H.repeat
    index, head, live = rows_of(chunk, block, tokens, H, S)
    constants = load_constants(angles, index, live, S)
    wait_for_inputs(S)
    parameters = load_parameters(side, head, H, S)
    nothing = load_heads(at_head(side.x, index, head), side.x.strides[1], live & False, S.reads_adjacent, H, S)
    sums: tl.tuple = ()
    for _ in tl.static_range(REPEAT):
        sums = sums + ([tl.zeros_like(widen(shaped, S)) for shaped in nothing],)
    bias_sums = sums

    first = chunk.to(tl.int64)
    if S.interpreted:  # Some releases of the interpreter take no tensor as a bound.
        while first * S.group < tokens.total:
            sums, bias_sums = _step(side, angles, tokens, first, block, constants, parameters, sums, bias_sums, H, S)
            first += tokens.chunks
    else:
        STAGES: tl.constexpr = S.stages
        for group in tl.range(first, tl.cdiv(tokens.total, S.group), tokens.chunks, num_stages=STAGES):
            sums, bias_sums = _step(side, angles, tokens, group, block, constants, parameters, sums, bias_sums, H, S)

    if side.sums is not None:
        _store_sums(side.sums, sums, chunk, block, H, S)
    if side.bias_sums is not None:
        _store_sums(side.bias_sums, bias_sums, chunk, block, H, S)


@triton.jit
def _step(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    constants: tl.tuple,
    parameters: tl.tuple,
    sums: tl.tuple,
    bias_sums: tl.tuple,
    H: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Writes the gradients of one group of tokens, and adds to the parameters'.

    All of a row's passes share one statistic: there are several only across heads.
    """
    DTYPE: tl.constexpr = side.x.pointer.dtype.element_ty
    REPEAT: tl.constexpr = H.repeat
    index, head, live = rows_of(group, block, tokens, H, S)
    lives = heads_that_exist(head, live, H)
    inputs = _load_passes(side.x, index, head, lives, S.reads_adjacent, H, S)
    grads = _load_passes(side.grad, index, head, lives, S.writes_adjacent, H, S)
    angle = coefficients(angles, constants, load_positions(angles, index, live, S), index, head, lives, DTYPE, H, S)
    if H.after_rotation:
        inputs = _rotate_passes(inputs, angle, S.transpose, DTYPE, S)
    else:
        grads = _rotate_passes(grads, angle, not S.transpose, DTYPE, S)

    mean, scale = statistics(inputs, lives, H, S)
    scale = tl.where(live, scale, 0)
    units = [standardise(parts, mean, scale, H, S) for parts in inputs]
    empty: tl.tuple = ()
    new_sums, new_bias_sums, unit_grads, products = empty, empty, empty, empty
    for nth in tl.static_range(REPEAT):
        new_sums = new_sums + (_add_products(sums[nth], grads[nth], units[nth]),)
        new_bias_sums = new_bias_sums + (add(bias_sums[nth], grads[nth]),)
        unit_grads = unit_grads + (weighted(grads[nth], parameters[nth], H, S),)
        products = products + (multiply(unit_grads[nth], units[nth], S),)
    if side.sums is not None:
        sums = new_sums
    if side.bias_sums is not None:
        bias_sums = new_bias_sums

    along = -mean_of(products, H, S)
    if H.subtract_mean:
        mean_grad = mean_of(unit_grads, H, S)
    for nth in tl.static_range(REPEAT):
        dx = _add_products(unit_grads[nth], units[nth], (along, along, along, along))
        dx = [(part - mean_grad if H.subtract_mean else part) * scale for part in dx]
        if H.after_rotation:
            dx = rotate(dx, angle[nth], not S.transpose, DTYPE, S)
        row = at_head(side.out, index, head + nth * H.step)
        store_heads(row, side.out.strides[1], lives[nth], dx, S.reads_adjacent, H, S)
    return sums, bias_sums


@triton.jit
def _load_passes(
    x: Strided,
    index: tl.tuple,
    head: tl.tensor,
    lives: tl.tuple,
    ADJACENT: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    passes: tl.tuple = ()
    for nth in tl.static_range(len(lives)):
        parts = load_heads(at_head(x, index, head + nth * H.step), x.strides[1], lives[nth], ADJACENT, H, S)
        passes = passes + ([widen(part, S) for part in parts],)
    return passes


@triton.jit
def _rotate_passes(
    passes: tl.tuple, angle: tl.tuple, TRANSPOSE: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    results: tl.tuple = ()
    for nth in tl.static_range(len(passes)):
        results = results + (rotate(passes[nth], angle[nth], TRANSPOSE, DTYPE, S),)
    return results


@triton.jit
def _add_products(totals: tl.tuple, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    results: tl.tuple = ()
    for part in tl.static_range(len(a)):
        results = results + (tl.fma(a[part], tl.broadcast_to(b[part], a[part].shape), totals[part]),)
    return results


@triton.jit
def _store_sums(
    sums: Strided, passes: tl.tuple, chunk: tl.tensor, block: tl.tensor, H: tl.constexpr, S: tl.constexpr
) -> None:
    """A block's rows are some heads of each token in a group."""
    HEADS: tl.constexpr = H.rows // S.group
    ADJACENT: tl.constexpr = S.writes_adjacent if H.after_rotation else S.reads_adjacent
    head = block.to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    for nth in tl.static_range(len(passes)):
        totals = [tl.sum(tl.reshape(part, (HEADS, S.group, part.shape[1])), 1) for part in passes[nth]]
        own = head + nth * H.step
        row = sums.pointer + chunk.to(tl.int64) * sums.strides[0] + own * sums.strides[1]
        store_heads(row, sums.strides[2], (head < H.step) & (own < H.heads), totals, ADJACENT, H, S)
