"""Tracing for calls whose form is known in advance: fake tensors that stand for every number of tokens."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, is_concrete_int

from ..call import private
from . import Refused, allowed
from .graph import Node, Star, mapped
from .record import Record, described, same
from .recorder import Recorder


class Like(NamedTuple):
    """Any tensor of this dtype and these sizes. None is the number of tokens."""

    dtype: torch.dtype
    sizes: tuple[int | None, ...]

    def shape(self, tokens: Any) -> list[Any]:
        return [tokens if size is None else size for size in self.sizes]


def fits(value: Any, form: Any) -> bool:
    """`form` is a `Like`, a tuple of forms, or the very object. torch.compile can trace this."""
    if type(form) is tuple:
        return type(value) in (tuple, list) and len(value) == len(form) and all(map(fits, value, form))
    if type(form) is not Like:
        return value is form
    if not isinstance(value, Tensor) or value.dtype != form.dtype or value.dim() != len(form.sizes):
        return False
    return all([size is None or size == given for size, given in zip(form.sizes, value.shape)])  # noqa: B905


def evaluated(node: Node, value_of: Callable[[Any], Any]) -> Any:
    """`value_of` gives the value of each argument that is no container."""

    def spread(values: Any) -> Any:
        if type(values) not in (tuple, list):
            return mapped(values, value_of)
        parts = [value_of(each.node) if isinstance(each, Star) else [spread(each)] for each in values]
        return type(values)([each for part in parts for each in part])

    args, kwargs = spread(node.args), spread(node.kwargs)
    if not isinstance(node.target, str):
        return node.target(*args, **kwargs)
    member = getattr(args[0], node.target)
    return member if node.target in allowed.ATTRIBUTES else member(*args[1:], **kwargs)


class Sampler(Recorder):
    """Runs each node as it is traced, so there is one path. A branch on a value or on the tokens is refused."""

    def __init__(self, device: torch.device, given: Callable[[str], Any]) -> None:
        """`given(source)` is an input's value or form."""
        super().__init__([])
        self.device, self.given = device, given
        self.values: dict[Node, Any] = {}
        self.record = Record()
        shapes = ShapeEnv()
        self.mode, self.tokens = private.fake_mode(shapes), shapes.create_unbacked_symint()
        private.assume(self.tokens > 0)

    def _added(self, node: Node) -> Node:
        given = self.given(node.target) if node.op == "input" else None
        # Up to torch 2.11, writing to a fake tensor asks whether there is just one token.
        step = Node("clone", "clone", node.args[:1]) if node.op == "put" else node
        with self.mode:
            value = mapped(given, self._faked) if node.op == "input" else self._run(evaluated, step, self._value_of)
        self.values[node], self.record[node] = value, mapped(value, described)
        return super()._added(node)

    def branch(self, condition: Node) -> bool:
        return self._run(bool, self.values[self.current(condition)])

    def _value_of(self, value: object) -> Any:
        return self.values[value] if isinstance(value, Node) else value

    def _faked(self, value: object) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        if isinstance(value, Like):
            return torch.empty(value.shape(self.tokens), dtype=value.dtype, device=self.device)
        return value

    @staticmethod
    def _run(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except GuardOnDataDependentSymNode:
            raise Refused("branches on the number of tokens, or on a tensor's values") from None

    def sized(self, value: object, tokens: Any) -> Any:
        """With `tokens`, a number or a node, in place of the symbol in a size."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        factor = value // self.tokens if isinstance(value, torch.SymInt) else None
        if factor is None or not is_concrete_int(factor) or not same(factor * self.tokens, value):
            raise Refused("computes with the number of tokens")
        if int(factor) == 1 or not isinstance(tokens, Node):
            return tokens if isinstance(tokens, Node) else int(factor) * tokens
        return Node("mul", operator.mul, (tokens, int(factor)))
