"""Follow values through a function, to see where work can be put off, and whether it then reaches a rotation.

Two things come of it. The marks (`kept`, `deferring`, `barriers`, `guarded`) tell `rewrite` what to change, and hold on
every path. The facts serve the report, and leave out the branches that the module's settings rule out.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .deferred import CASTS, METADATA, VIEWS
from .effects import is_harmless
from .steps import PERMUTES, RESHAPES
from .targets import Target, Targets

_NESTED = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


class Fact(NamedTuple):
    """A step that a value has been through."""

    kind: str  # "linear", "norm" or "rotation"
    name: str
    obstacle: str = ""  # why it has been computed already
    source: Any = None  # a projection's input
    permuted: bool = False
    rotated: bool = False


Facts = frozenset[Fact]
NOTHING: Facts = frozenset()


class Flow:
    """Rotations are always put off, and norms and projections if `chosen`. `faults` are those of submodules."""

    def __init__(self, targets: Targets, chosen: Collection[str], faults: dict[str, str]) -> None:
        self.targets, self.function, self.chosen, self.faults = targets, targets.scope.function, chosen, faults
        self.deferring: set[ast.AST] = set()  # the expressions that may give a `Deferred`
        self.variables: set[str] = set()  # the variables that may hold one
        self.kept: set[ast.AST] = set()  # the expressions whose parent can take one
        self.barriers: set[ast.AST] = set()  # the statements before which all work must be done
        self.guarded: set[ast.AST] = set()  # the calls of submodules that run while work may be waiting

        self.rotated: list[Facts] = []  # for each tensor that a rotation gets
        self.followers: set[Fact] = set()  # the norms that come after a rotation
        self.at_last_rotation = NOTHING  # of all variables

        self._facts: dict[str, Facts] = {}
        self._versions: dict[str, int] = collections.Counter()
        self._waiting, self._live, self._may_defer = False, True, False
        self._statement: Any = None
        self._block(self.function.tree.body)

    # Statements

    def _block(self, block: list[ast.stmt]) -> None:
        for statement in block:
            self._statement = statement
            head = statement.test if isinstance(statement, ast.If) else statement
            self._may_defer = is_harmless(head, self.targets)
            if not self._may_defer:
                self._barrier(statement)
            assigned = self._assignment(statement) if isinstance(statement, ast.Assign) else self._other(head)
            for node in self.function.within(head):
                if node in self.targets and (self._waiting or node in self.deferring):
                    self.guarded.add(node)
                if isinstance(node, ast.Name) and node in self.kept and not self._is_metadata(node):
                    self._facts.pop(node.id, None)
            for node in self.function.within(head):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self._facts[node.id] = assigned.get(node.id, NOTHING)
                    self._versions[node.id] += 1
            if isinstance(statement, ast.If):
                self._branches(statement, self._block)

    def _branches(self, node: Any, follow: Callable[[Any], Any]) -> Facts:
        truth, before = self.targets.scope.truth(node.test), (self._facts, self._waiting, self._live)
        merged: dict[str, Facts] = collections.defaultdict(frozenset)
        results, waiting = NOTHING, False
        for branch, taken in ((node.body, truth is not False), (node.orelse, truth is not True)):
            self._facts, self._waiting, self._live = dict(before[0]), before[1], before[2] and taken
            result = follow(branch) or NOTHING
            waiting |= self._waiting
            if taken and not (isinstance(branch, list) and branch and isinstance(branch[-1], (ast.Return, ast.Raise))):
                results |= result
                for name, facts in self._facts.items():
                    merged[name] |= facts
        self._facts, self._waiting, self._live = dict(merged), waiting, before[2]
        return results

    def _barrier(self, statement: ast.stmt) -> None:
        if self._waiting:
            self.barriers.add(statement)
        self._waiting = False
        self._stop_all(lambda fact: True, self._in_the_way())

    def _assignment(self, statement: ast.Assign) -> dict[str, Facts]:
        target, value = statement.targets[0], statement.value
        names: list[Any] = [getattr(each, "id", None) for each in getattr(target, "elts", [target])]
        if len(statement.targets) > 1 or not {*names} <= self.function.private:
            return self._other(statement)
        found, values = self.targets.get(value), getattr(value, "elts", ())
        if isinstance(target, ast.Name):
            pairs = [(value, self._passed(value))]
        elif len(values) == len(names) and ast.Starred not in map(type, values):
            pairs = [(each, self._passed(each)) for each in values]
        elif found and found.kind == "rotation" and len(found.operands) == len(names) == 2 and self._may_defer:
            self.kept.add(value)
            pairs = [(value, facts) for facts in self._rotation(value, found)]
        else:
            return self._other(statement)
        self.variables |= {name for name, (node, _) in zip(names, pairs, strict=True) if self._holds(node)}
        return {name: facts for name, (_, facts) in zip(names, pairs, strict=True)}

    def _other(self, node: Any) -> dict[str, Facts]:
        facts = self._used(node)
        return {each.id: facts for each in self.function.within(node) if isinstance(each, ast.Name)}

    # Expressions

    def _passed(self, node: Any) -> Facts:
        """For a parent that can take a `Deferred`."""
        return self._offered(node, self._value(node), True)

    def _offered(self, node: Any, facts: Facts, is_taken: bool) -> Facts:
        """A variable gives up its `Deferred` only if nothing else will read it."""
        found = self.targets.get(node)
        is_pair = found is not None and found.kind == "rotation" and found.value.tensors() == 2
        if self._may_defer and is_taken and not is_pair and (not isinstance(node, ast.Name) or self._is_last(node)):
            self.kept.add(node)
            return facts
        return self._computed(node, facts)

    def _used(self, node: Any) -> Facts:
        return self._computed(node, self._value(node))

    def _computed(self, node: Any, facts: Facts) -> Facts:
        if not facts:
            return facts
        obstacle = self._in_the_way()
        if any(fact.kind == "rotation" and not fact.obstacle for fact in facts):  # Its partner goes with it.
            self._stop_all(lambda fact: fact.rotated, obstacle)
        facts = _stopped(facts, obstacle)
        if isinstance(node, ast.Name) and node.id in self._facts:
            self._facts[node.id] = facts
        return facts

    def _value(self, node: Any) -> Facts:
        target = self.targets.get(node)
        if isinstance(node, ast.Name):
            if self._is_metadata(node):
                self.kept.add(node)
                return NOTHING
            return self._facts.get(node.id, NOTHING) if isinstance(node.ctx, ast.Load) else NOTHING
        if isinstance(node, ast.IfExp):
            self._used(node.test)
            facts = self._branches(node, self._passed)
            self._mark(node, self._holds(node.body) or self._holds(node.orelse))
            return facts
        if target is not None and target.kind in ("rotation", "expression"):
            return NOTHING.union(*self._rotation(node, target))
        if target is not None and target.kind in ("norm", "linear", "identity", "module"):
            return self._submodule(node, target)
        if _is_view(node):
            return self._view(node)

        may_defer = self._may_defer
        self._may_defer &= not isinstance(node, _NESTED)
        facts = NOTHING.union(*map(self._used, self.targets.parts(node)))
        self._may_defer = may_defer
        if target is not None and target.kind == "helper":
            self._note_rotated(facts)
        return facts

    def _view(self, call: Any) -> Facts:
        method, facts = call.func.attr, self._value(call.func.value)
        early = [fact for fact in facts if not fact.obstacle and not fact.rotated]
        keeps_heads = method not in (*CASTS, *RESHAPES) and _keeps_last_axis(method, [*map(ast.unparse, call.args)])
        if method in CASTS:
            goes_on = any(fact.kind == "norm" for fact in early)
        elif method in RESHAPES:
            goes_on = not any(fact.permuted for fact in early)
        else:
            goes_on = keeps_heads
        facts = self._offered(call.func.value, facts, goes_on or not early)
        for argument in (*call.args, *call.keywords):
            self._used(argument)
        self._mark(call, self._holds(call.func.value))
        if not keeps_heads:  # A norm cannot follow the rotation across it.
            return frozenset(fact for fact in facts if fact.kind != "rotation")
        return frozenset(fact._replace(permuted=fact.permuted or method in PERMUTES) for fact in facts)

    def _rotation(self, node: Any, target: Target) -> list[Facts]:
        heads = target.operands[:1] if target.kind == "expression" else target.operands
        given = [self._passed(each) for each in heads]
        for part in self.targets.parts(node):
            if (part := part.value if isinstance(part, ast.keyword) else part) not in heads:
                self._used(part)
        self._mark(node, True)
        self._waiting |= self._may_defer
        for facts in given:
            self._note_rotated(facts)
        if self._live:
            self.at_last_rotation = NOTHING.union(*given, *self._facts.values())
        waiting = [{f._replace(rotated=True) for f in facts if not f.obstacle} for facts in given]
        return [frozenset({*facts, Fact("rotation", target.name, rotated=True)}) for facts in waiting]

    def _submodule(self, call: Any, target: Target) -> Facts:
        kind, name = target.kind, target.name
        defers = self._may_defer and name in self.chosen and kind in ("norm", "linear")
        passes = (defers and kind == "norm") or kind == "identity"
        given = {each: self._value(each) for each in self.targets.parts(call)}
        facts = NOTHING.union(*[self._offered(each, given[each], passes and each in call.args) for each in given])
        if name in self.faults:  # `shield` lets only a norm go on waiting.
            self._stop_all(lambda fact: fact.kind != "norm" or fact.rotated, self.faults[name])
        self._mark(call, defers or (kind == "identity" and self._holds(call.args[0])))
        self._waiting |= defers
        obstacle = "" if defers else self.faults.get(name) or self._in_the_way()
        if kind == "linear":
            source = getattr(call.args[0], "id", None)
            return frozenset({Fact(kind, name, obstacle, (source, self._versions[source]) if source else call)})
        if kind != "norm":
            return facts if kind == "identity" else NOTHING

        if any(fact.kind == "norm" and not fact.obstacle for fact in given[call.args[0]]):  # a second norm
            return frozenset({Fact(kind, name, obstacle)})
        follows = any(fact.kind == "rotation" for fact in given[call.args[0]])
        if follows and self._live:
            arrives = any(fact.kind == "rotation" for fact in facts)
            self.followers.add(Fact(kind, name, obstacle or ("" if arrives else self._in_the_way())))
        return frozenset({Fact(kind, name, obstacle, rotated=follows), *[f for f in facts if f.kind == "linear"]})

    # Helpers

    def _note_rotated(self, facts: Facts) -> None:
        if self._live:
            self.rotated.append(frozenset(fact for fact in facts if not fact.rotated))

    def _mark(self, node: ast.AST, is_deferring: bool) -> None:
        if is_deferring:
            self.deferring.add(node)

    def _holds(self, node: Any) -> bool:
        """Whether its parent may get a `Deferred`."""
        return node in self.kept and (node in self.deferring or getattr(node, "id", None) in self.variables)

    def _is_metadata(self, node: ast.Name) -> bool:
        """Whether only its shape, dtype or device is read."""
        parent = self.function.parents[node]
        if isinstance(parent, ast.Call) and getattr(parent.func, "attr", "") == "type_as":
            return parent.args == [node] and parent not in self.targets
        return isinstance(parent, ast.Attribute) and parent.attr in METADATA and isinstance(parent.ctx, ast.Load)

    def _is_last(self, node: ast.Name) -> bool:
        statement, function = self._statement, self.function
        if self._reads(statement.test if isinstance(statement, ast.If) else statement, node.id) > 1:
            return False
        assigned = [each for target in getattr(statement, "targets", ()) for each in ast.walk(target)]
        if isinstance(statement, ast.Return) or any(getattr(each, "id", None) == node.id for each in assigned):
            return True
        reads = [each for each in function.reads[node.id] if not self._is_metadata(each)]
        after = (statement.lineno, statement.col_offset) if isinstance(statement, ast.If) else _end(statement)
        return all((each.lineno, each.col_offset) < after for each in reads)

    def _reads(self, node: Any, name: str) -> int:
        if isinstance(node, ast.Name):
            return node.id == name and isinstance(node.ctx, ast.Load) and not self._is_metadata(node)
        counts = [self._reads(part, name) for part in self.targets.parts(node)]
        return counts[0] + max(counts[1:]) if isinstance(node, ast.IfExp) else sum(counts)

    def _stop_all(self, applies: Callable[[Fact], bool], obstacle: str) -> None:
        for name, facts in self._facts.items():
            chosen = frozenset(filter(applies, facts))
            self._facts[name] = (facts - chosen) | _stopped(chosen, obstacle)

    def _in_the_way(self) -> str:
        return self.function.quoted(self._statement)


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _stopped(facts: Facts, obstacle: str) -> Facts:
    """Once a rotation has run, nothing before it matters any more."""
    return frozenset(fact._replace(obstacle=fact.obstacle or obstacle) for fact in facts if not fact.rotated)


def _keeps_last_axis(method: str, axes: list[str]) -> bool:
    """As far as the source shows."""
    if method == "permute" and len(axes) > 1:
        return axes[-1] in ("-1", str(len(axes) - 1))
    return "-1" not in axes and "3" not in axes


def _is_view(node: Any) -> bool:
    method = getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None
    if method not in (*VIEWS, *CASTS) or getattr(node.func.value, "id", None) == "torch":
        return False
    return method == "to" or (not node.keywords and (bool(node.args) or method in ("contiguous", "flatten", *CASTS)))
