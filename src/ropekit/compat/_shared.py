"""What several libraries' calls have in common: argument checks, flat heads, and a table of cos, then sin."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.description import Call, Describe, Options, Outputs
from ..call.validate import MAX_HEAD_DIM, shown
from ..torch_ops.router import run, run_call

# A function of ropekit.axes and its sections. The axes themselves are built only when a plan is.
Sections = tuple[Callable[[Sequence[int]], tuple[int, ...]], tuple[int, ...]]
Settings = tuple[object, ...]


def check_tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_rank(name: str, x: Tensor, rank: int, expected: str) -> None:
    check_tensors(**{name: x})
    if x.dim() != rank:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {expected}")


def as_integer(name: str, value: Any) -> int:
    """NumPy's integers will do, and so will a tensor of one."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {shown(value)}") from None


def as_float(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be a number, got {shown(value)}") from None


def as_sections(value: Iterable[int]) -> tuple[int, ...]:
    try:
        sections = tuple(itertools.islice(value, MAX_HEAD_DIM + 1))
    except TypeError:
        raise TypeError(f"mrope_section must be a sequence of ints, got {shown(value)}") from None
    if len(sections) > MAX_HEAD_DIM:
        raise ValueError(f"mrope_section is {shown(value)}, with more entries than any head has pairs")
    return sections


def pairing(is_neox: bool) -> str:
    return "half" if is_neox else "interleaved"


def same_dtype(x: Tensor | None, cos: Tensor, sin: Tensor) -> bool:
    """Whether stepwise rounding is possible. Eager code would promote a mixed product, and round once."""
    return isinstance(x, Tensor) and x.dtype == cos.dtype == sin.dtype


def needs_grad(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)


def run_allocating(call: Call) -> Outputs:
    """Rotate q and k into tensors that the core allocates, as autograd and compilers want it to."""
    return run_call(call._replace(options=call.options._replace(inplace=False), v=None))


def run_on_copies(describe: Describe, settings: Settings, tensors: tuple[Any, ...]) -> Outputs:
    """New, differentiable results of a call on `(positions, query, key, table, offsets)`, shaped like query and key.

    `describe` takes those and then two outputs. The core would give results the heads that it was shown.
    """
    _, query, key, table, _ = tensors
    if torch.compiler.is_compiling() or needs_grad(query, key, table):
        q, k = run_allocating(describe(*settings, *tensors, None, None))
        return q.reshape(query.shape), None if key is None else k.reshape(key.shape)
    outs = _new_like(query), _new_like(key)
    run(describe, settings, (*tensors, *outs))
    return outs


def run_on_contiguous(describe: Describe, settings: Settings, tensors: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """As `run_on_copies`, but like a kernel that works in place on `query.contiguous()` and `key.contiguous()`."""
    _, query, key, *_ = tensors
    q, k = _contiguous_like(query), _contiguous_like(key)
    run(describe, settings, (*tensors, None, None) if q is query and k is key else (*tensors, q, k))
    return q, k


def _contiguous_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape) if isinstance(x, Tensor) and not x.is_contiguous() else x


def _new_like(x: Tensor | None) -> Tensor | None:
    """What is not a tensor is left for the checks to name."""
    return torch.empty_like(x) if isinstance(x, Tensor) else None


def with_heads(name: str, x: Tensor | None, tokens: Sequence[int], head_size: int) -> Tensor | None:
    """`[tokens..., heads * head_size]` or `[tokens..., heads, head_size]` as the latter. None stays None.

    Engines flatten the token axes of positions and of x independently, so either may have fewer.
    """
    if x is None:
        return None
    check_tensors(**{name: x})
    if not isinstance(head_size, int) or not 0 < head_size < 2**63:
        raise ValueError(f"head_size is {shown(head_size)}, expected a positive int")
    for rank in (len(tokens), x.dim() - 1, x.dim() - 2):
        if rank == x.dim() - 1 and rank > 0 and x.shape[-1] % head_size == 0:
            heads = x.shape[-1] // head_size
        elif rank == x.dim() - 2 and rank > 0 and x.shape[-1] == head_size:
            heads = x.shape[-2]
        else:
            continue
        own = tuple(x.shape[:rank])
        if own == tuple(tokens) if rank == len(tokens) else math.prod(own) == math.prod(tokens):
            try:
                return x.view(*tokens, heads, head_size)
            except RuntimeError:
                raise ValueError(
                    f"{name} has shape {list(x.shape)} and strides {list(x.stride())}, whose token axes cannot be "
                    f"merged: give positions those axes, not {list(tokens)}"
                ) from None
    raise ValueError(
        f"{name} has shape {list(x.shape)}, expected the token axes of positions, {list(tokens)}, "
        f"then [heads * {head_size}] or [heads, {head_size}]"
    )


def split_qkv(qkv: Tensor, q_heads: int, k_heads: int, v_heads: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three views `[tokens, heads, head_dim]` of a projection's flat result."""
    q_heads, k_heads, v_heads = [as_integer("a number of heads", count) for count in (q_heads, k_heads, v_heads)]
    heads, head_dim = q_heads + k_heads + v_heads, as_integer("head_dim", head_dim)
    expected = f"[tokens, ({shown(q_heads)} + {shown(k_heads)} + {shown(v_heads)}) * {shown(head_dim)}]"
    check_rank("qkv", qkv, 2, expected)
    if qkv.shape[1] != heads * head_dim or min(q_heads, k_heads, v_heads) < 0:
        raise ValueError(f"qkv has shape {list(qkv.shape)}, expected {expected}")
    qkv = qkv.view(qkv.shape[0], heads, head_dim)
    return qkv[:, :q_heads], qkv[:, q_heads : q_heads + k_heads], qkv[:, q_heads + k_heads :]


def unpack(cos_sin_cache: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin, `[rows, pairs]` each, of a packed table."""
    check_tensors(cos_sin_cache=cos_sin_cache)
    if cos_sin_cache.dim() != 2 or cos_sin_cache.shape[1] % 2:
        raise ValueError(
            f"cos_sin_cache has shape {list(cos_sin_cache.shape)}, expected [rows, rotary_dim] with an even rotary_dim"
        )
    pairs = cos_sin_cache.shape[1] // 2
    return cos_sin_cache[:, :pairs], cos_sin_cache[:, pairs:]


def unpack_float32(cos_sin_cache: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = unpack(cos_sin_cache)
    if cos.dtype != torch.float32:
        raise ValueError(f"cos_sin_cache has dtype {cos.dtype}, expected float32")
    return cos, sin


def table_call(
    head_size: int,
    is_neox: bool,
    sections: Sections | None,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin: tuple[Tensor, Tensor],
    offsets: Tensor | None,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    """The call of a vLLM-style layer: rounded by its table's dtype, and in place unless it has outputs."""
    options = Options(
        pairing=pairing(is_neox),
        axes=sections and sections[0](sections[1]),
        stepwise=same_dtype(query, *cos_sin),
        inplace=q_out is None,
    )
    return flat_call(Call(options, query, key, *cos_sin, positions, offsets, q_out=q_out, k_out=k_out), head_size)


def flat_call(call: Call, head_size: int) -> Call:
    """Complete a serving engine's call: its heads may be flat, and its table, a value a pair, sets rotary_dim."""
    check_tensors(positions=call.positions, query=call.q)
    tokens = call.positions.shape[0 if call.options.axes is None else 1 :]
    offsets = call.offsets
    if offsets is not None:
        check_tensors(offsets=offsets)
        if offsets.shape != tokens and offsets.shape != (math.prod(tokens),):
            raise ValueError(f"offsets has shape {list(offsets.shape)}, expected one a position: {list(tokens)}")
        offsets = offsets.view(tokens)
    return call._replace(
        options=call.options._replace(rotary_dim=2 * call.cos.shape[-1]),
        q=with_heads("query", call.q, tokens, head_size),
        k=with_heads("key", call.k, tokens, head_size),
        q_out=with_heads("query", call.q_out, tokens, head_size),
        k_out=with_heads("key", call.k_out, tokens, head_size),
        offsets=offsets,
    )
