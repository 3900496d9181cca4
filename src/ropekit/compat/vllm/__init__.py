"""vLLM's RoPE functions and layers. None of them needs vLLM."""

from ._factory import get_rope
from ._layers import (
    DynamicNTKScalingRotaryEmbedding,
    LinearScalingRotaryEmbedding,
    MRotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)
from ._ops import (
    batched_rotary_embedding,
    concat_and_cache_mla_rope_fused,
    fused_qk_norm_rope,
    rotary_embedding,
    rotary_embedding_neox,
)

__all__ = [
    "DynamicNTKScalingRotaryEmbedding",
    "LinearScalingRotaryEmbedding",
    "MRotaryEmbedding",
    "RotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "batched_rotary_embedding",
    "concat_and_cache_mla_rope_fused",
    "fused_qk_norm_rope",
    "get_rope",
    "rotary_embedding",
    "rotary_embedding_neox",
]
