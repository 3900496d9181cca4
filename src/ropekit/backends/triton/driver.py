"""Launching a compiled kernel through the CUDA driver, on arguments packed once.

Triton's own launcher costs several times as much host time, differs between releases and needs a C compiler.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch

from ...call.constants import gpu_driver
from ...call.layout import Launch
from ...call.private import current_cuda_device

SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.
_METADATA = ("global_scratch_size", "profile_scratch_size", "num_ctas", "num_warps", "shared", "launch_pdl", "name")

# One buffer holds a launch: CUlaunchConfig, two CUlaunchAttributes, the `extra` list, the parameters' size, them.
_HEADER = "<7I4xQQI4x" + "I4x3I52x" + "I4xi60x" + "5Q" + "Q"
_CLUSTER, _DEPENDENT, _EXTRA, _SIZE, _PARAMETERS = 56, 128, 200, 240, 248
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0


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
    """Why a kernel does not have the plain form that `DriverKernel` assumes, or None if it has."""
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
def load(compiled: Any, parameters: int, cluster: int, index: int) -> DriverKernel:
    return DriverKernel(compiled, parameters, cluster, index)


class DriverKernel:
    """A kernel loaded on one device, for the life of the process."""

    def __init__(self, compiled: Any, parameters: int, cluster: int, index: int) -> None:
        module, self.function = c_void_p(), c_void_p()
        with _on_device(index):
            _call("cuModuleLoadData", byref(module), compiled.asm["cubin"])
            _call("cuModuleGetFunction", byref(self.function), module, compiled.metadata.name.encode())
            _call("cuFuncSetAttribute", self.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, compiled.metadata.shared)
        self.handle = c_void_p.from_param(self.function.value)  # ctypes would convert it on each call.
        self.index = index
        self.several_devices = torch.cuda.device_count() > 1
        self.threads, self.shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        self.cluster, self.first_attribute = cluster, _CLUSTER if cluster > 1 else _DEPENDENT
        self.waits = bool(compiled.metadata.launch_pdl)  # whether its code waits for the previous kernel
        packer = struct.Struct(f"{_HEADER}{parameters}q{8 * SCRATCH_POINTERS}x")
        self.pack_into, self.size = packer.pack_into, packer.size - _PARAMETERS
        self.buffer_type = ctypes.c_uint64 * (packer.size // 8)

    def bind(self, blocks: int, stream: int, values: Sequence[int], dependent: bool) -> Launch:
        """The buffer is never written again, so threads can share the launch."""
        buffer = self.buffer_type()
        base, attributes = ctypes.addressof(buffer), (self.cluster > 1) + (dependent and self.waits)
        self.pack_into(
            buffer, 0,
            blocks, 1, 1, self.threads, 1, 1, self.shared, stream, base + self.first_attribute, attributes,
            _CLUSTER_DIMENSION, self.cluster, 1, 1,
            _PROGRAMMATIC_STREAM_SERIALIZATION, 1,
            _BUFFER_POINTER, base + _PARAMETERS, _BUFFER_SIZE, base + _SIZE, _END,
            self.size, *values,
        )  # fmt: skip
        arguments = (byref(buffer), self.handle, None, byref(buffer, _EXTRA))
        launch_kernel, index, several_devices = gpu_driver().cuLaunchKernelEx, self.index, self.several_devices

        def launch() -> None:
            # The direct attempt also fails, harmlessly, on a thread that has no CUDA context yet.
            if (several_devices and current_cuda_device() != index) or launch_kernel(*arguments):
                with _on_device(index):
                    _call("cuLaunchKernelEx", *arguments)

        return launch
