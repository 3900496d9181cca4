"""Launching a compiled kernel through the CUDA driver, on arguments packed once.

Triton's own launcher costs several times as much host time, differs between releases and needs a C compiler.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, byref, c_void_p
from types import MethodType
from typing import Any

import torch

from ...call.constants import gpu_driver
from ...call.layout import Launch
from ...call.private import current_cuda_device

SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.
_METADATA = ("global_scratch_size", "profile_scratch_size", "num_ctas", "num_warps", "shared", "launch_pdl", "name")

# One buffer holds a launch: CUlaunchConfig, the `extra` list, and the parameters.
_LAUNCH, _EXTRA, _PARAMETERS = "7I4xQQI4x" + "4Q8x", 56, 96
# Another holds what a kernel's launches share: the parameters' size, and two CUlaunchAttributes.
_SHARED, _CLUSTER, _DEPENDENT = "Q" + "I4x3I52x" + "I4xi60x", 8, 80
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


def _call(name: str, *arguments: Any) -> None:
    status = getattr(gpu_driver(), name)(*arguments)
    if status:
        message = ctypes.c_char_p()
        gpu_driver().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error {status} in {name}: {(message.value or b'unknown').decode()}")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device, context = ctypes.c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def unsupported(compiled: Any, parameters: int) -> str | None:
    """Why a kernel does not have the plain form that `load` assumes, or None if it has."""
    metadata = compiled.metadata
    if metadata.target.backend != "cuda":
        return "it is not an NVIDIA kernel"
    if "ptx" not in compiled.asm or not all(hasattr(metadata, name) for name in _METADATA):
        return "Triton kept no PTX, or describes the kernel in another way"
    entry = re.search(r"\.entry[^(]*\(([^)]*)\)", compiled.asm["ptx"])
    if not entry or re.findall(r"\.param\s+\.[a-z](\d+)", entry[1]) != ["64"] * (parameters + SCRATCH_POINTERS):
        return "its parameters are not laid out as expected"
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if scratch or metadata.num_ctas != 1:
        return "it needs scratch memory or Triton's own clusters"
    return None


@functools.cache
def load(compiled: Any, parameters: int, cluster: int, index: int) -> Callable[..., Launch]:
    """Load a kernel on one device, for the life of the process. The result packs a launch of it."""
    module, function, metadata = c_void_p(), c_void_p(), compiled.metadata
    with _on_device(index):
        _call("cuModuleLoadData", byref(module), compiled.asm["cubin"])
        _call("cuModuleGetFunction", byref(function), module, metadata.name.encode())
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, metadata.shared)
    handle = c_void_p.from_param(function.value)  # ctypes would convert it on each call.
    launch_kernel, several_devices = gpu_driver().cuLaunchKernelEx, torch.cuda.device_count() > 1

    packer = struct.Struct(f"{_LAUNCH}{parameters}q{8 * SCRATCH_POINTERS}x")
    pack_into, new_buffer = packer.pack_into, ctypes.c_char * packer.size
    attributes = (_CLUSTER_DIMENSION, cluster, 1, 1, _PROGRAMMATIC_STREAM_SERIALIZATION, 1)
    common = ctypes.create_string_buffer(struct.pack(_SHARED, packer.size - _PARAMETERS, *attributes))
    first_attribute = addressof(common) + (_CLUSTER if cluster > 1 else _DEPENDENT)
    threads, shared, waits = 32 * metadata.num_warps, metadata.shared, bool(metadata.launch_pdl)

    def launch(arguments: tuple[Any, ...]) -> None:
        # The direct attempt also fails, harmlessly, on a thread that has no CUDA context yet.
        if (several_devices and current_cuda_device() != index) or launch_kernel(*arguments):
            with _on_device(index):
                _call("cuLaunchKernelEx", *arguments)

    vars(launch)["common"] = common  # When threads race to load a kernel, a launch can outlive its `bind`.

    def bind(blocks: int, stream: int, values: Sequence[int], dependent: bool) -> Launch:
        """The buffer is never written again, so threads can share the launch."""
        buffer = new_buffer()
        pack_into(
            buffer, 0,
            blocks, 1, 1, threads, 1, 1, shared, stream, first_attribute, (cluster > 1) + (dependent and waits),
            _BUFFER_POINTER, addressof(buffer) + _PARAMETERS, _BUFFER_SIZE, addressof(common),
            *values,
        )  # fmt: skip
        return MethodType(launch, (byref(buffer), handle, None, byref(buffer, _EXTRA)))  # the quickest partial

    return bind
