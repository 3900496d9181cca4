"""Building one path of a trace: its nodes, the branches that it takes, and its writes to tensors of its own."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from . import Refused, allowed
from .graph import Node, ancestors, equal, mapped, nodes_in

_STALE = Node("stale", None)
_ON_NUMBERS_TOO = {name for name, _ in allowed.SYNTAX.values()} | {"getitem", "abs"}


class Raises(Exception):
    """The traced code raises on this path, so the trace leaves it out."""


def put(base: Tensor, index: Any, value: Any) -> Tensor:
    """A write, as an operator that writes nothing."""
    result = base.clone()
    result[index] = value
    return result


def copied(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([copied(each) for each in value])
    return value.clone() if isinstance(value, Tensor) else value


class Recorder:
    def __init__(self, decisions: Sequence[bool]) -> None:
        self.nodes: list[Node] = []
        self.statement = 0
        self.decisions = [*decisions]  # at the branches on values that only a call knows; True past these
        self.branches: list[Node] = []
        self.prelude: list[Node] = []  # calls that could not be traced, and so run first, and what precedes them
        self.may_call_first = True
        self._inputs: dict[str, Node] = {}
        self._replaced: dict[Node, Any] = {}

    def input(self, source: str, is_tensor: bool = False) -> Node:
        if source not in self._inputs:
            self._inputs[source] = self._added(Node("input", source, is_tensor=is_tensor))
        return self.current(self._inputs[source])

    def emit(self, op: str, target: Any, args: Sequence[object], kwargs: dict[str, Any] | None = None) -> Node:
        args, kwargs = self.current((tuple(args), kwargs or {}))
        if "out" in kwargs or not args:
            raise Refused(f"calls {op} with `out`, or with no positional argument")
        gives_tensor = op in allowed.MOVES | allowed.ALLOCATING and op not in ("chunk", "split", "unbind", "type")
        if op in _ON_NUMBERS_TOO and not isinstance(target, str):
            gives_tensor = gives_tensor and any(getattr(each, "is_tensor", False) for each in args)
        return self._added(Node(op, target, tuple(args), kwargs or {}, is_tensor=gives_tensor))

    def _added(self, node: Node) -> Node:
        node.statement = self.statement
        self.nodes.append(node)
        return node

    def current(self, value: object) -> Any:
        """After the writes so far."""

        def latest(each: object) -> Any:
            while isinstance(each, Node) and each in self._replaced:
                each = self._replaced[each]
            if each is _STALE:
                raise Refused("reads a view of a tensor that it has written to")
            return each

        return mapped(value, latest)

    def branch(self, condition: Node) -> bool:
        condition = self.current(condition)
        for earlier in self.branches:
            if equal(earlier.args[0], condition):
                return earlier.args[1]
        self.decisions += [True] * (len(self.branches) == len(self.decisions))
        self.branches.append(self._added(Node("assume", None, (condition, self.decisions[len(self.branches)]))))
        return self.branches[-1].args[1]

    def assume_rank(self, tensor: Node, rank: int) -> int:
        """A call with another takes no traced path."""
        if not self.branch(self.emit("eq", operator.eq, (self.emit("ndim", "ndim", (tensor,)), rank))):
            raise Raises
        self._replaced |= {node: rank for node in self.nodes if node.op in ("ndim", "dim") and node.args[0] is tensor}
        return rank

    def write(self, target: Node, value: object, index: object = ...) -> Node:
        """`target[index] = value`, for a tensor that the trace allocated, or a reshape or slice of one."""
        base = target = self.current(target)
        if target.op == "getitem" and index is ... and _is_slicing(target.args[1]):
            base, index = target.args
        made = base
        while isinstance(made, Node) and made.op in allowed.RESHAPES:
            made = made.args[0]
        if not (isinstance(made, Node) and made.is_tensor and made.op in allowed.ALLOCATING):
            raise Refused("writes to a tensor that it did not make")
        views = {made}
        for node in self.nodes:
            if node.op not in allowed.ALLOCATING and views.intersection(node.data):
                views.add(node)
        self._replaced[base] = new = self.emit("put", put, (base, index, value))
        for view in [node for node in self.nodes if node in views and node not in self._replaced]:
            is_slice = view.op == "getitem" and view.args[0] is base and _is_slicing(view.args[1])
            self._replaced[view] = self.emit("getitem", operator.getitem, (new, view.args[1])) if is_slice else _STALE
        return self.current(target)

    @contextlib.contextmanager
    def calls_in_place(self) -> Iterator[None]:
        """No call inside moves to the prelude."""
        before, self.may_call_first = self.may_call_first, False
        try:
            yield
        finally:
            self.may_call_first = before

    def attempt(self, trace: Callable[[], Any]) -> Any:
        """If it is refused, nothing of it stays but its branches, which then forbid a call in the prelude."""
        before = len(self.nodes), dict(self._inputs), dict(self._replaced)
        try:
            with self.calls_in_place():
                return trace()
        except Refused:
            del self.nodes[before[0] :]
            self._inputs, self._replaced = before[1:]
            raise

    def call_first(self, source: str, args: Sequence[object], kwargs: dict[str, Any]) -> Node | None:
        """Move an unknown call ahead of all traced steps, if it needs none. They get copies of what it could change."""
        args, kwargs = self.current((tuple(args), kwargs))
        given, linears = nodes_in((args, kwargs)), [node for node in self.nodes if _is_plain_linear(node)]
        others = [node for node in self.nodes if node not in linears]
        if (
            self.branches
            or not self.may_call_first
            or any(type(each) in (list, dict) for each in (*args, *kwargs.values()))
        ):
            return None
        if any(node.op != "input" or any(node in each.data for each in others) for node in given):
            return None
        for state in [each for each in self._inputs if not each.isidentifier()]:  # The call may put another there.
            self._run_first(self._inputs.pop(state), Node("input", state))
        for node in linears:  # It would be dearer to copy their weights.
            self._run_first(node, Node(node.op, node.target, *mapped((node.args, node.kwargs), _as_of_now)))
        computed = [node for node in self.nodes if node.op in allowed.ALLOCATING]
        for node in [node for node in ancestors(computed) if node.op == "input" and node not in self._replaced]:
            self._replaced[node] = self._added(Node("input", node.target, is_tensor=node.is_tensor))
            self._run_first(node, Node("copy", copied, (_as_of_now(node),)))
        self.prelude.append(Node("call", _call, *mapped(((Node("input", source), *args), kwargs), _as_of_now)))
        return self.input(f"p{len(self.prelude) - 1}")

    def _run_first(self, node: Node, step: Node) -> None:
        """The node becomes the input that this step of the prelude gives."""
        vars(node).update(vars(Node("input", f"p{len(self.prelude)}", (), {}, node.statement, node.is_tensor)))
        self.prelude.append(step)


def _is_plain_linear(node: Node) -> bool:
    return node.op == "linear" and all(each.op == "input" for each in node.operands)


def _call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(*args, **kwargs)


def _as_of_now(value: object) -> Any:
    """An input gets another source when it is copied."""
    return Node("input", value.target) if isinstance(value, Node) else value


def _is_slicing(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)
