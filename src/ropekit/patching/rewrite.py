"""Make a copy of a function that calls stand-ins. This is the only place where code is changed.

                                              held = []
    q = self.q_norm(q).transpose(1, 2)        q = normalise(held, self.q_norm, q).transpose(1, 2)
    k = self.k_norm(k).transpose(1, 2)   ->   k = normalise(held, self.k_norm, k).transpose(1, 2)
    q, k = apply_rope(q, k, cos, sin)         q, k = rotate(held, apply_rope, q, k, cos, sin)
                                              finish_all(held)
    return attend(q, k)                       return attend(tensor_of(held, q), tensor_of(held, k))

A helper that holds a rotation is copied in the same way, and called through a stand-in too.
"""

from __future__ import annotations

import ast
import functools
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import rotations, scope, source, stand_ins
from .deferred import tensor_of, tensors_of
from .fusion import Fusion, Wishes, choose
from .probing import Unrecognised
from .stand_ins import StandIn
from .targets import Target, Targets, is_function
from .work import finish_all

MAX_DEPTH = 4
HELD = "_ropekit_held"
_INEXACT = "{} can be matched only to a rounding, like any complex product, so it is taken only with its norm: {}"


@dataclass
class Rewriter:
    """Copies the functions of one module, and collects what the report says of it."""

    wishes: Wishes
    known_norms: dict[Any, Any]
    fused: bool = False
    projected: bool = False
    why_not_fused: str = ""
    why_not_projected: str = ""
    delegates: set[str] = field(default_factory=set)
    _callers: list[Any] = field(default_factory=list)

    def reason(self) -> str:
        """Why some of what was wished for runs apart from the rotation."""
        norm = self.why_not_fused * (self.wishes.fuse_norm and not self.fused)
        projection = f"not projected: {self.why_not_projected}" * (self.wishes.fuse_projection and not self.projected)
        return "; ".join(filter(None, (norm, projection)))

    def copy(self, function: Any, known: dict[str, Any]) -> Any:
        """None if it does not rotate. `known` holds the arguments that are the same on every call."""
        inner = source.unwrapped(function)
        if inner is None or inner in self._callers or len(self._callers) > MAX_DEPTH:
            return None
        parsed = scope.read(inner)
        if parsed is None or not {"locals", "eval", "exec"}.isdisjoint(parsed.reads):
            is_lambda = inner.__name__ == "<lambda>" and self._callers
            return None if is_lambda else self._copy_without_source(function, inner)
        self._callers.append(inner)
        try:
            targets = Targets(scope.Scope(parsed, known), self.copy)
        finally:
            self._callers.pop()
        self.delegates |= targets.delegates
        if not targets.live:
            return None

        fusion = choose(targets, self.wishes, self.known_norms)
        for target in targets.live:
            if target.kind != "helper" and not target.value.is_exact() and not fusion.norms:
                why = (fusion.why_not_norms or "it has none") if self.wishes.fuse_norm else "fuse_norm is off"
                raise Unrecognised(_INEXACT.format(target.name, why))
        self.fused |= bool(fusion.norms)
        self.projected |= bool(fusion.projections)
        self.why_not_fused = fusion.why_not_norms or self.why_not_fused
        self.why_not_projected = fusion.why_not_projections
        return _copy(function, parsed, _changes(parsed, targets, fusion))

    def _copy_without_source(self, function: Any, inner: Any) -> Any:
        """A global rotation can still be replaced, by its name."""
        values = {name: inner.__globals__.get(name) for name in source.global_names(inner.__code__)}
        found = [
            rotations.of_function(inner, name, value)
            for name, value in values.items()
            if is_function(value) and rotations.looks_like_one(name, value)
        ]
        missing = source.NO_SOURCE.format(inner.__name__)
        names_one = any(map(scope.ROTATION_NAME.search, source.names_in(inner.__code__)))
        if not all(each.is_exact() for each in found) or (names_one and not found):
            raise Unrecognised(missing)
        if not found:
            return None
        self.why_not_fused = missing * any("norm" in name for name in inner.__code__.co_names)
        self.why_not_projected = missing
        return _renaming_copy(function, tuple(found))


class _Changes(NamedTuple):
    """Nodes go by their place in `ast.walk`. Modules with equal changes share one copy."""

    calls: tuple[tuple[int, StandIn, bool], ...]  # and whether the stand-in needs the callee
    expressions: tuple[tuple[int, tuple[int, ...]], ...]  # and their operands
    references: tuple[tuple[int, StandIn], ...]
    computed: frozenset[int]  # expressions whose value must become a tensor
    barriers: frozenset[int]
    variables: frozenset[str]


