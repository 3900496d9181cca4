"""`rotate`, and the reading of the arguments that it shares with `Rope`."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .call.description import Call, Describe, Options, arithmetic_dtype
from .call.validate import MAX_HEAD_DIM, check_integer, check_norm_numbers, check_pairing, shown
from .options import QKNorm, Store, VNorm
from .torch_ops.router import run

Pair = tuple[Tensor | None, Tensor | None]  # for q and for k


def rotate(
    q: Tensor | None,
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
    out: Pair | None = None,
    out_scale: Pair | None = None,
    rounding: str = "single",
) -> tuple[Any, Any]:
    """Rotate q and k by the angles whose cos and sin are given, in one kernel, and return `(q, k)`.

    Inputs are untouched and the results are new, dense tensors, unless `inplace` or `out` says otherwise.
    The call is differentiable without `inplace`, `out` and `store`.

    Args:
        q, k: `[tokens..., heads, head_dim]` of any strides, in float16, bfloat16, float32 or float64.
            They may differ in heads. Either may be None.
        cos, sin: `rotary_dim / 2` wide (a value per pair) or `rotary_dim` wide (a value per element). With
            `positions` they are tables `[rows, width]`. Without, their leading axes follow the token axes; or, with as
            many axes as q, they are laid out like q and broadcast against it, so angles may differ by head.
        positions: int32 or int64 rows of the table, following the token axes: leading axes may be 1 or left out.
            A row outside the table raises IndexError on the CPU, and makes the token's rotated values NaN on a GPU
            and in compiled code.
        rotary_dim, rotary_start: Which values of a head rotate; by default all from `rotary_start` on. Without
            `rotary_dim`, tables that are half a head wide and hold each angle twice raise.
        pairing: "half" pairs i with i + rotary_dim / 2; "interleaved" pairs 2i with 2i + 1.
        axes: For each pair, the axis of `positions`, then `[n_axes, tokens...]`, that it follows.
        head_axis: 1 reads `[batch, heads, seq, head_dim]`.
        inverse: Negates sin. To move keys that are already rotated, use `Rope.shift`.
        norm: Normalises q and k too.
        store: Also writes k and v into a cache.
        inplace: Overwrites q and k, and v if the store has a `v_norm`.
        out: Overwrites these two tensors, which have their inputs' dtype or are FP8.
        out_scale: For each FP8 tensor in `out`, a tensor of one value or of one a head; else None. The result is
            rounded to q's dtype, divided by it, and saturated.
        rounding: "single" computes in float32 (float64 for float64) and rounds once. "stepwise" rounds each product
            and the sum to q's dtype, as eager PyTorch does; it needs cos and sin in that dtype, and no norm.
    """
    if axes is not None and type(axes) is not tuple:
        axes = as_axes(axes)
    settings = (rotary_dim, rotary_start, pairing, axes, head_axis, inverse, inplace, rounding)
    if norm is None and store is None and out is None and out_scale is None:
        new = run(describe_rotation, settings, (q, k, cos, sin, positions))
        return (q, k) if inplace else new
    return run_with_steps(
        describe_rotation, settings, (q, k, cos, sin, positions), norm, store, inplace, out, out_scale
    )


def as_axes(axes: Any) -> tuple[int, ...]:
    try:
        if isinstance(axes, Sized) and len(axes) > MAX_HEAD_DIM:
            raise ValueError(f"axes has {len(axes)} entries, expected one for each pair")
        return tuple(axes.tolist() if hasattr(axes, "tolist") else axes)
    except TypeError:
        raise TypeError(f"axes must be a sequence of ints, got {shown(axes)}") from None


def describe_rotation(
    rotary_dim: int | None,
    rotary_start: int,
    pairing: str,
    axes: tuple[int, ...] | None,
    head_axis: int,
    inverse: bool,
    inplace: bool,
    rounding: str,
    q: Any,
    k: Any,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    frequencies: str | None = None,
) -> Call:
    check_pairing(pairing)
    check_integer("head_axis", head_axis)
    check_integer("rotary_start", rotary_start)
    if rotary_dim is not None:
        check_integer("rotary_dim", rotary_dim)
    if not isinstance(rounding, str) or rounding not in ("single", "stepwise"):
        raise ValueError(f"rounding is {shown(rounding)}, expected 'single' or 'stepwise'")
    if _has_heads(q):
        check_head_dim("k", k, q.shape[-1])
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
        inplace=bool(inplace),
    )
    return Call(options, q, k, cos, sin, positions)


def check_head_dim(name: str, x: Any, head_dim: int) -> None:
    if _has_heads(x) and x.shape[-1] != head_dim:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [tokens..., heads, head_dim={head_dim}]")


def _has_heads(x: Tensor | None) -> bool:
    """What has not is left for `validate` to name."""
    return isinstance(x, Tensor) and not x.is_nested and x.dim() > 0


def run_with_steps(
    describe: Describe,
    settings: tuple[Any, ...],
    tensors: tuple[Any, ...],
    norm: QKNorm | None,
    store: Store | None,
    inplace: bool,
    out: Any,
    out_scale: Any,
) -> tuple[Any, Any]:
    """Run a rotation whose first tensors are q and k. Each further step wraps the description of the ones before."""
    q, k, keep_k = tensors[0], tensors[1], True
    if norm is not None:
        if not isinstance(norm, QKNorm):
            raise TypeError(f"norm must be a ropekit.QKNorm or None, got {type(norm).__name__}")
        settings = (
            describe,
            settings,
            norm.eps,
            norm.weight_offset,
            norm.subtract_mean,
            norm.across_heads,
            norm.after_rotation,
        )
        describe, tensors = _with_norm, (norm.q_weight, norm.k_weight, norm.q_bias, norm.k_bias) + tensors
    if store is not None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be a ropekit.Store or None, got {type(store).__name__}")
        keep_k = bool(store.keep_k)
        describe, settings = _with_store, (describe, settings, keep_k)
        tensors = (store.v, store.k_cache, store.v_cache, store.slots, store.k_scale, store.v_scale) + tensors
        if (v_norm := store.v_norm) is not None:
            if not isinstance(v_norm, VNorm):
                raise TypeError(f"v_norm must be a ropekit.VNorm or None, got {type(v_norm).__name__}")
            describe, settings = _with_v_norm, (describe, settings, v_norm.eps, v_norm.weight_offset)
            tensors = (v_norm.weight,) + tensors
    if out is None and out_scale is None:
        new = run(describe, settings, tensors)
        return (q, k if keep_k else None) if inplace else new
    out = _checked_out(out, q, k, inplace, keep_k)
    if out_scale is not None and not _is_pair(out_scale):
        raise TypeError("out_scale must be a pair (q_scale, k_scale), with None for an output that is not FP8")
    run(_with_out, (describe, settings), (*out, *((None, None) if out_scale is None else out_scale), *tensors))
    return out


def _is_pair(value: object) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _checked_out(out: Any, q: Any, k: Any, inplace: bool, keep_k: bool) -> Pair:
    if out is None:
        raise ValueError("out_scale is for FP8 tensors in out, but out is None")
    if inplace:
        raise ValueError("inplace=True already says where to write, so out must be None")
    if not _is_pair(out) or (out[0] is None and q is not None):
        raise TypeError("out must be a pair (q_out, k_out), with None for one that is not returned")
    if not keep_k and out[1] is not None and not (out[0] is q and out[1] is k):
        raise ValueError("out holds a tensor for k, but keep_k=False writes k to the cache only")
    if keep_k and out[1] is None and k is not None:
        raise ValueError("out holds None for k, expected a tensor shaped like k")
    return out[0], out[1] if keep_k else None


def _with_norm(
    describe: Describe,
    settings: tuple[object, ...],
    eps: float | None,
    weight_offset: float,
    subtract_mean: bool,
    across_heads: bool,
    after_rotation: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    *tensors: Tensor | None,
) -> Call:
    flags: dict[str, Any] = {
        "subtract_mean": subtract_mean,
        "across_heads": across_heads,
        "after_rotation": after_rotation,
    }
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"norm's {name} must be True or False, got {shown(flag)}")
    call = describe(*settings, *tensors)
    eps, weight_offset = _norm_numbers(call, eps, weight_offset)
    options = call.options._replace(eps=eps, weight_offset=weight_offset, **flags)
    return call._replace(options=options, q_weight=q_weight, k_weight=k_weight, q_bias=q_bias, k_bias=k_bias)


def _with_v_norm(
    describe: Describe, settings: tuple[Any, ...], eps: float | None, weight_offset: float, weight: Any, *tensors: Any
) -> Call:
    call = describe(*settings, *tensors)
    eps, weight_offset = _norm_numbers(call, eps, weight_offset)
    return call._replace(options=call.options._replace(v_eps=eps, v_weight_offset=weight_offset), v_weight=weight)


def _norm_numbers(call: Call, eps: float | None, weight_offset: float) -> tuple[float, float]:
    if eps is None:
        eps = torch.finfo(arithmetic_dtype(*[x.dtype for x in (call.q, call.k) if isinstance(x, Tensor)])).eps
    if not all([isinstance(value, (int, float, Real)) for value in (eps, weight_offset)]):
        raise TypeError(f"norm's eps and weight_offset must be numbers, got {shown((eps, weight_offset))}")
    check_norm_numbers(eps, weight_offset)  # before float() overflows
    return float(eps), float(weight_offset)


def _with_store(
    describe: Describe,
    settings: tuple[object, ...],
    keep_k: bool,
    v: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    slots: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    *tensors: Tensor | None,
) -> Call:
    if k_cache is None or slots is None:
        raise TypeError("store needs tensors for k_cache and slots, got None")
    call = describe(*settings, *tensors)
    options = call.options._replace(keep_k=keep_k)
    return call._replace(
        options=options, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=k_scale, v_scale=v_scale
    )


def _with_out(
    describe: Describe, settings: tuple[object, ...], q_out: Any, k_out: Any, q_scale: Any, k_scale: Any, *tensors: Any
) -> Call:
    return describe(*settings, *tensors)._replace(q_out=q_out, k_out=k_out, q_out_scale=q_scale, k_out_scale=k_scale)
