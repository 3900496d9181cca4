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
from . import joining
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

    def of_result(self, result: Tensor) -> Tensor:
        """[tokens..., heads, head_dim], of a matmul's new result."""
        shape, strides = (*result.shape[:-1], self.heads, self.head_dim), (*result.stride()[:-1], self.head_stride, 1)
        return result.as_strided(shape, strides, self.first)


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    cuts: tuple[Cut, ...],
    describe: Describe,
    settings: tuple[object, ...],
    tensors: Sequence[Tensor | None],
    joined: bool = False,
) -> list[Tensor]:
    """In one launch: new, dense q, k and v, `[tokens..., heads, head_dim]`, from x, `[tokens..., hidden]`.

    There is a weight, a bias and a cut for each of the three. `describe(*settings, q, k, *tensors)` is the rotation of
    the projected q and k. With `joined`, one matmul of PyTorch's comes before the launch: each layer then stands once,
    and the cuts count all their rows.
    """
    tokens = x.shape[:-1]
    q, k, v = results = [x.new_empty(*tokens, cut.heads, cut.head_dim) for cut in cuts]
    sources = (joining.linear(x, weights, biases),) if joined else (x, *weights, *biases)
    run(_after_matmul if joined else _in_place, (describe, settings, cuts), (*sources, v, q, k, *tensors))
    return results


def _in_place(describe: Describe, settings: tuple[Any, ...], cuts: tuple[Cut, ...], x: Tensor, *tensors: Any) -> Call:
    v, call = tensors[6], describe(*settings, *tensors[7:])
    parts: Any = [each if each is None else cut.of(each) for cut, each in zip(cuts * 2, tensors, strict=False)]
    call = call._replace(options=call.options._replace(inplace=True), v=v, v_out=v)
    return projecting(call, x, parts[:3], parts[3:], packed=tensors[0] is tensors[1] is tensors[2])


def _after_matmul(describe: Describe, settings: tuple[object, ...], cuts: tuple[Cut, ...], *tensors: Any) -> Call:
    call, (q, k, v) = describe(*settings, *tensors[2:]), [cut.of_result(tensors[0]) for cut in cuts]
    return call._replace(q=q, k=k, v=v, q_out=call.q, k_out=call.k, v_out=tensors[1])


def token_limit(
    dtype: torch.dtype, weights: Sequence[Tensor], biases: Sequence[Tensor | None], head_dim: int, packed: bool
) -> int:
    """Up to how many tokens of that dtype `project` wins. 0 if it never does."""
    if (
        dtype not in (torch.bfloat16, torch.float16)
        or head_dim > MAX_HEAD_DIM
        or not _are_plain(dtype, weights, biases)
    ):
        return 0
    return most_for(weights[0], sum([weight.shape[0] for weight in weights]) // head_dim, head_dim, packed)


def most_for(weight: Tensor, heads: int, head_dim: int, packed: bool) -> int:
    """The part of that limit which depends on the weight's card."""
    cores = _cores(weight.get_device()) if weight.is_cuda else MIN_CORES * _triton_is_picked()
    return most_tokens(cores, heads, head_dim, packed)


def joined_token_limit(dtype: torch.dtype, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> int:
    """The same with `joined`. Past it, each matmul fills a card by itself, and v's copy would be a loss."""
    is_alike = len({bias is None for bias in biases}) == 1
    if len(weights) < 2 or not is_alike or not is_for_joining(weights[0]) or not _are_plain(dtype, weights, biases):
        return 0
    return min(2048, 2**35 // sum([weight.numel() for weight in weights]))


def is_for_joining(weight: Tensor) -> bool:
    """Whether it is on a card that the projection kernel was not tuned for."""
    return weight.is_cuda and not _cores(weight.get_device())


def _are_plain(dtype: torch.dtype, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    device = weights[0].device.type
    if _is_exporting() or (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype):
        return False
    return all([each is None or (each.dtype == dtype and each.is_contiguous()) for each in (*weights, *biases)])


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
