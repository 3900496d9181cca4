"""The `rotary` kernel of the Hugging Face kernel hub."""

from __future__ import annotations

from torch import Tensor

from ..call.description import Call, Options
from ..call.validate import check_integer
from ..torch_ops.router import run
from ._shared import check_tensors, same_dtype

__all__ = ["apply_rotary", "apply_rotary_transformers"]


def apply_rotary(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool) -> None:
    """Write `x1 * cos - x2 * sin` to out1 and `x1 * sin + x2 * cos` to out2; `conj` negates sin.

    The outputs are shaped like x1 and x2, and may be x1 and x2. cos and sin broadcast. Rounding is stepwise if they
    have x1's dtype, and single otherwise.
    """
    if out1 is x1 and out2 is x2:
        run(_describe_pairs, (conj, True), (x1, x2, cos, sin, None, None))
    else:
        run(_describe_pairs, (conj, False), (x1, x2, cos, sin, out1, out2))


def apply_rotary_transformers(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """New, rotated q and k, with their heads on axis `unsqueeze_dim`. Differentiable.

    cos and sin are `[batch, seq, head_dim]`, whose halves may differ, or hold a value a pair. Rounding is stepwise if
    they have q's dtype, and single otherwise.
    """
    return run(_describe_heads, (unsqueeze_dim,), (q, k, cos, sin))


def _describe_pairs(
    conj: bool,
    inplace: bool,
    x1: Tensor,
    x2: Tensor,
    cos: Tensor,
    sin: Tensor,
    out1: Tensor | None,
    out2: Tensor | None,
) -> Call:
    check_tensors(x1=x1, x2=x2, cos=cos, sin=sin)
    if not inplace:
        check_tensors(out1=out1, out2=out2)
    for name, x in (("x2", x2), ("out1", out1), ("out2", out2)):
        if x is not None and x.shape != x1.shape:
            raise ValueError(f"{name} has shape {list(x.shape)}, expected that of x1, {list(x1.shape)}")
    for name, table in (("cos", cos), ("sin", sin)):
        sizes = zip(table.shape[::-1], x1.shape[::-1], strict=False)
        if table.dim() > x1.dim() or any(size != 1 and size != full for size, full in sizes):
            raise ValueError(f"{name} has shape {list(table.shape)}, which does not broadcast to {list(x1.shape)}")

    # An axis along which the angles repeat serves as the heads, so that they are read once. Without one, add one.
    shared = [a for a in range(-2, -x1.dim() - 1, -1) if all(t.dim() < -a or t.shape[a] == 1 for t in (cos, sin))]
    cos, sin = cos.expand(x1.shape), sin.expand(x1.shape)
    if shared and x1.shape[shared[0]] > 0:
        head_axis = shared[0]
        cos, sin = cos.select(head_axis, 0), sin.select(head_axis, 0)
    else:
        head_axis = -2
        x1, x2 = x1.unsqueeze(-2), x2.unsqueeze(-2)
        if out1 is not None and out2 is not None:
            out1, out2 = out1.unsqueeze(-2), out2.unsqueeze(-2)
    options = Options(
        head_axis=head_axis,
        pairing="two_tensors",
        inverse=bool(conj),
        stepwise=same_dtype(x1, cos, sin),
        inplace=inplace,
    )
    return Call(options, x1, x2, cos, sin, q_out=out1, k_out=out2)


def _describe_heads(unsqueeze_dim: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    check_tensors(q=q, cos=cos, sin=sin)
    check_integer("unsqueeze_dim", unsqueeze_dim)
    pairs = q.shape[-1] // 2
    for name, table in (("cos", cos), ("sin", sin)):
        if table.dim() == 0 or table.shape[-1] not in (pairs, 2 * pairs):
            raise ValueError(f"{name} has shape {list(table.shape)}, expected a width of {pairs} or {2 * pairs}")
    if cos.dim() >= q.dim():
        raise ValueError(
            f"cos has shape {list(cos.shape)}, expected fewer axes than q {list(q.shape)}: it gets one more"
        )
    head_axis = unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - cos.dim() - 1
    if cos.shape[-1] != sin.shape[-1]:
        cos, sin = cos[..., :pairs], sin[..., :pairs]
    return Call(Options(head_axis=head_axis, stepwise=same_dtype(q, cos, sin)), q, k, cos, sin)
