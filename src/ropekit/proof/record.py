"""The shapes and dtypes that one call gives a path's nodes. A match holds for the calls that give the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call.operands import FLOATS
from . import Refused, allowed
from .graph import Node, Path, Shape, Star, leaves, mapped, nodes_in

_SIZED_BY_VALUES = {"getitem", "repeat_interleave", "repeat", "tile", "where"} | allowed.RESHAPES | allowed.CUTS


class Meta(NamedTuple):
    shape: tuple[Any, ...]  # Sizes are symbolic while PyTorch compiles.
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Record(dict[Node, Any]):
    """For each node a `Meta`, a constant, or a container of those."""

    def is_constant(self, node: Node) -> bool:
        return not isinstance(self[node], Meta) and not any(isinstance(each, Meta) for each in leaves(self[node]))

    def settled(self, value: Any) -> Any:
        """With constants in place of the nodes that hold no tensor."""
        if type(value) not in (tuple, list):
            if type(value) in (dict, slice):
                return mapped(value, self.settled)
            return self[value] if isinstance(value, Node) and self.is_constant(value) else value
        items: list[Any] = []
        for each in value:
            is_spread = isinstance(each, Star) and self.is_constant(each.node)
            items += self[each.node] if is_spread else [self.settled(each)]
        return type(value)(items)

    def settle(self, path: Path) -> Path:
        """The same path in new nodes, with only those that hold tensors."""
        new: dict[Node, Node] = {}

        def renewed(value: object) -> Any:
            return mapped(self.settled(value), lambda each: new[each] if isinstance(each, Node) else each)

        for node in path.nodes:
            if node.op == "assume" or self.is_constant(node):
                opens_container = node.op in ("assume", "getitem") and not isinstance(self[node.data[0]], Meta)
                if not opens_container and not all(map(self.is_constant, node.data)):
                    raise Refused("branches on a tensor's values, or takes a number from them")
                continue
            args, kwargs = renewed(node.args), renewed(node.kwargs)
            if node.op == "getitem" and isinstance(args[0], Node) and type(args[1]) is int:
                packed = args[0].args[0] if args[0].op == "unpack" else args[0]
                args = (args[0] if isinstance(self.get(packed), Meta) else packed, args[1])
            new[node] = Node(node.op, node.target, args, kwargs)
            self[new[node]] = self[node]
            if node.op in _SIZED_BY_VALUES and self._could_be_sized_by_values(new[node]):
                raise Refused("makes a tensor whose size depends on another's values")
        for node in nodes_in(path.outputs):
            if node.op in ("input", "getitem") and node not in new and type(self[node]) in (list, dict):
                raise Refused("gives a list another name")  # A constant in its place would be a copy.
        return Path([*new.values()], renewed(path.outputs))

    def _could_be_sized_by_values(self, node: Node) -> bool:
        if node.op in ("where", "repeat_interleave") and len(node.args) == 1 and "repeats" not in node.kwargs:
            return True
        if node.op == "where":
            return False
        if node.op != "getitem":
            return len(node.data) > 1
        parts = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        indices = [part for part in parts if isinstance(part, Node)]
        is_mask = any(getattr(self[each], "dtype", torch.bool) in (torch.bool, torch.uint8) for each in indices)
        return is_mask or len(node.data) > 1 + len(indices)


def recorded(path: Path, noting: Callable[..., Any], inputs: Sequence[object]) -> Record | None:
    """Runs `noting`, the path's function with notes. None if the call takes another path."""
    record = Record()

    def note(index: int, value: object) -> None:
        record[path.nodes[index]] = mapped(value, described)

    return None if noting(note, *inputs) is None else record


def described(value: object) -> Any:
    if type(value) is torch.Size:
        return Shape(value)
    if isinstance(value, tuple):  # with names
        return mapped(tuple(value), described)
    return Meta(tuple(value.shape), value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else value


def same(a: Any, b: Any) -> bool:
    """For sizes, or tuples of them. Symbolic ones must be known to be equal: asking would narrow what is compiled."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(answer := a == b, bool):
        return answer
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(answer)


def at_most(size: Any, most: int) -> bool:
    """Compiled code then guards on the answer, unless the size has a bound: a declared range must not be split."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return (statically_known_true if statically_known_true(size <= 2**62) else guard_or_false)(size <= most)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether the cast loses nothing."""
    return wide in FLOATS and narrow in FLOATS and (wide == narrow or wide.itemsize > narrow.itemsize)
