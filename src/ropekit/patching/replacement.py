"""The function that a patched forward calls in place of the model's own rotation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends import warn_slow
from ..call.call import Call
from ..torch_ops.router import run
from .norms import Deferred, settle
from .recipes import AXIS_PARAMETER, Recipe


class _Unfit(Exception):
    """A call is outside what the recipe was checked for."""


def stand_in(name: str, original: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    names, defaults, count, sin_first = recipe.signature
    axis_index = names.index(AXIS_PARAMETER) if AXIS_PARAMETER in names else None
    cos_index, sin_index = (count - 1, count - 2) if sin_first else (count - 2, count - 1)
    others = tuple([index for index in range(count, len(names)) if index != axis_index])

    def rotate(*args: Any, **kwargs: Any) -> Any:
        values = args + defaults[len(args) :]
        fits = len(values) == len(names)
        if kwargs:
            values = tuple([kwargs.get(key, value) for key, value in zip(names, values)])  # noqa: B905
            fits = fits and all([key in names[len(args) :] for key in kwargs])
        for index in others:
            fits = fits and values[index] is defaults[index]

        q, k, cos, sin = values[0], values[1] if count == 4 else None, values[cos_index], values[sin_index]
        if fits and (k is not None or recipe.without_k is not None):
            new = _run(recipe, None if axis_index is None else values[axis_index], q, k, cos, sin)
            if new is not None:
                if recipe.contiguous:  # Strides choose the attention kernel, and so its bits.
                    new = new[0].contiguous(), None if k is None else new[1].contiguous()
                return new[0] if k is None and recipe.without_k is Tensor else new
        if not is_dynamo_compiling():
            warn_slow(f"a patched model calls {name} with shapes, dtypes or options that only its own code handles")
        return original(*[settle(value) for value in args], **kwargs)

    return rotate


def _run(recipe: Recipe, axis: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """With the norm if it can be, else without, else None. Once a plan exists, its guards do all the checking."""
    if type(q) is Deferred and (k is None or (type(k) is Deferred and k.settings == q.settings)):
        k_x, k_weight = (None, None) if k is None else (k.x, k.weight)
        try:
            return run(_describe, (recipe, axis, q.settings), (q.x, k_x, cos, sin, q.weight, k_weight))
        except _Unfit:
            pass
    try:
        return run(_describe, (recipe, axis, None), (settle(q), settle(k), cos, sin))
    except _Unfit:
        return None


def _describe(
    recipe: Recipe, axis: Any, norm: Any, q: Any, k: Any, cos: Any, sin: Any, q_weight: Any = None, k_weight: Any = None
) -> Call:
    if not all([isinstance(x, Tensor) for x in (q, q if k is None else k, cos, sin)]):
        raise _Unfit
    eps, weight_offset, promotes = (None, 0.0, False) if norm is None else norm
    dtype = _normed_dtype(q, q_weight, promotes)
    head_axis = recipe.head_axes.get((axis, q.dim(), cos.dim()))
    rounding = recipe.roundings.get((dtype, cos.dtype))
    if head_axis is None or rounding is None or not _tables_fit(recipe, head_axis, q, cos, sin):
        raise _Unfit
    if k is not None and not (
        k.dtype == q.dtype
        and _normed_dtype(k, k_weight, promotes) == dtype
        and _without(k.shape, head_axis) == _without(q.shape, head_axis)
    ):
        raise _Unfit

    stepwise, out_dtype = rounding
    call = recipe.formula.call(
        q,
        k,
        cos,
        sin,
        head_axis=head_axis,
        stepwise=stepwise and norm is None,
        eps=eps,
        weight_offset=weight_offset,
        out_dtype=None if out_dtype == q.dtype else out_dtype,
    )
    return call._replace(q_weight=q_weight, k_weight=k_weight)


def _normed_dtype(x: Tensor, weight: Tensor | None, promotes: bool) -> torch.dtype:
    if weight is None:
        return x.dtype
    if weight.shape != x.shape[-1:]:
        raise _Unfit
    return torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype


def _tables_fit(recipe: Recipe, head_axis: int, q: Tensor, cos: Tensor, sin: Tensor) -> bool:
    *batch, length, head_dim = _without(q.shape, head_axis)
    rotary_dim = recipe.formula.rotary_dim(cos)
    return (
        (cos.shape == sin.shape and cos.dtype == sin.dtype and cos.shape[-2] == length)
        and (cos.dim() == 2 or cos.shape[0] == 1 or cos.shape[0] == batch[0])
        and (rotary_dim == head_dim if recipe.formula.span == "whole" else 0 < rotary_dim <= head_dim)
        and rotary_dim % 2 == 0
    )


def _without(shape: Any, axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])
