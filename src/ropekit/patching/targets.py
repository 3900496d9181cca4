"""Walk a function, and note what each call in it is: a rotation, a helper that holds one, or a submodule."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from . import rotations, source, stand_ins
from .probing import Unrecognised
from .recipes import Overwrites
from .scope import ROTATION_NAME, UNKNOWN, Scope

_MENTION = re.compile(r"rotar|rotat|rot_emb|(?<!p)rope|freqs|^cos$", re.IGNORECASE)
_ROTATING = ("rotation", "expression", "reference", "helper")
Follow = Callable[[Any, dict[str, Any]], Any]  # from a function and its known arguments to its patched copy, or None


class Target(NamedTuple):
    # "rotation" is a call of one, "expression" one that is written out, and "reference" one that is passed on.
    # "helper" holds a rotation. "norm", "linear", "identity" and "module" are calls of a submodule.
    kind: str
    name: str
    value: Any  # the `Rotation`, the helper's stand-in (None for a nested function), or the submodule
    operands: tuple[ast.expr, ...] = ()  # a rotation's q and k; an expression's x and tables


class Targets(dict[ast.AST, Target]):
    """By node. Raises if a rotation that can run has no stand-in."""

    def __init__(self, scope: Scope, follow: Follow) -> None:
        self.scope, self.follow = scope, follow
        self.live: list[Target] = []  # the rotations and helpers that the module's settings do not rule out
        self.delegates: set[str] = set()  # attributes that hold a callable object, such as an attention processor
        self._entered: dict[ast.FunctionDef, bool] = {}
        for statement in scope.function.tree.body:
            self._visit(statement, True)

    def _visit(self, node: Any, live: bool) -> None:
        if isinstance(node, ast.FunctionDef):  # It is visited where it is called.
            return
        try:
            target = self._target(node, live)
        except Unrecognised:
            if live:
                raise
            target = None
        if target is not None:
            self[node] = target
            self.live += [target] * (live and target.kind in _ROTATING)
        truth = self.scope.truth(node.test) if isinstance(node, (ast.If, ast.IfExp)) else None
        ruled_out: Any = () if truth is None else node.orelse if truth else node.body
        for child in self.parts(node):
            is_out = child in ruled_out if isinstance(ruled_out, (list, tuple)) else child is ruled_out
            is_head = child is getattr(node, "func", None) or isinstance(node, ast.Attribute)
            if not (is_head and isinstance(child, ast.Name)):  # Such a name is not passed on.
                self._visit(child, live and not is_out)

    def parts(self, node: ast.AST) -> Sequence[Any]:
        """The children that the patched function still evaluates."""
        target = self.get(node)
        return target.operands if target and target.kind == "expression" else self.scope.function.children[node]

    def _target(self, node: Any, live: bool) -> Target | None:
        if isinstance(node, ast.Call):
            return self._call(node, live)
        if isinstance(node, ast.BinOp):
            if found := rotations.of_expression(self.scope.function, node):
                return Target("expression", found[0].name, *found)
            if mentions_rotation(self.scope.function.function.__code__) and _is_part_of_rotation(node):
                raise Unrecognised(f"`{ast.unparse(node)}` is part of a rotation that cannot be probed by itself")
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and ROTATION_NAME.search(node.id):
            if self.scope.nested(node):
                raise Unrecognised(f"{node.id} is passed on instead of being called")
            if is_function(value := self.scope.value(node)):
                return Target("reference", node.id, rotations.of_function(self.scope.function.function, node.id, value))
        return None

    def _call(self, call: ast.Call, live: bool) -> Target | None:
        name, nested = getattr(call.func, "attr", getattr(call.func, "id", "")), self.scope.nested(call.func)
        callee = self.scope.function.made_from(nested) if nested else self.scope.value(call.func)
        if isinstance(call.func, ast.Attribute) and isinstance(callee, nn.Module) and not _is_delegate(callee):
            return Target(_kind(call, name, callee), ast.unparse(call.func).partition(".")[2], callee)

        problem = None
        if is_function(callee) and rotations.looks_like_one(name, callee):
            try:
                return Target("rotation", name, *rotations.of_call(self.scope, call, name, callee))
            except Overwrites:
                raise
            except Unrecognised as reason:  # It may do more than rotate, with a rotation inside.
                problem = reason
        elif rotations.is_named_like_one(name, callee):
            problem = Unrecognised(f"{name} holds no rotation that can be probed by itself")
        if nested and self._enter(nested, live):
            return Target("helper", name, None)
        if not nested and (stand_in := self._helper(call, name, callee)):
            return Target("helper", name, stand_in)
        if problem is not None:
            raise problem
        return None

    def _enter(self, nested: ast.FunctionDef, live: bool) -> bool:
        if nested not in self._entered:
            self._entered[nested], before = False, {*self}
            for statement in nested.body:
                self._visit(statement, live)
            self._entered[nested] = any(self[node].kind in _ROTATING for node in self.keys() - before)
        return self._entered[nested]

    def _helper(self, call: ast.Call, name: str, callee: Any) -> Any:
        if isinstance(callee, MethodType):
            kind, function, values = "method", callee.__func__, [callee.__self__]
        elif isinstance(callee, FunctionType):
            kind, function, values = "function", callee, []
        elif _is_delegate(callee):
            kind, function, values = "object", type(callee).__call__, [UNKNOWN]
            self.delegates.add(name)
        else:
            return None
        inner = source.unwrapped(function)
        if inner is None or is_foreign_to_models(inner) or not mentions_rotation(inner.__code__):
            return None
        for argument in call.args:
            if isinstance(argument, ast.Starred):
                break
            values.append(self.scope.value(argument))
        known = dict(zip(inner.__code__.co_varnames[: inner.__code__.co_argcount], values, strict=False))
        known |= {keyword.arg: self.scope.value(keyword.value) for keyword in call.keywords if keyword.arg}
        copy = self.follow(function, {key: value for key, value in known.items() if value is not UNKNOWN})
        return copy and stand_ins.for_helper(name, function, copy, kind)


def is_function(value: Any) -> bool:
    return isinstance(value, (FunctionType, functools.partial, nn.Module)) and not is_foreign_to_models(value)


def is_foreign_to_models(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("torch", "ropekit")


@functools.cache
def mentions_rotation(code: Any) -> bool:
    return any(map(_MENTION.search, source.names_in(code)))


def _is_delegate(value: Any) -> bool:
    call = getattr(type(value), "__call__", None)  # noqa: B004
    return isinstance(call, FunctionType) and not is_foreign_to_models(call) and not isinstance(value, type)


def _is_part_of_rotation(node: ast.BinOp) -> bool:
    """`rotate_half(x) * a`, or `a * cos + b * sin`."""
    sides = node.left, node.right
    if isinstance(node.op, ast.Mult):
        calls = [each.func for side in sides for each in ast.walk(side) if isinstance(each, ast.Call)]
        return any(re.search("rotate_(half|every_two|pair)", ast.unparse(each)) for each in calls)
    if not all(isinstance(side, ast.BinOp) and isinstance(side.op, ast.Mult) for side in sides):
        return False
    words = [{*re.findall(r"(?<![a-z])(?:cos|sin)(?![a-z])", ast.unparse(side))} for side in sides]
    return words in ([{"cos"}, {"sin"}], [{"sin"}, {"cos"}])


def _kind(call: ast.Call, name: str, module: nn.Module) -> str:
    if len(call.args) != 1 or call.keywords or isinstance(call.args[0], ast.Starred):
        return "module"
    if isinstance(module, nn.Identity):
        return "identity"
    if hasattr(module, "out_features") or isinstance(module, nn.Linear):
        return "linear"
    return "norm" if "norm" in (name + type(module).__name__).lower() else "module"
