"""Device functions that compute nothing, and decide when NVIDIA's hardware and assembler do the rest."""

import triton
import triton.language as tl


@triton.jit
def wait_for_inputs(S: tl.constexpr) -> None:
    """With programmatic dependent launch, a block starts before the previous kernel has ended, and waits here."""
    if S.pdl:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()  # The next kernel's blocks may start too, and wait in their turn.


@triton.jit
def issue_loads(S: tl.constexpr) -> None:
    """Keeps the assembler from moving earlier loads behind later ones. It costs one empty instruction."""
    if S.nvidia:
        tl.inline_asm_elementwise("bar.warp.sync -1; // $0", "=r", [], tl.int32, False, 1)
