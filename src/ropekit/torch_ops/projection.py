"""The q, k and v projections with a rotation after them. Private: `patch` and the vLLM plugin call it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.waves import MIN_CORES, hopper_cores, most_tokens
from ..call import private
from ..call.description import Call, Describe
from ..call.operands import PARTS
from ..plans import choice
from .router import run

MAX_HEAD_DIM = 256


class Cut(NamedTuple):
    """Which rows of a weight give a side's heads."""

    heads: int
    head_dim: int
    first: int
    head_stride: int

    def of(self, rows: Tensor) -> Tensor:
        """[heads, head_dim, ...], of a weight or a bias."""
        return rows[self.first :].unfold(0, self.head_dim, self.head_stride)[: self.heads].movedim(-1, 1)


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    cuts: tuple[Cut, ...],
    describe: Describe,
    settings: tuple[Any, ...],
    tensors: Sequence[Tensor | None],
) -> list[Tensor]:
    """In one launch: new, dense q, k and v, `[tokens..., heads, head_dim]`, from x, `[tokens..., hidden]`.

    There is a weight, a bias and a cut for each of the three. `describe(*settings, q, k, *tensors)` is the rotation of
    the projected q and k.
    """
    tokens = x.shape[:-1]
    q, k, v = results = [x.new_empty(*tokens, cut.heads, cut.head_dim) for cut in cuts]
    run(_in_place, (describe, settings, cuts), (x, *weights, *biases, v, q, k, *tensors))
    return results


def _in_place(describe: Describe, settings: tuple[Any, ...], cuts: tuple[Cut, ...], x: Tensor, *tensors: Any) -> Call:
    v, call = tensors[6], describe(*settings, *tensors[7:])
    parts: Any = [each if each is None else cut.of(each) for cut, each in zip(cuts * 2, tensors, strict=False)]
    call = call._replace(options=call.options._replace(inplace=True), v=v, v_out=v)
    return projecting(call, x, parts[:3], parts[3:], packed=tensors[0] is tensors[1] is tensors[2])


def kernel_wins(
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Any, ...],
    head_dim: int,
    others: tuple[Any, ...],
    packed: bool = False,
) -> bool:
    """Whether one launch beats the rotation kernel after three matmuls, or after one if the weights are `packed`."""
    most = token_limit(x.dtype, weights, biases, head_dim, packed)
    if not 0 < x.numel() <= most * x.shape[-1] or x.stride(-1) != 1:
        return False
    if private.transform_is_active():
        return False
    learning = (x, *weights, *biases, *others) if torch.is_grad_enabled() else ()
    return not any([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in learning])


def token_limit(
    dtype: torch.dtype, weights: Sequence[Tensor], biases: Sequence[Tensor | None], head_dim: int, packed: bool
) -> int:
    """Up to how many tokens of that dtype the one launch wins. 0 if it never does."""
    first = weights[0]
    if dtype not in (torch.bfloat16, torch.float16) or head_dim > MAX_HEAD_DIM or _is_exporting():
        return 0
    if torch.is_autocast_enabled(first.device.type) and torch.get_autocast_dtype(first.device.type) != dtype:
        return 0
    for weight, bias in zip(weights, biases):  # noqa: B905
        if weight.dtype != dtype or not weight.is_contiguous() or (bias is not None and bias.dtype != dtype):
            return 0
    cores = _cores(first.get_device()) if first.is_cuda else MIN_CORES * _triton_is_picked()
    return most_tokens(cores, sum([weight.shape[0] for weight in weights]) // head_dim, head_dim, packed)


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


def projecting(
    call: Call, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], packed: bool = False
) -> Call:
    """The same call on the projections of x. Its q, k and v then only give their shapes."""
    operands: dict[str, Any] = {"hidden": x.unsqueeze(-2)}
    for side, weight, bias in zip(call.sides(), weights, biases):  # noqa: B905
        operands[PARTS[side.name]["matrix"]] = weight.view(side.heads, side.dim, -1)
        operands[PARTS[side.name]["matrix_bias"]] = None if bias is None else bias.view(side.heads, side.dim)
    return call._replace(options=call.options._replace(packed=packed), **operands)
