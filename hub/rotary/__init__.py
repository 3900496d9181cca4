"""The `rotary` kernel for `kernels.get_local_kernel`. It needs ropekit installed."""

from ropekit.compat.hf_rotary import apply_rotary, apply_rotary_transformers

from . import layers

__all__ = ["apply_rotary", "apply_rotary_transformers", "layers"]
