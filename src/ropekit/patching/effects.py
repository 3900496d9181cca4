"""Tell the statements that cannot write to a tensor. Work is put off across nothing else.

It is a list of what is known to be safe. Reading an attribute, indexing and operators are taken to write nothing.
"""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch import Tensor

from .deferred import CASTS, METADATA, VIEWS
from .scope import UNKNOWN
from .targets import Targets

# Methods of a tensor, and functions of torch.
_OPERATIONS = {
    *VIEWS, *CASTS, *METADATA, "view_as", "movedim", "expand", "narrow", "chunk", "split", "unbind",
    "cat", "stack", "repeat", "repeat_interleave", "index_select", "clone", "detach", "numel", "arange", "zeros",
    "ones", "cos", "sin", "sigmoid", "tanh", "pow", "sqrt", "mean", "sum", "view_as_complex", "view_as_real",
}  # fmt: skip
_BUILTINS = (bool, float, getattr, hasattr, int, isinstance, len, list, max, min, range, slice, tuple)
_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Assert, ast.Expr, ast.Import, ast.ImportFrom, ast.Pass, ast.Return)


def is_harmless(node: Any, targets: Targets) -> bool:
    """A call of a rotation or a submodule counts as harmless: its stand-in checks that when it runs."""
    if isinstance(node, ast.FunctionDef):
        return not node.decorator_list and is_harmless(node.args, targets)
    if isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS):
        return False
    if isinstance(node, (ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr)):
        return False
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return False
    if isinstance(node, ast.Call) and not _is_harmless_call(node, targets):
        return False
    return all(is_harmless(part, targets) for part in targets.parts(node))


def _is_harmless_call(call: ast.Call, targets: Targets) -> bool:
    if call in targets:
        return targets[call].kind != "helper"
    if any(keyword.arg in ("out", None) for keyword in call.keywords):
        return False
    if not isinstance(call.func, ast.Attribute):
        function = targets.scope.value(call.func)
        return any(function is builtin for builtin in _BUILTINS)
    owner, keywords = targets.scope.value(call.func.value), targets.scope.function.tree.args.kwarg
    if keywords is not None and ast.unparse(call.func) in (f"{keywords.arg}.get", f"{keywords.arg}.pop"):
        return True
    return call.func.attr in _OPERATIONS and (owner is UNKNOWN or owner is torch or isinstance(owner, Tensor))
