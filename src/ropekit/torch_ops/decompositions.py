"""What the operators become when a compiler or an exporter decomposes a graph, so that no Python stays in it.

Each becomes `rotate_into`. On a GPU, `inductor.py` puts the kernel in its place. Elsewhere it becomes the reference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import reference
from ..call import private
from ..call.constants import traced_constant, unpack_frequencies
from ..call.description import Call, Outputs
from ..call.values import assert_values
from ..plans import choice
from . import gradients, operators


def _has_kernel(call: Call) -> bool:
    """A kernel that was picked stays, even where only the operator can run it."""
    asked, device = choice.asked_for(), call.device()
    is_there = asked != "torch" if asked else device.type == "cuda" and choice.unavailable("triton", device) is None
    return is_there and not private.is_decomposing_export()


def _run(call: Call) -> Outputs:
    complete = call.with_outputs()
    operators.rotate_into(complete)
    return call.new_outputs(complete)


def _rotate(keep: Callable[..., None], *arguments: Any) -> tuple[Tensor, ...]:
    call = operators.ROTATE.call_of(*arguments)
    return operators.or_empty(getattr(call, call.lead()), _run(call))


def _rotate_into(keep: Callable[..., None], *arguments: Any) -> None:
    call = assert_values(operators.ROTATE_INTO.call_of(*arguments))
    if call.hidden is not None or _has_kernel(call):
        keep(*operators.arguments_into(call))
    else:
        reference.run(call)


def _norm_backward(schema: operators.Schema, count: int, keep: Callable[..., None], *arguments: Any) -> Any:
    call = schema.call_of(*arguments)
    if _has_kernel(call):
        return operators.listed(call, gradients.fused_norm_backward(call, _run), count)
    grads = gradients.composite_norm_backward(call)
    grads |= {side.name: torch.empty_like(side.x).copy_(grads[side.name]) for side in call.sides()}
    return operators.listed(call, grads, count)


def _frequencies(keep: Callable[..., None], packed: str, device: str) -> Tensor:
    inv_freq, factor = unpack_frequencies(packed)
    return traced_constant((*inv_freq, factor), torch.float64, device)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "rotate": _rotate,
    "rotate_into": _rotate_into,
    "norm_backward": functools.partial(_norm_backward, operators.NORM_BACKWARD, 4),
    "biased_norm_backward": functools.partial(_norm_backward, operators.BIASED_NORM_BACKWARD, 6),
    "frequencies": _frequencies,
}
for _name, _function in _DECOMPOSITIONS.items():
    private.register_decomposition(f"ropekit::{_name}", _function, operators.LIBRARY)
