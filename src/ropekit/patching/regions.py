"""Finding the runs of a function's statements that can be traced and that rotate. Each becomes a region."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn

from ..proof import Refused, source
from ..proof.graph import nodes_in
from ..proof.guards import Guards, Known, checking
from ..proof.paths import Stopped, Traced, trace_paths
from ..proof.recorder import Recorder
from ..proof.trace import Bound, Tracer, is_followed
from . import liveness, rewrite
from .forecast import Forecast, forecast
from .libraries import ModelTracer
from .projections import parameter_lists
from .segment import PatchOptions

MAX_DEPTH = 4  # of helpers within helpers
# Names only choose what the report says of code in which nothing was proved.
_ROTATION = re.compile(
    r"apply\w*(rotary|(?<![mp])rope|rot_emb)|(rotary|rope)_apply|rotate_(half|every_two)", re.IGNORECASE
)
_MENTION = re.compile(r"rotary|rotate|(?<![a-z])rope|^cos$")
_SEES_VARIABLES = {
    "locals",
    "vars",
    "dir",
    "eval",
    "exec",
    "_getframe",
    "currentframe",
    "NameError",
    "UnboundLocalError",
}


@dataclass
class Findings:
    """What the report says of a module."""

    fused: bool = False
    projected: bool = False
    why_not_patched: str = ""
    why_not_fused: str = ""
    why_not_projected: str = ""
    absorbed: set[str] = field(default_factory=set)  # the sources of submodules whose rotation is part of a region


@dataclass(frozen=True, eq=False)
class Patched:
    copy: Callable[..., Any] | None  # None if no rotation was proved
    holds: Callable[..., Any]  # of the roots: whether the copy still does all that was found
    is_alike: Callable[..., Any]  # of the roots: whether a new search would find the same
    to_join: Callable[..., list[list[Any]]]  # of the roots: the weights, or the biases, that one matmul can read
    findings: Findings


def patched(function: FunctionType, roots: dict[str, Any], options: PatchOptions, depth: int = 0) -> Patched:
    """`roots` are the arguments that are the same on every call."""
    search = _Search(function, roots, options, depth)
    copy = search.run()
    found = search.findings
    is_all = copy and not found.why_not_fused and found.projected == options.fuse_projection
    holds, is_alike = [
        search.guards.names.function([f"a_{name}" for name in roots], [*checking(checks), "return True"])
        for checks in (search.rests_on, search.guards.all_checks)
    ]
    to_join = search.guards.names.function([f"a_{name}" for name in roots], [f"return [{', '.join(search.to_join)}]"])
    # Where something stood in the way, a change to that may be worth a new search.
    return Patched(copy, holds if is_all else is_alike, is_alike, to_join, found)


class _Search:
    def __init__(self, function: FunctionType, roots: dict[str, Any], options: PatchOptions, depth: int) -> None:
        self.outer, self.function = function, inspect.unwrap(function)
        self.roots, self.options, self.depth = roots, options, depth
        self.guards, self.findings = Guards(), Findings()
        self.rests_on: dict[str, object] = {}  # the checks of what was taken
        self.to_join: dict[str, None] = {}  # the expressions for `Patched.to_join`
        self.is_caught = False  # whether the function may go on after an error in the block at hand
        self.stops: dict[str, str] = {}  # by variable, what came after the norm that gave it; empty if nothing yet

    def run(self) -> Callable[..., Any] | None:
        code, names = self.function.__code__, self.guards.names
        self.guards.require(f"{names.of(self.function)}.__code__ is {names.of(code)}")
        self.guards.require(f"{names.of(self.function)}.__defaults__ == {names.of(self.function.__defaults__)}")
        self.rests_on |= self.guards.checks
        try:
            self.editor = rewrite.Editor(source.parse(code, self.function.__globals__))
            if seen := _SEES_VARIABLES.intersection(code.co_names):
                raise Refused(f"{code.co_name} uses {min(seen)}, which would show the patch's variables")
            self.variables = source.local_names(self.editor.tree)
            self.roots = {name: each for name, each in self.roots.items() if len(self.variables[name]) == 1}
            self._block(self.editor.tree.body, [])
            return self.editor.function(self.outer)
        except Refused as reason:
            if any(map(_MENTION.search, code.co_names + code.co_varnames)) or self.findings.fused:
                self.findings = Findings(why_not_patched=str(reason))
            return None

    def _tracer(self, recorder: Recorder) -> Tracer:
        recorder.may_call_first = not self.is_caught  # After a call's error, the statements before it must have run.
        return ModelTracer(self.function, self.variables, self.roots, self.guards, recorder)

    def _block(self, block: list[ast.stmt], later: list[ast.AST]) -> None:
        """`later` is what may run after the block."""
        statements, start = [*block], 0
        while start < len(statements):
            end, stop = self._extent(statements, start)
            if start < end < len(statements) and (halves := self._halves(block, statements[end])):
                statements[end : end + 1] = halves
                end, stop = self._extent(statements[: end + 1], start)
            rest = [*statements[max(end, start + 1) :], *later]
            if end == start:
                self._enter(statements[start], str(stop), rest)
            elif (found := self._take(block, statements[start:end], rest)).bare_inputs and not found.fused:
                self._take_past_branches(block, statements[:end], rest)
            elif not found.steps and stop and stop.by_count:
                end = start + 1
            self._note_norms(statements[start : max(end, start + 1)], "" if end > start else str(stop))
            if stop and end > start and not stop.by_count:
                self._note_norms(statements[end : end + 1], str(stop))
            start = max(end, start + 1)

    def _extent(self, statements: Sequence[ast.stmt], start: int) -> tuple[int, Stopped | None]:
        """Where the run that starts there ends, and why."""
        end, stop = len(statements), None
        while True:
            try:
                trace_paths(self._tracer, statements[start:end], lambda _: ())
                return end, stop
            except Stopped as found:
                end, stop = start + found.place, found

    def _halves(self, block: list[ast.stmt], statement: ast.stmt) -> list[ast.stmt]:
        """For an `if` that state settles, and whose branch rotates before it gets to something untraceable."""
        taken = self._evaluate(statement.test, ModelTracer.truth) if isinstance(statement, ast.If) else None
        if not isinstance(statement, ast.If) or taken is None:
            return []
        branch = statement.body if taken else statement.orelse
        place = self._extent(branch, 0)[0]
        if 0 < place < len(branch) and self._forecast(branch[:place], [*branch[place:], self.editor.tree]).steps:
            return self.editor.split(block, statement, taken, place)
        return []

    def _trace(self, statements: Sequence[ast.stmt], later: Sequence[ast.AST], **how: bool) -> list[Traced]:
        names, is_survey = self._outputs(statements, later), how.pop("is_survey", False)

        def outputs(tracer: Tracer) -> Any:
            values = [tracer.load(tracer.scope, name) for name in names]
            if not is_survey and _is_shared(values, set()):
                raise Refused("gives a second name to a list, or to an object of the model")
            return tuple([each for each in values if not is_survey or nodes_in(each)])

        self.guards.set_aside({})
        return trace_paths(self._tracer, statements, outputs, **how)

    def _forecast(self, statements: Sequence[ast.stmt], later: Sequence[ast.AST], **how: bool) -> Forecast:
        try:
            return forecast(self._trace(statements, later, is_survey=True, **how), self.options)
        except Stopped:
            return Forecast()

    def _outputs(self, statements: Sequence[ast.stmt], later: Sequence[ast.AST]) -> list[str]:
        names = [name for name in liveness.stored(statements) if name in self.variables]
        cells, tree = self.function.__code__.co_cellvars, self.editor.tree
        return [
            n for n in names if liveness.is_read(n, later) or (n in cells and liveness.is_captured(tree, n, statements))
        ]

    def _take(self, block: list[ast.stmt], run: list[ast.stmt], later: list[ast.AST], partly: bool = False) -> Forecast:
        """Make a region of as few of these statements as hold all that can be fused."""
        whole, findings = self._forecast(run, later, partly=partly), self.findings
        if not whole.steps or (partly and not whole.fused):
            called = [
                f"{name} computes no rotation that ropekit has" for name in whole.called if _ROTATION.search(name)
            ]
            findings.why_not_patched = findings.why_not_patched or whole.refusal or "".join(called[:1])
            return whole
        first, last = (pick(node.statement for node in whole.steps) for pick in (min, max))
        for start in (first, 0):
            statements, rest = run[start : last + 1], [*run[last + 1 :], *later]
            try:
                paths = self._trace(statements, rest, partly=partly)
            except Stopped as reason:
                findings.why_not_patched = f"{rewrite.quoted(statements[reason.place])} {reason}"
                continue
            own = forecast(paths, self.options)
            if own.steps and (own.fused, own.projected) == (whole.fused, whole.projected):
                self.editor.guard(block, statements, self._outputs(statements, rest), paths, self.guards, self.options)
                self.rests_on |= self.guards.checks
                self.to_join |= dict.fromkeys(each for layers in own.layers for each in parameter_lists(layers))
                self._report(whole)
                break
        return whole

    def _take_past_branches(self, block: list[ast.stmt], before: list[ast.stmt], later: list[ast.AST]) -> None:
        """An untraceable branch between a norm and its rotation leaves the other paths fused."""
        starts = [place for place, each in enumerate(before) if self.stops.keys() & {*liveness.stored([each])}]
        if starts and self.options.fuse_norm:
            self._take(block, before[next(filter(lambda place: _calls_norm(before[place]), starts), 0) :], later, True)

    def _report(self, found: Forecast) -> None:
        findings = self.findings
        findings.fused |= found.fused
        findings.projected |= found.projected
        findings.absorbed |= found.absorbed
        reasons = [
            f"a norm runs first, since {'a write' if node.op == 'put' else node.op} comes between it and the rotation"
            for node in found.in_the_way
        ]
        reasons += [self.stops.get(node.target.removeprefix("a_"), "") for node in found.bare_inputs]
        reasons += [reason for reason in found.untraced if "norm" in reason.partition(" ")[0].lower()]
        findings.why_not_fused = findings.why_not_fused or next(filter(None, reasons), "")
        reasons = [reason for reason in found.untraced if not re.match(r"\S*(rotary|rope)", reason)]
        findings.why_not_projected = next(iter(reasons), findings.why_not_projected)

    def _note_norms(self, statements: Sequence[ast.stmt], stop: str) -> None:
        for statement in statements:
            if _calls_norm(statement):
                self.stops |= dict.fromkeys(liveness.stored([statement]), "")
        reason = f"a norm runs apart, since {rewrite.quoted(statements[0])} {stop}" if stop else ""
        self.stops = {name: earlier or reason for name, earlier in self.stops.items()}

    def _enter(self, statement: ast.stmt, reason: str, later: list[ast.AST]) -> None:
        """A statement that cannot be traced as a whole may hold blocks, and call helpers, that can."""
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return
        blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
        if isinstance(statement, ast.If):
            test = self._evaluate(statement.test, ModelTracer.truth)
            blocks = blocks if test is None else [blocks[0] if test else blocks[1]]
        else:
            later = [liveness.Around([statement, *later])]  # type: ignore[call-arg]
        for call in _own_calls(statement):
            if not self._follow(call) and _ROTATION.search(ast.unparse(call.func).rpartition(".")[2]):
                self.findings.why_not_patched = self.findings.why_not_patched or f"{rewrite.quoted(statement)} {reason}"
        was_caught = self.is_caught
        self.is_caught |= hasattr(statement, "handlers") or isinstance(statement, ast.With)
        for block in blocks:
            self._block(block, later)
        self.is_caught = was_caught

    def _evaluate(self, node: ast.expr, then: Callable[[Tracer, Any], Any]) -> Any:
        """None unless state alone settles it."""
        tracer = self._tracer(recorder := Recorder([]))
        try:
            value = then(tracer, tracer.evaluate(node, tracer.scope))
        except Exception:
            return None
        return None if recorder.branches else value

    def _follow(self, call: ast.Call) -> bool:
        self.guards.set_aside({})
        found = self._evaluate(call.func, _helper)
        names = [node.id for node in ast.walk(call) if isinstance(node, ast.Name)]
        if found is None or self.depth >= MAX_DEPTH or not (self.variables.keys() - self.roots.keys()) & {*names}:
            return False
        function, owners = found
        given: list[Any] = [*owners]
        for argument in call.args:
            if isinstance(argument, ast.Starred):
                break
            given.append(self._evaluate(argument, _object) if isinstance(argument, ast.Name) else None)
        code = inspect.unwrap(function).__code__
        known = {name: each for name, each in zip(code.co_varnames[: code.co_argcount], given, strict=False) if each}
        helper = patched(function, {name: each.value for name, each in known.items()}, self.options, self.depth + 1)
        if helper.copy or helper.findings.why_not_patched:
            sources = ", ".join(each.source for each in known.values())
            self.guards.checks[f"{self.guards.names.of(helper.holds)}({sources})"] = frozenset()
            self.guards.all_checks[f"{self.guards.names.of(helper.is_alike)}({sources})"] = None
            self.to_join[f"*{self.guards.names.of(helper.to_join)}({sources})"] = None
        for name, value in vars(helper.findings).items():
            if name != "absorbed":
                setattr(self.findings, name, getattr(self.findings, name) or value)
        for origin in helper.findings.absorbed:
            root, dot, rest = origin.partition(".")
            self.findings.absorbed |= {known[root[2:]].source + dot + rest} if root[2:] in known else set()
        if helper.copy:
            self.rests_on |= self.guards.checks
            self.editor.redirect(call, function, helper.copy)
        return helper.copy is not None


def _is_shared(value: Any, seen: set[int]) -> bool:
    """A region makes its outputs' containers anew, so a later write through another name would be lost."""
    if type(value) not in (tuple, list, dict):
        return isinstance(value, Known) and not isinstance(value.value, type)
    if id(value) in seen and type(value) is not tuple:
        return True
    seen.add(id(value))
    return any(_is_shared(each, seen) for each in (value.values() if type(value) is dict else value))


def _calls_norm(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Call) and "norm" in getattr(node.func, "attr", "").lower() for node in ast.walk(statement)
    )


def _helper(tracer: Any, callee: Any) -> tuple[FunctionType, list[Known]] | None:
    """The function that a call enters, and what it is bound to."""
    callee = tracer.unwrapped(callee)
    if isinstance(callee, Known) and not isinstance(callee.value, FunctionType | nn.Module | type | functools.partial):
        callee = tracer.function_of(callee)
    function, owners = (callee.function, [callee.owner]) if isinstance(callee, Bound) else (callee, [])
    function = function.value if isinstance(function, Known) else None
    is_python = isinstance(function, FunctionType) and isinstance(inner := inspect.unwrap(function), FunctionType)
    return (function, owners) if is_python and is_followed(inner) else None  # type: ignore[return-value]


def _object(_: Tracer, value: object) -> Known | None:
    return value if isinstance(value, Known) else None


def _own_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Those that are in no block of it, and in no scope of their own."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.Lambda) and not hasattr(child, "generators"):
            yield from _own_calls(child)
    if isinstance(node, ast.Call):
        yield node
