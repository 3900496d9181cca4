"""What several libraries' calls have in common: flat heads, and a table that packs cos before sin."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.call import Call, Options


def check_tensors(**named: Any) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_rank(name: str, x: Any, rank: int, expected: str) -> None:
    check_tensors(**{name: x})
    if x.dim() != rank:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {expected}")


def pairing(is_neox: bool) -> str:
    return "half" if is_neox else "interleaved"


def same_dtype(x: Any, table: Any) -> bool:
    """Whether stepwise rounding is possible. Eager code would promote a mixed product, and round once."""
    return isinstance(x, Tensor) and isinstance(table, Tensor) and x.dtype == table.dtype


def with_heads(name: str, x: Any, token_rank: int, head_size: int) -> Any:
    """`[tokens..., heads * head_size]` or `[tokens..., heads, head_size]` as the latter. None stays None."""
    if x is None:
        return None
    check_tensors(**{name: x})
    if not isinstance(head_size, int) or head_size <= 0:
        raise ValueError(f"head_size is {head_size!r}, expected a positive int")
    if x.dim() == token_rank + 1 and x.shape[-1] % head_size == 0:
        return x.view(*x.shape[:-1], x.shape[-1] // head_size, head_size)
    if x.dim() == token_rank + 2 and x.shape[-1] == head_size:
        return x
    raise ValueError(
        f"{name} has shape {list(x.shape)}, expected the {token_rank} token axes of positions, "
        f"then [heads * {head_size}] or [heads, {head_size}]"
    )


def split_qkv(qkv: Any, q_heads: int, k_heads: int, v_heads: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three views `[tokens, heads, head_dim]` of a projection's flat result."""
    heads = q_heads + k_heads + v_heads
    expected = f"[tokens, ({q_heads} + {k_heads} + {v_heads}) * {head_dim}]"
    check_rank("qkv", qkv, 2, expected)
    if qkv.shape[1] != heads * head_dim or min(q_heads, k_heads, v_heads) < 0:
        raise ValueError(f"qkv has shape {list(qkv.shape)}, expected {expected}")
    qkv = qkv.view(qkv.shape[0], heads, head_dim)
    return qkv[:, :q_heads], qkv[:, q_heads : q_heads + k_heads], qkv[:, q_heads + k_heads :]


def unpack(cos_sin_cache: Any) -> tuple[Tensor, Tensor]:
    """cos and sin, `[rows, pairs]` each, of a packed table."""
    check_tensors(cos_sin_cache=cos_sin_cache)
    if cos_sin_cache.dim() != 2 or cos_sin_cache.shape[1] % 2:
        raise ValueError(
            f"cos_sin_cache has shape {list(cos_sin_cache.shape)}, expected [rows, rotary_dim] with an even rotary_dim"
        )
    pairs = cos_sin_cache.shape[1] // 2
    return cos_sin_cache[:, :pairs], cos_sin_cache[:, pairs:]


def flat_call(
    options: Options, head_size: int, positions: Any, query: Any, key: Any, cos: Tensor, sin: Tensor, offsets: Any
) -> Call:
    """The call of the serving engines: heads may be flat, and the table has a value for each pair."""
    check_tensors(positions=positions, query=query)
    tokens = positions.shape[options.axes is not None :]
    if offsets is not None:
        check_tensors(offsets=offsets)
        if offsets.shape != tokens:
            if offsets.dim() != 1 or offsets.numel() != tokens.numel():
                raise ValueError(f"offsets has shape {list(offsets.shape)}, expected one a position: {list(tokens)}")
            offsets = offsets.view(tokens)
    q, k = with_heads("query", query, len(tokens), head_size), with_heads("key", key, len(tokens), head_size)
    return Call(options._replace(rotary_dim=2 * cos.shape[-1]), q, k, cos, sin, positions, offsets)
