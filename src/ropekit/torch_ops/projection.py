"""The q, k and v projections with a rotation after them. Private: `patch` and the vLLM plugin call it."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..call.call import Describe
from .router import run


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
    projected q and k, into new tensors.
    """
    q, k, v = [F.linear(x, w, b).unflatten(-1, (-1, head_dim)) for w, b in zip(weights, biases)]  # noqa: B905
    return (*run(describe, settings, (q, k, *tensors)), v)
