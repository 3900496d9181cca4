"""Making the tables that a layer keeps. They outlive the call that made them, and so must bear no mark of its mode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

from ..call import private
from ..call.threads import on_new_thread
from ..call.validate import shown

Made = TypeVar("Made")

# The longest published context has 10 million positions of 128 values.
MAX_ROWS, MAX_VALUES = 2**27, 2**33


def check_size(source: str, rows: float, width: int) -> None:
    if not rows <= min(MAX_ROWS, MAX_VALUES // width):
        raise ValueError(
            f"{source} would need a table of {shown(rows)} rows of {width} values, above the limits of {MAX_ROWS} rows "
            f"and {MAX_VALUES} values; ropekit.Rope needs no table"
        )


def is_watched() -> bool:
    """Whether a dispatch mode, torch.func or jit.trace sees the operators that run."""
    return private.mode_is_active() or private.functorch_is_active() or torch.jit.is_tracing()


def outside_modes(make: Callable[[], Made], device: torch.device | None = None) -> Made:
    """`make()`, with plain tensors whose making nothing records. `device` is where it computes, if not on the CPU.

    Under torch.func they would be wrappers, and selective checkpointing would miss their operators when it recomputes.
    """
    if torch.compiler.is_dynamo_compiling():
        return make()
    if not is_watched() and not torch.overrides.has_torch_function_unary(None):  # which asks for a function mode
        with torch.inference_mode(False):  # A later training step saves a table for its backward.
            return make()
    stream = torch.cuda.current_stream(device) if device is not None and device.type == "cuda" else None

    def on_the_callers_stream() -> Made:
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            return make()

    return on_new_thread(on_the_callers_stream)
