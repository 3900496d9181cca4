"""What a forward call saves, and how its backward is put together from further calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from . import dispatch, operators, routes
from .call import DIFFERENTIATED, Call, Outputs, arithmetic_dtype, as_call

# How many (chunk, head) rows of partial weight gradients to aim for. It bounds the kernel's parallelism, and
# depends on nothing but the device's type so that every run adds in the same order.
SUM_ROWS = {"cpu": 512, "cuda": 8192}
MIN_TOKENS_A_CHUNK = 8


def save(ctx: Any, call: Call, outputs: Outputs) -> None:
    tables_learn = any(_learns(table) for table in (call.cos, call.sin))
    for out, x, weight in zip(outputs, (call.q, call.k), (call.q_weight, call.k_weight), strict=True):
        if out is not None and (x is None or not (tables_learn or _learns(x) or _learns(weight))):
            ctx.mark_non_differentiable(out)
    ctx.options = call.options
    ctx.dtype, ctx.backend = call.q.dtype, backends.chosen.get()
    ctx.learns = {name for name in DIFFERENTIATED if _learns(getattr(call, name))}
    ctx.has_k, ctx.rotary_dim = call.k is not None, 2 * call.pairs()
    ctx.set_materialize_grads(False)
    activations = (call.q, call.k) if tables_learn or call.options.eps is not None else (None, None)
    ctx.save_for_backward(*activations, *call[3 : 1 + len(DIFFERENTIATED)])


def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> list[Tensor | None]:
    """One gradient for each name in DIFFERENTIATED."""
    call = Call(ctx.options, *ctx.saved_tensors)._replace(q_grad=q_grad, k_grad=k_grad if ctx.has_k else None)
    token = backends.chosen.set(ctx.backend or backends.chosen.get())  # A GPU's backward runs on another thread.
    try:
        if call.q_grad is not None:
            grads = _gradients(call if call.k_grad is not None else call.q_alone(), ctx)
        elif call.k_grad is not None:
            grads = _gradients(call._replace(options=call.options._replace(rotary_dim=ctx.rotary_dim)).k_alone(), ctx)
            grads["k"], grads["k_weight"] = grads.pop("q"), grads.pop("q_weight", None)
        else:
            grads = {}
    finally:
        backends.chosen.reset(token)
    return [grads.get(name) if name in ctx.learns else None for name in DIFFERENTIATED]


def fused_norm_backward(call: Call) -> tuple[Any, ...]:
    """The gradients of q, k and both weights, for plain tensors."""
    head_axis = call.options.head_axis
    heads = sum(x.shape[head_axis] for x in (call.q, call.k) if x is not None)
    tokens = torch.Size(call.token_shape()).numel()
    chunks = min(-(-tokens // MIN_TOKENS_A_CHUNK), -(-SUM_ROWS.get(call.q.device.type, 1) // max(heads, 1)))
    dtype = arithmetic_dtype(call.q.dtype, call.options.out_dtype)
    q_sums, k_sums = (
        None if weight is None else x.new_empty((chunks, x.shape[head_axis], x.shape[-1]), dtype=dtype)
        for x, weight in ((call.q, call.q_weight), (call.k, call.k_weight))
    )
    call = call._replace(q_sums=q_sums, k_sums=k_sums)
    dq, dk = dispatch.run(as_call, call.options._replace(out_dtype=None), call[1:], True)
    return dq, dk, _weight_gradient(q_sums, call.q_weight), _weight_gradient(k_sums, call.k_weight)


def _learns(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _weight_gradient(sums: Tensor | None, weight: Tensor | None) -> Tensor | None:
    if sums is None or weight is None:
        return None
    while sums.dim() > weight.dim():  # One long, narrow sum would use few of a GPU's cores.
        sums = sums.sum(0)
    return sums.to(weight.dtype)


def _gradients(call: Call, ctx: Any) -> dict[str, Any]:
    options = call.options
    grads: dict[str, Any] = {}
    if "cos" in ctx.learns or "sin" in ctx.learns:
        grads["cos"], grads["sin"] = reference.table_gradients(call)
    if options.eps is None:
        transposed = options._replace(transpose=not options.transpose, out_dtype=options.out_dtype and ctx.dtype)
        if call.q_grad.dtype != ctx.dtype:  # Steps would round to the gradient's dtype, which cos and sin are not in.
            transposed = transposed._replace(stepwise=False)
        tensors = call.q_grad, call.k_grad, call.cos, call.sin, call.positions, call.offsets, call.inv_freq
        grads["q"], grads["k"] = dispatch.run(as_call, transposed, tensors)
        return grads
    results: tuple[Any, ...]
    if torch.is_grad_enabled() or routes.is_transformed(call):
        backends.warn_slow("the norm's fused backward cannot itself be differentiated or batched")
        dq, dk, q_sum, k_sum = reference.norm_backward(call)
        results = dq, dk, _weight_gradient(q_sum, call.q_weight), _weight_gradient(k_sum, call.k_weight)
    else:
        results = fused_norm_backward(call) if routes.is_plain(call) else operators.norm_backward(call)
    grads.update(zip(("q", "k", "q_weight", "k_weight"), results, strict=True))
    if call.k is None:
        grads["k"] = grads["k_weight"] = None
    return grads
