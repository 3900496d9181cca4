"""Following statements into a graph. State is read through guards; what only a call knows becomes an input."""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..call import private
from . import Refused, allowed, source
from .graph import Node, leaves, mapped, nodes_in
from .guards import MISSING, Guards, Known, is_constant
from .recorder import Raises, Recorder
from .syntax import Closure, Interpreter, Scope

MAX_DEPTH = 16
INTERCEPTED = "is hooked, offloaded or replaced by another kernel (as use_kernels does)"
_ON_SEQUENCES = (tuple, list, zip, enumerate, reversed)
_AUTOCASTS = (torch.autocast, torch.cuda.amp.autocast)
_NO_AUTOCAST = object()


@dataclass(frozen=True, eq=False)
class Bound:
    """A method. Of a `Node` or a list, the function is its name."""

    function: Any
    owner: Any


@dataclass(frozen=True, eq=False)
class Super:
    after: type
    owner: Known


class Tracer(Interpreter):
    """Traces statements of `function`, in which the variables of `roots` hold these objects."""

    def __init__(
        self,
        function: FunctionType,
        variables: dict[str, list[ast.AST]],
        roots: dict[str, Any],
        guards: Guards,
        recorder: Recorder,
    ) -> None:
        super().__init__(recorder)
        self.guards, self.roots, self.depth = guards, roots, 0
        self.entered: list[tuple[str, int, int]] = []  # submodules: the source, and which nodes each made
        self.untraced: list[str] = []  # why each submodule is only called
        self.called: list[str] = []  # the names of the functions that were entered
        self.opaque: list[str] = []  # how the sources begin that those calls may have changed
        self.scope, guards.stage = Scope(function, variables), 0

    def read(self, value: object, origin: str) -> Any:
        if is_constant(value) and origin.startswith(tuple(self.opaque)):
            raise Refused(f"reads {name_of(origin)} after a call that may change it")
        found = self.guards.read(value, origin)
        return self.recorder.input(origin, is_tensor=True) if isinstance(value, Tensor) else found

    def read_variable(self, function: FunctionType, name: str, value: object, origin: str) -> Any:
        return self.read(value, origin)

    def load(self, scope: Scope | None, name: str) -> Any:
        assert scope is not None
        function = scope.function
        while scope is not None and name not in scope.names and name not in scope.values:
            scope = scope.parent
        if scope is None:
            value, origin = self.guards.variable(function, name)
            if origin:
                return self.read_variable(function, name, value, origin)
            return value if is_constant(value) else Known(value, self.guards.names.of(value))
        if name not in scope.values and scope is self.scope:
            binding, *others = scope.names.get(name, [None])
            if name in self.roots:
                return self.read(self.roots[name], f"a_{name}")
            if any(isinstance(each, ast.GeneratorExp) for each in (binding, *others)):
                raise Refused("reads a generator")
            if others or not _is_timeless(binding):
                return self.recorder.input(f"a_{name}")
            self.run([binding], scope)  # type: ignore[list-item]
        return scope.values[name]

    def imported(self, scope: Scope, node: ast.Import | ast.ImportFrom) -> dict[str, Any]:
        def module(name: str) -> Known:
            if name not in sys.modules:
                raise Refused(f"imports {name}")
            return Known(sys.modules[name], self.guards.names.of(sys.modules[name]))

        if isinstance(node, ast.Import):
            found = {each.asname or each.name.partition(".")[0]: (each, module(each.name)) for each in node.names}
            return {name: value if each.asname else module(name) for name, (each, value) in found.items()}
        package = scope.function.__globals__.get("__package__")
        home = module(importlib.util.resolve_name("." * node.level + (node.module or ""), package))
        return {each.asname or each.name: self.attribute(home, each.name) for each in node.names}

    def attribute(self, owner: Any, name: str, default: object = MISSING) -> Any:
        if isinstance(owner, Node):
            if name in allowed.ATTRIBUTES or (owner.op, name) in (("device", "type"), ("finfo", "eps")):
                owner.is_tensor |= name == "shape"
                if name not in allowed.ATTRIBUTES:
                    return self.recorder.emit("attribute", getattr, (owner, name))
                return self.recorder.emit(name, name, (owner,))
            if name not in allowed.METHODS and name.removesuffix("_") not in allowed.ARITHMETIC | {"copy", "clamp"}:
                raise Refused(f"uses .{name}")
            return Bound(name, owner)
        if (type(owner), name) == (list, "append") or (type(getattr(owner, "value", 0)), name) == (dict, "get"):
            return Bound(name, owner)
        if isinstance(owner, Super):
            classes = type(owner.owner.value).__mro__
            for home in classes[classes.index(owner.after) + 1 :]:
                if name in vars(home):
                    return Bound(self.read(vars(home)[name], f"{self.guards.names.of(home)}.{name}"), owner.owner)
                self.guards.require(f"{name!r} not in {self.guards.names.of(home)}.__dict__")
        if not isinstance(owner, Known):
            if is_constant(owner) and is_constant(value := getattr(owner, name, MISSING)):
                return value
            raise Refused(f"uses .{name}")
        if not isinstance(owner.value, type | ModuleType) and name not in getattr(owner.value, "__dict__", ()):
            member = inspect.getattr_static(type(owner.value), name, None)
            origin = f"{self.guards.names.of(type(owner.value))}.{name}"
            if isinstance(member, FunctionType) and name.isidentifier():
                if hasattr(owner.value, "__dict__"):
                    self.guards.require(f"{name!r} not in {owner.source}.__dict__")
                return Bound(self.read(member, origin), owner)
            if isinstance(member, property) and name.isidentifier():
                return self.call(self.read(member.fget, f"{origin}.fget"), [owner], {}, self.scope)
            if isinstance(getattr(type(member), "__get__", None), FunctionType):
                raise Refused(f"reads {name}, which a descriptor computes")
            if isinstance(member, MethodDescriptorType):  # Each read binds it anew, so no guard would ever hold.
                raise Refused(f"uses .{name}")
        value, origin = self.guards.attribute(owner, name)
        if value is MISSING and default is MISSING:
            raise Refused(f"reads {name}, which {type(owner.value).__name__} does not have")
        return default if value is MISSING else self.read(value, origin)

    def operate(self, op: str, function: Any, *args: Any) -> Any:
        if op in ("is", "is_not") and all(isinstance(each, Node) for each in args):
            op = "identity"  # Of two tensors, no shape tells that.
        if op in ("is", "is_not") and args[1] is None and not isinstance(args[0], Bound):
            if not isinstance(args[0], Node) or args[0].is_tensor:
                return function(*args)
            if args[0].op == "input":  # The object itself may be of any kind, and need not enter the graph.
                is_none = self.recorder.input(f"({self.recorder.current(args[0]).target} is None)")
                return self.truth(is_none) == (op == "is")
        if op == "getitem" and isinstance(args[0], Known) and type(args[0].value) is dict:
            return self._look_up(args[0], args[1])
        if op == "getitem" and not isinstance(args[0], Node) and not nodes_in(args[1]):
            return (self.items(args[0]) if isinstance(args[0], Known) else args[0])[args[1]]
        if op == "add" and type(args[0]) is type(args[1]) in (tuple, list):
            return args[0] + args[1]
        args = self.recorder.current(self.plain(args))
        return self.recorder.emit(op, function, args) if nodes_in(args) else function(*args)

    def _look_up(self, table: Known, key: object, *default: Any) -> Any:
        if not is_constant(key):
            raise Refused("looks up a key that only a call knows")
        name = self.guards.names.of(key)
        if default and key not in table.value:
            self.guards.require(f"{name} not in {table.source}")
            return default[0]
        return self.read(table.value[key], f"{table.source}[{name}]")

    def plain(self, value: object) -> Any:
        """As an operator's argument: nodes and constants alone."""

        def leaf(each: object) -> Any:
            if isinstance(each, Known) and type(each.value) in (set, frozenset) and all(map(is_constant, each.value)):
                self.guards.require(f"{each.source} == {self.guards.names.of(members := frozenset(each.value))}")
                return members
            if isinstance(each, Known) and type(each.value) in (list, tuple):
                return type(each.value)(self.plain(self.items(each)))
            if isinstance(each, Known) and isinstance(each.value, type):
                return each.value
            if isinstance(each, Node | range | frozenset | torch.memory_format) or is_constant(each):
                return each
            raise Refused(f"computes with a {type(getattr(each, 'value', each)).__name__}")

        return mapped(value, leaf)

    def truth(self, value: object) -> bool:
        if isinstance(value := self.recorder.current(value), Node):
            return self.recorder.branch(value)
        if isinstance(value, Bound):  # Of an object that is no tensor, `.half` may be anything.
            raise Refused("tests what may be no method")
        if isinstance(value, Known) and (hasattr(value.value, "__len__") or hasattr(type(value.value), "__bool__")):
            self.guards.require(f"bool({value.source}) is {bool(value.value)}")
            return bool(value.value)
        return bool(value)

    def items(self, value: object, count: int | None = None) -> list[Any]:
        if isinstance(value, Node):
            sections = value.argument(1, "split_size_or_sections") if value.op == "split" else None
            if count is None and value.op == "shape" and not self.recorder.prelude:
                count = self.recorder.assume_rank(value.args[0], 4)  # that of q with a batch and heads
            if count is None and not isinstance(sections, list | tuple):
                raise Refused("loops over something whose length only a call knows")
            count = len(sections or ()) if count is None else count
            value = self.recorder.emit("unpack", _unpacked, (value, count))
            return [self.recorder.emit("getitem", operator.getitem, (value, place)) for place in range(count)]
        if isinstance(value, Known) and isinstance(value.value, list | tuple | nn.Sequential | nn.ModuleList):
            value = [self.read(*each) for each in self.guards.items(value)]
        if not isinstance(value, tuple | list | range | Iterator):
            raise Refused("loops over an object")
        if count not in (None, len(values := [*value])):
            raise Raises
        return values

    def within(self, context: object, body: Sequence[ast.stmt], scope: Scope) -> None:
        first, reason = len(self.recorder.nodes), Refused("has a `with` block that changes what its steps do")
        if context is not _NO_AUTOCAST:
            raise reason
        try:
            with self.recorder.calls_in_place():
                self.run(body, scope)
        finally:  # It may return from inside.
            if any(node.op in allowed.AUTOCAST_CHANGES for node in self.recorder.nodes[first:]):
                raise reason

    def call(self, callee: object, args: list[object], kwargs: dict[str, Any], scope: Scope) -> Any:
        if isinstance(callee, Closure):
            if self.depth >= MAX_DEPTH:
                raise Refused(f"calls more than {MAX_DEPTH} functions deep")
            self.depth += 1
            self.called.append(getattr(callee.tree, "name", ""))
            try:
                return self.enter(callee, args, kwargs)
            finally:
                self.depth -= 1
        if isinstance(callee, Bound):
            if isinstance(callee.function, str):
                return self._call_method(callee.owner, callee.function, args, kwargs)
            return self.call(callee.function, [callee.owner, *args], kwargs, scope)
        if not isinstance(callee, Known):
            raise Refused("calls something that only a call knows")
        value = callee.value
        if isinstance(value, nn.Module):
            return self._call_submodule(callee, args, kwargs)
        if isinstance(value, functools.partial):
            more = {key: self.read(each, f"{callee.source}.keywords[{key!r}]") for key, each in value.keywords.items()}
            self.guards.require(f"len({callee.source}.keywords) == {len(more)}")
            args = [*self.items(self.attribute(callee, "args")), *args]
            return self.call(self.attribute(callee, "func"), args, more | kwargs, scope)
        if (result := self._call_builtin(value, args, kwargs, scope)) is not MISSING:
            return result
        return self.call(self.function_of(callee), args, kwargs, scope)

    def function_of(self, callee: Known) -> Closure | Bound:
        value = callee.value
        if isinstance(value, MethodType):
            return Bound(self.attribute(callee, "__func__"), self.attribute(callee, "__self__"))
        if isinstance(inspect.getattr_static(type(value), "__call__", None), FunctionType):
            return self.attribute(callee, "__call__")
        if not isinstance(value, FunctionType) or not is_followed(value):
            raise Refused(f"calls {getattr(value, '__qualname__', type(value).__name__)}")
        code, name = value.__code__, callee.source
        self.guards.require(f"{name}.__code__ is {self.guards.names.of(code)}")
        places = zip(code.co_varnames[: code.co_argcount][::-1], (value.__defaults__ or ())[::-1], strict=False)
        defaults = {key: self.read(each, f"{name}.__defaults__[{-1 - i}]") for i, (key, each) in enumerate(places)}
        for key, each in (value.__kwdefaults__ or {}).items():
            defaults[key] = self.read(each, f"{name}.__kwdefaults__[{key!r}]")
        return Closure(source.parse(code, value.__globals__), value, None, defaults)

    def _call_method(self, owner: Any, name: str, args: list[object], kwargs: dict[str, Any]) -> Any:
        if name == "append":
            return owner.append(*args)
        if name == "get":
            return self._look_up(owner, *[*args, None][:2])
        owner.is_tensor, op = True, name.removesuffix("_")
        result = args[0] if op == "copy" else self.recorder.emit(op, op, *self.plain(([owner, *args], kwargs)))
        return result if op == name else self.recorder.write(owner, result)

    def _call_builtin(self, function: Any, args: list[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
        first = args[0] if args else None
        if not hasattr(function, "__name__"):
            return MISSING
        if function is super and not args:
            owner = self.load(scope, scope.function.__code__.co_varnames[0])
            return Super(self.load(scope, "__class__").value, owner) if isinstance(owner, Known) else MISSING
        if function in (getattr, hasattr) and isinstance(first, Known) and isinstance(args[1], str):
            if function is hasattr:
                return self.attribute(first, args[1], _NO_AUTOCAST) is not _NO_AUTOCAST
            return self.attribute(first, *args[1:])
        if function is isinstance and not isinstance(first, Node | Closure | Bound):
            return isinstance(first.value if isinstance(first, Known) else first, self.plain(args[1]))
        if function is isinstance and {nn.Parameter, nn.Buffer} & {*leaves(self.plain(args[1]))}:
            raise Refused("asks what kind of tensor it has")  # While PyTorch compiles, another kind stands in.
        if function is len and not isinstance(first, Node):
            return len(self.items(first))
        if function in (tuple, list) and isinstance(first, Node):
            return self.recorder.emit("sequence", function, args)
        if function is map and len(args) > 1:
            return (self.call(first, [*each], {}, scope) for each in zip(*map(self.items, args[1:]), strict=False))
        if function is next and isinstance(first, Iterator):
            return next(first, *args[1:])
        if function in _ON_SEQUENCES and not kwargs.keys() - {"strict"}:
            return function(*[self.items(each) for each in args], **kwargs)
        if function in (range, slice, float) and (function is slice or not nodes_in(args)):
            return function(*self.plain(args))
        if function in _AUTOCASTS and kwargs.get("enabled") is False:
            return _NO_AUTOCAST
        if function is F.dropout:
            given = inspect.signature(F.dropout).bind(*args, **kwargs).arguments
            return first if given.get("training") is False or given.get("p") == 0 else MISSING
        if function in allowed.QUERIES and not args:
            return self.read(function(), f"{self.guards.names.of(function)}()")
        if function in allowed.ON_NUMBERS and not kwargs:
            return self.operate(allowed.ON_NUMBERS[function], function, *args)
        if function in allowed.FUNCTIONS:
            return self.recorder.emit(allowed.FUNCTIONS[function], function, *self.plain((args, kwargs)))
        return MISSING

    def _call_submodule(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        first, checks = len(self.recorder.nodes), dict(self.guards.checks)
        try:
            result = self.recorder.attempt(lambda: self.call_module(module, [*args], kwargs))
        except Refused as reason:
            self.untraced.append(f"{name_of(module.source)} {reason}")
            if (result := self.recorder.call_first(module.source, *self.plain((args, kwargs)))) is None:
                raise Refused(f"calls {name_of(module.source)}, which {reason}") from None
            self.guards.set_aside(checks)
            self.guards.stage = len(self.recorder.prelude)
            self.opaque.append(f"{module.source}.")
        else:
            self.entered.append((module.source, first, len(self.recorder.nodes)))
        return result

    def call_module(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        """A subclass may know more about some modules."""
        is_plain = _calls_only_forward(module.value)
        self.guards.require(f"{self.guards.names.of(_calls_only_forward)}({module.source}) is {is_plain}")
        if not is_plain:
            raise Refused(INTERCEPTED)
        return self.call_forward(module, args, kwargs)

    def call_forward(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        cls = type(module.value)
        if any(isinstance(each, nn.Linear) for child in module.value.children() for each in child.modules()):
            raise Refused("wraps other layers, as LoRA does")  # If it rotates, that is its own affair.
        forward = self.read(getattr(cls, "forward", None), f"{self.guards.names.of(cls)}.forward")
        return self.call(forward, [module, *args], kwargs, self.scope)


def _calls_only_forward(module: nn.Module) -> bool:
    return type(module).__call__ is nn.Module.__call__ and not private.is_intercepted(module)


def _is_timeless(binding: ast.AST | None) -> bool:
    """Whether it gives the same wherever it stands."""
    if isinstance(binding, ast.FunctionDef):
        return all(isinstance(each, ast.Constant | None) for each in binding.args.defaults + binding.args.kw_defaults)
    return isinstance(binding, ast.Import | ast.ImportFrom)


def is_followed(function: FunctionType) -> bool:
    """Of PyTorch's Python only its layers are, and none of the standard library's or of ropekit's."""
    home = function.__globals__.get("__name__", "")
    is_layer = home.startswith("torch.nn.modules.") and function.__name__ == "forward"
    return is_layer or home.partition(".")[0] not in {"torch", "ropekit", *sys.stdlib_module_names}


def name_of(origin: str) -> str:
    """As the model's author would write it."""
    for registry in private.MODULE_REGISTRIES:
        origin = origin.replace(f".{registry}['", ".").replace("']", "")
    return origin.partition(".")[2] or "a module"


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    if len(values := tuple(values)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(values)}")
    return values
