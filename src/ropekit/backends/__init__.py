"""The implementations of a call, and how one says that it cannot run something.

`reference` runs everything. `triton` and `cpu` each have `IMPLEMENTS`, the names from `Layout.features` that they know,
and `prepare`, which turns a `Layout` into a `Binder`.
"""

from __future__ import annotations

import functools
import warnings

# fmt: off
IN_EVERY_KERNEL = {
    "head_axis", "rotary_dim", "q_start", "k_start", "pairing", "out_pairing", "axes", "frequencies",
    "position_divisor", "inverse", "transpose", "stepwise", "inplace", "keep_k", "out_dtype", "eps", "weight_offset",
    "subtract_mean", "across_heads", "after_rotation", "shift", "v_eps", "v_weight_offset", "angles_by_head",
    "q", "k", "v", "cos", "sin", "positions", "offsets", "inv_freq", "q_weight", "k_weight", "q_out", "k_out", "v_out",
    "v_weight", "k_cache", "v_cache", "slots", "k_scale", "v_scale", "q_grad", "k_grad", "q_sums", "k_sums",
    "q_bias", "k_bias", "q_bias_sums", "k_bias_sums", "q_out_scale", "k_out_scale", "v_out_scale",
    "float16", "bfloat16", "float32", "float64", "int32", "int64", "float8_e4m3fn", "float8_e5m2",
    "float8_e4m3fnuz", "float8_e5m2fnuz",
}
# fmt: on


class SlowPathWarning(UserWarning):
    """A call runs in plain PyTorch instead of a fused kernel."""


class PastLimit(Exception):
    """A kernel has a call's features, but not at this size or on this processor. The message names the limit."""


class Broken(Exception):
    """A backend cannot run here at all. The message says why."""


@functools.cache
def warn_slow(reason: str) -> None:
    """Say so once for each reason."""
    warnings.warn(f"ropekit runs in plain PyTorch, which is slower: {reason}", SlowPathWarning, stacklevel=2)
