"""Device functions: adding up the sums of a cluster's blocks, which can read each other's shared memory.

Triton has no words for this, so it is PTX. It needs no scratch memory, which streams would have to share.
"""

import triton
import triton.language as tl

# Only shared memory has to be ordered. The barrier's own fence would wait for global memory too.
_PUBLISH = tl.constexpr(
    "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait; // $0"
)
_PUT = tl.constexpr(
    """{.reg .pred p; .reg .u32 a; setp.ne.s32 p, $3, 0; mov.u32 a, ropekit_sums; add.u32 a, a, $1;
    @p st.shared.f32 [a], $2;} // $0"""
)
_ADD = tl.constexpr(
    """{.reg .pred p; .reg .u32 a; .reg .f32 x; setp.ne.s32 p, $3, 0; mov.u32 a, ropekit_sums; add.u32 a, a, $1;
    mapa.shared::cluster.u32 a, a, $4; mov.f32 x, 0f00000000;
    @p ld.shared::cluster.f32 x, [a]; add.rn.f32 $0, $2, x;}"""
)


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f".shared .align 1024 .b8 ropekit_sums[{size}]; // $0"  # Triton's own comes after, and stays aligned.


@triton.jit
def enter_cluster(M: tl.constexpr) -> None:
    if M.shares > 1:
        tl.inline_asm_elementwise(_declaration(M.sum_bytes), "=r", [], tl.int32, False, 1)


@triton.jit
def leave_cluster(M: tl.constexpr) -> None:
    """A block's memory goes with it, so each stays until the first has read."""
    if M.shares > 1:
        tl.inline_asm_elementwise(
            "barrier.cluster.arrive.relaxed; barrier.cluster.wait; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def gather_sums(sums: tl.tuple, share: tl.tensor, live: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """In the first block, the totals. Each of the sums is [tokens, values], and only live tokens are added."""
    SHARES: tl.constexpr = M.shares
    if M.shares > 1:
        offsets: tl.tuple = ()
        taken = 0
        for span in tl.static_range(len(sums)):
            offsets = offsets + (4 * (taken + _order(sums[span])),)
            taken += sums[span].shape[0] * sums[span].shape[1]
            puts = (live & (share > 0)).to(tl.int32)
            tl.inline_asm_elementwise(_PUT, "=r,r,f,r", [offsets[span], sums[span], puts], tl.int32, False, 1)
        tl.inline_asm_elementwise(_PUBLISH, "=r", [], tl.int32, False, 1)

        totals: tl.tuple = ()
        for span in tl.static_range(len(sums)):
            total, adds = sums[span], (live & (share == 0)).to(tl.int32)
            for other in tl.static_range(1, SHARES):
                operands = [offsets[span], total, adds, tl.full((1, 1), other, tl.int32)]
                total = tl.inline_asm_elementwise(_ADD, "=f,r,f,r,r", operands, tl.float32, False, 1)
            totals = totals + (total,)
        sums = totals
    return sums


@triton.jit
def _order(x: tl.tensor) -> tl.tensor:
    """A place for each value. After a matmul a warp holds 8 tokens of 4 pairs of values, which get a bank each."""
    token, value = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    if x.shape[1] < 8:
        place = token * x.shape[1] + value
    else:
        place = ((value // 8 * 2 + value % 2) * x.shape[0] + token) * 4 + value // 2 % 4
    return place
