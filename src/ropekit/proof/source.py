"""A function's syntax tree, checked against the code that runs."""

from __future__ import annotations
import __future__

import ast
import collections
import dis
import functools
import linecache
import weakref
from types import CodeType
from typing import Any

from . import Refused

Definition = ast.FunctionDef | ast.Lambda
_made_from: weakref.WeakKeyDictionary[CodeType, Definition] = weakref.WeakKeyDictionary()


def remember(code: CodeType, tree: Definition) -> None:
    """For code that was compiled from a tree, and so has no file."""
    _made_from[code] = tree


def parse(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """The tree is shared: copy it to change it."""
    linecache.checkcache(code.co_filename)
    tree = _made_from.get(code) or _verified(code, "".join(linecache.getlines(code.co_filename, namespace)))
    if tree is None:
        raise Refused(f"the source of {code.co_name} is missing, or is not that of the running code")
    return tree


@functools.lru_cache(maxsize=1024)
def _verified(code: CodeType, text: str) -> Definition | None:
    for tree in _definitions(text).get(code.co_firstlineno, ()):
        try:
            if _instructions(compiled(tree, code)) == _instructions(code):
                return tree
        except SyntaxError:
            continue
    return None


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """By the line that their code gives as its first, which is that of a decorator."""
    found = collections.defaultdict(list)
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]
    except SyntaxError:
        return {}
    for node in nodes:
        found[min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))].append(node)
    return found


def compiled(tree: Definition, like: CodeType, more_free: tuple[str, ...] = ()) -> CodeType:
    """Inside a function that has the variables which `like` closes over, and `more_free`."""
    name, free = getattr(tree, "name", "_"), like.co_freevars + more_free
    # A method may call a global of its own name.
    module: Any = ast.parse(f"def _({', '.join(free)}): global {'_' if name in free else name}")
    module.body[0].body.append(tree if isinstance(tree, ast.FunctionDef) else ast.Expr(tree))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(2):  # Lambdas among the decorators and defaults come first.
        code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
    return code


def _instructions(code: CodeType) -> list[Any]:
    """Less what depends on the code around the function."""
    steps: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for step in dis.get_instructions(code):
        value = _instructions(step.argval) if isinstance(step.argval, CodeType) else step.argval
        is_qualified_name = isinstance(value, str) and "<locals>" in value  # up to Python 3.10
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            is_place = is_qualified_name or step.opcode in dis.hasjrel or "JUMP" in step.opname
            steps.append((step.opname.replace("METHOD", "ATTR"), None if is_place else value))
    return steps


@functools.lru_cache(maxsize=1024)
def local_names(tree: Definition) -> dict[str, list[ast.AST]]:
    """Each local variable, with the nodes that bind it, and any generator that it is set to."""
    found: dict[str, list[ast.AST]] = collections.defaultdict(list)
    foreign: set[str] = set()
    pending: list[ast.AST] = [tree.args, *(tree.body if isinstance(tree.body, list) else [tree.body])]
    while pending:
        node: Any = pending.pop()
        if isinstance(node, ast.Global | ast.Nonlocal):
            foreign.update(node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                found[alias.asname or alias.name.partition(".")[0]].append(node)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found[node.id].append(node)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.GeneratorExp):
            for target in [each for each in node.targets if isinstance(each, ast.Name)]:
                found[target.id].append(node.value)
        elif isinstance(node, ast.arg):
            found[node.arg].append(node)
        elif not isinstance(node, ast.alias) and (name := getattr(node, "name", getattr(node, "rest", None))):
            found[name].append(node)  # a definition, a handler's exception, or a pattern's capture
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, Definition | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return {name: nodes for name, nodes in found.items() if name not in foreign}


def quoted(node: ast.AST) -> str:
    line = ast.unparse(node).partition("\n")[0]
    return f"`{line if len(line) <= 100 else line[:97] + '...'}`"
