"""Turning addresses and a token count into a launch: by the driver, by Triton's launcher, or in its interpreter."""

from __future__ import annotations

import functools
import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl

from ...core.constants import constant
from ...core.layout import Launch, Layout
from . import driver, tiles
from .compiler import compile_program, target_of
from .program import VECTOR_BYTES, Parameter, Program, build, host_constants

MAX_BLOCKS = 2**31 - 1
Starter = Callable[[int, int, Sequence[int]], Launch]  # blocks, stream, the parameters' values

_interpreter_lock = threading.Lock()


class Launcher:
    """The `Binder` of one layout."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.constants = {
            name: constant(values, dtype, layout.device).data_ptr()
            for name, (values, dtype) in host_constants(layout).items()
        }
        self.variants: dict[tuple[int, ...], list[tuple[float, Variant]]] = {}

    def __call__(self, addresses: Sequence[int], stream: int, tokens: int) -> Launch:
        remainders = tuple([address % VECTOR_BYTES for address in addresses])
        if remainders not in self.variants:
            # Every size's tile is compiled now, so that no later token count stalls a server or a graph capture.
            misaligned = dict(zip(self.layout.views, remainders, strict=True))
            self.variants[remainders] = [
                (limit, Variant(self, misaligned, tile)) for limit, tile in tiles.tiles_for(self.layout)
            ]
        for limit, variant in self.variants[remainders]:  # noqa: B007
            if tokens <= limit:
                break
        blocks = (variant.chunks or -(-tokens // variant.group)) * variant.blocks
        if blocks > MAX_BLOCKS:
            raise ValueError(f"{tokens} tokens need {blocks} blocks, more than one launch can have; split the call")
        return (
            variant.start(blocks, stream, variant.arrange((tokens, *addresses, *variant.numbers))) if blocks else bool
        )


class Variant:
    """A layout's kernel for one alignment and tile."""

    def __init__(self, launcher: Launcher, misaligned: dict[str, int], tile: tiles.Tile) -> None:
        device = launcher.layout.device
        target = None if device.type == "cpu" else target_of(device)
        program = build(launcher.layout, misaligned, tile, target)
        self.group, self.blocks, self.chunks = program.spec.group, program.spec.blocks, program.chunks

        per_call = ["tokens", *launcher.layout.views]
        values = [parameter.value for parameter in program.parameters()]
        fixed = [value for value in values if value not in per_call]
        self.numbers = [launcher.constants[value] if isinstance(value, str) else value for value in fixed]
        self.arrange = operator.itemgetter(*map([*per_call, *fixed].index, values))
        self.start: Starter
        if target is None:
            self.start = functools.partial(_interpreted, program)
            return
        compiled = compile_program(program, target, device)
        reason = driver.unsupported(compiled, len(values))
        if reason is None:
            self.start = driver.load(compiled, len(values), device.index).bind
            return
        if target.backend == "cuda":
            warnings.warn(f"ropekit uses Triton's slower launcher for a kernel: {reason}", stacklevel=2)
        self.start = functools.partial(_through_triton, program, compiled, device)


def _through_triton(
    program: Program, compiled: Any, device: torch.device, blocks: int, stream: int, values: Sequence[int]
) -> Launch:
    remaining = iter(values)
    arguments = program.filled(lambda _: next(remaining))

    def launch() -> None:
        with torch.cuda.device(device):
            compiled[blocks, 1, 1](*arguments, stream=stream)

    return launch


def _interpreted(program: Program, blocks: int, stream: int, values: Sequence[int]) -> Launch:
    import numpy
    from triton.runtime.interpreter import TensorHandle

    remaining = iter(values)

    def scalar(parameter: Parameter) -> Any:
        dtype = tl.str_to_ty(parameter.type_name, None)
        return tl.tensor(TensorHandle(numpy.array([next(remaining)], "u8" if dtype.is_ptr() else "i8"), dtype), dtype)

    arguments = program.filled(scalar)

    def launch() -> bool:
        with _interpreter_lock, numpy.errstate(all="ignore"):
            program.kernel[(blocks,)](*arguments)
        return False

    return launch
