"""The q, k and v projections with a rotation after them. Private: `patch` and the vLLM plugin call it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends.waves import MIN_CORES, hopper_cores, most_tokens
from ..call import private
from ..call.description import Call, Describe
from ..call.operands import PARTS
from ..plans import choice
from .router import run

MAX_HEAD_DIM = 256

_declined: set[tuple[Any, ...]] = set()


class _Declined(Exception):
    """The rotation has an option that the projection kernel has not."""


def project(
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    biases: tuple[Any, Any, Any],
    head_dim: int,
    describe: Describe,
    settings: tuple[Any, ...],
    tensors: tuple[Any, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """New, dense q, k and v, `[tokens..., heads, head_dim]`, from x, `[tokens..., hidden]`.

    The weights and biases are those of three `nn.Linear`s. `describe(*settings, q, k, *tensors)` is the rotation of the
    projected q and k, into new tensors. Where one launch would not be faster, PyTorch's matmuls run, and then that.
    """
    if kernel_wins(x, weights, biases, head_dim, tensors):
        key = (
            None if is_dynamo_compiling() else (describe, settings, x.dtype, *[getattr(t, "dtype", 0) for t in tensors])
        )
        if key is None or key not in _declined:
            tokens = x.shape[:-1]
            q, k, v = [x.new_empty(*tokens, weight.shape[0] // head_dim, head_dim) for weight in weights]
            try:
                run(_in_place, (describe, settings), (x, *weights, *biases, v, q, k, *tensors))
                return q, k, v
            except _Declined:
                if key is not None:
                    _declined.add(key)
    q, k, v = [F.linear(x, w, b).unflatten(-1, (-1, head_dim)) for w, b in zip(weights, biases)]  # noqa: B905
    return (*run(describe, settings, (q, k, *tensors)), v)


def kernel_wins(
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Any, ...],
    head_dim: int,
    others: tuple[Any, ...],
    packed: bool = False,
) -> bool:
    """Whether one launch beats the rotation kernel after three matmuls, or after one if the weights are `packed`."""
    dtype = x.dtype
    if dtype not in (torch.bfloat16, torch.float16) or head_dim > MAX_HEAD_DIM or _is_exporting():
        return False
    cores = _cores(x.get_device()) if x.is_cuda else MIN_CORES * _triton_is_picked()
    most = most_tokens(cores, sum([weight.shape[0] for weight in weights]) // head_dim, head_dim, packed)
    if not 0 < x.numel() <= most * x.shape[-1] or x.stride(-1) != 1 or torch.jit.is_tracing():
        return False
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != dtype:
        return False
    for weight, bias in zip(weights, biases):  # noqa: B905
        if weight.dtype != dtype or not weight.is_contiguous() or (bias is not None and bias.dtype != dtype):
            return False
    if private.transform_is_active():
        return False
    learning = (x, *weights, *biases, *others) if torch.is_grad_enabled() else ()
    return not any([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in learning])


@private.assume_constant_result
def _is_exporting() -> bool:
    """Up to torch 2.11, torch.compile would trace this call as True."""
    return torch.compiler.is_exporting()


@private.assume_constant_result
def _cores(device: int) -> int:
    return hopper_cores(device)


@private.assume_constant_result
def _triton_is_picked() -> bool:
    """For CPU tensors, that is its interpreter."""
    return choice.asked_for() == "triton"


def _in_place(describe: Describe, settings: tuple[Any, ...], x: Tensor, *tensors: Any) -> Call:
    weights, biases, (v, *rotated) = tensors[:3], tensors[3:6], tensors[6:]
    call = describe(*settings, *rotated)
    if call.options.across_heads or call.options.out_dtype is not None:
        raise _Declined
    return projecting(call._replace(options=call.options._replace(inplace=True), v=v, v_out=v), x, weights, biases)


def projecting(
    call: Call, x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Any, ...], packed: bool = False
) -> Call:
    """The same call on the projections of x. Its q, k and v then only give their shapes."""
    operands: dict[str, Any] = {"hidden": x.unsqueeze(-2)}
    for side, weight, bias in zip(call.sides(), weights, biases):  # noqa: B905
        operands[PARTS[side.name]["matrix"]] = weight.view(side.heads, side.dim, -1)
        operands[PARTS[side.name]["matrix_bias"]] = None if bias is None else bias.view(side.heads, side.dim)
    return call._replace(options=call.options._replace(packed=packed), **operands)
