"""Compile kernels for one GPU target, and print what each one's code holds. Run by test_targets.py."""

import json
import random
import re
import subprocess
import sys
import tempfile

import torch
import triton
import triton.language as tl
from cases import random_call
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from ropekit.backends.triton import compiler, driver, program, tiles
from ropekit.call.constants import pack_frequencies
from ropekit.call.description import Call, Options
from ropekit.call.layout import layout_of
from ropekit.torch_ops.projection import projecting

TARGETS = {f"sm_{arch}": ("cuda", arch, 32) for arch in (75, 80, 89, 90, 100, 120)}
TARGETS |= {"gfx942": ("hip", "gfx942", 64), "gfx1100": ("hip", "gfx1100", 32)}


def usual_calls(target):
    """A name, a call, and which of its tiles to compile."""
    q, k, v = torch.empty(2, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 1)
    positions, weight, scale = torch.arange(2), q[0, 0], torch.ones(1)
    options = Options(frequencies=pack_frequencies([1.0] * 64, 1.0))
    computed = Call(options, q, k, positions=positions)
    normed = computed._replace(options=options._replace(eps=1e-6), q_weight=weight, k_weight=weight)
    yield "table", Call(Options(), q, k, *torch.empty(2, 9, 64, dtype=torch.bfloat16), positions), -1
    yield "computed", computed, -1
    yield "norm", normed, 0
    wide = normed._replace(options=normed.options._replace(subtract_mean=True, across_heads=True), q_bias=weight)
    yield "across heads", wide, -1

    fp8 = torch.float8_e4m3fnuz if target.arch == "gfx942" else torch.float8_e4m3fn
    k_cache, v_cache = torch.empty(2, 4, 8, 128, dtype=fp8)
    fused = normed._replace(v=v, k_cache=k_cache, v_cache=v_cache, slots=positions, k_scale=scale, v_scale=scale)
    yield "fused", fused._replace(q_out=q.to(fp8), q_out_scale=scale), 0
    shift = options._replace(shift=True, inplace=True)
    yield "shift", Call(shift, positions=positions, k_cache=k_cache, slots=positions), 0
    yield "weight on q, bias on k", normed._replace(k_weight=None, k_bias=weight), 0
    latent, rows = torch.empty(2, 1, 512, dtype=q.dtype), torch.empty(4, 1, 640, dtype=q.dtype).split([512, 128], -1)
    mla = computed._replace(options=options._replace(v_eps=1e-6, inplace=True), k=k[:, :1], slots=positions)
    yield "norm of v", mla._replace(v=latent, v_weight=latent[0, 0], v_cache=rows[0], k_cache=rows[1]), 0
    odd = torch.empty(1, 2, 145, dtype=torch.float64)[..., :144]
    centred = Options(q_start=16, eps=1e-6, subtract_mean=True, after_rotation=True, inplace=True)
    yield "layer norm after a partial rotation", Call(centred, odd, positions=scale, inv_freq=odd[0, 0, :64]), 0
    sums = torch.empty(2, 40, 128).split([32, 8], 1)
    yield "backward", normed._replace(q_grad=q, k_grad=k, q_sums=sums[0], k_sums=sums[1]), 0
    matrices = torch.empty(48 * 128, 1024, dtype=q.dtype).split([4096, 1024, 1024])
    yield "projection", projecting(normed._replace(v=v, v_out=v), matrices[0][:2], matrices, [None] * 3), 0
    if target.arch == 90:
        matrices, groups = [each.to(fp8) for each in matrices], torch.empty(32, 128, 8)
        scaled = projecting(normed._replace(v=v, v_out=v), matrices[0][:2], matrices, [None] * 3)
        scales = {"q_matrix_scale": groups, "k_matrix_scale": groups[:8], "v_matrix_scale": groups[:8]}
        yield "FP8 projection", scaled._replace(hidden_scale=groups[:2, :1], **scales), 0


def refuse_lookalike_calls():
    """Triton 3.6 compiles one device function for calls that differ only in how their tuples are cut."""
    call, seen = CodeGenerator.call_JitFunction, {}

    def leaves(value, path=()):
        if isinstance(value, (tl.tuple, list)):
            return [leaf for index, each in enumerate(value) for leaf in leaves(each, (*path, index))]
        return [(path, value)]

    def checked(self, function, args, kwargs, *others, **named):
        found = leaves([*args, *kwargs.values()])
        tensors = {path: str(leaf.type) for path, leaf in found if isinstance(leaf, tl.tensor)}
        constants = [(path, getattr(leaf, "value", leaf)) for path, leaf in found if path not in tensors]
        key = (self.module, function, *tensors.values(), repr(constants))
        assert seen.setdefault(key, list(tensors)) == list(tensors), f"two calls of {function} look alike"
        return call(self, function, args, kwargs, *others, **named)

    CodeGenerator.call_JitFunction = checked


def machine_code(compiled):
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"]), file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def describe(call, target, tile=-1):
    call = call.with_outputs()
    layout, misaligned = layout_of(call, call.device()), {name: t.data_ptr() % 16 for name, t in call.tensors().items()}
    built = program.build(layout, misaligned, tiles.tiles_for(layout)[tile][1], target)
    compiled = compiler.compile_program(built, target)
    ptx = compiled.asm.get("ptx", "")
    return {
        "binary": len(compiled.kernel),
        "shared": compiled.metadata.shared,
        "direct": driver.unsupported(compiled, len(built.parameters())) is None,
        "instructions": sorted(set(re.findall(r"\b(?:ld\.global|st\.global|griddepcontrol)[.\w]*", ptx))),
        "fused": len(re.findall(r"\bFFMA2?\b|\bv_(?:pk_|dual_)?(?:fmac?|mac|mad)\w*_f32", machine_code(compiled))),
    }


if __name__ == "__main__":
    refuse_lookalike_calls()
    target, first = GPUTarget(*TARGETS[sys.argv[1]]), 3 * list(TARGETS).index(sys.argv[1])
    kernels = {name: describe(call, target, tile) for name, call, tile in usual_calls(target)}
    for seed in range(first, first + 3):
        kernels[f"seed {seed}"] = describe(random_call(random.Random(seed), "cpu", seed % 6 == 0), target)
    print(json.dumps(kernels))
