"""Tables and a progress bar, in plain ASCII."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Container, Generator, Mapping, Sequence
from typing import TypeVar

Step = TypeVar("Step")
BAR_WIDTH = 24


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows of equal length, with the columns numbered in `right` aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(str.rjust if i in right else str.ljust)(cell, widths[i]) for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def progress(steps: Mapping[str, Step]) -> Generator[Step, None, None]:
    """Yield the steps, showing each one's name on stderr if that is a terminal."""
    if not sys.stderr.isatty():
        yield from steps.values()
        return
    width = shutil.get_terminal_size().columns - 1
    try:
        for done, (name, step) in enumerate(steps.items()):
            line = f"[{'#' * (BAR_WIDTH * done // len(steps)):{BAR_WIDTH}}] {done}/{len(steps)}  {name}"
            # The cursor goes back to the start, so that a warning overwrites the bar.
            print(line[:width].ljust(width), end="\r", file=sys.stderr, flush=True)
            yield step
    finally:
        print(" " * width, end="\r", file=sys.stderr, flush=True)
