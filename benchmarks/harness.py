"""What the GPU benchmarks share: compiling on every core, timing one case at a time, and the results files."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

GPU = torch.device("cuda", 0)
Row = dict[str, Any]
# Compiles a case, and returns a function that then measures it.
Prepare = Callable[[Any], Callable[[], list[Row]]]


@contextlib.contextmanager
def _locked(mode: int) -> Iterator[None]:
    with open(Path(tempfile.gettempdir()) / "ropekit-benchmarks.lock", "w") as lock:
        fcntl.flock(lock, mode)
        yield


def exclusive() -> contextlib.AbstractContextManager[None]:
    """For timing: no other process of any benchmark then times or compiles."""
    return _locked(fcntl.LOCK_EX)


def compiling() -> contextlib.AbstractContextManager[None]:
    return _locked(fcntl.LOCK_SH)


def launch_code_for_sm_80() -> None:
    """For the rest of this process, a later card runs ropekit's code for Ampere, from its PTX. Tests use this too."""
    from ropekit.backends.triton import compiler, launch

    def for_the_driver_to_assemble(*arguments: Any) -> Any:
        compiled = compiler.compile_program(*arguments)
        assert ".target sm_80" in compiled.asm["ptx"]
        compiled.kernel = compiled.asm["cubin"] = compiled.asm["ptx"].encode()
        return compiled

    launch.target_of = lambda device: compiler.GPUTarget("cuda", 80, 32)
    launch.compile_program = for_the_driver_to_assemble


def act_as_sm_80() -> None:
    """That, in compiled graphs too, and with no projection kernel. cuBLAS stays the card's own."""
    from ropekit.backends import waves
    from ropekit.backends.triton import compiler, launch

    launch_code_for_sm_80()
    compiler.target_of, waves.MIN_CORES = launch.target_of, 10**6
    waves.hopper_cores.cache_clear()


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--json", type=Path, required=True, metavar="FILE", help="where the results go")
    found.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile")
    return found


def measure(prepare: Prepare, cases: Sequence[Any], path: Path, workers: int) -> list[Row]:
    """Every case's rows, saved as they come. Call it before this process touches the GPU, since it forks."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    numbered, workers = list(enumerate(cases)), min(workers, len(cases))
    children = [context.Process(target=_work, args=(prepare, numbered[i::workers], results)) for i in range(workers)]
    for child in children:
        child.start()
    rows: dict[int, list[Row]] = {}
    while any(child.is_alive() for child in children) or not results.empty():
        if results.empty():
            children[-1].join(0.1)
            children.sort(key=lambda child: child.is_alive())
            continue
        number, rows[number], where = results.get()
        save(path, [row for _, own in sorted(rows.items()) for row in own], where)
    print(f"{len(rows)} of {len(cases)} cases are in {path}")
    return [row for _, own in sorted(rows.items()) for row in own]


def _work(prepare: Prepare, cases: list[tuple[int, Any]], results: Any) -> None:
    prepared = []
    with compiling():
        for number, case in cases:
            with _reported(case):
                prepared.append((number, case, prepare(case)))
            torch.cuda.empty_cache()
    with exclusive():
        for number, case, finish in prepared:
            with _reported(case):
                results.put((number, finish(), machine()))
            torch.cuda.empty_cache()
    os._exit(0)  # Inductor's pool and CUDA take seconds to shut down.


@contextlib.contextmanager
def _reported(case: Any) -> Iterator[None]:
    """A case that fails costs only its own rows."""
    try:
        yield
    except Exception:
        print(f"{case} failed:\n{traceback.format_exc(-3)[-1500:]}", flush=True)


def machine() -> dict[str, str]:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"card": card, "torch": torch.__version__, "triton": triton.__version__}


def save(path: Path, rows: Any, where: dict[str, str] | None = None) -> None:
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(where or machine())}, "rows": [\n{lines}\n]}}\n')
