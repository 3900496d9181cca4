"""What the names in a function stand for, as far as that is known before it runs."""

from __future__ import annotations

import ast
import builtins
import collections
import functools
import importlib.util
import operator
import re
import sys
from types import FunctionType
from typing import Any

from torch import Tensor

from . import source

UNKNOWN: Any = object()
ROTATION_NAME = re.compile(r"apply\w*(rotary|(?<!p)rope|rot_emb)|(rotary|rope)_apply", re.IGNORECASE)
_COMPARISONS = {
    ast.Is: operator.is_, ast.IsNot: operator.is_not, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


class Function:
    """A function's tree, and what does not depend on any module: which names are local, and what binds them."""

    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self.function, self.tree = function, tree
        self.nodes = list(ast.walk(tree))
        self.bindings: dict[str, list[Any]] = collections.defaultdict(list)
        self.reads: dict[str, list[ast.Name]] = collections.defaultdict(list)
        self.children = {node: [each for each in ast.iter_child_nodes(node) if each._fields] for node in self.nodes}
        self.parents = {child: node for node, children in self.children.items() for child in children}
        later = [node for node in self.nodes[1:] if isinstance(node, (ast.FunctionDef, ast.Lambda, ast.GeneratorExp))]
        captured = {getattr(each, "id", None) for node in later for each in ast.walk(node)}
        # The variables that nothing can read once the function has returned.
        self.private = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.private -= captured & {*function.__code__.co_cellvars}
        for node in self.nodes[1:]:
            if isinstance(node, ast.Name):
                (self.reads if isinstance(node.ctx, ast.Load) else self.bindings)[node.id].append(node)
                if isinstance(self.parents[node], ast.AugAssign):
                    self.reads[node.id].append(node)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    self.bindings[(alias.asname or alias.name).partition(".")[0]].append((node, alias))
            elif isinstance(node, ast.arg):
                self.bindings[node.arg].append(node)
            elif isinstance(name := getattr(node, "name", None), str) and not isinstance(node, ast.alias):
                self.bindings[name].append(node)

    @functools.cache  # noqa: B019 (So is the instance.)
    def within(self, node: ast.AST) -> list[Any]:
        """The names and calls in a node."""
        return [each for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Call))]

    @functools.cache  # noqa: B019
    def quoted(self, statement: ast.stmt) -> str:
        """Why a step that comes before it runs apart from the rotation."""
        line = ast.unparse(statement).partition("\n")[0]
        return f"`{line if len(line) <= 70 else line[:67] + '...'}` comes between it and the rotation"

    @functools.cache  # noqa: B019
    def made_from(self, tree: ast.FunctionDef) -> Any:
        """A nested function as a real one, or None if it needs a variable of this one."""
        made = source.standalone(tree, self.function.__globals__, self.function.__code__.co_filename)
        own = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)}
        own |= {each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
        names = [each for each in ast.walk(tree) if isinstance(each, ast.Name)]
        free = {each.id for each in names} - own - {each.id for each in names if isinstance(each.ctx, ast.Store)}
        closes = free & {*self.bindings, *self.function.__code__.co_freevars}
        return None if closes or tree.decorator_list else made


@functools.cache
def read(function: FunctionType) -> Function | None:
    tree = source.parse(function)
    return None if tree is None else Function(function, tree)


class Scope:
    """A function as one module calls it. `known` holds the arguments that are the same on every call, such as self."""

    def __init__(self, function: Function, known: dict[str, Any]) -> None:
        self.function, self.known = function, known

    def value(self, node: Any) -> Any:
        """Of a constant, a name, or attributes of one, and of tests on those. Else UNKNOWN."""
        try:
            return self._value(node)
        except Exception:
            return UNKNOWN

    def truth(self, test: ast.expr) -> bool | None:
        """None unless the module's settings decide it."""
        if isinstance(test, ast.BoolOp):
            deciding, truths = isinstance(test.op, ast.Or), [self.truth(each) for each in test.values]
            return deciding if deciding in truths else None if None in truths else not deciding
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (truth := self.truth(test.operand)) is None else not truth
        value = self.value(test)
        return bool(value) if value is None or isinstance(value, (int, float, str)) else None

    def nested(self, node: Any) -> ast.FunctionDef | None:
        """The `def` in this function that a name stands for."""
        bindings = self.function.bindings.get(node.id, ()) if isinstance(node, ast.Name) else ()
        return bindings[0] if len(bindings) == 1 and isinstance(bindings[0], ast.FunctionDef) else None

    def _value(self, node: Any) -> Any:
        if isinstance(node, ast.Name):
            return self._named(node.id)
        if isinstance(node, ast.Attribute) and node.attr != "training":
            return getattr(self._value(node.value), node.attr)
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            left, right = self._value(node.left), self._value(node.comparators[0])
            if isinstance(node.ops[0], (ast.Is, ast.IsNot)) or not isinstance(left, Tensor):
                return _COMPARISONS[type(node.ops[0])](left, right)
        if isinstance(node, ast.Call) and not node.keywords:
            function = self._value(node.func)
            if function is super and not node.args:
                return super(self._named("__class__"), self._named(self.function.function.__code__.co_varnames[0]))
            if function in (getattr, hasattr, isinstance):
                return function(*map(self._value, node.args))
        return ast.literal_eval(node)

    def _named(self, name: str) -> Any:
        function, bindings = self.function.function, self.function.bindings.get(name)
        if bindings and all(isinstance(binding, tuple) for binding in bindings):
            (value,) = {self._imported(*binding) for binding in bindings}
            return value
        if bindings:
            (_,) = bindings  # It is never assigned again.
            return self.known[name]
        if name in function.__code__.co_freevars:
            return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        return function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)

    def _imported(self, statement: Any, alias: ast.alias) -> Any:
        """Nothing is imported for this but a rotation: the statement may never run."""
        if isinstance(statement, ast.Import):
            return sys.modules[alias.name if alias.asname else alias.name.partition(".")[0]]
        package = self.function.function.__globals__.get("__package__")
        name = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
        module = importlib.import_module(name) if ROTATION_NAME.search(alias.name) else sys.modules[name]
        return getattr(module, alias.name)
