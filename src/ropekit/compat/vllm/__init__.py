"""vLLM's RoPE functions and layers. None of them needs vLLM."""

from .ops import batched_rotary_embedding, rotary_embedding, rotary_embedding_neox

__all__ = ["batched_rotary_embedding", "rotary_embedding", "rotary_embedding_neox"]
