"""What the probes of rotations and norms share."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..call.private import autocast_off
from ..plans.choice import use_backend


class Unrecognised(Exception):
    """Something must stay as it is. The message is the reason that the report gives."""


class _OfOneThread(type):
    """A category of warnings that takes in all that one thread raises."""

    thread: int

    def __subclasscheck__(cls, other: type) -> bool:
        return threading.get_ident() == cls.thread


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Plain CPU arithmetic without warnings, whatever default device or autocast the caller is under."""
    # warnings.catch_warnings would silence other threads too, and undo what they change meanwhile.
    silence = ("ignore", None, _OfOneThread("Probing", (Warning,), {"thread": threading.get_ident()}), None, 0)
    filters: Any = warnings.filters
    filters.insert(0, silence)
    on_cpu = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")  # It slows every operator.
    try:
        with on_cpu, torch.no_grad(), autocast_off(torch.device("cpu")), use_backend("torch"):
            yield
    finally:
        for each in (filters, warnings.filters):  # Another thread may have put a copy in its place.
            attempt(list.remove, each, silence)


@functools.lru_cache(maxsize=512)
def noise(*shape: int, seed: int) -> Tensor:
    """float32 values of many magnitudes, small enough to multiply in float16. They are shared: hand out only copies."""
    generator = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False):
        values = torch.randn(shape, dtype=torch.float32, generator=generator)
        return values * torch.randint(-4, 5, shape, generator=generator).float().exp2()


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of someone else's function, or None if it refuses these arguments."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def is_close(ours: Tensor, theirs: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether a few roundings to the coarsest of these dtypes, or to float32, explain the difference."""
    eps = max(torch.finfo(dtype).eps for dtype in (*dtypes, theirs.dtype, torch.float32))
    return bool((ours.double() - theirs.double()).abs().max() <= 4 * eps * ours.abs().max())
