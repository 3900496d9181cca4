"""Calls that cannot go straight to a launch: traced, transformed, sharded or differentiated ones."""

from __future__ import annotations

import sys

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import backends
from ..backends import reference
from . import operators
from .call import DIFFERENTIATED, Call, Outputs
from .validate import check_indices, validate


def is_plain(call: Call) -> bool:
    """Whether the call's tensors are just memory, and nothing is watching what is done to them."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or is_transformed(call):
        return False
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):  # modes on another stack
        return False
    return all(
        type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and not torch._is_functional_tensor(tensor)
        for tensor in call.tensors().values()
        if isinstance(tensor, Tensor)
    )


def is_transformed(call: Call) -> bool:
    """Whether the call is under a transform that needs to see each arithmetic step."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if is_dynamo_compiling():
        return False
    return torch._C._is_tracing() or any(
        type(tensor) is Tensor and (torch._C._functorch.is_legacy_batchedtensor(tensor) or tensor._is_zerotensor())
        for tensor in call[1:]
    )


def indirect(call: Call) -> Outputs:
    if not is_dynamo_compiling() and not all(
        isinstance(t, Tensor) and not t.is_nested for t in call.tensors().values()
    ):
        validate(call)
    if _is_sharded(call):
        from . import sharding

        return sharding.run_sharded(call)
    if torch.is_grad_enabled():
        _check_differentiable(call)
    if is_transformed(call):
        return _composite(call)
    if not call.writes():
        return operators.rotate(call)
    complete = call.with_outputs()
    operators.rotate_into(complete)
    return _new_outputs(call, complete)


def differentiable(call: Call) -> Outputs:
    """A valid, plain call in which some tensor requires a gradient."""
    _check_differentiable(call)
    return operators.Rotation.apply(call.options, *call[1 : 1 + len(DIFFERENTIATED)])


def _is_sharded(call: Call) -> bool:
    if "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return any(isinstance(tensor, DTensor) for tensor in call[1:])


def _check_differentiable(call: Call) -> None:
    for name, tensor in call.tensors().items():
        if tensor.requires_grad and call.writes():
            raise RuntimeError(
                f"{name} requires grad, but inplace, out and store are not differentiable; "
                "leave them out, or call under torch.no_grad()"
            )
        if tensor.requires_grad and name in ("positions", "inv_freq"):
            raise RuntimeError(f"{name} requires grad; compute cos and sin from it and pass them to ropekit.rotate")


def _composite(call: Call) -> Outputs:
    if not is_dynamo_compiling():
        backends.warn_slow("vmap, torch.func, forward-mode AD and jit.trace cannot see into a kernel")
    validate(call)
    if not call.writes():
        q, k = reference.forward(call)
        return (q, k) if is_dynamo_compiling() else (_laid_out_like(q, call.q), _laid_out_like(k, call.k))
    if call.q.is_cpu and not torch._C._are_functorch_transforms_active() and not is_dynamo_compiling():
        check_indices(call)
    complete = call.with_outputs()
    reference.run(complete)
    return _new_outputs(call, complete)


def _laid_out_like(result: Tensor | None, x: Tensor) -> Tensor | None:
    """As a kernel's result would be. `empty_like(x).copy_` would fail where only the result is batched."""
    if result is None:
        return None
    order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
    return result.permute(order).contiguous().movedim(list(range(x.dim())), order)


def _new_outputs(call: Call, complete: Call) -> Outputs:
    missing = call.missing_outputs()
    return complete.q_out if "q" in missing else None, complete.k_out if "k" in missing else None