def _changes(parsed: scope.Function, targets: Targets, fusion: Fusion) -> _Changes:
    flow, place = fusion.flow, {node: index for index, node in enumerate(parsed.nodes)}
    calls, expressions, references = [], [], []
    for node, target in targets.items():
        if target.kind == "reference":
            references.append((place[node], _at_once(target.value)))
        elif stand_in := _stand_in(node, target, fusion):
            is_own = target.kind == "expression" or targets.scope.nested(getattr(node, "func", None))
            calls.append((place[node], stand_in, not is_own))
        if target.kind == "expression":
            expressions.append((place[node], tuple(place[operand] for operand in target.operands)))
    reads = [node for name in flow.variables for node in parsed.reads[name] if isinstance(node.ctx, ast.Load)]
    computed, barriers = (
        frozenset(place[node] for node in nodes) for nodes in ({*flow.deferring, *reads} - flow.kept, flow.barriers)
    )
    return _Changes(tuple(calls), tuple(expressions), tuple(references), computed, barriers, frozenset(flow.variables))


def _stand_in(node: ast.AST, target: Target, fusion: Fusion) -> StandIn | None:
    if target.kind in ("rotation", "expression"):
        return target.value.stand_in(exact_only=not fusion.norms)
    if target.kind == "helper":
        return target.value
    if node not in fusion.flow.guarded:
        return None
    defers = node in fusion.flow.deferring
    if target.kind == "norm" and target.name in fusion.forms:
        return stand_ins.for_norm(fusion.forms[target.name], defers)
    if target.kind == "identity":
        return stand_ins.for_identity
    return stand_ins.for_projection if defers else stand_ins.for_submodule


@functools.cache
def _at_once(rotation: rotations.Rotation) -> Any:
    """A stand-in with the function's own signature, which puts nothing off."""
    stand_in = rotation.stand_in(exact_only=True)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        held: list[Any] = []
        return tensors_of(held, stand_in(held, None, *args, **kwargs))

    return rotate


@functools.cache
def _renaming_copy(function: Any, found: tuple[rotations.Rotation, ...]) -> Any:
    return source.rebuilt(function, source.unwrapped(function).__code__, {each.name: _at_once(each) for each in found})


@functools.cache
def _copy(function: Any, parsed: scope.Function, changes: _Changes) -> Any:
    tree = deepcopy(parsed.tree)
    transformer = _Transformer(list(ast.walk(tree)), changes)
    transformer.generic_visit(tree)
    tree.body.insert(0, ast.copy_location(ast.Assign([ast.Name(HELD, ast.Store())], ast.List([], ast.Load())), tree))
    return source.rebuilt(function, source.compiled(tree, parsed.function.__code__), transformer.names)


class _Transformer(ast.NodeTransformer):
    def __init__(self, nodes: list[Any], changes: _Changes) -> None:
        self.names: dict[str, Any] = {}  # the globals that the new code needs
        self.calls = {nodes[place]: rest for place, *rest in changes.calls}
        self.operands = {nodes[place]: [nodes[each] for each in operands] for place, operands in changes.expressions}
        self.references = {nodes[place]: stand_in for place, stand_in in changes.references}
        self.computed = {nodes[place] for place in changes.computed}
        self.barriers = {nodes[place] for place in changes.barriers}
        self.variables = changes.variables

    def visit(self, node: Any) -> Any:
        if node in self.operands:
            new: Any = self._call(self.calls[node][0], ast.Constant(None), *map(self.visit, self.operands[node]))
        elif node in self.references:
            new = self._name(self.references[node])
        else:
            new = self.generic_visit(node)
        if node in self.calls and node not in self.operands:
            stand_in, needs_callee = self.calls[node]
            new = self._call(stand_in, node.func if needs_callee else ast.Constant(None), *node.args)
            new.keywords = node.keywords
        elif _is_type_as(node) and self._is_variable(node.args):
            new.func.attr = "to"  # A real tensor's type_as would not take a `Deferred`.
            node.args = [ast.Attribute(node.args[0], name, ast.Load()) for name in ("device", "dtype")]
        if node in self.computed:
            new = self._call(tensors_of if node in self.calls else tensor_of, ast.copy_location(new, node))
        if not isinstance(node, ast.stmt):
            return new if new is node else ast.copy_location(new, node)

        before: list[Any] = [ast.Expr(self._call(finish_all))] if node in self.barriers else []
        if isinstance(node, ast.AugAssign) and self._is_variable([node.target]):
            name = node.target.id  # type: ignore[union-attr]
            before.append(ast.Assign([ast.Name(name, ast.Store())], self._call(tensor_of, ast.Name(name, ast.Load()))))
        return [*[ast.copy_location(each, node) for each in before], new]

    def _is_variable(self, nodes: list[Any]) -> bool:
        return len(nodes) == 1 and getattr(nodes[0], "id", None) in self.variables

    def _name(self, value: Any) -> ast.Name:
        known = [name for name, each in self.names.items() if each is value]
        self.names[name := known[0] if known else f"_{value.__name__}_{len(self.names)}"] = value
        return ast.Name(name, ast.Load())

    def _call(self, function: Any, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self._name(function), [ast.Name(HELD, ast.Load()), *arguments], [])


def _is_type_as(node: Any) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "type_as"
