"""What the probes of rotations and norms share."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..call.private import autocast_off


class Unrecognised(Exception):
    """Something must stay as it is. The message is the reason that the report gives."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Plain CPU arithmetic, whatever default device or autocast the caller is under."""
    with torch.device("cpu"), torch.no_grad(), autocast_off(torch.device("cpu")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def noise(*shape: int, seed: int) -> Tensor:
    """float32 values of many magnitudes, small enough to multiply in float16. The global generator is left alone."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, dtype=torch.float32, generator=generator)
    return values * torch.randint(-4, 5, shape, generator=generator).float().exp2()


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of someone else's function, or None if it refuses these arguments."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None
