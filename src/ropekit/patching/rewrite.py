"""Making a copy of a function in which regions run fused. This is the only place where code is changed.

    q = self.q_norm(q)                 if (outputs := region(self, q, k, cos, sin)) is not None:
    k = self.k_norm(k)           ->        q, k = outputs
    q, k = rope(q, k, cos, sin)        else:
                                           ... the three statements ...

A helper that holds a region is copied in the same way, and called in place of the original.
"""

from __future__ import annotations

import ast
import inspect
import weakref
from collections.abc import Callable, Sequence
from copy import deepcopy
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from ..proof import Refused, source
from ..proof.graph import Names
from ..proof.guards import Guards, checking
from ..proof.paths import Traced
from .forecast import forecast
from .libraries import wrapped_for_hub_kernel
from .report import warn_unfused
from .segment import PatchOptions, Segment

_OUTPUTS, _VALUE = "_ropekit_outputs", "_ropekit_value"
_CHANGED = "a patched model has changed since its last uncompiled call; patch again"
_CHANGED_BY_CALL = "a submodule changed what the next steps read, so it is called again; patch with fuse_norm=False"
_copies: weakref.WeakValueDictionary[Any, FunctionType] = weakref.WeakValueDictionary()


class Editor:
    def __init__(self, tree: source.Definition) -> None:
        if isinstance(tree, ast.Lambda):
            body = ast.copy_location(ast.Return(tree.body), tree)
            tree = ast.copy_location(ast.FunctionDef("_", tree.args, [body], []), tree)  # type: ignore[call-overload]
        self.tree: Any = _ValuesApart().generic_visit(deepcopy(tree))
        self.edits: list[Callable[[], None]] = []  # They wait until the search has read all.
        self.constants: dict[str, Any] = {}
        self.inputs: set[str] = set()
        self.replaced: dict[ast.stmt, ast.stmt] = {}

    def _name(self, value: object) -> str:
        self.constants[name := f"_ropekit_{len(self.constants)}"] = value
        return name

    def guard(
        self,
        block: list[ast.stmt],
        statements: list[ast.stmt],
        outputs: Sequence[str],
        paths: Sequence[Traced],
        guards: Guards,
        options: PatchOptions,
    ) -> None:
        """Run the paths in place of the statements, for as long as the guards hold."""
        names, prelude = guards.names, paths[0].tracer.recorder.prelude
        sources = [*dict.fromkeys(node.target for each in paths for node in each.path.nodes if node.op == "input")]
        fused = {id(each.path) for each in paths if forecast([each], options).fused}
        segment = Segment([each.path for each in paths], sources, options, fused).shared()
        lines = checking(guards.checks, f"{names.of(warn_unfused)}({_CHANGED!r})")
        for place, step in enumerate(prelude):
            value = step.target if step.op == "input" else names.call(step, {n: n.target for n in step.operands})
            lines.append(f"p{place} = {value}")
            if checks := [check for check, stages in guards.checks.items() if place + 1 in stages]:
                lines += checking(checks, f"{names.of(warn_unfused)}({_CHANGED_BY_CALL!r})")
        lines.append(f"return {names.of(segment)}.run({', '.join(sources)})")
        self.replace(block, statements, outputs, lines, names)

    def replace(
        self, block: list[ast.stmt], statements: list[ast.stmt], outputs: Sequence[str], lines: list[str], names: Names
    ) -> None:
        """The lines, in which `a_x` is the variable x, return the outputs, or None to have the statements run."""
        read = {node.id for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.Name)}
        inputs = sorted(name[2:] for name in read if name.startswith("a_"))
        region = self._name(names.function([f"a_{name}" for name in inputs], lines))
        self.inputs.update(inputs)
        text = f"""
if ({_OUTPUTS} := {region}({", ".join(inputs)})) is not None:
    ({"".join(f"{name}, " for name in outputs)}), {_OUTPUTS} = {_OUTPUTS}, None
"""
        branch: Any = ast.parse(text).body[0]
        for node in ast.walk(branch):
            ast.copy_location(node, statements[-1])

        def edit() -> None:
            start, end = (block.index(self.replaced.get(statements[i], statements[i])) for i in (0, -1))
            branch.orelse, block[start : end + 1] = block[start : end + 1], [branch]
            self.replaced |= dict.fromkeys(statements, branch)

        self.edits.append(edit)

    def split(self, block: list[ast.stmt], statement: ast.If, taken: bool, place: int) -> list[ast.stmt]:
        """Two `if`s for one, so that a region can take in the start of a branch."""
        name = f"_ropekit_test_{statement.lineno}_{place}"
        test = ast.NamedExpr(ast.Name(name, ast.Store()), ast.UnaryOp(ast.Not(), statement.test))
        branch, other = (statement.body, statement.orelse) if taken else (statement.orelse, statement.body)
        halves: Any = [[ast.Pass()], branch[:place]], [other or [ast.Pass()], branch[place:]]
        tests = test, ast.Name(name, ast.Load())
        parts: Any = [ast.If(each, *half[:: 1 if taken else -1]) for each, half in zip(tests, halves, strict=True)]
        block[block.index(statement) : block.index(statement) + 1] = parts
        source.local_names(self.tree)[name] = [test]
        return [ast.fix_missing_locations(ast.copy_location(part, statement)) for part in parts]

    def redirect(self, call: ast.Call, function: FunctionType, copy: Callable[..., Any]) -> None:
        name = self._name(_redirection(function, copy))

        def edit() -> None:
            call.func, call.args = ast.copy_location(ast.Name(name, ast.Load()), call), [call.func, *call.args]

        self.edits.append(edit)

    def function(self, original: Any) -> FunctionType | None:
        """None if nothing was changed."""
        if not self.edits:
            return None
        # A region takes all that any of its paths reads, and some of that may not have been set yet.
        variables = source.local_names(self.tree)
        unset = sorted(name for name in self.inputs if not any(isinstance(each, ast.arg) for each in variables[name]))
        for edit in self.edits:
            edit()
        if unset:
            targets: Any = [ast.Name(name, ast.Store()) for name in unset]
            self.tree.body.insert(0, ast.copy_location(ast.Assign(targets, ast.Constant(None)), self.tree))
        # The copy keeps these alive. The key must not, since they may hold the model.
        held = inspect.unwrap(original).__defaults__, *self.constants.values()
        key = weakref.ref(original), ast.dump(self.tree), *map(id, held)
        return _copies.get(key) or _copies.setdefault(key, _rebuilt(original, self.tree, self.constants))


