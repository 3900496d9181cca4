"""The GPU backend."""

import triton
from torch.torch_version import TorchVersion

if TorchVersion(triton.__version__) < "3.6":
    raise ImportError(f"Triton is {triton.__version__}")

from .. import IN_EVERY_KERNEL
from .launch import Launcher as prepare

IMPLEMENTS = IN_EVERY_KERNEL | {"hidden", "hidden_scale", "packed"}
IMPLEMENTS |= {f"{side}_matrix{part}" for side in "qkv" for part in ("", "_bias", "_scale")}

__all__ = ["IMPLEMENTS", "prepare"]
