"""Hands Inductor the GPU kernel in place of `rotate_into`. It is imported only once Inductor is at work.

`torch.library.triton_op` would guess from the kernel's text what it writes, and would copy a packed qkv or a cache.
Here Inductor has already put the writes in place, and has settled strides and alignments.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import sympy
import torch
import triton
import triton.language as tl

from ..backends import PastLimit
from ..backends.triton import entry, launch, tiles
from ..backends.triton.compiler import target_of
from ..backends.triton.program import VECTOR_BYTES, Parameter
from ..call import private
from ..call.description import Call
from ..call.layout import layout_of
from ..call.operands import FP8, OPERANDS

lowering = private.inductor_lowering()
ir, V = lowering.ir, lowering.V


class _StandIns:
    """Symbolic sizes and strides as plain ints: each of their factors becomes a prime, as in a plan."""

    def __init__(self, expressions: Sequence[Any]) -> None:
        units, rests = zip(*map(self._split, expressions), strict=True)
        factors = dict.fromkeys(itertools.chain(*rests))
        primes = (p for p in sympy.primerange(101, 10**6) if all(unit % p for unit in units if unit))
        self.primes: dict[Any, int] = dict(zip(factors, primes, strict=False))

    @staticmethod
    def _split(expression: Any) -> tuple[int, dict[Any, int]]:
        expression = V.graph.sizevars.simplify(sympy.sympify(expression))
        unit, rest = (expression, 1) if expression.is_Integer else expression.as_content_primitive()
        return int(unit), {} if rest == 1 else rest.as_powers_dict()

    def number(self, expression: Any) -> int:
        unit, powers = self._split(expression)
        return unit * math.prod([self.primes[factor] ** int(power) for factor, power in powers.items()])

    def expression(self, number: int) -> Any:
        powers = {factor: sympy.multiplicity(prime, number or 1) for factor, prime in self.primes.items()}
        product = sympy.Mul(*[factor**power for factor, power in powers.items()])
        return number // math.prod([self.primes[factor] ** power for factor, power in powers.items()]) * product


def lower(call: Call) -> bool:
    """Add the launch of a call on Inductor's tensors to its graph. False if the kernel cannot take it."""
    given, device = call.tensors(), getattr(call, call.lead()).get_device()
    memory = {name: ir.as_storage_and_layout(ir.ExternKernel.realize_input(x)) for name, x in given.items()}
    numbers = _StandIns([n for _, each in memory.values() for n in (*each.size, *each.stride, each.offset)])
    by_id = {}  # A side is in place if its output is its input.
    for name, (_, each) in memory.items():
        sizes, strides = [*map(numbers.number, each.size)], [*map(numbers.number, each.stride)]
        by_id[id(given[name])] = torch.empty_strided(sizes, strides, dtype=given[name].get_dtype(), device="meta")
    call = call._replace(**{name: by_id[id(x)] for name, x in given.items()})
    if not math.prod(call.token_shape()) or not any(side.heads * side.dim for side in call.sides()):
        return True
    if not all(numbers.expression(size).is_Integer for size in call.compiled_sizes()):
        return False
    try:
        launcher = launch.Launcher(layout := layout_of(call, device))
    except PastLimit:
        return False

    tokens = numbers.expression(math.prod(call.token_shape()))
    expected = private.size_hint(V.graph.sizevars.shape_env, tokens)
    tile = next(tile for most, tile in tiles.tiles_for(layout) if expected <= most)
    misaligned = {name: _misalignment(*memory[name], numbers) for name in given}
    program = launcher.program(misaligned, tile, target_of(device), V.graph.sizevars.guard_or_false(tokens < 2**31))

    buffers = {name: ir.TensorBox(storage) for name, (storage, _) in memory.items()}
    buffers |= {name: V.graph.add_tensor_constant(values) for name, values in launcher.constants.items()}
    distinct = {buffer.get_name(): buffer for buffer in buffers.values()}
    pointers, factors = [f"p{i}" for i in range(len(distinct))], [f"n{i}" for i in range(len(numbers.primes))]
    renamed = dict(zip(numbers.primes.values(), factors, strict=True))

    def spell_number(number: int) -> str:
        powers = {prime: sympy.multiplicity(prime, number or 1) for prime in renamed}
        unit = number // math.prod([prime**power for prime, power in powers.items()])
        return " * ".join([f"tl.full((), {unit}, tl.int64)", *[renamed[p] for p in powers for _ in range(powers[p])]])

    def spell(parameter: Parameter) -> str:
        if not isinstance(name := parameter.value, str) or name == "tokens":
            return spell_number(math.prod(call.token_shape()) if name == "tokens" else name)
        dtype, offset = tl.str_to_ty(parameter.type_name[1:], None), memory[name][1].offset if name in memory else 0
        pointer = pointers[[*distinct].index(buffers[name].get_name())]
        return f"{pointer}.to(tl.pointer_type(tl.{dtype.codegen_name()})) + {spell_number(numbers.number(offset))}"

    name = f"ropekit_{program.kernel.__name__}"
    kernel = _kernel(name, entry.entry_source(program, name, pointers, factors, spell), (*pointers, *factors))
    groups = numbers.expression(program.chunks) or lowering.ceildiv(tokens, program.spec.group)
    written = {buffers[name].get_name(): buffers[name] for name in given if OPERANDS[name].written}
    arguments = dict(zip(kernel.arg_names, [*map(_as_bytes_if_fp8, distinct.values()), *numbers.primes], strict=True))
    _Launch(kernel, program.warps, groups * program.spec.blocks, arguments, [*written.values()])
    return True


