"""Device functions that compute nothing, and decide when NVIDIA's hardware and assembler do the rest."""

import triton
import triton.language as tl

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
        tl.extra.cuda.gdc_launch_dependents()  # The next kernel's blocks may start too, and wait in their turn.


@triton.jit
def issue_loads(S: tl.constexpr) -> None:
    """Keeps the assembler from moving earlier loads behind later ones. It costs one empty instruction."""
    if S.nvidia:
        tl.inline_asm_elementwise("bar.warp.sync -1; // $0", "=r", [], tl.int32, False, 1)
