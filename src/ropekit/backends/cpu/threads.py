"""Kernels run on PyTorch's own threads, so they follow `torch.get_num_threads()` and no second pool competes."""

from __future__ import annotations

import ctypes
import os

from ...call.layout import Layout
from ...call.private import native_library

MIN_ELEMENTS_A_THREAD = 1 << 16  # Fewer take about as long as waking it.


def _find_parallel_for() -> int | None:
    """The address of `torch_parallel_for`, which is part of PyTorch's stable C interface."""
    try:
        return ctypes.cast(ctypes.CDLL(native_library()).torch_parallel_for, ctypes.c_void_p).value
    except (OSError, AttributeError) as error:
        raise ImportError(f"PyTorch's thread pool was not found: {error}") from error


# Every launch reads it, and stays on the calling thread if it is null.
_parallel_for = ctypes.c_void_p(_find_parallel_for())
POOL_ADDRESS = ctypes.addressof(_parallel_for)


def grain(layout: Layout) -> int:
    """The most tokens that stay on the calling thread."""
    elements = sum([view.shape[-2] * view.shape[-1] for view in layout.sides.values()])
    return max(1, MIN_ELEMENTS_A_THREAD // max(elements, 1))


def _forget_pool() -> None:
    _parallel_for.value = None  # After a fork, OpenMP would wait for ever for threads that were not copied.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