class _ValuesApart(ast.NodeTransformer):
    """A value that is returned or stored gets a statement of its own, which can then end a region."""

    def visit(self, node: Any) -> Any:
        is_store = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript | ast.Attribute)
        if not (is_store or isinstance(node, ast.Return)) or isinstance(node.value, ast.Name | ast.Constant | None):
            is_block = isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef | ast.ClassDef)
            return self.generic_visit(node) if is_block else node
        value, node.value = node.value, ast.Name(_VALUE, ast.Load())
        statements = [ast.Assign([ast.Name(_VALUE, ast.Store())], value), node]
        statements += [ast.Delete([ast.Name(_VALUE, ast.Del())])] * is_store
        return [ast.fix_missing_locations(ast.copy_location(each, node)) for each in statements]


def quoted(statement: ast.stmt) -> str:
    """Without the variable that its author never wrote."""
    return source.quoted(statement).replace(f"{_VALUE} = ", "").replace(_VALUE, "...")


def _rebuilt(function: FunctionType, tree: ast.FunctionDef, constants: dict[str, Any]) -> FunctionType:
    """`function` under its decorators, with this body."""
    inner, closure = getattr(function, "__wrapped__", None), function.__closure__ or ()
    code: CodeType = function.__code__
    if inner is None:
        cells = dict(zip(code.co_freevars, closure, strict=True)) | {k: CellType(v) for k, v in constants.items()}
        code = source.compiled(tree, code, tuple(constants))
        closure = tuple([cells[name] for name in code.co_freevars])
    else:
        holds = [cell != CellType() and cell.cell_contents is inner for cell in closure]
        if not isinstance(inner, FunctionType) or not any(holds):
            raise Refused(f"{function.__name__} has a decorator that cannot be copied")
        inner = _rebuilt(inner, tree, constants)
        closure = tuple([CellType(inner) if held else cell for cell, held in zip(closure, holds, strict=True)])
    copy: Any = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    copy.__dict__ = vars(function) if inner is None else vars(function) | {"__wrapped__": inner}
    return copy


_redirections: weakref.WeakValueDictionary[Any, Callable[..., Any]] = weakref.WeakValueDictionary()


def _redirection(function: FunctionType, copy: Callable[..., Any]) -> Callable[..., Any]:
    code = function.__code__

    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function.__code__ is code:
            if callee is function or wrapped_for_hub_kernel(callee) is function:
                return copy(*args, **kwargs)
            if isinstance(callee, MethodType) and callee.__func__ is function:
                return copy(callee.__self__, *args, **kwargs)
            if not isinstance(callee, (FunctionType, MethodType)) and type(callee).__call__ is function:
                return copy(callee, *args, **kwargs)
        return callee(*args, **kwargs)

    return _redirections.setdefault(id(copy), call)
