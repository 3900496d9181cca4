"""Recognise an RMSNorm by calling it, and put off its work until the rotation can do it."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module

from ..backends import warn_slow
from .probing import Unrecognised, attempt, isolated, noise

INTERCEPTED = "is hooked, offloaded or replaced by another kernel (as use_kernels does)"


@dataclass(frozen=True)
class NormForm:
    """Instances of `cls` compute `x * rsqrt(mean(x²) + eps) * (weight + weight_offset)` over the last axis."""

    cls: Any
    eps_attribute: str
    weighted: bool
    weight_offset: float
    promotes: bool  # whether a wider weight widens the result

    def settings(self, norm: Any) -> tuple[float, float, bool]:
        """What two norms must share to run in one launch."""
        return getattr(norm, self.eps_attribute), self.weight_offset, self.promotes

    def defer(self, norm: Any, x: Tensor) -> Any:
        """Stands for `norm(x)` in a patched forward."""
        if type(norm) is self.cls and not _is_intercepted(norm):
            weight = norm._parameters.get("weight")  # norm.weight is ten times as slow.
            if weight is None and self.weighted:
                weight = norm.weight
            return Deferred(norm, x, weight, self.settings(norm))
        if not is_dynamo_compiling():
            warn_slow(f"a {self.cls.__name__} {INTERCEPTED}, so it runs apart from the rotation")
        return norm(x)


class Deferred:
    """A norm's result that is yet to be computed. Only one variable of a forward ever holds it: see `rewrite`."""

    def __init__(self, norm: nn.Module, x: Tensor, weight: Tensor | None, settings: tuple[float, float, bool]) -> None:
        self.norm, self.x, self.weight, self.settings = norm, x, weight, settings

    def transpose(self, a: int, b: int) -> Any:
        last = (-1, self.x.ndim - 1)
        if a in last or b in last:
            return settle(self).transpose(a, b)
        self.x = self.x.transpose(a, b)
        return self


def settle(value: Any) -> Any:
    return value.norm(value.x) if type(value) is Deferred else value


def _is_intercepted(norm: nn.Module) -> bool:
    own = norm.__dict__
    return bool(
        "forward" in own
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )


def recognise(norm: nn.Module) -> NormForm:
    """Probes a copy with weights of its own, so the norm may be on any device, or on none."""
    if _is_intercepted(norm):
        raise Unrecognised(INTERCEPTED)
    state = dict(itertools.chain(norm.named_parameters(), norm.named_buffers()))
    weight = state.pop("weight", None)
    if state or (weight is not None and weight.dim() != 1):
        raise Unrecognised("has other parameters than one weight for each value of a head")

    width, eps = 768 if weight is None else len(weight), 0.375
    with isolated():
        x, scale = noise(2, 3, 5, width, seed=0) + 1, noise(width, seed=1)
        unit = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        for attribute in [name for name, value in vars(norm).items() if isinstance(value, float)]:
            twin = copy.copy(norm)
            vars(twin).update({attribute: eps, "_buffers": {}})
            inputs = (x, scale), (x[0], scale), (x.bfloat16(), scale), (x, scale.bfloat16())
            results = [_call(twin, values, None if weight is None else weights) for values, weights in inputs]
            if not all(isinstance(result, Tensor) for result in results) or results[3].dtype != x.dtype:
                continue
            for offset in (0.0, 1.0):
                expected = unit if weight is None else unit * (scale + offset)
                if _close(results[0], expected) and _close(results[1], expected[0]):
                    return NormForm(type(norm), attribute, weight is not None, offset, results[2].dtype == x.dtype)
    raise Unrecognised("is not an RMSNorm")


def _call(twin: nn.Module, x: Tensor, weight: Tensor | None) -> Any:
    if weight is not None:
        vars(twin)["_parameters"] = {**twin._parameters, "weight": weight}
    return attempt(twin.forward, x.clone())


def _close(result: Tensor, expected: Tensor) -> bool:
    alike = result.shape == expected.shape and result.dtype == expected.dtype
    return alike and torch.allclose(result, expected, rtol=1e-5, atol=1e-6)
