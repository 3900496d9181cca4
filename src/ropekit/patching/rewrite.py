"""Copy a forward method so that it calls other functions. The original is never changed."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
from collections.abc import Collection
from types import CellType, CodeType, FunctionType
from typing import Any

from .probing import Unrecognised, attempt

SETTLE, DEFER = "_settle", "_defer_"  # what the rewritten code calls; DEFER is followed by a norm's name
Rotations = tuple[tuple[str, int], ...]  # each function's name, and how many tensors it rotates
_serials = itertools.count()


@functools.cache
def global_names(code: CodeType) -> tuple[str, ...]:
    """The names that the code uses as globals and as nothing else."""
    uses = [(step.argval, step.opname) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    others = {name for name, opname in uses if opname != "LOAD_GLOBAL"}
    return tuple(dict.fromkeys(name for name, _ in uses if name not in others))


def rebuilt(function: Any, code: CodeType, replacements: dict[str, Any]) -> FunctionType:
    """`function` under its decorators, running `code` with some globals replaced.

    Replacements join the function's module under new names, since torch.compile's guards look globals up there.
    """
    inner, closure = getattr(function, "__wrapped__", None), getattr(function, "__closure__", None) or ()
    if inner is None:
        serial = next(_serials)
        renamed = {name: f"_ropekit_{serial}_{name}" for name in replacements}
        function.__globals__.update({renamed[name]: value for name, value in replacements.items()})
        own_code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
    else:
        holds = [attempt(getattr, cell, "cell_contents") is inner for cell in closure]
        if not any(holds):
            raise Unrecognised("forward has a decorator that cannot be copied")
        inner, own_code = rebuilt(inner, code, replacements), function.__code__
        closure = tuple(CellType(inner) if held else cell for cell, held in zip(closure, holds, strict=True))
    copy: Any = FunctionType(own_code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del copy.__wrapped__
    if inner is not None:
        copy.__wrapped__ = inner
    return copy


@functools.cache
def feeding_modules(code: CodeType, rotations: Rotations) -> set[str]:
    """Each `name` for which `self.name(x)` can reach a rotation with nothing but transposes in between."""
    found: set[str] = set()

    def follow(block: list[ast.stmt], held: set[tuple[str, str]]) -> set[tuple[str, str]]:
        for statement in block:
            if isinstance(statement, ast.If):
                held = follow(statement.body, held) | follow(statement.orelse, held)
                continue
            if not _is_transposed(statement):
                rotated = {getattr(node, "id", None) for node in _passed_on(statement, rotations)}
                if rotated <= dict(held).keys():
                    found.update(module for variable, module in held if variable in rotated)
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                held = {(variable, module) for variable, module in held if variable not in used}
            if made := _module_result(statement, code):
                held = held | {made[:2]}
        return held

    follow(_function_in(_parse(code)).body, set())
    return found


def deferring(code: CodeType, norms: Collection[str], rotations: Rotations) -> CodeType:
    """The same code, where `q = self.norm(x)` puts off the norm and any use but a transpose or a rotation runs it."""
    tree = _parse(code)
    variables, kept = set(), set()
    for statement in _branches(_function_in(tree).body):
        kept.update(_passed_on(statement, rotations))
        if (made := _module_result(statement, code)) and made[1] in norms:
            variable, norm, call = made
            variables.add(variable)
            call.func, call.args = ast.Name(DEFER + norm, ast.Load()), [call.func, *call.args]
    if variables & set(code.co_cellvars):
        raise Unrecognised("forward uses a norm's result in a nested function")

    def settled(name: str) -> ast.expr:
        value = ast.Call(ast.Name(SETTLE, ast.Load()), [ast.Name(name, ast.Load())], [])
        return ast.NamedExpr(ast.Name(name, ast.Store()), value)

    class Settle(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            is_use = node.id in variables and isinstance(node.ctx, ast.Load) and node not in kept
            return settled(node.id) if is_use else node

        def visit_AugAssign(self, node: ast.AugAssign) -> list[Any]:
            name = getattr(node.target, "id", "")
            return [ast.Expr(settled(name))] * (name in variables) + [self.generic_visit(node)]

    rewritten = attempt(_compile, ast.fix_missing_locations(Settle().visit(tree)), code)
    if rewritten is None:
        raise Unrecognised("forward uses a norm's result in a comprehension")
    return rewritten


def _parse(code: CodeType) -> ast.Module:
    """The method's source, inside a class so that `super()` compiles as it did."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.increment_lineno(ast.parse("class _:\n" + "".join(lines)), first - 2)
        if _outline(_compile(tree, code)) == _outline(code):
            return tree
    except (OSError, SyntaxError, StopIteration):
        pass
    raise Unrecognised("the source of forward is missing, or is not that of the running code")


def _function_in(tree: Any) -> ast.FunctionDef:
    return tree.body[0].body[0]


def _compile(tree: ast.Module, like: CodeType) -> CodeType:
    code = compile(tree, like.co_filename, "exec", dont_inherit=True)
    for name in ("_", like.co_name):
        code = next(const for const in code.co_consts if isinstance(const, CodeType) and const.co_name == name)
    return code


def _outline(code: CodeType) -> tuple[Any, ...]:
    numbers = [const for const in code.co_consts if isinstance(const, (int, float))]
    return code.co_names, code.co_varnames, code.co_freevars, numbers


def _branches(block: list[ast.stmt]) -> list[ast.stmt]:
    """The statements under nothing but `if`. In a `with`, a norm could run under another autocast or grad mode."""
    nested = [_branches(each.body + each.orelse) if isinstance(each, ast.If) else [each] for each in block]
    return list(itertools.chain.from_iterable(nested))


def _variable(statement: Any) -> str | None:
    """The one plain name that a statement assigns."""
    assigns_one = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return getattr(statement.targets[0], "id", None) if assigns_one else None


def _untransposed(node: Any) -> Any:
    while _is_method_call(node, 2) and node.func.attr == "transpose":
        node = node.func.value
    return node


def _is_method_call(node: Any, arguments: int) -> bool:
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return is_call and len(node.args) == arguments and not node.keywords and ast.Starred not in map(type, node.args)


def _is_transposed(statement: Any) -> bool:
    """Whether it is `q = q.transpose(a, b)`."""
    return _variable(statement) is not None and getattr(_untransposed(statement.value), "id", 0) == _variable(statement)


def _module_result(statement: Any, code: CodeType) -> tuple[str, str, ast.Call] | None:
    """The variable, module and call of `q = self.module(x)`, with or without transposes."""
    variable = _variable(statement)
    call: Any = variable and _untransposed(statement.value)
    if variable and _is_method_call(call, 1) and getattr(call.func.value, "id", None) == code.co_varnames[0]:
        return variable, call.func.attr, call
    return None


def _passed_on(statement: Any, rotations: Rotations) -> list[ast.expr]:
    """The expressions in a statement that can do with a deferred value: a rotation's q and k, or what is transposed."""
    if _is_transposed(statement):
        return [_untransposed(statement.value)]
    call = _untransposed(statement.value) if isinstance(statement, (ast.Assign, ast.Return)) else None
    return call.args[: dict(rotations).get(getattr(call.func, "id", ""), 0)] if isinstance(call, ast.Call) else []
