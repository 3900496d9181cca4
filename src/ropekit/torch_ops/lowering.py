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

    def __init__(self, expressions: Sequence[sympy.Expr]) -> None:
        units, powers = zip(*map(self._split, expressions), strict=True)
        primes = (p for p in sympy.primerange(101, 10**6) if all(unit % p for unit in units if unit))
        self.primes = dict(zip(dict.fromkeys(itertools.chain(*powers)), primes, strict=False))

    @staticmethod
    def _split(expression: sympy.Expr) -> tuple[int, dict[sympy.Expr, int]]:
        if (expression := V.graph.sizevars.simplify(sympy.sympify(expression))).is_Integer:
            return int(expression), {}
        unit, rest = expression.as_content_primitive()
        return int(unit), rest.as_powers_dict()

    def number(self, expression: sympy.Expr) -> int:
        unit, powers = self._split(expression)
        return unit * math.prod([self.primes[factor] ** int(power) for factor, power in powers.items()])

    def factored(self, number: Any) -> tuple[int, list[sympy.Expr]]:
        factors = [each for each, prime in self.primes.items() for _ in range(sympy.multiplicity(prime, number or 1))]
        return number // math.prod(map(self.primes.__getitem__, factors)), factors

    def expression(self, number: Any) -> sympy.Expr:
        unit, factors = self.factored(number)
        return sympy.Mul(unit, *factors)

    def spelled(self, number: Any) -> str:
        """In Triton, where the factors are n0, n1 and so on."""
        unit, factors = self.factored(number)
        return " * ".join([f"tl.full((), {unit}, tl.int64)", *[f"n{[*self.primes].index(each)}" for each in factors]])


def lower(call: Call) -> bool:
    """Add the launch of a call on Inductor's tensors to its graph. False if the kernel cannot take it."""
    given: dict[str, Any] = call.tensors()
    memory = {name: ir.as_storage_and_layout(ir.ExternKernel.realize_input(x)) for name, x in given.items()}
    numbers = _StandIns([n for _, view in memory.values() for n in (*view.size, *view.stride, view.offset)])
    by_id: dict[int, Any] = {}  # A side is in place if its output is its input.
    for name, (_, view) in memory.items():
        sizes, strides = [*map(numbers.number, view.size)], [*map(numbers.number, view.stride)]
        by_id[id(given[name])] = torch.empty_strided(sizes, strides, dtype=given[name].get_dtype(), device="meta")
    call, device = call._replace(**{name: by_id[id(x)] for name, x in given.items()}), given[call.lead()].get_device()
    if not (count := math.prod(call.token_shape())) or not any(side.heads * side.dim for side in call.sides()):
        return True
    if any(numbers.factored(size)[1] for size in call.compiled_sizes()):
        return False
    try:
        launcher = launch.Launcher(layout := layout_of(call, device))
    except PastLimit:
        return False

    tokens, sizevars = numbers.expression(count), V.graph.sizevars
    tile = next(tile for most, tile in tiles.tiles_for(layout) if private.size_hint(sizevars.shape_env, tokens) <= most)
    misaligned = {name: _misalignment(storage, view, numbers) for name, (storage, view) in memory.items()}
    program = launcher.program(misaligned, tile, target_of(device), sizevars.guard_or_false(tokens < 2**31))

    # Each buffer is passed once and whole, so the launch makes no views.
    buffers = {name: ir.TensorBox(storage) for name, (storage, _) in memory.items()}
    buffers |= {name: V.graph.add_tensor_constant(values) for name, values in launcher.constants.items()}
    distinct = {buffer.get_name(): buffer for buffer in buffers.values()}

    def spell(parameter: Parameter) -> str:
        if not isinstance(name := parameter.value, str) or name == "tokens":
            return numbers.spelled(count if name == "tokens" else name)
        dtype = tl.str_to_ty(parameter.type_name[1:], None).codegen_name()
        offset = numbers.spelled(numbers.number(memory[name][1].offset if name in memory else 0))
        return f"p{[*distinct].index(buffers[name].get_name())}.to(tl.pointer_type(tl.{dtype})) + {offset}"

    pointers = {f"p{index}": _as_bytes_if_fp8(buffer) for index, buffer in enumerate(distinct.values())}
    factors = {f"n{index}": factor for index, factor in enumerate(numbers.primes)}
    name = f"ropekit_{program.kernel.__name__}"
    kernel = _kernel(name, entry.entry_source(program, name, [*pointers], [*factors], spell), (*pointers, *factors))
    groups = numbers.expression(program.chunks) or lowering.ceildiv(tokens, program.spec.group)
    written = {buffers[name].get_name(): buffers[name] for name in given if OPERANDS[name].written}
    _Launch(kernel, program.warps, groups * program.spec.blocks, pointers, factors, [*written.values()])
    return True


def _misalignment(storage: Any, view: Any, numbers: _StandIns) -> int:
    """The address modulo 16. If it is not known: 16 more than one that is aligned alike."""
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
    flags = {"is_constexpr": False, "do_not_specialize": False}
    params = [SimpleNamespace(name=each, num=num, **flags) for num, each in enumerate(parameters)]
    return SimpleNamespace(__name__=name, src=source, fn=lambda: None, arg_names=[*parameters], params=params)


class _Launch(ir.UserDefinedTritonKernel):  # type: ignore[name-defined]
    """Its parent's constructor would guess what is written."""

    def __init__(self, kernel: Any, warps: int, blocks: Any, pointers: Any, sizes: Any, written: list[Any]) -> None:
        inputs = {name: self.unwrap_storage_for_input(self.realize_input(x)) for name, x in pointers.items()}
        self.device = written[0].get_device()
        nothing = functools.partial(ir.NoneLayout, device=self.device)
        ir.ExternKernel.__init__(self, None, nothing(), [*inputs.values()], (*sizes.values(),), inputs | sizes)
        self.entry, self.warps, self.grid, self.launch_kwargs = kernel, warps, [(blocks, 1, 1)], ()
        self.ordered_kwargs_for_cpp_kernel, self.mutable_args = kernel.arg_names, written
        self.mutation_outputs = [ir.MutationOutput(nothing(), buffer, self) for buffer in written]
        V.graph.register_operation(self)

    def get_kernel_and_metadata(self) -> tuple[Any, ...]:
        return self.entry, [triton.Config({}, num_warps=self.warps)], [], []

    def codegen(self, wrapper: Any) -> None:
        """The entry's source is a module of its own. From torch 2.16 on, it would be pasted into the graph's."""
        wrapper.defines_triton_kernels_as_code = lambda: False
        super().codegen(wrapper)
        del wrapper.defines_triton_kernels_as_code

    def can_fuse_epilogue(self) -> bool:
        return False
