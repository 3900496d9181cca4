"""Where a path may rotate, told from its operators alone. `rotations` then proves it, for the shapes of a call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from . import allowed
from .graph import Node, Path, equal, nodes_in

_CARRYING = allowed.MOVES | {"neg", "unpack"}


class Outline(NamedTuple):
    total: Node  # a sum of two products, or a complex product
    origins: list[Node]  # the tensor that both products read, then those that it was moved from
    products: list[Node]
    is_exact: bool  # A complex product or an `addcmul` rounds differently from one device to the next.


@functools.lru_cache(maxsize=4096)
def origins(node: Node) -> list[Node]:
    """The node, then each tensor that all its values were moved from."""
    if node.op not in _CARRYING or not (parts := nodes_in(node.args[: 2 if node.op == "complex" else 1])):
        return [node]
    if node.op == "put":
        parts = [part for part in nodes_in(node.args[::2]) if not part.op.endswith("_like")] or parts
    found = origins(parts[0])
    for part in parts[1:]:
        found = _shared(found, origins(part))
    return [node, *found]


def _shared(a: list[Node], b: list[Node]) -> list[Node]:
    return [node for node in a if node in b]


def _factors(node: Node) -> list[Node]:
    return nodes_in(node.args) if node.op == "mul" and len(nodes_in(node.args)) == 2 else []


def outlines(path: Path) -> list[Outline]:
    sums = [*itertools.chain.from_iterable(map(_sums, path.nodes))]
    found = []
    for outline, a, b, others in sums:
        between = {node.op for node in origins(a) + origins(b) if node not in outline.origins}
        is_swapped = bool(between & {"cat", "stack", "flip", "roll", "put"})
        has_partner = any(
            each.total is not outline.total and each.origins[0] is outline.origins[0] for each, *_ in sums
        )
        if not others or is_swapped or has_partner or not outline.is_exact or _shared(*map(origins, others)):
            found.append(outline)
    return found


def _sums(node: Node) -> Iterator[tuple[Outline, Node, Node, list[Node]]]:
    """With the two factors that have an origin in common, and the other two."""
    operands = nodes_in(node.args)
    for x in _factors(node):
        if any(each.op in ("view_as_complex", "complex") for each in origins(x)[:-1]):
            yield Outline(node, origins(x), [node], False), x, x, []
    if node.op == "sum" and node.argument(1, "dim") == -1:  # of 2 x 2 matrices
        for x in _factors(operands[0]):
            if any(each.op in allowed.RESHAPES and node.args and _ends_in_pairs(each) for each in origins(x)):
                yield Outline(node, origins(x), [operands[0]], True), x, x, []
    if (node.op, len(operands)) not in (("add", 2), ("sub", 2), ("addcmul", 3)):
        return
    first = origins(operands[0])[-1]
    second = node if node.op == "addcmul" else origins(operands[1])[-1]
    left, right = _factors(first), operands[1:] if node.op == "addcmul" else _factors(second)
    for i, j in itertools.product(range(len(left)), range(len(right))):
        if not equal(left[i], right[j]) and (common := _shared(origins(left[i]), origins(right[j]))):
            outline = Outline(node, common, [first, second], node.op != "addcmul")
            yield outline, left[i], right[j], [left[1 - i], right[1 - j]]


def _ends_in_pairs(node: Node) -> bool:
    sizes = node.args[-1] if isinstance(node.args[-1], tuple | list) else node.args
    return [*sizes[-2:]] == [1, 2]


def followers(path: Path, node: Node) -> list[Node]:
    """The node, and the moves that its values then take part in."""
    found = {node: None}
    for each in path.nodes:
        if each.op in _CARRYING and not found.keys().isdisjoint(each.data):
            found[each] = None
    return [*found]
