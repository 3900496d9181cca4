"""What a patched forward holds in place of a tensor whose work is put off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends import warn_slow
from . import steps
from .work import Work, finish

# All that a `Deferred` can do, and all that it can tell.
VIEWS = (*steps.RESHAPES, *steps.PERMUTES, "contiguous")
CASTS = ("to", "type_as", "float", "half", "bfloat16")
METADATA = ("shape", "dtype", "device", "ndim", "size", "dim")
UNFIT_VIEW = "takes a view or cast across which a norm or projection cannot be put off"


def _view(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *arguments: Any) -> Any:
        work = self.work
        try:
            state = None if work.result is not None else work.ask(steps.viewed, self.state, name, arguments)
        except TypeError:  # A list of sizes cannot be a key.
            state = steps.viewed(self.state, name, arguments)
        return getattr(self._computed(), name)(*arguments) if state is None else Deferred(work, state)

    return method


class Deferred:
    """Stands for a tensor in a variable of a patched forward. Only views, casts and the stand-ins ever get one.

    Each step gives a new one. The old one can still tell its shape and dtype, and `flow` sees to it that nothing else
    is asked of it.
    """

    tensor: Any = None  # once the forward has had it, and so may have changed its shape in place

    def __init__(self, work: Work, state: steps.State) -> None:
        self.work = work
        self.state = work.state = state

    view, reshape, unflatten, flatten, unsqueeze, squeeze, transpose, swapaxes, permute, contiguous = map(_view, VIEWS)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        work, dtype, only_casts = self.work, self.state.dtype, self.work.result is None
        if len(arguments) == 1 and isinstance(arguments[0], Tensor):
            arguments = arguments[0].device, arguments[0].dtype
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, torch.dtype):
                dtype = argument
            elif not isinstance(argument, torch.device) or argument != self.device:
                only_casts = False
        state = work.ask(steps.cast, self.state, dtype) if only_casts else None
        return self._computed().to(*arguments, **keywords) if state is None else Deferred(work, state)

    def type_as(self, other: Tensor) -> Any:
        return self.to(other)

    def float(self) -> Any:
        return self.to(torch.float32)

    def half(self) -> Any:
        return self.to(torch.float16)

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.state.sizes) if self.tensor is None else self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.state.dtype if self.tensor is None else self.tensor.dtype

    @property
    def device(self) -> torch.device:
        return (self.work.x if self.work.result is None else self.work.result).device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _computed(self) -> Tensor:
        """For a step that cannot be put off."""
        work = self.work
        if work.result is None and work.tables is None and not is_dynamo_compiling():
            warn_slow(f"a patched model {UNFIT_VIEW}")
        finish([work], work)
        return work.result


def tensor_of(held: list[Work], value: Any) -> Any:
    """What any other use of a variable gets."""
    if type(value) is not Deferred:
        return value
    if value.work.result is None:
        finish(held, value.work)
    value.tensor = value.work.result
    return value.tensor


def tensors_of(held: list[Work], result: Any) -> Any:
    """The same for a stand-in's result, which may be a pair."""
    return tuple([tensor_of(held, each) for each in result]) if type(result) is tuple else tensor_of(held, result)
