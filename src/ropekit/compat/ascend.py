"""The RoPE kernel of `vllm_ascend.ops.triton`."""

from __future__ import annotations

from torch import Tensor

from ..call.description import Call, Options
from ..call.validate import shown
from ._shared import as_integer, check_rank, check_tensors, pairing, run_on_contiguous, unpack

__all__ = ["init_device_properties_triton", "rope_forward_triton"]


def init_device_properties_triton() -> None:
    """Upstream's kernel needs this before its first launch. ropekit's needs no set-up, so it does nothing."""


def rope_forward_triton(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    cos_sin_cache: Tensor | int | None = None,
    positions: Tensor | bool | None = None,
    rope_dim: int = -1,
    is_neox_style: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rope_dim` values of q and k, `[tokens, heads, head_dim]`, with single rounding.

    Each of the two is overwritten and returned if it is contiguous. Otherwise its result is a new, contiguous tensor.
    Give a packed `cos_sin_cache` `[rows, rope_dim]` and `positions` `[tokens]`, or cos and sin
    `[tokens, rope_dim / 2]`. The older signature, `(q, k, cos, sin, rope_dim, is_neox_style)`, works too.
    """
    if isinstance(cos_sin_cache, int):
        rope_dim, is_neox_style = cos_sin_cache, is_neox_style if positions is None else bool(positions)
        cos_sin_cache = positions = None
    return run_on_contiguous(_describe, (rope_dim, is_neox_style), (positions, q, k, cos_sin_cache, cos, sin))


def _describe(
    rope_dim: int,
    is_neox: bool,
    positions: Tensor | None,
    q: Tensor,
    k: Tensor,
    table: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    q_out: Tensor | None,
    k_out: Tensor | None,
) -> Call:
    check_rank("q", q, 3, "[tokens, heads, head_dim]")
    rope_dim = -1 if rope_dim == -1 else as_integer("rope_dim", rope_dim)
    optional = {"cos": cos, "sin": sin, "cos_sin_cache": table, "positions": positions}
    check_tensors(**{name: value for name, value in optional.items() if value is not None})
    if table is not None and positions is not None:
        cos, sin = unpack(table)
        if rope_dim not in (-1, table.shape[1]):
            raise ValueError(f"rope_dim is {shown(rope_dim)}, but cos_sin_cache has shape {list(table.shape)}")
    elif cos is not None and sin is not None:
        cos, sin, positions = _row_a_token("cos", cos, rope_dim), _row_a_token("sin", sin, rope_dim), None
    else:
        raise ValueError("give either cos and sin, or cos_sin_cache and positions")
    rotary_dim = 2 * cos.shape[-1] if rope_dim == -1 else rope_dim
    options = Options(rotary_dim=rotary_dim, pairing=pairing(is_neox), inplace=q_out is None)
    return Call(options, q, k, cos, sin, positions, q_out=q_out, k_out=k_out)


def _row_a_token(name: str, table: Tensor, rope_dim: int) -> Tensor:
    """Callers add axes of size 1 around the tokens, and upstream reads the first `rope_dim / 2` columns."""
    if table.dim() < 2 or sum([size != 1 for size in table.shape[:-1]]) > 1 or 2 * table.shape[-1] < rope_dim:
        raise ValueError(
            f"{name} has shape {list(table.shape)}, expected [tokens, rope_dim / 2]; rope_dim is {shown(rope_dim)}"
        )
    table = table.flatten(0, -2)
    return table if rope_dim == -1 else table[:, : rope_dim // 2]