def _misalignment(storage: Any, view: Any, numbers: _StandIns) -> int:
    """The address modulo 16. If it is not known: an odd multiple of its alignment, which no known address gives."""
    if storage.get_name() in V.graph.unaligned_buffers or isinstance(storage.get_layout(), ir.NonOwningLayout):
        return VECTOR_BYTES + view.dtype.itemsize
    offset = numbers.number(view.offset) * view.dtype.itemsize % VECTOR_BYTES
    return offset if sympy.sympify(view.offset).is_Integer or not offset else VECTOR_BYTES + offset


def _as_bytes_if_fp8(buffer: Any) -> Any:
    """Triton refuses a pointer to a format that the card lacks."""
    return lowering.to_dtype_bitcast(buffer, torch.uint8) if buffer.get_dtype() in FP8 else buffer


@functools.cache
def _kernel(name: str, source: str, parameters: tuple[str, ...]) -> SimpleNamespace:
    """What Inductor reads of a Triton function. It tells them apart by `fn`, and compiles only the source."""
    params = [SimpleNamespace(name=each, num=num, is_constexpr=False) for num, each in enumerate(parameters)]
    return SimpleNamespace(__name__=name, src=source, fn=lambda: None, arg_names=[*parameters], params=params)


class _Launch(ir.UserDefinedTritonKernel):  # type: ignore[name-defined]
    def __init__(self, kernel: Any, warps: int, blocks: Any, arguments: dict[str, Any], written: list[Any]) -> None:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, ir.IRNode)}
        inputs = {name: self.unwrap_storage_for_input(self.realize_input(x)) for name, x in tensors.items()}
        self.device, sizes = written[0].get_device(), tuple([*arguments.values()][len(inputs) :])
        nothing = functools.partial(ir.NoneLayout, device=self.device)
        ir.ExternKernel.__init__(self, None, nothing(), [*inputs.values()], sizes, arguments | inputs)
        self.entry, self.warps, self.grid = kernel, warps, [(blocks, 1, 1)]
        self.ordered_kwargs_for_cpp_kernel, self.mutable_args = kernel.arg_names, written
        self.mutation_outputs = [ir.MutationOutput(nothing(), buffer, self) for buffer in written]
        V.graph.register_operation(self)

    def get_kernel_and_metadata(self) -> tuple[Any, ...]:
        return self.entry, [triton.Config({}, num_warps=self.warps)], [], []

    def can_fuse_epilogue(self) -> bool:
        return False
