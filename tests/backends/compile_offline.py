"""Compile the real kernels without a GPU, and print what each one's code holds. Run by test_targets.py."""

import json
import random
import re
import sys

import torch
from cases import random_call
from triton.backends.compiler import GPUTarget

from ropekit.backends.triton import compiler, driver, program, tiles
from ropekit.call.call import Call, Options
from ropekit.call.constants import pack_frequencies
from ropekit.call.layout import layout_of

TARGETS = {"sm_90": ("cuda", 90, 32), "sm_80": ("cuda", 80, 32), "gfx942": ("hip", "gfx942", 64)}


def usual_calls():
    q, k, v = torch.empty(2, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 1)
    positions, weight, scale = torch.arange(2), q[0, 0], torch.ones(1)
    computed = Options(frequencies=pack_frequencies([1.0] * 64, 1.0))
    yield "table", Call(Options(), q, k, *torch.empty(2, 9, 64, dtype=torch.bfloat16), positions)
    yield "computed", Call(computed, q, k, positions=positions)
    normed = Call(computed._replace(eps=1e-6), q, k, positions=positions, q_weight=weight, k_weight=weight)
    k_cache, v_cache = torch.empty(2, 4, 8, 128, dtype=torch.float8_e4m3fn)
    yield "fused", normed._replace(v=v, k_cache=k_cache, v_cache=v_cache, slots=positions, k_scale=scale, v_scale=scale)
    sums = torch.empty(2, 40, 128).split([32, 8], 1)
    yield "backward", normed._replace(q_grad=q, k_grad=k, q_sums=sums[0], k_sums=sums[1])


def describe(call, target):
    call = call.with_outputs()
    layout, misaligned = layout_of(call, call.device()), {name: t.data_ptr() % 16 for name, t in call.tensors().items()}
    built = program.build(layout, misaligned, tiles.tiles_for(layout)[-1][1], target)
    compiled = compiler.compile_program(built, target)
    ptx = compiled.asm.get("ptx", "")
    return {
        "binary": len(compiled.kernel),
        "shared": compiled.metadata.shared,
        "direct": driver.unsupported(compiled, len(built.parameters())) is None,
        "instructions": sorted(set(re.findall(r"\b(?:ld\.global|st\.global|fma|griddepcontrol)[.\w]*", ptx))),
    }


if __name__ == "__main__":
    target, first = GPUTarget(*TARGETS[sys.argv[1]]), 8 * list(TARGETS).index(sys.argv[1])
    calls = dict(usual_calls())
    calls |= {f"seed {n}": random_call(random.Random(n), "cpu", n % 8 == 0) for n in range(first, first + 8)}
    print(json.dumps({name: describe(call, target) for name, call in calls.items()}))
