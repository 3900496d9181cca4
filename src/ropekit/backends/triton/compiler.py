"""Compiling a program for a target, which needs neither a GPU nor a C compiler."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .program import Parameter, Program, leaves, map_leaves

_compiled: dict[tuple[Any, ...], Any] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def target_of(device: torch.device) -> GPUTarget:
    if torch.version.hip:
        with torch.cuda.device(device):
            return triton.runtime.driver.active.get_current_target()
    major, minor = torch.cuda.get_device_capability(device)
    return GPUTarget("cuda", 10 * major + minor, 32)


def compile_program(program: Program, target: GPUTarget, device: torch.device | None = None) -> Any:
    """Triton's CompiledKernel. Each device gets its own, since Triton's launcher ties one to a device."""
    key = (
        program.kernel.__name__,
        program.filled(lambda p: (p.type_name, p.divisibility)),
        program.warps,
        target,
        device,
    )
    if key not in _compiled:
        with _lock:
            if key not in _compiled:
                _compiled[key] = _compile(program, target)
    return _compiled[key]


def _compile(program: Program, target: GPUTarget) -> Any:
    types = map_leaves(lambda leaf: leaf.type_name if isinstance(leaf, Parameter) else "constexpr", program.arguments)
    constants, attributes = {}, {}
    for path, leaf in leaves(program.arguments):
        if not isinstance(leaf, Parameter):
            constants[path] = leaf
        elif leaf.divisibility > 1:
            attributes[path] = [["tt.divisibility", leaf.divisibility]]
    source = ASTSource(program.kernel, dict(zip(program.kernel.arg_names, types, strict=True)), constants, attributes)
    # A fused multiply-add would round differently from PyTorch and from the other backends.
    options: dict[str, Any] = {"num_warps": program.warps, "enable_fp_fusion": False}
    if program.spec.matmul:
        options["num_stages"] = program.spec.stages
    if program.spec.pdl:
        options["launch_pdl"] = True
    return triton.compile(source, target=target, options=options)
