"""The optional steps around the rotation: a norm before it, and a cache write after it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor


@dataclass(eq=False)
class QKNorm:
    """RMS-normalise each whole head before the rotation: `x * rsqrt(mean(x²) + eps) * (weight + weight_offset)`.

    The arithmetic is float32 (float64 for float64 inputs), and nothing is rounded before the rotation.

    Args:
        q_weight, k_weight: `[head_dim]` or `[heads, head_dim]` in any float dtype. None normalises without scaling.
        eps: Added to the mean square.
        weight_offset: Added to the weights; 1 for Gemma-style norms.
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    _: KW_ONLY
    eps: float = 1e-6
    weight_offset: float = 0.0


@dataclass(eq=False, kw_only=True)
class Store:
    """Also write the rotated k, and v as it is, into a KV cache. Only the rows that `slots` names are overwritten.

    Args:
        k_cache, v_cache: `[slots, heads, dim]` or `[pages, page_size, heads, dim]`, of any strides, in k's dtype or
            FP8 (e4m3fn, e5m2). FP8 caches get the value rounded to k's dtype, divided by the scale and saturated.
        slots: int32 or int64, one for each token. A negative slot is skipped. Slots must not repeat.
        v: Laid out like k, with its own number of heads and width.
        k_scale, v_scale: For FP8 caches: a tensor of one value, or of one for each head.
        keep_k: If false, k goes to the cache only, and the call returns None for it.
    """

    k_cache: Tensor
    slots: Tensor
    v: Tensor | None = None
    v_cache: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    keep_k: bool = True
