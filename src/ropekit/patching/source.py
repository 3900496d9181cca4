"""Read a function's source, and build functions from changed source. The original is never changed."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import itertools
import tokenize
from types import CellType, CodeType, FunctionType
from typing import Any

from .probing import Unrecognised, attempt

NO_SOURCE = "the source of {} is missing, or is not that of the running code"
_serials = itertools.count()


def unwrapped(function: Any) -> Any:
    """The Python function under any decorators, or None."""
    inner = attempt(inspect.unwrap, function) if isinstance(function, FunctionType) else None
    return inner if isinstance(inner, FunctionType) else None


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """Of globals, attributes and variables, in nested functions too."""
    nested = [names_in(const) for const in code.co_consts if isinstance(const, CodeType)]
    return frozenset(code.co_names + code.co_varnames + code.co_cellvars + code.co_freevars).union(*nested)


@functools.cache
def global_names(code: CodeType) -> tuple[str, ...]:
    """The names that the code uses as globals and as nothing else."""
    uses = [(step.argval, step.opname) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    others = {name for name, opname in uses if opname != "LOAD_GLOBAL"}
    return tuple(dict.fromkeys(name for name, _ in uses if name not in others))


def parse(function: FunctionType) -> ast.FunctionDef | None:
    """A new tree, or None unless it compiles to the code that runs."""
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][0].isspace()
        module: Any = ast.increment_lineno(ast.parse("if 1:\n" * indented + "".join(lines)), first - 1 - indented)
        tree = module.body[0].body[0] if indented else module.body[0]
        tree.decorator_list = []
        return tree if isinstance(tree, ast.FunctionDef) and _steps(compiled(tree, code)) == _steps(code) else None
    except (OSError, SyntaxError, StopIteration, IndexError, tokenize.TokenError):
        return None


def compiled(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    """Inside a function that has the variables which `like` closes over."""
    module: Any = ast.parse(f"def _({', '.join(like.co_freevars)}): global {_unshadowed(tree, like)}")
    module.body[0].body.append(tree)
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    for name in ("_", tree.name):
        code = next(const for const in code.co_consts if isinstance(const, CodeType) and const.co_name == name)
    return code


def _unshadowed(tree: ast.FunctionDef, like: CodeType) -> str:
    """A method may call a global of its own name."""
    return "_" if tree.name in like.co_freevars else tree.name


def _steps(code: CodeType) -> list[Any]:
    """The instructions, less what depends on the code around the function."""
    steps = []
    for step in dis.get_instructions(code):
        value = _steps(step.argval) if isinstance(step.argval, CodeType) else step.argval
        if isinstance(value, str) and "<locals>" in value:  # a qualified name, up to Python 3.10
            value = None
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            steps.append((step.opname.replace("METHOD", "ATTR"), None if step.opcode in dis.hasjrel else value))
    return [(name, None if "JUMP" in name else value) for name, value in steps]


def standalone(tree: ast.FunctionDef, namespace: dict[str, Any], filename: str) -> Any:
    """The function that a nested `def` makes, if all else that it names is global. None if its defaults are not."""
    arguments = ast.parse(ast.unparse(tree)).body[0]
    for node in ast.walk(arguments):
        for field in {"annotation", "returns"} & {*node._fields} if not isinstance(node, ast.AnnAssign) else ():
            setattr(node, field, None)
    made: dict[str, Any] = {}
    module = ast.increment_lineno(ast.Module([arguments], []), tree.lineno - 1)
    attempt(exec, compile(module, filename, "exec", dont_inherit=True), namespace, made)
    return made.get(tree.name)


def rebuilt(function: Any, code: CodeType, replacements: dict[str, Any]) -> FunctionType:
    """`function` under its decorators, running `code`, whose globals of these names have these values.

    They join the function's module under new names, since torch.compile's guards look globals up there.
    """
    inner, closure = getattr(function, "__wrapped__", None), getattr(function, "__closure__", None) or ()
    if inner is None:
        serial = next(_serials)
        renamed = {name: f"_ropekit_{serial}_{name.lstrip('_')}" for name in replacements}
        function.__globals__.update({renamed[name]: value for name, value in replacements.items()})
        own_code = _renamed(code, renamed)
        cells = dict(zip(function.__code__.co_freevars, closure, strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
    else:
        holds = [attempt(getattr, cell, "cell_contents") is inner for cell in closure]
        if not any(holds):
            raise Unrecognised(f"{function.__name__} has a decorator that cannot be copied")
        inner, own_code = rebuilt(inner, code, replacements), function.__code__
        closure = tuple(CellType(inner) if held else cell for cell, held in zip(closure, holds, strict=True))
    copy: Any = FunctionType(own_code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del copy.__wrapped__
    if inner is not None:
        copy.__wrapped__ = inner
    return copy


def _renamed(code: CodeType, names: dict[str, str]) -> CodeType:
    own = global_names(code)
    return code.replace(
        co_names=tuple(names.get(name, name) if name in own else name for name in code.co_names),
        co_consts=tuple(_renamed(const, names) if isinstance(const, CodeType) else const for const in code.co_consts),
    )
