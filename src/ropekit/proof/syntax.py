"""The part of Python that a trace follows. It runs none of the traced code, and refuses all that is not here."""

from __future__ import annotations

import abc
import ast
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from . import Refused, allowed, source
from .graph import Node, Star
from .recorder import Raises, Recorder

MAX_STEPS = 20_000


@dataclass(eq=False)
class Scope:
    function: FunctionType  # whose globals and closure come last
    names: dict[str, list[ast.AST]]  # its own variables
    parent: Scope | None = None
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Closure:
    """A function that the traced code defined, or one that it calls."""

    tree: source.Definition
    function: FunctionType
    parent: Scope | None
    defaults: dict[str, Any]


class Return(Exception):
    """Carries the value."""


class Interpreter(abc.ABC):
    """Statements and expressions. A subclass says what names, attributes, calls and operators give."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.steps = recorder, 0

    @abc.abstractmethod
    def load(self, scope: Scope, name: str) -> Any: ...
    @abc.abstractmethod
    def imported(self, scope: Scope, node: ast.Import | ast.ImportFrom) -> dict[str, Any]: ...
    @abc.abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...
    @abc.abstractmethod
    def call(self, callee: object, args: list[object], kwargs: dict[str, Any], scope: Scope) -> Any: ...
    @abc.abstractmethod
    def operate(self, op: str, function: Any, *args: Any) -> Any: ...
    @abc.abstractmethod
    def truth(self, value: object) -> bool: ...
    @abc.abstractmethod
    def items(self, value: object, count: int | None = None) -> list[Any]: ...
    @abc.abstractmethod
    def within(self, context: object, body: Sequence[ast.stmt], scope: Scope) -> None: ...

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self._execute(statement, scope)

    def _execute(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign(targets, value):
                result = self.evaluate(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self.evaluate(value, scope), scope)
            case ast.AugAssign(ast.Name() | ast.Subscript() as target, op, value) if type(op) in allowed.SYNTAX:
                old = self.evaluate(target, scope)
                new = self.operate(*allowed.SYNTAX[type(op)], old, self.evaluate(value, scope))
                if isinstance(old, Node):
                    new = self.recorder.write(old, new)
                elif not isinstance(old, int | float | tuple):
                    raise Refused("changes a container")
                self._assign(target, new, scope)
            case ast.Expr(value):
                self.evaluate(value, scope)
            case ast.If(test, body, orelse):
                self.run(body if self.truth(self.evaluate(test, scope)) else orelse, scope)
            case ast.For(target, values, body, []):
                for item in self.items(self.evaluate(values, scope)):
                    self._assign(target, item, scope)
                    self.run(body, scope)
            case ast.With([ast.withitem(context, None)], body):
                self.within(self.evaluate(context, scope), body, scope)
            case ast.Return(value):
                raise Return(value and self.evaluate(value, scope))
            case ast.Assert(test):
                if not self.truth(self.evaluate(test, scope)):
                    raise Raises
            case ast.Raise():
                raise Raises
            case ast.FunctionDef(name, decorator_list=[]):
                self._assign(ast.Name(name), self._closure(node, scope), scope)
            case ast.Import() | ast.ImportFrom():
                for name, value in self.imported(scope, node).items():
                    self._assign(ast.Name(name), value, scope)
            case ast.Pass():
                pass
            case _:
                raise Refused(f"has {source.quoted(node)}")

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name) if name in scope.names:
                scope.values[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                star = next((place for place, part in enumerate(parts) if isinstance(part, ast.Starred)), None)
                if star is None:
                    values = self.items(value, len(parts))
                else:
                    after = len(parts) - star - 1
                    places = [*range(star), slice(star, -after or None), *range(-after, 0)]
                    values = [self.operate("getitem", operator.getitem, value, place) for place in places]
                    values[star] = self.operate("list", list, values[star])
                for part, item in zip(parts, values, strict=True):
                    self._assign(part.value if isinstance(part, ast.Starred) else part, item, scope)
            case ast.Subscript(owner, index) if isinstance(tensor := self.evaluate(owner, scope), Node):
                self.recorder.write(tensor, value, self.evaluate(index, scope))
            case _:
                raise Refused(f"stores to {source.quoted(target)}")

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Refused(f"takes more than {MAX_STEPS} steps")
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.load(scope, name)
            case ast.Attribute(owner, name):
                return self.attribute(self.evaluate(owner, scope), name)
            case ast.Subscript(owner, index):
                return self.operate("getitem", operator.getitem, *self._each([owner, index], scope))
            case ast.Slice():
                return slice(*[part and self.evaluate(part, scope) for part in (node.lower, node.upper, node.step)])
            case ast.Tuple(parts) | ast.List(parts):
                values, kind = self._each(parts, scope), _tuple if isinstance(node, ast.Tuple) else _list
                is_open = any(isinstance(each, Star) for each in values)
                return self.recorder.emit("sequence", kind, values) if is_open else kind(*values)
            case ast.Dict(keys, parts) if all(isinstance(key, ast.Constant) for key in keys):
                return dict(zip(self._each(keys, scope), self._each(parts, scope), strict=True))  # type: ignore[arg-type]
            case ast.BinOp(left, op, right) if type(op) in allowed.SYNTAX:
                return self.operate(*allowed.SYNTAX[type(op)], *self._each([left, right], scope))
            case ast.UnaryOp(ast.USub() | ast.Not() as op, operand):
                value = self.evaluate(operand, scope)
                return self.operate("neg", operator.neg, value) if type(op) is ast.USub else not self.truth(value)
            case ast.Compare(left, [op], [right]):
                return self.operate(*allowed.SYNTAX[type(op)], *self._each([left, right], scope))
            case ast.Compare(left, [op, *ops], [ast.Name() | ast.Constant() as middle, *others]):
                both: Any = [ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, others)]
                return self.evaluate(ast.BoolOp(ast.And(), both), scope)
            case ast.BoolOp(op, [*parts, last]):
                for part in parts:
                    if self.truth(value := self.evaluate(part, scope)) == isinstance(op, ast.Or):
                        return value
                return self.evaluate(last, scope)
            case ast.IfExp(test, body, orelse):
                return self.evaluate(body if self.truth(self.evaluate(test, scope)) else orelse, scope)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self.evaluate(value, scope), scope)
                return result
            case ast.Lambda():
                return self._closure(node, scope)
            case ast.ListComp(element, generators):
                return [*self._comprehension(element, generators, scope)]
            case ast.GeneratorExp(element, generators):
                return self._comprehension(element, generators, scope)
            case ast.Call(callee, args, keywords):
                return self.call(
                    self.evaluate(callee, scope), self._each(args, scope), self._by(keywords, scope), scope
                )
        raise Refused(f"has {source.quoted(node)}")

    def _each(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        values = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node, scope)
            if not isinstance(node, ast.Starred):
                values.append(value)
            else:
                values += [Star(value)] if isinstance(value, Node) else self.items(value)
        return values

    def _by(self, keywords: Sequence[ast.keyword], scope: Scope) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for keyword in keywords:
            value = self.evaluate(keyword.value, scope)
            more = value if keyword.arg is None else {keyword.arg: value}
            if not isinstance(more, dict) or found.keys() & more.keys():
                raise Refused("passes on keywords that only a call knows")
            found |= more
        return found

    def _comprehension(self, element: ast.expr, loops: Sequence[ast.comprehension], scope: Scope) -> Iterator[Any]:
        loop, items = loops[0], self.items(self.evaluate(loops[0].iter, scope))  # At once, as Python does.
        names: Any = {each.id: [] for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
        inner = Scope(scope.function, names, scope)

        def results() -> Iterator[Any]:
            for item in items:
                self._assign(loop.target, item, inner)
                if all(self.truth(self.evaluate(test, inner)) for test in loop.ifs):
                    yield from (
                        self._comprehension(element, loops[1:], inner) if loops[1:] else [self.evaluate(element, inner)]
                    )

        return results()

    def _closure(self, tree: source.Definition, scope: Scope) -> Closure:
        given = tree.args
        defaults = [*zip(reversed(given.posonlyargs + given.args), reversed(given.defaults), strict=False)]
        defaults += [(name, value) for name, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value]
        return Closure(tree, scope.function, scope, {name.arg: self.evaluate(each, scope) for name, each in defaults})

    def enter(self, closure: Closure, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tree, given = closure.tree, closure.tree.args
        places = [each.arg for each in given.posonlyargs + given.args]
        stars = [place for place, each in enumerate(args) if isinstance(each, Star)]
        if stars and not given.vararg:  # It must fill the parameters that are left.
            needed = [name for name in places if name not in closure.defaults and name not in kwargs]
            star = stars.pop(0)
            args[star : star + 1] = self.items(args[star].node, len(needed) - len(args) + 1)
        names = places + [each.arg for each in given.kwonlyargs]
        values, others = dict(zip(places, args, strict=False)), tuple(args[len(places) :])
        by_name = {key: each for key, each in kwargs.items() if key in names[len(given.posonlyargs) :]}
        unnamed = {key: each for key, each in kwargs.items() if key not in by_name}
        is_wrong = (others and not given.vararg) or (unnamed and not given.kwarg) or values.keys() & by_name.keys()
        values = closure.defaults | values | by_name
        if stars or is_wrong or values.keys() != {*names}:
            raise Refused(f"calls {getattr(tree, 'name', 'a lambda')} with arguments that do not fit it")
        values |= {each.arg: value for each, value in ((given.vararg, others), (given.kwarg, unnamed)) if each}
        scope = Scope(closure.function, source.local_names(tree), closure.parent, values)
        try:
            self.run(tree.body if isinstance(tree.body, list) else [ast.Return(tree.body)], scope)
        except Return as result:
            return result.args[0]
        return None


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return [*items]
