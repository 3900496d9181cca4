"""Device functions that compute nothing, and decide when NVIDIA's hardware and assembler do the rest."""

import triton
import triton.language as tl

from .access import at_head, heads_that_exist, padded, rows_of
from .spec import Tokens


@triton.jit
def wait_for_inputs(first_reads: tl.tuple, tokens: Tokens, S: tl.constexpr) -> None:
    """With programmatic dependent launch, a block starts before the previous kernel has ended, and waits here.

    Work done before the wait is free, but the assembler moves it after, unless something uses it. So the addresses in
    `first_reads` go to a prefetch that never runs.
    """
    if S.pdl:
        for read in tl.static_range(len(first_reads)):
            tl.inline_asm_elementwise(
                "{.reg .pred never; setp.lt.s64 never, $2, 0; @never prefetch.global.L2 [$1];} // $0",
                "=r,l,l",
                [first_reads[read].to(tl.int64), tokens.total],
                tl.int32,
                False,
                1,
            )
        tl.extra.cuda.gdc_wait()
    let_next_start("start", S)


@triton.jit
def let_next_start(POINT: tl.constexpr, S: tl.constexpr) -> None:
    """The next kernel's blocks may then start, and wait in their turn. Without this, they start as ours end."""
    if S.pdl and S.trigger == POINT:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_heads(
    operands: tl.tuple, group: tl.tensor, block: tl.tensor, tokens: Tokens, H: tl.constexpr, S: tl.constexpr
) -> None:
    """Bring a block's heads of another group of tokens into L2."""
    if S.nvidia:
        index, head, live = rows_of(group, block, tokens, H, S)
        lives = heads_that_exist(head, live, H)
        STEP: tl.constexpr = 512 // operands[0].pointer.dtype.element_ty.primitive_bitwidth  # 64 bytes
        column = tl.arange(0, padded((H.dim + STEP - 1) // STEP))[None, :] * STEP
        for which in tl.static_range(len(operands)):
            x = operands[which]
            for turn in tl.static_range(len(lives)):
                address = at_head(x, index, head + turn * H.step) + column * x.strides[1]
                tl.inline_asm_elementwise(
                    "{.reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1];} // $0",
                    "=r,l,r",
                    [address.to(tl.int64), (lives[turn] & (column < H.dim)).to(tl.int32)],
                    tl.int32,
                    False,
                    1,
                )


@triton.jit
def prefetch_rows(rows: tl.tuple, exists: tl.tuple, begin: tl.tensor, M: tl.constexpr) -> None:
    """Bring the start of a block's weights into L2. That is safe before the wait, since L2 sees every write."""
    if M.ahead > 0:
        size = tl.minimum(2 * (M.hidden - begin), M.ahead)
        for span in tl.static_range(len(rows)):
            tl.inline_asm_elementwise(
                "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
                "=r,l,r",
                [(rows[span] + begin).to(tl.int64), tl.where(exists[span], size, 0)],
                tl.int32,
                False,
                1,
            )


@triton.jit
def issue_loads(S: tl.constexpr) -> None:
    """Keeps the assembler from moving earlier loads behind later ones. It costs one empty instruction."""
    if S.nvidia:
        tl.inline_asm_elementwise("bar.warp.sync -1; // $0", "=r", [], tl.int32, False, 1)
