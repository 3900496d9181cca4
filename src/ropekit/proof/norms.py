"""Matching `x * rsqrt(mean(x²) + eps) * (weight + weight_offset) + bias`, however it is spelled."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch

from ..call.description import arithmetic_dtype
from ..call.operands import FLOATS
from . import allowed
from .graph import Node, ancestors, equal, leaves
from .record import Meta, Record, holds, same


class Norm(NamedTuple):
    result: Node
    x: Node
    eps: float | None  # None: that of the arithmetic's dtype
    subtract_mean: bool = False
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0

    def steps(self) -> list[Node]:
        """Those that depend on x, which the code may have computed more than once."""
        found: list[Node] = []
        for node in ancestors([self.result], lambda node: () if equal(node, self.x) else node.data):
            if any(each in found or equal(each, self.x) for each in node.data):
                found.append(node)
        return found


def casts_of(node: Any) -> list[Any]:
    """The node, then each that it is a cast of."""
    return [node, *casts_of(node.args[0])] if isinstance(node, Node) and node.op in allowed.CASTS else [node]


def _operands(node: Any, op: str, count: int = 2) -> list[tuple[Any, ...]]:
    """In each order that means the same. Empty for another operator."""
    node = casts_of(node)[-1]
    if not isinstance(node, Node) or node.op != op or len(node.args) != count or node.kwargs:
        return []
    return [node.args, node.args[::-1]] if op in ("add", "mul") else [node.args]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _averaged(node: Any) -> Any:
    node = casts_of(node)[-1]
    if isinstance(node, Node) and node.op == "mean" and node.argument(2, "keepdim") is True:
        return node.args[0] if _axis(node) is not None else None
    return None


def _axis(mean: Node) -> int | None:
    axis = mean.argument(1, "dim")
    axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
    return axis if type(axis) is int and axis >= -1 and axis != 0 else None


def _squared(node: Any) -> Any:
    bases = [x for x, power in _operands(node, "pow") if power == 2] + [x for (x,) in _operands(node, "square", 1)]
    return next(iter(bases + [a for a, b in _operands(node, "mul") if equal(a, b)]), None)


def _centred(node: Node) -> tuple[Node, bool]:
    for x, mean in _operands(node, "sub"):
        if common := _common(x, _averaged(mean)):
            return common, True
    return node, False


def _common(a: Any, b: Any) -> Any:
    return next((x for x in casts_of(a) for y in casts_of(b) if isinstance(x, Node) and equal(x, y)), None)


def _factors(node: Any, power: float = 1) -> list[tuple[Any, float]]:
    """A product's factors, each with its power."""
    for a, b in _operands(node, "mul")[:1]:
        return _factors(a, power) + _factors(b, power)
    for a, b in _operands(node, "div"):
        return _factors(a, power) + _factors(b, -power)
    roots = [(x, -0.5) for (x,) in _operands(node, "rsqrt", 1)] + [(x, 0.5) for (x,) in _operands(node, "sqrt", 1)]
    roots += [(x, each) for x, each in _operands(node, "pow") if each in (0.5, -0.5)]
    return [(roots[0][0], roots[0][1] * power)] if roots else [] if _is_number(node) and node == 1 else [(node, power)]


def _unweighted(result: Node, factors: list[tuple[Any, float]]) -> Norm | None:
    if len(factors) == 1 and factors[0][1] == 1 and isinstance(node := casts_of(factors[0][0])[-1], Node):
        sizes, subtract_mean = node.argument(1, "normalized_shape"), node.op == "layer_norm"
        if node.op not in ("rms_norm", "layer_norm") or not (isinstance(sizes, Node) or len(leaves(sizes)) == 1):
            return None
        eps, bias = node.argument(3 + subtract_mean, "eps", 1e-5 if subtract_mean else None), None
        bias = node.argument(3, "bias") if subtract_mean else None
        is_known = eps is None or _is_number(eps)
        return Norm(result, node.args[0], eps, subtract_mean, node.argument(2, "weight"), bias) if is_known else None
    for (x, one), (total, half) in itertools.permutations(factors) if len(factors) == 2 else ():
        for mean, eps in _operands(total, "add") if (one, half) == (1, -0.5) else ():
            if _is_number(eps) and eps >= 0 and (common := _common(x, _squared(_averaged(mean)))):
                x, subtract_mean = _centred(common)
                return Norm(result, x, eps, subtract_mean)
    return None


def _weighted(result: Node, node: Any) -> Norm | None:
    factors = _factors(node)
    if norm := _unweighted(result, factors):
        return norm
    for place, (weight, power) in enumerate(factors):
        norm = _unweighted(result, factors[:place] + factors[place + 1 :])
        if norm and power == 1 and isinstance(weight, Node) and norm.weight is None and norm.bias is None:
            offsets = [(w, n) for w, n in _operands(weight, "add") if isinstance(w, Node) and _is_number(n)]
            weight, offset = offsets[0] if offsets else (weight, 0)
            return norm._replace(weight=weight, weight_offset=float(offset))
    return None


@functools.lru_cache(maxsize=4096)
def norm_at(node: Node) -> Norm | None:
    """The norm whose result the node is, if shapes and dtypes allow, which `checked` tells."""
    if node.op not in allowed.ARITHMETIC:
        return None
    norm = _weighted(node, node)
    for scaled, bias in _operands(node, "add"):
        if isinstance(bias, Node) and (found := _weighted(node, scaled)) and found.bias is None:
            norm = found._replace(bias=bias)
    if norm is None or norm.x in ancestors(each for each in (norm.weight, norm.bias) if each is not None):
        return None
    return norm


def checked(norm: Norm, record: Record, out_dtype: torch.dtype) -> Norm | None:
    """With its operands as they lie in memory. None unless the kernel computes it, rounding no more than it does."""
    weight, bias = (each and _before_widening(each, record) for each in (norm.weight, norm.bias))
    given = record[x := _before_widening(norm.x, record)]
    if not isinstance(given, Meta) or given.dtype not in FLOATS or not same(record[norm.result].shape, given.shape):
        return None
    for each in filter(None, (weight, bias)):
        meta = record[each]
        if not isinstance(meta, Meta) or meta.dtype not in FLOATS or meta.device != given.device:
            return None
        if len(meta.shape) not in (1, 2) or [*map(int, meta.shape)] != [*map(int, given.shape[-len(meta.shape) :])]:
            return None
    operands = (norm.x, norm.weight, norm.bias)
    for node in ancestors([norm.result], lambda node: [n for n in node.data if not any(equal(n, o) for o in operands)]):
        meta = record[node]
        if meta.device != given.device or not (holds(meta.dtype, given.dtype) or meta.dtype == out_dtype):
            return None
        if node.op == "mean" and _axis(node) not in (-1, len(given.shape) - 1):
            return None
    eps = torch.finfo(arithmetic_dtype(record[norm.x].dtype)).eps if norm.eps is None else float(norm.eps)
    return norm._replace(x=x, weight=weight, bias=bias, eps=eps)


def _before_widening(node: Node, record: Record) -> Node:
    while node.op in allowed.CASTS:
        old, new = record[node.args[0]], record[node]
        if old.device != new.device or not holds(new.dtype, old.dtype):
            break
        node = node.args[0]
    return node
