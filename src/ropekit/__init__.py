"""Fused rotary position embedding kernels for PyTorch."""

from . import axes, scaling
from .backends import SlowPathWarning, use_backend
from .options import QKNorm, Store
from .rope import Rope
from .rotation import rotate

__all__ = ["QKNorm", "Rope", "SlowPathWarning", "Store", "axes", "rotate", "scaling", "use_backend"]
