"""The way in. A call goes straight to its plan, or else to autograd, an operator, its shards or the reference.

A backward pass and a shard are calls again. That recursion stays in this file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap

from ..backends import reference, warn_slow
from ..backends.reference.angles import exporting_onnx
from ..call import private, values
from ..call.description import Call, Describe, Outputs, flattened, from_names
from ..call.operands import OPERANDS, WRITTEN
from ..call.validate import validate
from ..plans import cache, overlap
from . import decompositions, gradients, modes, operators  # noqa: F401 (The first registers itself.)


def _without_plan(describe: Describe, settings: tuple[object, ...], tensors: tuple[Tensor | None, ...]) -> Outputs:
    call = describe(*settings, *tensors)
    if not is_dynamo_compiling() and modes.is_memory(call) and modes.can_have_plan(call) and not exporting_onnx():
        return cache.plan_and_run(describe, settings, tensors, _differentiable)
    if not is_dynamo_compiling() and torch.jit.is_tracing() and exporting_onnx():
        written = [getattr(call, name) for name in (*WRITTEN, *["q", "k"] * call.options.inplace)]
        if not {id(tensor) for tensor in written} <= {id(tensor) for tensor in (*tensors, None)}:
            raise RuntimeError("the tracing ONNX exporter would lose this write to a view; export with dynamo=True")
    return _indirect(call)


def _differentiable(call: Call) -> Outputs:
    """A valid call on plain tensors, some of which require a gradient."""
    tensors = call.tensors()
    _check_differentiable(call, tensors)
    return Rotation.apply(call, tensors, *tensors.values())


# run(describe, settings, tensors) carries out the call `describe(*settings, *tensors)`.
run = cache.runner(_without_plan, _differentiable)


def run_call(call: Call) -> Outputs:
    """`run` for a call that is already described."""
    return run(*flattened(call))


def for_each_token(positions: Tensor, has_axes: bool, function: Callable[[Tensor], Any]) -> Any:
    """`function(positions)`, which gives tensors [tokens..., width]. Each rank of a DTensor does its own tokens."""
    if not modes.is_sharded(positions):
        return function(positions)
    from . import sharding

    return sharding.for_each_token(positions, has_axes, function)


def _indirect(call: Call) -> Outputs:
    tensors = call.tensors().values()
    if not is_dynamo_compiling() and not all([isinstance(t, Tensor) and not t.is_nested for t in tensors]):
        validate(call)
    if modes.is_sharded(*tensors):
        return _sharded(call)
    if torch.is_grad_enabled():
        _check_differentiable(call, call.tensors())
    if modes.is_transformed(call) or not modes.can_have_plan(call) or (not is_dynamo_compiling() and exporting_onnx()):
        return _composite(call)
    if not call.writes():
        return operators.rotate(call)
    complete = call.with_outputs()
    operators.rotate_into(complete)
    return call.new_outputs(complete)


def _sharded(call: Call) -> Outputs:
    from . import sharding  # It imports torch.distributed.tensor, which takes a second.

    results = [run_call(local) for local in sharding.to_local(call)]
    return sharding.from_local(call, (results[0][0], results[-1][1]))


def _composite(call: Call) -> Outputs:
    """In operators of PyTorch's own, which every transform, exporter and device can follow."""
    validate(call)
    if not is_dynamo_compiling() and not exporting_onnx():
        if modes.can_have_plan(call):
            warn_slow("vmap, torch.func, forward-mode AD and jit.trace cannot see into a kernel")
        elif call.writes() and modes.is_memory(call):
            return cache.run_unplanned(call)
        else:
            cache.warn_unplanned(call.device())
        _check_transformed(call)
    if not call.writes():
        q, k = reference.forward(call)
        return (
            (q, k)
            if is_dynamo_compiling() or exporting_onnx()
            else (_laid_out_like(q, call.q), _laid_out_like(k, call.k))
        )
    complete = call.with_outputs()
    reference.run(complete)
    return call.new_outputs(complete)


def _check_transformed(call: Call) -> None:
    """What a plan would check, on the tensors inside the transforms' wrappers."""
    inside: dict[str, Any] = {name: debug_unwrap(tensor) for name, tensor in call.tensors().items()}
    if private.is_faking() or not all([modes.is_plain(tensor) for tensor in inside.values()]):
        return
    with private.outside_jit_trace() if torch.jit.is_tracing() else torch.no_grad():
        cache.check_tables_unplanned(call)
        if call.writes():
            memory = call._replace(**inside)
            overlap.check_storages(memory.with_outputs() if call.options.inplace else memory)
        if values.are_checked(call.device().type == "cpu") and values.can_wait(call):
            values.check_values(call)


def _laid_out_like(result: Tensor | None, x: Tensor) -> Tensor | None:
    """As a kernel's result would be. `empty_like(x).copy_` would fail where only the result is batched."""
    if result is None:
        return None
    order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
    return result.permute(order).contiguous().movedim(list(range(x.dim())), order)


def _check_differentiable(call: Call, tensors: dict[str, Tensor]) -> None:
    writes = call.writes()
    for name, tensor in tensors.items():
        if writes and tensor.requires_grad:
            raise RuntimeError(
                f"{name} requires grad, but inplace, out, store and shift are not differentiable; "
                "leave them out, or call under torch.no_grad()"
            )
        if not OPERANDS[name].differentiable and tensor.requires_grad:
            raise RuntimeError(f"{name} requires grad; compute cos and sin from it and pass them to ropekit.rotate")


class Rotation(torch.autograd.Function):
    """`ropekit::rotate` without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, call: Call, named: dict[str, Tensor], *tensors: Tensor | None) -> Outputs:
        """`named` are the call's tensors, which are then listed for autograd to see."""
        ctx.names = tuple(named)
        outputs = cache.run(from_names, (call.options, ctx.names), tensors)
        gradients.save(ctx, call, named, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> tuple[Any, ...]:
        grads = gradients.backward(ctx, q_grad, k_grad, run_call, _norm_backward)
        return None, None, *map(grads.get, ctx.names)


def _norm_backward(call: Call) -> dict[str, Tensor]:
    if torch.is_grad_enabled() or modes.is_transformed(call):
        warn_slow("the norm's fused backward cannot itself be differentiated or batched")
        validate(call)
        return gradients.composite_norm_backward(call)
    return gradients.fused_norm_backward(call) if modes.is_memory(call) else operators.norm_backward(call)


def _save_for_operator(ctx: Any, inputs: tuple[object, ...], output: Outputs) -> None:
    call = operators.ROTATE.call_of(*inputs)
    gradients.save(ctx, call, call.tensors(), output)


def _backward_of_operator(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> tuple[Any, ...]:
    grads = gradients.backward(ctx, q_grad, k_grad, run_call, _norm_backward)
    return tuple(map(grads.get, operators.ROTATE.names))[: len(ctx.needs_input_grad)]


torch.library.register_autograd(
    "ropekit::rotate", _backward_of_operator, setup_context=_save_for_operator, lib=operators.LIBRARY
)
