"""A trace: operators on values that only a call knows. It holds no shapes, so it stands for every call."""

from __future__ import annotations

import functools
import keyword
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from . import allowed


@dataclass(eq=False, repr=False)
class Node:
    op: str  # a name from `allowed`, whichever way the code spelled it; or "input", or "assume" for a branch taken
    target: Any  # a function; the name of a method or attribute of the first argument; or an input's source
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    statement: int = 0  # which of the traced statements made it
    is_tensor: bool = False  # whether that is certain

    def __post_init__(self) -> None:
        first = allowed.READS_NO_VALUES.get(self.op)
        self.operands = nodes_in((*self.args, *self.kwargs.values()))
        self.data = self.operands if first is None else nodes_in(self.args[:first])  # those whose values it reads

    def argument(self, place: int, name: str, default: object = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)


@dataclass(frozen=True)
class Star:
    """`*node` among arguments."""

    node: Node


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which could hold nothing but integers."""


_CONTAINERS = {Shape, tuple, list, dict, slice, Star}


class Path(NamedTuple):
    """One way through the branches of the traced code."""

    nodes: list[Node]  # in the code's order
    outputs: tuple[Any, ...]


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to whatever is no container."""
    if type(value) not in _CONTAINERS:
        return function(value)
    if isinstance(value, tuple | list):
        return type(value)([mapped(each, function) for each in value])
    if type(value) is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), function))
    return Star(function(value.node))


def leaves(value: object) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def nodes_in(value: object) -> list[Node]:
    return [each for each in leaves(value) if isinstance(each, Node)]


def ancestors(
    roots: Iterable[Node], parents: Callable[[Node], Iterable[Node]] = lambda node: node.data
) -> dict[Node, None]:
    """The roots too. Each comes after its parents."""
    found: dict[Node, None] = {}
    pending = [(root, False) for root in reversed([*roots])]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            pending += [(node, True), *((parent, False) for parent in reversed([*parents(node)]))]
    return found


def with_replacements(path: Path, new: dict[Node, Node], constant: Callable[[Any], Any] = lambda each: each) -> Path:
    """Only what the outputs then need. `constant` gives what stands for each value that is no node."""
    made: dict[Node, Node] = {}

    def renewed(value: object) -> Any:
        return made[new.get(value, value)] if isinstance(value, Node) else constant(value)

    roots = [new.get(each, each) for each in nodes_in(path.outputs)]
    for node in ancestors(roots, lambda node: [new.get(each, each) for each in node.operands]):
        made[node] = Node(node.op, node.target, *mapped((node.args, node.kwargs), renewed))
    return Path([*made.values()], mapped(path.outputs, renewed))


def equal(a: Any, b: Any) -> bool:
    """Whether they are the same steps on the same inputs."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Node):
        is_alike = a.op == b.op != "empty_like" and a.target == b.target
        return is_alike and equal(a.args, b.args) and equal([*a.kwargs.items()], [*b.kwargs.items()])
    if isinstance(a, slice):
        return equal((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(equal, a, b))
    return equal(a.node, b.node) if isinstance(a, Star) else (a == b) is True


class Names(dict[str, Any]):
    """The constants of generated code. Nothing enters its text but these names, identifiers and literals."""

    def of(self, value: object) -> str:
        if _is_literal(value):  # torch.compile would take a number in a variable for one that changes.
            return repr(value)
        name = next((name for name, each in self.items() if each is value), f"c{len(self)}")
        self[name] = value
        return name

    def spelled(self, value: Any, variables: dict[Node, str]) -> str:
        def each(values: Iterable[Any]) -> str:
            return "".join(f"{self.spelled(value, variables)}, " for value in values)

        if isinstance(value, Node | Star):
            return variables[value] if isinstance(value, Node) else f"*{variables[value.node]}"
        if type(value) is Shape:
            return f"{self.of(torch.Size)}(({each(value)}))"
        if type(value) in (tuple, list):
            return f"({each(value)})" if type(value) is tuple else f"[{each(value)}]"
        if type(value) is dict:
            return f"dict(zip({self.spelled((*value,), {})}, ({each(value.values())})))"
        return f"slice({each((value.start, value.stop, value.step))})" if type(value) is slice else self.of(value)

    def call(self, node: Node, variables: dict[Node, str]) -> str:
        parts = [self.spelled(each, variables) for each in node.args]
        for key, value in node.kwargs.items():
            is_name, text = key.isidentifier() and not keyword.iskeyword(key), self.spelled(value, variables)
            parts.append(f"{key}={text}" if is_name else f"**{{{key!r}: {text}}}")
        if not isinstance(node.target, str):
            return f"{self.of(node.target)}({', '.join(parts)})"
        return f"{parts[0]}.{node.target}" + f"({', '.join(parts[1:])})" * (node.target not in allowed.ATTRIBUTES)

    def function(self, parameters: Iterable[str], lines: Iterable[str]) -> Callable[..., Any]:
        """The same function for the same text and constants, so that equal layers share theirs."""
        text = "\n    ".join([f"def generated({', '.join(parameters)}):", *lines])
        used = {name: self[name] for name in re.findall(r"\bc\d+\b", text) if name in self}
        key = text, *[repr(each) if type(each) in (float, tuple) else id(each) for each in used.values()]
        if (found := _functions.get(key)) is None:
            exec(_compiled(text), used)
            found = _functions[key] = used.pop("generated")
        return found


def _is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


_functions: weakref.WeakValueDictionary[Any, Callable[..., Any]] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<ropekit>", "exec")


def as_function(path: Path, inputs: Sequence[str], note: bool = False) -> Callable[..., Any]:
    """Takes a value for each of these sources, and gives the outputs, or None where the code takes another path.

    With `note` it first takes a function, and calls that with each node's index and value.
    """
    names, parameters = Names(), [f"i{place}" for place in range(len(inputs))]
    return names.function(["note"] * note + parameters, [*_lines(path, inputs, names, note)])


def _lines(path: Path, inputs: Sequence[str], names: Names, note: bool) -> Iterator[str]:
    variables = {node: f"v{index}" for index, node in enumerate(path.nodes)}
    last_reader = {operand: node for node in path.nodes for operand in node.operands}
    kept = {*nodes_in(path.outputs)}
    for index, node in enumerate(path.nodes):
        if node.op == "input":
            variables[node] = f"i{inputs.index(node.target)}"
        elif node.op == "assume":
            yield f"if {'not ' * node.args[1]}{variables[node.args[0]]}: return None"
        else:
            yield f"{variables[node]} = {names.call(node, variables)}"
        if note and node.op != "assume":
            yield f"note({index}, {variables[node]})"
        for operand in dict.fromkeys(node.operands):  # The code's own temporaries were freed too.
            if last_reader[operand] is node and operand not in kept and operand.op != "input":
                yield f"del {variables[operand]}"
    yield f"return {names.spelled(path.outputs, variables)}"
