"""`rotate`, and the reading of the arguments that it shares with `Rope`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from .core.call import Call, Options
from .core.dispatch import run
from .core.validate import check_integer, check_pairing
from .options import QKNorm, Store


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    pairing: str = "half",
    axes: Sequence[int] | None = None,
    head_axis: int = -2,
    inverse: bool = False,
    norm: QKNorm | None = None,
    store: Store | None = None,
    inplace: bool = False,
    out: tuple[Tensor, Tensor | None] | None = None,
    rounding: str = "single",
) -> tuple[Tensor, Any]:
    """Rotate q and k by the angles whose cos and sin are given, in one kernel, and return `(q, k)`.

    Inputs are untouched and the results are new, dense tensors, unless `inplace` or `out` says otherwise.
    The call is differentiable without `inplace`, `out` and `store`.

    Args:
        q, k: `[tokens..., heads, head_dim]` of any strides, in float16, bfloat16, float32 or float64.
            They may differ in heads. k may be None.
        cos, sin: `rotary_dim / 2` wide (a value per pair) or `rotary_dim` wide (a value per element). Without
            `positions` their leading axes follow the token axes; with it they are tables `[rows, width]`.
        positions: int32 or int64 rows of the table, following the token axes: leading axes may be 1 or left out.
            A row outside the table raises IndexError on the CPU, and makes the token's rotated values NaN on a GPU.
        rotary_dim, rotary_start: Which values of a head rotate; by default all from `rotary_start` on.
        pairing: "half" pairs i with i + rotary_dim / 2; "interleaved" pairs 2i with 2i + 1.
        axes: For each pair, the axis of `positions`, then `[n_axes, tokens...]`, that it follows.
        head_axis: 1 reads `[batch, heads, seq, head_dim]`.
        inverse: Negates sin.
        norm: Normalises each head first.
        store: Also writes k and v into a cache.
        inplace: Overwrites q and k.
        out: Overwrites these two tensors.
        rounding: "single" computes in float32 (float64 for float64) and rounds once. "stepwise" rounds each product
            and the sum to q's dtype, as eager PyTorch does; it needs cos and sin in that dtype, and no norm.
    """
    if axes is not None and type(axes) is not tuple:
        axes = as_axes(axes)
    geometry = (None, rotary_dim, rotary_start, pairing, axes, None)
    if norm is None and store is None and out is None:  # as `apply` would, without the cost of calling it
        new = run(_describe, (geometry, head_axis, inverse, None, None, inplace, rounding), (q, k, cos, sin, positions))
        return (q, k) if inplace else new
    return apply(geometry, q, k, cos, sin, positions, head_axis, inverse, norm, store, inplace, out, rounding)


def as_axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(axes.tolist() if hasattr(axes, "tolist") else axes)
    except TypeError:
        raise TypeError(f"axes must be a sequence of ints, got {axes!r}") from None


def apply(
    geometry: tuple[Any, ...],
    q: Tensor,
    k: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    head_axis: int,
    inverse: bool,
    norm: QKNorm | None,
    store: Store | None,
    inplace: bool,
    out: Any,
    rounding: str,
) -> tuple[Tensor, Any]:
    """Flatten a public call into settings and tensors, which `_describe` reads only when there is no plan yet."""
    tensors: tuple[Any, ...] = (q, k, cos, sin, positions)
    norm_settings, keep_k = None, None
    if norm is not None:
        if not isinstance(norm, QKNorm):
            raise TypeError(f"norm must be a ropekit.QKNorm or None, got {type(norm).__name__}")
        norm_settings = (norm.eps, norm.weight_offset)
        tensors += (norm.q_weight, norm.k_weight)
    if store is not None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be a ropekit.Store or None, got {type(store).__name__}")
        keep_k = bool(store.keep_k)
        tensors += (store.v, store.k_cache, store.v_cache, store.slots, store.k_scale, store.v_scale)
    if out is not None:
        _check_out(out, q, k, inplace, keep_k)
        inplace = out[0] is q and out[1] is k
        if not inplace:
            tensors += tuple(out)

    new = run(_describe, (geometry, head_axis, inverse, norm_settings, keep_k, inplace, rounding), tensors)
    if inplace:
        return q, None if keep_k is False else k
    return new if out is None else tuple(out)


def _check_out(out: Any, q: Tensor, k: Tensor | None, inplace: bool, keep_k: bool | None) -> None:
    if inplace:
        raise ValueError("inplace=True already says where to write, so out must be None")
    if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None:
        raise TypeError("out must be a pair (q_out, k_out), with None for k_out if no k is returned")
    if keep_k is False and out[1] is not None and not (out[0] is q and out[1] is k):
        raise ValueError("out holds a tensor for k, but keep_k=False writes k to the cache only")
    if keep_k is not False and out[1] is None and k is not None:
        raise ValueError("out holds None for k, expected a tensor shaped like k")


def _describe(settings: Any, q: Tensor, k: Any, cos: Any, sin: Any, positions: Any, *others: Any) -> Call:
    geometry, head_axis, inverse, norm_settings, keep_k, inplace, rounding = settings
    head_dim, rotary_dim, rotary_start, pairing, axes, frequencies = geometry
    check_pairing(pairing)
    check_integer("head_axis", head_axis)
    check_integer("rotary_start", rotary_start)
    if rotary_dim is not None:
        check_integer("rotary_dim", rotary_dim)
    if rounding not in ("single", "stepwise"):
        raise ValueError(f"rounding is {rounding!r}, expected 'single' or 'stepwise'")
    _check_head_dim(head_dim, q, k)

    eps, weight_offset, names = None, 0.0, []
    if norm_settings is not None:
        if not all(isinstance(value, (int, float, Real)) for value in norm_settings):
            raise TypeError(f"norm's eps and weight_offset must be numbers, got {norm_settings}")
        eps, weight_offset = float(norm_settings[0]), float(norm_settings[1])
        names += ["q_weight", "k_weight"]
    if keep_k is not None:
        names += ["v", "k_cache", "v_cache", "slots", "k_scale", "v_scale"]
    named = dict(zip([*names, "q_out", "k_out"], others, strict=False))
    if keep_k is not None and (named["k_cache"] is None or named["slots"] is None):
        raise TypeError("store needs tensors for k_cache and slots, got None")
    options = Options(
        head_axis=head_axis,
        rotary_dim=rotary_dim,
        q_start=rotary_start,
        k_start=rotary_start,
        pairing=pairing,
        axes=axes,
        frequencies=frequencies,
        inverse=bool(inverse),
        stepwise=rounding == "stepwise",
        eps=eps,
        weight_offset=weight_offset,
        inplace=bool(inplace),
        keep_k=keep_k is not False,
    )
    return Call(options, q, k, cos, sin, positions, **named)


def _check_head_dim(head_dim: int | None, q: Any, k: Any) -> None:
    for name, x in (("q", q), ("k", k)):
        if isinstance(x, Tensor) and x.dim() > 0 and not x.is_nested:
            if head_dim is not None and x.shape[-1] != head_dim:
                raise ValueError(f"{name} has shape {list(x.shape)}, expected [tokens..., heads, head_dim={head_dim}]")
            head_dim = x.shape[-1]
