"""Fused rotary position embedding kernels for PyTorch."""

from . import axes, scaling
from .backends import SlowPathWarning, use_backend
from .integrations.transformers import PatchReport, patch, unpatch
from .options import QKNorm, Store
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
