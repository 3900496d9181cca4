"""The GPU backend."""

from .launch import Launcher as prepare

__all__ = ["prepare"]
