"""Tracing statements along every way through their branches."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import Refused
from .graph import Path
from .recorder import Raises, Recorder
from .syntax import Return
from .trace import Tracer

MAX_PATHS = 48


class Stopped(Refused):
    """The statement at `place` cannot be traced."""

    def __init__(self, place: int, reason: str, by_count: bool = False) -> None:
        super().__init__(reason)
        self.place, self.by_count = place, by_count


class Traced(NamedTuple):
    tracer: Tracer
    path: Path


def trace_paths(
    new_tracer: Callable[[Recorder], Tracer],
    statements: Sequence[ast.stmt],
    outputs: Callable[[Tracer], Any],
    partly: bool = False,
) -> list[Traced]:
    """Every path on which the code does not raise. With `partly`, those that can be traced."""
    found: list[Traced] = []
    pending: list[list[bool]] = [[]]
    count = itertools.count()
    while pending:
        given = pending.pop()
        tracer = new_tracer(recorder := Recorder(given))
        try:
            for recorder.statement, statement in enumerate(statements):
                tracer.run([statement], tracer.scope)
            found.append(Traced(tracer, Path(recorder.nodes, recorder.current(tracer.plain(outputs(tracer))))))
        except Raises:
            pass
        except Exception as error:  # A key may be missing, say, on a path that no call ever takes.
            if not partly or recorder.prelude:  # Past a prelude, it is too late to run the code as written.
                reason = {Return: "returns", Refused: str(error)}.get(type(error), f"may raise {error!r}")
                raise Stopped(recorder.statement, reason) from None
        pending += [[*recorder.decisions[:place], False] for place in range(len(given), len(recorder.branches))]
        if next(count) > MAX_PATHS * 4 or len(found) > MAX_PATHS:
            raise Stopped(recorder.branches[-1].statement, f"has more than {MAX_PATHS} ways through it", by_count=True)
    return found
