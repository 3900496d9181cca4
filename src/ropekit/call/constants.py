"""Host values that kernels read: how a call carries them, and their upload."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import private
from .threads import on_new_thread

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NO_FACTOR = struct.pack("<d", 1.0).hex()


def pack_frequencies(inv_freq: Sequence[float], factor: float) -> str:
    """Host frequencies and the factor on cos and sin as one string: a constant to every tracer, and hashed once."""
    return struct.pack(f"<{len(inv_freq) + 1}d", *inv_freq, factor).hex()


@private.assume_constant_result
def unpack_frequencies(packed: str) -> tuple[tuple[float, ...], float]:
    values = struct.unpack(f"<{len(packed) // 16}d", bytes.fromhex(packed))
    return values[:-1], values[-1]


def without_factor(packed: str) -> str:
    return packed[:-16] + _NO_FACTOR


def count_frequencies(packed: str) -> int:
    return len(packed) // 16 - 1


@private.assume_constant_result
def fixed_point_turns(packed: str) -> tuple[int, ...]:
    """Each pair's turns a position, times 2^64, as an int64. Times a position, whole turns overflow away."""
    turns = [round(math.fmod(value / math.tau, 1) * 2**64) for value in unpack_frequencies(packed)[0]]
    return tuple([(value + 2**63) % 2**64 - 2**63 for value in turns])


@functools.cache
def gpu_driver() -> ctypes.CDLL:
    # CDLL releases the GIL, which matters when a launch blocks on a full queue.
    return ctypes.CDLL(
        "libamdhip64.so" if torch.version.hip else "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    )


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that nothing may write. On a GPU it is never freed, since a captured graph may read it at any time."""
    return (_kept if device.type == "cuda" else _recent)(values, dtype, device)


def _upload(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    def upload() -> Tensor:
        with _sparing_captures() if device.type == "cuda" else contextlib.nullcontext(), torch.inference_mode(False):
            return torch.tensor(values, dtype=dtype, device=device)

    return on_new_thread(upload)


_recent = functools.lru_cache(maxsize=16)(_upload)
_uploaded: dict[tuple[Any, ...], Tensor] = {}


def _kept(*key: Any) -> Tensor:
    # functools.cache could give two racing threads two tensors, and keep only one.
    return _uploaded[key] if key in _uploaded else _uploaded.setdefault(key, _upload(*key))


@contextlib.contextmanager
def _sparing_captures() -> Iterator[None]:
    """By default, a copy from the host spoils a graph capture on any thread of the process."""
    exchange = getattr(gpu_driver(), f"{'hip' if torch.version.hip else 'cu'}ThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def _frequencies(packed: str, device: str) -> Tensor:
    inv_freq, factor = unpack_frequencies(packed)
    if device == "cpu":
        return torch.tensor((*inv_freq, factor), dtype=torch.float64, device=device)
    return constant((*inv_freq, factor), torch.float64, torch.device(device)).clone()


def _fake_frequencies(packed: str, device: str) -> Tensor:
    return torch.empty(count_frequencies(packed) + 1, dtype=torch.float64, device=device)


_library = torch.library.Library("ropekit", "FRAGMENT")
_library.define("frequencies(str packed, str device) -> Tensor")  # jit.trace cannot record a Device
_library.impl("frequencies", _frequencies, "CompositeExplicitAutograd")
torch.library.register_fake("ropekit::frequencies", _fake_frequencies, lib=_library)


def traced_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if private.is_decomposing() and private.is_decomposing_export():  # An exported program can gain no constants.
        return torch.cat([torch.full((1,), value, dtype=dtype, device=device) for value in values])
    return torch.tensor(values, dtype=dtype, device=device)


def frequencies_on(frequencies: str, device: torch.device) -> Tensor:
    """The float64 inv_freq of packed frequencies, in a way that every tracer can follow."""
    return torch.ops.ropekit.frequencies.default(frequencies, str(device))[:-1]
