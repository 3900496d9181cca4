"""Fused rotary position embedding kernels for PyTorch."""

from . import axes, scaling
from .backends import SlowPathWarning
from .options import QKNorm, Store
from .patching.modules import PatchReport, patch, unpatch
from .plans.choice import use_backend
from .rope import Rope
from .rotation import rotate

__all__ = [
    "PatchReport",
    "QKNorm",
    "Rope",
    "SlowPathWarning",
    "Store",
    "axes",
    "patch",
    "rotate",
    "scaling",
    "unpatch",
    "use_backend",
]
