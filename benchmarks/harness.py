"""What the GPU benchmarks share: compiling on every core, and the results file."""

from __future__ import annotations

import contextlib
import fcntl
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

RESULTS = Path(__file__).parent / "results"


def compile_in_parallel(warm_up: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Fill Triton's disk cache. Call it before this process touches the GPU, since it forks."""
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        # A failure here shows again, with its context, when the case is timed.
        for result in [pool.apply_async(warm_up, (item,)) for item in items]:
            with contextlib.suppress(Exception):
                result.get(120)


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Benchmarks may compile side by side, but only one times the GPU at once."""
    with open(Path(tempfile.gettempdir()) / "ropekit-benchmarks.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def save(path: Path, rows: Any) -> None:
    machine = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')
