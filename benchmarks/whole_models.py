"""What the benchmarks of whole models share: random weights, a process for each case, and turns between them.

All cases compile at once. Whatever is not ready in time is stopped, and the others are then timed one at a time, in
random order. A case that fails or is late gets a row that says so.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import multiprocessing.connection
import os
import re
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

START = time.monotonic()
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that an import's look at the GPU leaves fork usable
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The cases already take every core.

import harness  # noqa: E402
import torch  # noqa: E402
import torch._inductor.compile_fx  # noqa: E402  (once, and not in each process)
from harness import Row  # noqa: E402
from torch import Tensor, nn  # noqa: E402

import ropekit  # noqa: E402
from ropekit.cli.timing import Clock, read_in_rounds  # noqa: E402

MAX_ERROR = 0.1  # Rounding explains a few hundredths. A wrong rotation gives about 1.
MIN_ROUNDS, MAX_ROUNDS = 3, 50


class Case(NamedTuple):
    part: str
    model: str
    variants: tuple[str, ...]  # They share a process.
    is_slow: bool = False  # to compile. The others then give way to it.


class Settings(NamedTuple):
    tiny: bool
    device: str
    backend: str
    weights: str | None = None


# For each of a case's variants in turn: a clock, if it is timed, and what else its row says.
Prepare = Callable[[Case, Settings], Iterator[tuple[Clock | None, Row]]]


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--json", type=Path, required=True, metavar="FILE", help="where the results go")
    found.add_argument("--only", nargs="+", metavar="PART[:MODEL]", help="run these, and not all")
    found.add_argument("--seconds", type=float, help="for the whole run; by default 100, and 1000 with --tiny")
    found.add_argument("--tiny", action="store_true", help="a dry run with small models on the CPU")
    found.add_argument("--backend", help="of torch.compile; by default inductor, and aot_eager with --tiny")
    return found


def random_model(build: Callable[[], nn.Module], device: str, distinct_bytes: float = float("inf")) -> Any:
    """In bfloat16, without running any initialiser. Buffers keep their dtype, as they do in `from_pretrained`.

    Once the layers hold `distinct_bytes`, later ones use the same memory again in turn.
    """
    hook = nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: nn.Parameter(parameter.detach().to("meta"))
    )
    with hook:
        model = build().eval()
    layer_bytes = sum(2 * parameter.numel() for name, parameter in model.named_parameters() if ".layers.0." in name)
    turn = -(-distinct_bytes // layer_bytes) if layer_bytes else 0
    torch.manual_seed(0)
    made: dict[str, Tensor] = {}
    for name, parameter in list(model.named_parameters()):
        key = re.sub(r"(?<=\.layers\.)\d+", lambda index: str(int(index[0]) % turn), name)
        key = key.replace("lm_head", "model.embed_tokens")
        if key not in made:
            mean, deviation = (
                (name.endswith("weight"), 0.1) if parameter.dim() == 1 else (0, parameter[0].numel() ** -0.5)
            )
            made[key] = torch.empty(parameter.shape, dtype=torch.bfloat16, device=device).normal_(
                float(mean), deviation
            )
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, nn.Parameter(made[key]))
    return model.to(device)


def twin(model: Any) -> Any:
    """A copy with the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def distance(result: Tensor, expected: Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def checked(result: Tensor, expected: Tensor) -> Row:
    """Against the eager stock model."""
    error = distance(result, expected)
    return {"error": error} if error <= MAX_ERROR else {"error": str(error), "wrong": True}


def run(prepare: Prepare, cases: Sequence[Case], arguments: argparse.Namespace, timing_share: float) -> None:
    """`timing_share` of the run's seconds are kept for the timing."""
    tiny, only = arguments.tiny, arguments.only
    names = {name for case in cases for name in (case.part, f"{case.part}:{case.model}")}
    if not {*(only or ())} <= names:
        raise SystemExit(f"--only takes some of: {' '.join(sorted(names))}")
    cases = [case for case in cases if not only or case.part in only or f"{case.part}:{case.model}" in only]
    backend = arguments.backend or ("aot_eager" if tiny else "inductor")
    settings = Settings(
        tiny, "cuda" if torch.cuda.is_available() and not tiny else "cpu", backend, getattr(arguments, "weights", None)
    )
    seconds = arguments.seconds or (1000 if tiny else 100)
    end, for_timing = START + seconds - 3, min(seconds * timing_share, 5 if tiny else seconds)

    context = multiprocessing.get_context("fork" if _can_fork(settings.device) else "spawn")
    workers = [_Worker(context, prepare, case, settings) for case in cases]
    rows = [row for worker in workers for row in worker.rows]
    try:
        waiting = {worker.pipe: worker for worker in workers}
        while waiting and (ready := multiprocessing.connection.wait(waiting, end - for_timing - time.monotonic())):
            for pipe in ready:
                if not waiting[pipe].receive():
                    del waiting[pipe]
        for worker in waiting.values():
            worker.stop("it was not ready in time")
        machine = next((worker.machine for worker in workers if worker.machine), {"card": "unknown"})
        harness.save(arguments.json, rows, machine)

        groups = list(dict.fromkeys((row["part"], row["model"]) for row in rows))
        with harness.exclusive():
            end = time.monotonic() + for_timing  # Another benchmark may have kept this one waiting.
            for index, group in enumerate(groups):
                own = [worker for worker in workers if worker.case[:2] == group]
                _time(own, (end - time.monotonic()) / (len(groups) - index))
                harness.save(arguments.json, rows, machine)
                for worker in own:
                    worker.stop("it was not timed")
                    print(*worker.rows, sep="\n", flush=True)
    finally:
        for worker in workers:
            worker.process.kill()


def _can_fork(device: str) -> bool:
    """Forking spares each process the imports, but works only if none of those has started CUDA."""
    child = multiprocessing.get_context("fork").Process(target=lambda: torch.cuda.init() if device == "cuda" else None)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


def _time(workers: list[_Worker], seconds: float) -> None:
    rows = {worker.rows[index]["variant"]: (worker, index) for worker in workers for index in worker.timed}
    clocks = {variant: functools.partial(worker.read, index) for variant, (worker, index) in rows.items()}
    start = time.monotonic()
    read_in_rounds(clocks, 0)
    rounds = int(min(max(seconds / (time.monotonic() - start + 1e-6) - 2, MIN_ROUNDS), MAX_ROUNDS))
    readings = {variant: own for variant, own in read_in_rounds(clocks, rounds).items() if None not in own}
    for variant, own in readings.items():
        worker, index = rows[variant]
        row = {"us": statistics.median(own), "us_range": [min(own), max(own)], "rounds": rounds}
        if "stock" in readings:
            ratios = [stock / us for stock, us in zip(readings["stock"], own, strict=True)]
            row |= {"speedup": statistics.median(ratios), "speedup_quartiles": statistics.quantiles(ratios)[::2]}
        worker.rows[index] |= row
        worker.timed.remove(index)


class _Worker:
    def __init__(self, context: Any, prepare: Prepare, case: Case, settings: Settings) -> None:
        self.case, self.machine, self.prepared = case, None, 0
        self.rows: list[Row] = [{"part": case.part, "model": case.model, "variant": each} for each in case.variants]
        self.timed: list[int] = []  # the rows that wait for their time
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(prepare, case, settings, theirs))
        self.process.start()
        theirs.close()

    def receive(self) -> bool:
        """Take one variant's row. Whether another is to come."""
        if (answer := self._answer()) is None:
            return False
        is_timed, row, self.machine = answer
        self.rows[self.prepared] |= row | {"ready_after_s": round(time.monotonic() - START)}
        self.timed += [self.prepared] * is_timed
        self.prepared += 1
        return self.prepared < len(self.rows)

    def read(self, index: int) -> Any:
        """None once the process has failed."""
        if index not in self.timed:
            return None
        with contextlib.suppress(OSError):
            self.pipe.send(index)
        if not self.pipe.poll(20):
            return self.stop("a reading took too long")
        if (answer := self._answer()) is not None:
            self.rows[index] |= answer[1]
        return answer and answer[0]

    def stop(self, reason: str) -> None:
        self.process.kill()
        for index in (*self.timed, *range(self.prepared, len(self.rows))):
            self.rows[index].setdefault("failed", reason)
        self.timed = []

    def _answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            answer = "its process ended"
        return self.stop(answer) if isinstance(answer, str) else answer


def _serve(prepare: Prepare, case: Case, settings: Settings, pipe: Any) -> None:
    os.nice(0 if case.is_slow else 5)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ropekit.SlowPathWarning)
    on_gpu, clocks = settings.device == "cuda", []
    try:
        with harness.compiling():
            for clock, row in prepare(case, settings):
                torch.cuda.empty_cache()
                clocks.append((clock, row))
                pipe.send((clock is not None, row, harness.machine()))
        while True:
            clock, row = clocks[pipe.recv()]  # A clock may add to its row.
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before, us = torch.cuda.memory_allocated() if on_gpu else 0, clock()
            peak = {"peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20} if on_gpu else {}
            pipe.send((us, row | peak))
    except Exception:
        pipe.send(traceback.format_exc(-3)[-1500:])
