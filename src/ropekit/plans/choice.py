"""Which backend runs a call."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .. import backends
from ..backends import warn_slow
from ..call.layout import Binder, Layout
from ..call.threads import on_new_thread
from ..call.validate import shown

BACKENDS = ("triton", "cpu", "torch")
chosen: ContextVar[str | None] = ContextVar("ropekit_backend", default=None)

_loaded: dict[str, Any] = {}  # a backend's module, or why it cannot be imported
_import_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit half an import.
    os.register_at_fork(
        before=_import_lock.acquire, after_in_parent=_import_lock.release, after_in_child=_import_lock.release
    )


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and their backward passes, on one backend: "triton", "cpu" or "torch".

    It overrides ROPEKIT_BACKEND. A call raises if that backend cannot run on its tensors' device, or lacks an option.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend is {shown(name)}, expected one of {BACKENDS}")
    token = chosen.set(name)
    try:
        yield
    finally:
        chosen.reset(token)


def asked_for() -> str | None:
    """The backend that `use_backend` or ROPEKIT_BACKEND names, if any."""
    asked = chosen.get() or os.environ.get("ROPEKIT_BACKEND")
    if asked and asked not in BACKENDS:
        raise ValueError(f"ROPEKIT_BACKEND is {shown(asked)}, expected one of {BACKENDS}")
    return asked


def default_for(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def unavailable(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, or None if it can."""
    if name == "torch":
        return None
    interpreted = name == "triton" and interprets_triton()
    needed = "cuda" if name == "triton" and not interpreted else "cpu"
    if device.type != needed:
        return f"the {name} backend runs on {needed} tensors{' in its interpreter' * interpreted}, not {device.type}"
    if name not in _loaded:
        on_new_thread(lambda: _load(name))  # An import that Ctrl-C cuts short cannot be repeated.
    return _loaded[name] if isinstance(_loaded[name], str) else None


def _load(name: str) -> None:
    with _import_lock:
        try:
            _loaded[name] = importlib.import_module(f"{backends.__name__}.{name}")
        except Exception as error:  # Another release of Triton or Numba can raise anything.
            remedy = "install ropekit's `cpu` extra (Numba)" if name == "cpu" else "install Triton 3.6 or later"
            _loaded[name] = f"the {name} backend cannot be loaded ({error}); {remedy}"


def fall_back(reason: str) -> None:
    """Warn that the reference takes over, or raise if another backend was picked."""
    asked = asked_for()
    if asked is None:
        warn_slow(reason)
    elif asked != "torch":
        raise RuntimeError(f"backend {asked!r} was asked for, but {reason}")


def prepare(layout: Layout) -> Binder | None:
    """The chosen backend's kernel for a layout, or None for the reference."""
    name = asked_for() or default_for(layout.device)
    if name == "torch":
        return None
    reason = unavailable(name, layout.device)
    if reason is None and (unknown := layout.features() - _loaded[name].IMPLEMENTS):
        reason = f"the {name} backend does not implement {', '.join(sorted(unknown))}"
    if reason is not None:
        fall_back(reason)
        return None
    try:
        return _loaded[name].prepare(layout)
    except backends.PastLimit as limit:
        warn_slow(str(limit))
        return None
