"""Which of a function's variables may still be read after some of its statements."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

_STORES = (ast.Assign, ast.Import, ast.ImportFrom)
_LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


class Around(ast.AST):
    """Stands last for a loop or a handler, and all after it. The code may jump there from any statement."""

    _fields = ("statements",)


def stored(statements: Iterable[ast.AST]) -> list[str]:
    found: list[str] = []
    for node in (each for statement in statements for each in ast.walk(statement)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.append(node.id)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef):
            found.append(node.name)
    return [*dict.fromkeys(found)]


def reads(root: ast.AST, name: str) -> bool:
    for node in ast.walk(root):
        target = node.target if isinstance(node, ast.AugAssign) else node
        if (
            isinstance(target, ast.Name)
            and target.id == name
            and (target is not node or type(target.ctx) is not ast.Store)
        ):
            return True
    return False


def is_captured(function: ast.FunctionDef, name: str, but: Sequence[ast.stmt]) -> bool:
    """Whether code that is defined outside those statements could read it at any time."""
    inside = {node for statement in but for node in ast.walk(statement)}
    others = (node for node in ast.walk(function) if node is not function and node not in inside)
    return any(isinstance(node, _LATER) and reads(node, name) for node in others)


def is_read(name: str, statements: Sequence[ast.AST]) -> bool | None:
    """True if they may read it before they store it, False if they are sure to store it first, and else None."""
    if statements and isinstance(statements[-1], Around):
        return reads(statements[-1], name)
    for statement in statements:
        if isinstance(statement, ast.If) and not reads(statement.test, name):
            answers = {is_read(name, block) for block in (statement.body, statement.orelse)}
            if True in answers or answers == {False}:
                return True in answers
        elif reads(statement, name):
            return True
        elif isinstance(statement, _STORES) and name in stored(getattr(statement, "targets", [statement])):
            return False
    return None
