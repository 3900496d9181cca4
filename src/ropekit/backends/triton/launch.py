"""Turning addresses and a token count into a launch: by the driver, by Triton's launcher, or in its interpreter."""

from __future__ import annotations

import functools
import math
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...call.constants import constant
from ...call.layout import Growing, Launch, Layout
from .. import Broken, PastLimit
from . import driver, tiles
from .compiler import compile_program, target_of
from .program import VECTOR_BYTES, Parameter, Program, build, host_constants

MAX_BLOCKS, MAX_HIP_THREADS = 2**31 - 1, 2**32 - 1
MAX_HEAD_DIM = 8192
MAX_POSITION_AXES = 16  # The code for each is written out. Models have up to 4.
MAX_VALUES_ACROSS_HEADS = 32_768  # They must fit one block's registers. MiniMax-M2 has 6144.
MAX_STAGED_BYTES = 96 * 1024  # of shared memory, which every NVIDIA card since Ampere has
Starter = Callable[[int, int, Sequence[int], bool], Launch]  # blocks, stream, parameters, whether dependent

_interpreter_lock = threading.Lock()
_failures: dict[torch.device, str] = {}  # the first of each device, so that one warning covers them all


class Launcher:
    """The `Binder` of one layout."""

    def __init__(self, layout: Layout) -> None:
        for view in layout.sides.values():
            if view.shape[-1] > MAX_HEAD_DIM:
                raise PastLimit(f"the GPU kernel takes heads of at most {MAX_HEAD_DIM} values")
            if layout.options.across_heads and math.prod(view.shape[-2:]) > MAX_VALUES_ACROSS_HEADS:
                raise PastLimit(f"the GPU kernel normalises across at most {MAX_VALUES_ACROSS_HEADS} values of a token")
        if "positions" in layout.views and layout.views["positions"].shape[0] > MAX_POSITION_AXES:
            raise PastLimit(f"the GPU kernel takes at most {MAX_POSITION_AXES} position axes")
        self.layout = layout
        self.constants = {name: constant(*typed, layout.device) for name, typed in host_constants(layout).items()}
        switch = os.environ.get("ROPEKIT_PDL")
        self._pdl, self._dependent_from = switch != "0", 0 if switch == "1" else tiles.fewest_dependent_tokens(layout)
        misalignments = [f"n[{1 + view}] % {VECTOR_BYTES}" for view in range(len(layout.views))]
        self._key = eval(f"lambda n: (n[0] < {2**31}, {', '.join(misalignments)})", {})  # A loop takes thrice as long.
        self._kernels: dict[tuple[int, ...], list[tuple[float, TileKernel]]] = {}

    def __call__(self, stream: int, numbers: tuple[int, ...]) -> Launch:
        tokens, key = numbers[0], self._key(numbers)
        for limit, kernel in self._kernels.get(key) or self._compile(key):  # noqa: B007
            if tokens <= limit:
                break
        numbers += kernel.fixed
        blocks = (numbers[kernel.chunks] or -(-tokens // kernel.group)) * kernel.blocks
        if blocks > kernel.most_blocks:
            raise ValueError(f"{tokens} tokens need {blocks} blocks, more than one launch can have; split the call")
        return kernel.start(blocks, stream, kernel.arrange(numbers), tokens >= self._dependent_from)

    def program(self, misaligned: dict[str, int], tile: tiles.Tile, target: Any, small_index: bool) -> Program:
        program = build(self.layout, misaligned, tile, target, small_index, self._pdl)
        stages_ahead = target is not None and tile.stages > 1 and not tile.matmul
        if stages_ahead and compile_program(program, target, self.layout.device).metadata.shared > MAX_STAGED_BYTES:
            return build(self.layout, misaligned, tile._replace(stages=1), target, small_index, self._pdl)
        return program

    def _compile(self, key: tuple[int, ...]) -> list[tuple[float, TileKernel]]:
        """Every size's tile at once, so that no later token count stalls a server or a graph capture."""
        small_index, misaligned = bool(key[0]), dict(zip(self.layout.views, key[1:], strict=True))
        try:
            kernels = [(n, TileKernel(self, misaligned, tile, small_index)) for n, tile in tiles.tiles_for(self.layout)]
        except Exception as error:  # Another release of Triton, or a card that it does not know, can raise anything.
            last_line = (str(error).strip().splitlines() or [""])[-1][:200]
            reason = f"Triton {triton.__version__} cannot build the kernel here ({type(error).__name__}: {last_line})"
            raise Broken(_failures.setdefault(self.layout.device, reason)) from error
        self._kernels[key] = kernels
        return kernels


class TileKernel:
    """A layout's kernel for one alignment and tile."""

    def __init__(self, launcher: Launcher, misaligned: dict[str, int], tile: tiles.Tile, small_index: bool) -> None:
        layout, device = launcher.layout, launcher.layout.device
        target = None if device.type == "cpu" else target_of(device)
        program = launcher.program(misaligned, tile, target, small_index)
        self.group, self.blocks = program.spec.group, program.spec.blocks
        is_hip = target is not None and target.backend == "hip"
        self.most_blocks = MAX_HIP_THREADS // (64 * program.warps) if is_hip else MAX_BLOCKS

        per_call: list[int | Growing | str] = ["tokens", *layout.views, *layout.growing]
        values = [parameter.value for parameter in program.parameters()]
        fixed = [value for value in dict.fromkeys([*values, program.chunks]) if value not in per_call]
        self.fixed: tuple[Any, ...] = tuple(
            [launcher.constants[n].data_ptr() if isinstance(n, str) else n for n in fixed]
        )
        self.arrange = operator.itemgetter(*map([*per_call, *fixed].index, values))
        self.chunks = [*per_call, *fixed].index(program.chunks)  # where it is among the numbers
        self.start: Starter
        if target is None:
            self.start = functools.partial(_interpreted, program)
            return
        compiled = compile_program(program, target, device)
        reason = driver.unsupported(compiled, len(values))
        if reason is None:
            self.start = driver.load(compiled, len(values), program.cluster, device.index)
            return
        if program.cluster > 1:
            raise RuntimeError(f"Triton's own launcher cannot launch its clusters, and {reason}")
        if target.backend == "cuda":
            warnings.warn(f"ropekit uses Triton's slower launcher for a kernel: {reason}", stacklevel=2)
        with torch.cuda.device(device):
            compiled[1, 1, 1]  # builds the launcher, which fails without a C compiler
        self.start = functools.partial(_through_triton, program, compiled, device)


def _through_triton(
    program: Program, compiled: Any, device: torch.device, blocks: int, stream: int, values: Sequence[int], _: bool
) -> Launch:
    remaining = iter(values)
    arguments = program.filled(lambda _: next(remaining))

    def launch() -> None:
        with torch.cuda.device(device):
            compiled[blocks, 1, 1](*arguments, stream=stream)

    return launch


def _interpreted(program: Program, blocks: int, stream: int, values: Sequence[int], _: bool) -> Launch:
    import numpy
    from triton.runtime.interpreter import TensorHandle

    remaining = iter(values)

    def scalar(parameter: Parameter) -> Any:
        dtype = tl.str_to_ty(parameter.type_name, None)
        return tl.tensor(TensorHandle(numpy.array([next(remaining)], "u8" if dtype.is_ptr() else "i8"), dtype), dtype)

    arguments = program.filled(scalar)

    def launch() -> None:
        with _interpreter_lock, numpy.errstate(all="ignore"):
            program.kernel[(blocks,)](*arguments)

    return launch
