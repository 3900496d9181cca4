"""Which backend runs a call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from ..core.layout import Binder, Layout

BACKENDS = ("triton", "cpu", "torch")
chosen: ContextVar[str | None] = ContextVar("ropekit_backend", default=None)


class SlowPathWarning(UserWarning):
    """A call runs in plain PyTorch instead of a fused kernel."""


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and their backward passes, on one backend: "triton", "cpu" or "torch".

    It overrides ROPEKIT_BACKEND. A call raises if that backend cannot run on its tensors' device.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, expected one of {BACKENDS}")
    token = chosen.set(name)
    try:
        yield
    finally:
        chosen.reset(token)


def asked_for() -> str | None:
    """The backend that `use_backend` or ROPEKIT_BACKEND names, if any."""
    asked = chosen.get() or os.environ.get("ROPEKIT_BACKEND")
    if asked and asked not in BACKENDS:
        raise ValueError(f"ROPEKIT_BACKEND is {asked!r}, expected one of {BACKENDS}")
    return asked


def default_for(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def unavailable(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, or None if it can."""
    if name == "torch":
        return None
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cuda" if name == "triton" and not interpreted else "cpu"
    if device.type != needed:
        return f"the {name} backend runs on {needed} tensors{' in its interpreter' * interpreted}, not {device.type}"
    return _import_error(name)


@functools.cache
def _import_error(name: str) -> str | None:
    try:
        importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        remedy = "install ropekit's `cpu` extra (Numba)" if name == "cpu" else "install Triton 3.6 or later"
        return f"the {name} backend cannot be loaded ({error}); {remedy}"
    return None


@functools.cache
def warn_slow(reason: str) -> None:
    """Say so once for each reason."""
    warnings.warn(f"ropekit runs in plain PyTorch, which is slower: {reason}", SlowPathWarning, stacklevel=2)


def prepare(layout: Layout) -> Binder | None:
    """The chosen backend's kernel for a layout, or None for the reference.

    A backend's own `prepare` may return a reason instead of a kernel, which leaves that layout to the reference.
    """
    asked = asked_for()
    name = asked or default_for(layout.device)
    if name == "torch":
        return None
    reason = unavailable(name, layout.device)
    if reason and asked:
        raise RuntimeError(f"backend {name!r} was asked for, but {reason}")
    binder = reason or importlib.import_module(f"{__name__}.{name}").prepare(layout)
    if isinstance(binder, str):
        warn_slow(binder)
        return None
    return binder
