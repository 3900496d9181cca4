"""Fused rotary position embedding kernels for PyTorch."""

from . import axes, scaling
from .backends import SlowPathWarning
from .options import QKNorm, Store, VNorm
from .patching.modules import patch, unpatch
from .patching.report import PatchReport
from .plans.choice import use_backend
from .rope import Rope
from .rotation import rotate

__version__ = "0.1.0"
__all__ = [
    "PatchReport",
    "QKNorm",
    "Rope",
    "SlowPathWarning",
    "Store",
    "VNorm",
    "axes",
    "patch",
    "rotate",
    "scaling",
    "unpatch",
    "use_backend",
]
