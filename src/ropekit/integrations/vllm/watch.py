"""Keeps a forward that is being probed to steps for which one random input speaks for all inputs.

Moving values, and adding and multiplying tensors, gives polynomials with whole coefficients. Two of those that agree on
random values are the same. A clamp, a scale or a branch on a value could pass unseen, so each is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...patching.probing import Unrecognised

# fmt: off
_MOVES = {
    "get", "size", "dim", "len", "numel", "getitem", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze",
    "unsqueeze", "transpose", "permute", "split", "chunk", "unbind", "narrow", "cat", "concat", "stack",
    "repeat_interleave", "contiguous", "to", "type_as", "float", "neg",
}
# fmt: on
_ARITHMETIC = {"add", "sub", "mul"}


class Watch(TorchFunctionMode):
    """A tensor is known if the probe gave it, or if it was made from known ones alone."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, Tensor] = {}
        self._paused = False

    def know(self, result: Any) -> Any:
        self._known.update({id(tensor): tensor for tensor in _tensors(result)})
        return result

    def knows(self, *values: Any) -> bool:
        return all(id(tensor) in self._known for tensor in _tensors(values))

    def trusted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, free to take any step. What it returns is known."""

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            self._paused = True
            try:
                return self.know(function(*args, **kwargs))
            finally:
                self._paused = False

        return unwatched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name, inputs = func.__name__, list(_tensors([*args, *kwargs.values()]))
        step = name[2:-2] if name.startswith("__") else name
        if step in _ARITHMETIC:
            if len(inputs) != 2 or kwargs:
                raise Unrecognised(f"its forward calls {step} with a number")
        elif step not in _MOVES and not (step == "dropout" and not kwargs.get("training", True)):
            raise Unrecognised(f"its forward calls {step}")
        known = [self.knows(tensor) for tensor in inputs]
        if any(known) and not all(known):
            raise Unrecognised(f"its forward calls {step} with a tensor of its own")
        result = func(*args, **kwargs)
        return self.know(result) if any(known) else result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from _tensors(each)
