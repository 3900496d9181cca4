"""What is watching a call, and so which route it needs."""

from __future__ import annotations

import sys

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..call import private
from ..call.description import Call


def is_memory(call: Call) -> bool:
    """Whether the call's tensors are just memory, and nothing is watching what is done to them."""
    if torch.compiler.is_compiling() or private.mode_is_active() or is_transformed(call):
        return False
    return all(is_plain(tensor) for tensor in call[1:] if isinstance(tensor, Tensor))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and not private.is_wrapper(tensor)


def is_transformed(call: Call) -> bool:
    """Whether the call is under a transform that needs to see each arithmetic step."""
    if private.transform_is_active():
        return True
    if is_dynamo_compiling():
        return False
    return torch.jit.is_tracing() or any(type(t) is Tensor and private.is_virtual_gradient(t) for t in call[1:])


def can_have_plan(call: Call) -> bool:
    lead = getattr(call, call.lead())
    return not private.MISSING and (not isinstance(lead, Tensor) or lead.device.type in ("cpu", "cuda", "meta"))


def is_sharded(*tensors: object) -> bool:
    if "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return any([isinstance(tensor, DTensor) for tensor in tensors])
