"""The rotation kernel: it loads heads and runs the steps. Transposed, it is also plain rotation's backward."""

import triton
import triton.language as tl

from .access import at_head, at_slot, at_token, heads_that_exist, load_heads, load_span, rows_of, store_span
from .angles import coefficients, load_constants, load_positions
from .casts import from_fp8, narrow
from .ordering import issue_loads, wait_for_inputs
from .spec import Angles, SideArguments, Tokens
from .steps import finish, load_parameters, rotate


@triton.jit
def rotate_kernel(
    first: SideArguments, second: SideArguments, third: SideArguments, angles: Angles, tokens: Tokens, S: tl.constexpr
) -> None:
    """Each group of tokens gets some blocks for each side."""
    A: tl.constexpr = S.first
    B: tl.constexpr = S.second
    C: tl.constexpr = S.third
    program = tl.program_id(0).to(tl.uint32)
    if S.by_head:
        groups = tl.num_programs(0).to(tl.uint32) // S.blocks
        group, block = program % groups, program // groups
    else:
        group, block = program // S.blocks, program % S.blocks
    if S.two_tensors:
        _rotate_two_tensors(first, second, angles, tokens, group, block, A, S)
    elif block < A.blocks:
        _forward(first, angles, tokens, group, block, A, S)
    elif S.second is not None:
        if block < A.blocks + B.blocks:
            _forward(second, angles, tokens, group, block - A.blocks, B, S)
        elif S.third is not None:
            _forward(third, angles, tokens, group, block - (A.blocks + B.blocks), C, S)


@triton.jit
def _forward(
    side: SideArguments,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    source = side.cache if S.reads_cache else side.x
    DTYPE: tl.constexpr = source.pointer.dtype.element_ty
    REPEAT: tl.constexpr = H.repeat
    index, head, live = rows_of(group, block, tokens, H, S)
    if H.pairs > 0:
        constants = load_constants(angles, index, live, S)
    wait_for_inputs(S)

    if H.pairs > 0 and S.positions_first:
        positions = load_positions(angles, index, live, S)
    slot = head
    if S.reads_cache:
        slot = tl.load(at_token(tokens.slots, index), live, other=-1).to(tl.int64)
        live &= slot.to(tl.uint64) < tokens.capacity.to(tl.uint64)
    lives = heads_that_exist(head, live, H)
    inputs: tl.tuple = ()
    for nth in tl.static_range(REPEAT):
        own = head + nth * H.step
        row = at_slot(source, slot, tokens, own, H) if S.reads_cache else at_head(source, index, own)
        inputs = inputs + (
            load_heads(row, source.strides[len(source.strides) - 1], lives[nth], S.reads_adjacent, H, S),
        )
    issue_loads(S)
    if H.pairs > 0 and not S.positions_first:
        positions = load_positions(angles, index, live, S)
    if side.cache is not None and not S.reads_cache:
        slot = tl.load(at_token(tokens.slots, index), live, other=-1).to(tl.int64)
    parameters = load_parameters(side, head, H, S)
    angle: tl.tuple = ()
    if H.pairs > 0:
        angle = coefficients(angles, constants, positions, index, head, lives, DTYPE, H, S)
    if H.fence:
        tl.debug_barrier()

    if S.shift:  # A token that does not move keeps its bits.
        moves = positions[0] != 0
        for axis in tl.static_range(1, len(positions)):
            moves |= positions[axis] != 0
        slot, lives = tl.where(moves, slot, -1), [exists & moves for exists in lives]
    if tl.uint8 == DTYPE:
        FORMAT: tl.constexpr = H.cache_fp8 if S.reads_cache else H.out_fp8
        inputs = [[from_fp8(part, FORMAT, S) for part in parts] for parts in inputs]
    finish(side, inputs, angle, parameters, index, head, lives, slot, tokens, DTYPE, H, S)


@triton.jit
def _rotate_two_tensors(
    q: SideArguments,
    k: SideArguments,
    angles: Angles,
    tokens: Tokens,
    group: tl.tensor,
    block: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q.x.pointer.dtype.element_ty
    index, head, live = rows_of(group, block, tokens, H, S)
    constants = load_constants(angles, index, live, S)
    wait_for_inputs(S)
    parts = [load_span(at_head(x, index, head), x.strides[1], live, 0, H.pairs, S.vector) for x in (q.x, k.x)]
    positions = load_positions(angles, index, live, S)
    angle = coefficients(angles, constants, positions, index, head, (live,), DTYPE, H, S)
    parts = rotate(parts, angle[0], S.transpose, DTYPE, S)
    if H.fence:
        tl.debug_barrier()
    outs = (q.x if q.out is None else q.out, k.x if k.out is None else k.out)
    for member in tl.static_range(2):
        out = outs[member]
        y = narrow(parts[member], out.pointer.dtype.element_ty, S)
        store_span(at_head(out, index, head), out.strides[1], live, y, 0, H.pairs, S.vector)
