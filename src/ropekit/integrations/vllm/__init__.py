"""A vLLM plugin: with ROPEKIT_VLLM=1, all between a layer's qkv projection and its attention is one launch."""

from __future__ import annotations

import os

__all__ = ["register"]


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. It does nothing unless ROPEKIT_VLLM is 1."""
    if _switch("ROPEKIT_VLLM", default=False):
        projects = _switch("ROPEKIT_VLLM_PROJECTION", default=True)
        from .engine import watch_workers

        watch_workers(projects)


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} is {value!r}, expected 1 or 0")
    return value == "1" if value else default
