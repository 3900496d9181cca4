"""Device functions: adding up the sums of a cluster's blocks, which can read each other's shared memory.

Triton has no words for this, so it is PTX. It needs no scratch memory, which streams would have to block. And the
totals arrive in the threads that store them, so the steps that follow move nothing between threads.
"""

import triton
import triton.language as tl

from .access import columns

# Only shared memory has to be ordered. The barrier's own fence would wait for global memory too.
_PUBLISH = tl.constexpr(
    """fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    mov.u32 $0, ropekit_sums;"""
)
_PUT = tl.constexpr(
    """{.reg .pred p; .reg .u32 a; setp.ne.s32 p, $3, 0; mov.u32 a, ropekit_sums; add.u32 a, a, $1;
    @p st.shared.f32 [a], $2;} // $0"""
)
_GET = tl.constexpr("{.reg .pred p; setp.ne.s32 p, $2, 0; mov.f32 $0, 0f00000000; @p ld.shared::cluster.f32 $0, [$1];}")


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f".shared .align 1024 .b8 ropekit_sums[{size}]; // $0"  # Triton's own comes after, and stays aligned.


@triton.jit
def enter_cluster(M: tl.constexpr) -> None:
    if M.split_k > 1:
        tl.inline_asm_elementwise(_declaration(M.sum_bytes), "=r", [], tl.int32, False, 1)


@triton.jit
def leave_cluster(M: tl.constexpr) -> None:
    """A block's memory goes with it, so each stays until all have read."""
    if M.split_k > 1:
        tl.inline_asm_elementwise(
            "barrier.cluster.arrive.relaxed; barrier.cluster.wait; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def publish_sums(sums: tl.tensor, live: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """Share the live rows of `sums`, [tokens, values]. Once all blocks have, returns where each block's lie."""
    SPLIT_K: tl.constexpr = M.split_k
    offset = _offset(tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :], M)
    tl.inline_asm_elementwise(_PUT, "=r,r,f,r", [offset, sums, live.to(tl.int32)], tl.int32, False, 1)
    own = tl.inline_asm_elementwise(_PUBLISH, "=r", [], tl.int32, False, 1)
    bases: tl.tuple = ()
    for block in tl.static_range(SPLIT_K):
        operands = [own, tl.full((), block, tl.int32)]
        bases = bases + (
            tl.inline_asm_elementwise("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", operands, tl.int32, True, 1),
        )
    return bases


@triton.jit
def totals(bases: tl.tuple, first_token: tl.tensor, live: tl.tensor, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The parts of a head, as `load_heads` gives them, for some of the tokens."""
    END: tl.constexpr = H.start + 2 * H.pairs
    token = first_token + tl.arange(0, H.rows)[:, None]
    parts: tl.tuple = ()
    if H.pairs > 0:
        STEP: tl.constexpr = 2 if S.reads_adjacent else 1
        first = _total(bases, token, live, H.start, STEP, H.pairs, S)
        parts = (first, _total(bases, token, live, H.start + (1 if S.reads_adjacent else H.pairs), STEP, H.pairs, S))
    if H.start > 0:
        parts = parts + (_total(bases, token, live, 0, 1, H.start, S),)
    if H.dim > END:
        parts = parts + (_total(bases, token, live, END, 1, H.dim - END, S),)
    return parts


@triton.jit
def _total(
    bases: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    START: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    M: tl.constexpr = S.matmul
    column, exists = columns(WIDTH, 1)
    offset, reads = _offset(token, START + STEP * column, M), (live & exists).to(tl.int32)
    # As pure functions of what the barrier returned, the reads can be made in any layout, and not before it.
    sums = [tl.inline_asm_elementwise(_GET, "=&f,r,r", [base + offset, reads], tl.float32, True, 1) for base in bases]
    total = sums[0]
    for block in tl.static_range(1, len(sums)):
        total += sums[block]
    return total


@triton.jit
def _offset(token: tl.tensor, value: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """A thread reads four values that follow each other, so every fourth lies together. Gaps spread the banks."""
    return 4 * (token * (M.values + 12) + (value & 3) * (M.values // 4 + 2) + (value >> 2))
