"""The operation in plain PyTorch: its definition, and the fallback on any device."""

from .angles import cos_sin
from .backward import norm_backward, table_gradients
from .forward import forward
from .writes import run, run_on_memory

__all__ = ["cos_sin", "forward", "norm_backward", "run", "run_on_memory", "table_gradients"]
