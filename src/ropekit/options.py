"""The optional steps around the rotation: norms, and a cache write."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor


@dataclass(eq=False)
class QKNorm:
    """Normalise each whole head before the rotation: `x * rsqrt(mean(x²) + eps) * (weight + weight_offset) + bias`.

    The arithmetic is float32 (float64 for float64 inputs), and nothing is rounded between norm and rotation.

    Args:
        q_weight, k_weight: `[head_dim]` or `[heads, head_dim]` in any float dtype. None normalises without scaling.
        eps: Added to the mean square. None is the arithmetic's machine epsilon, as in `nn.RMSNorm`.
        weight_offset: Added to the weights; 1 for Gemma-style norms.
        subtract_mean: Centres x first, which makes it a LayerNorm.
        q_bias, k_bias: Shaped as a weight may be.
        across_heads: One statistic for all of a token's q heads, and one for its k heads. Weights and biases may then
            also be `[heads * head_dim]`.
        after_rotation: The norm follows the rotation.
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    _: KW_ONLY
    eps: float | None = 1e-6
    weight_offset: float = 0.0
    subtract_mean: bool = False
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    across_heads: bool = False
    after_rotation: bool = False


@dataclass(eq=False)
class VNorm:
    """Normalise each head of v before it is stored: `v * rsqrt(mean(v²) + eps) * (weight + weight_offset)`.

    The arithmetic is float32 (float64 for float64 inputs), and is rounded once, to v's dtype. With `inplace=True`, v is
    overwritten with the result; otherwise it is left alone.

    Args:
        weight: `[v's head_dim]` in any float dtype. None normalises without scaling.
        eps, weight_offset: As in `QKNorm`.
    """

    weight: Tensor | None
    eps: float | None = 1e-6
    weight_offset: float = 0.0


@dataclass(eq=False, kw_only=True)
class Store:
    """Also write the rotated k, and v, into a KV cache. Only the rows that `slots` names are overwritten.

    Args:
        k_cache, v_cache: `[slots, heads, dim]` or `[pages, page_size, heads, dim]`, of any strides, in k's dtype or
            FP8; for a float32 k, also in float16 or bfloat16. FP8 caches get the value rounded to k's dtype, divided by
            the scale and saturated.
        slots: int32 or int64, `page * page_size + place` for each token. A negative slot is skipped, and no other may
            repeat.
        v: Laid out like k, with its own number of heads and width.
        k_scale, v_scale: For FP8 caches: a tensor of one value, or of one for each head.
        keep_k: If false, k goes to the cache only, and the call returns None for it.
        v_norm: Normalises v on its way.
    """

    k_cache: Tensor
    slots: Tensor
    v: Tensor | None = None
    v_cache: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    keep_k: bool = True
    v_norm: VNorm | None = None
