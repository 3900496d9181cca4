"""What a forward call saves, and how its backward is put together from further calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..backends import reference
from ..call.description import Call, Outputs, arithmetic_dtype, flattened, from_names
from ..call.operands import OPERANDS, PARTS, Kind
from ..plans import cache, choice

# How many (chunk, head) rows of partial weight gradients to aim for. It bounds the kernel's parallelism, and
# depends on nothing but the device's type so that every run adds in the same order.
SUM_ROWS = {"cpu": 512, "cuda": 8192}
ACROSS_HEADS_CHUNKS = {"cpu": 32, "cuda": 512}  # There one block takes all of a side's heads.
MIN_TOKENS_A_CHUNK = 8
SUMS_OF = {"weight": "sums", "bias": "bias_sums"}

Gradients = dict[str, Tensor]  # by operand


def save(ctx: Any, call: Call, tensors: dict[str, Tensor], outputs: Outputs) -> None:
    """`tensors` are the call's, by name."""
    ctx.learns = {name for name, tensor in tensors.items() if tensor.requires_grad}
    learning = {OPERANDS[name].side for name in ctx.learns}  # None stands for the tables.
    for side, out in zip("qk", outputs, strict=True):
        if out is not None and (side not in tensors or learning.isdisjoint((side, None))):
            ctx.mark_non_differentiable(out)
    ctx.options = call.options._replace(rotary_dim=2 * call.pairs())
    ctx.dtype, ctx.backend = tensors[call.lead()].dtype, choice.chosen.get()
    ctx.sides = [side for side in "qk" if side in tensors]
    if None not in learning and not call.options.has_norm():
        tensors = {name: tensor for name, tensor in tensors.items() if OPERANDS[name].kind is not Kind.HEADS}
    ctx.saved_names = tuple(tensors)
    ctx.set_materialize_grads(False)
    save_tensors(ctx, tensors.values())


def save_tensors(ctx: Any, tensors: Iterable[Tensor | None]) -> None:
    """`ctx.save_for_backward`, which by itself refuses a table that was first built in inference mode."""
    ctx.save_for_backward(*[t.clone() if type(t) is Tensor and t.is_inference() else t for t in tensors])


def backward(
    ctx: Any,
    q_grad: Tensor | None,
    k_grad: Tensor | None,
    run: Callable[[Call], Outputs],
    norm_backward: Callable[[Call], Gradients],
) -> Gradients:
    """The gradients that were asked for. `run` and `norm_backward` carry out the calls that this takes."""
    given = {side: grad for side, grad in (("q", q_grad), ("k", k_grad)) if grad is not None and side in ctx.sides}
    if not given:
        return {}
    saved = zip(ctx.saved_names, ctx.saved_tensors, strict=True)
    tensors = {name: tensor for name, tensor in saved if OPERANDS[name].side in (None, *given)}
    call = from_names(ctx.options, tuple(tensors), *tensors.values())
    with_grads = call._replace(q_grad=given.get("q"), k_grad=given.get("k"))

    token = choice.chosen.set(ctx.backend or choice.chosen.get())  # A GPU's backward runs on another thread.
    try:
        grads = norm_backward(with_grads) if call.options.has_norm() else _transposed(call, given, ctx.dtype, run)
        if "cos" in ctx.learns or "sin" in ctx.learns:
            grads["cos"], grads["sin"] = reference.table_gradients(with_grads)
    finally:
        choice.chosen.reset(token)
    return {name: grad for name, grad in grads.items() if name in ctx.learns}


def _transposed(call: Call, given: Gradients, dtype: torch.dtype, run: Callable[[Call], Outputs]) -> Gradients:
    options = call.options._replace(transpose=not call.options.transpose, out_dtype=call.options.out_dtype and dtype)
    if any(grad.dtype != dtype for grad in given.values()):  # Steps would round to a dtype that the tables are not in.
        options = options._replace(stepwise=False)
    results = run(call._replace(options=options, q=given.get("q"), k=given.get("k")))
    return {side: result for side, result in zip("qk", results, strict=True) if side in given}


def fused_norm_backward(call: Call, run: Callable[[Call], Outputs] | None = None) -> Gradients:
    """The gradients of q, k and the norm's parameters. Without `run`, the tensors are plain."""
    sides, device = call.sides(), call.device().type
    most = -(-SUM_ROWS.get(device, 1) // max(sum([side.heads for side in sides]), 1))
    if call.options.across_heads:
        most = ACROSS_HEADS_CHUNKS.get(device, 1)
    tokens = math.prod(call.token_shape())
    # At least two where there are two tokens: a size that may be 1 would make PyTorch compile twice.
    chunks = torch.sym_min(tokens, torch.sym_max((tokens + MIN_TOKENS_A_CHUNK - 1) // MIN_TOKENS_A_CHUNK, 2))
    chunks = torch.sym_min(chunks, most)
    dtype = arithmetic_dtype(sides[0].dtype, call.options.out_dtype)
    partial: dict[str, Any] = {}
    grads = {}
    for side in sides:
        for part, sums in SUMS_OF.items():
            if getattr(side, part) is not None:
                new = side.x.new_empty((chunks, side.heads, side.dim), dtype=dtype)
                partial[PARTS[side.name][sums]] = grads[PARTS[side.name][part]] = new
    summing = call._replace(options=call.options._replace(out_dtype=None), q_bias=None, k_bias=None, **partial)
    grads["q"], grads["k"] = run(summing) if run else cache.run(*flattened(summing))
    return _like_their_operands(call, grads)


def composite_norm_backward(call: Call) -> Gradients:
    """The same in plain PyTorch, which can be differentiated again."""
    return _like_their_operands(call, reference.norm_backward(call))


def _like_their_operands(call: Call, grads: Gradients) -> Gradients:
    results = {}
    for name, grad in grads.items():
        if (operand := getattr(call, name)) is None:
            continue
        if OPERANDS[name].kind is Kind.WEIGHT:
            rank = 1 if operand.shape == grad.shape[-1:] else 2
            while grad.dim() > rank:  # One long, narrow sum would use few of a GPU's cores.
                grad = grad.sum(0)
            grad = grad.reshape(operand.shape).to(operand.dtype)
        results[name] = grad
    return results
