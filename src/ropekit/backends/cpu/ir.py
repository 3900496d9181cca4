"""A small writer of LLVM IR, so that kernels read as Python and their vectors are explicit.

Running a kernel's Python writes its code: `for i in f.range(n)` writes a loop, and runs the body once to do so.
No instruction carries a fast-math flag, so nothing is fused or reordered.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
_FLOAT_TESTS = {"<": "olt", ">": "ogt", "!=": "une", "ordered": "ord"}
_INTEGER_TESTS = {"<": "slt", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}
# Without the widths, LLVM splits 512-bit vectors in two on Intel's processors.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "probe-stack"="inline-asm"'


def _type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


@dataclass(eq=False)
class Value:
    """A scalar or a vector. In arithmetic, numbers and scalars on the right are repeated to fit."""

    f: Function
    kind: str
    lanes: int
    name: str

    def __str__(self) -> str:
        return f"{_type(self.kind, self.lanes)} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.kind in ("half", "float", "double")

    def like(self, other: Value | float) -> Value:
        if not isinstance(other, Value):
            return self.f.constant(other, self.kind, self.lanes)
        return other if other.lanes == self.lanes else other.pick([0] * self.lanes)

    def _binary(self, operation: str, other: Value | float) -> Value:
        return self.f.value(self.kind, self.lanes, f"{'f' * self.is_float}{operation} {self}, {self.like(other).name}")

    def __add__(self, other: Value | float) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._binary("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._binary("div", other)

    def __floordiv__(self, other: Value | int) -> Value:
        return self._binary("udiv", other)

    def __mod__(self, other: Value | int) -> Value:
        return self._binary("urem", other)

    def __and__(self, other: Value | int) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: int) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: int) -> Value:
        return self._binary("lshr", other)

    def test(self, relation: str, other: Value | float) -> Value:
        instruction = f"fcmp {_FLOAT_TESTS[relation]}" if self.is_float else f"icmp {_INTEGER_TESTS[relation]}"
        return self.f.value("i1", self.lanes, f"{instruction} {self}, {self.like(other).name}")

    def replace(self, where: Value, other: Value | float) -> Value:
        return self.f.value(self.kind, self.lanes, f"select {where}, {self.like(other)}, {self}")

    def at_most(self, limit: Value | float) -> Value:
        """A NaN stays one."""
        return self.replace(self.test(">", limit), limit)

    def any(self, among: Iterable[int] | None = None) -> Value:
        """Whether any of these lanes, by default all, is true."""
        whole = f"i{self.lanes}"
        bits = self.f.value(whole, 1, f"bitcast {self} to {whole}")
        return (bits if among is None else bits & sum([1 << lane for lane in among])).test("!=", 0)

    def cast(self, instruction: str, kind: str) -> Value:
        if kind == self.kind:
            return self
        return self.f.value(kind, self.lanes, f"{instruction} {self} to {_type(kind, self.lanes)}")

    def to(self, kind: str) -> Value:
        """The nearest float of another kind."""
        if not self.is_float:
            return self.cast("sitofp", kind)
        return self.cast("fpext" if BITS[kind] > BITS[self.kind] else "fptrunc", kind)

    def view(self, kind: str) -> Value:
        """The same bits as another kind."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self.f.value(kind, lanes, f"bitcast {self} to {_type(kind, lanes)}")

    def bits(self) -> Value:
        return self.view(f"i{BITS[self.kind]}")

    def call(self, intrinsic: str, *others: Value | float) -> Value:
        """One of LLVM's elementwise functions."""
        own = _type(self.kind, self.lanes)
        name = (
            f"@llvm.{intrinsic}.{f'v{self.lanes}' * (self.lanes > 1)}{'f' if self.is_float else 'i'}{BITS[self.kind]}"
        )
        self.f.declarations.add(f"declare {own} {name}({', '.join([own] * (1 + len(others)))})")
        arguments = ", ".join([str(self.like(argument)) for argument in (self, *others)])
        return self.f.value(self.kind, self.lanes, f"call {own} {name}({arguments})")

    def pick(self, lanes: Iterable[int], then: Value | None = None) -> Value:
        """The given lanes of this value followed by `then`."""
        chosen = [f"i32 {lane}" for lane in lanes]
        first = self._vector()
        both = f"{first}, {first if then is None else then._vector()}"
        picked = self.f.value(
            self.kind, len(chosen), f"shufflevector {both}, <{len(chosen)} x i32> <{', '.join(chosen)}>"
        )
        if len(chosen) > 1:
            return picked
        return self.f.value(self.kind, 1, f"extractelement <1 x {self.kind}> {picked.name}, i32 0")

    def _vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        own = f"<1 x {self.kind}>"
        return f"{own} {self.f.value(self.kind, 1, f'insertelement {own} poison, {self}, i32 0').name}"

    def halves(self) -> tuple[Value, Value]:
        return self.pick(range(self.lanes // 2)), self.pick(range(self.lanes // 2, self.lanes))

    def join(self, other: Value) -> Value:
        return self.pick(range(2 * self.lanes), other)

    def at(self, index: Value | int, kind: str) -> Value:
        """This pointer, `index` elements on."""
        return self.f.value("ptr", 1, f"getelementptr {kind}, {self}, {self.f.integer(index)}")

    def load(self, kind: str, lanes: int = 1) -> Value:
        return self.f.value(kind, lanes, f"load {_type(kind, lanes)}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.f.write(f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """Ask for this pointer's cache line. Any address will do: a prefetch never faults."""
        self.f.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.f.write(f"call void @llvm.prefetch.p0({self}, i32 0, i32 3, i32 1)")


class Function:
    def __init__(self, signature: str) -> None:
        self.declarations: set[str] = set()
        self._signature = signature
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([f"define {self._signature} {_ATTRIBUTES} {{", *self._prologue, *self._lines, "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def value(self, kind: str, lanes: int, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.write(f"{name} = {instruction}")
        return Value(self, kind, lanes, name)

    def constant(self, number: float, kind: str, lanes: int = 1) -> Value:
        text = str(number) if kind[0] == "i" else f"0x{struct.pack('>d', number).hex()}"
        return Value(self, kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, "i64")

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """What is written here runs once, at the function's start."""
        body, self._lines = self._lines, self._prologue
        yield
        self._lines = body

    def stack(self, kind: str, count: int) -> Value:
        with self.prologue():
            return self.value("ptr", 1, f"alloca [{count} x {kind}], align 64")

    @contextlib.contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        label, odds = f"if{next(self._numbers)}", ', !prof !{!"branch_weights", i32 1, i32 2000}' * rare
        self.write(f"br {condition}, label %{label}, label %{label}.end{odds}\n{label}:")
        yield
        self.write(f"br label %{label}.end\n{label}.end:")

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        label, first, end = f"for{next(self._numbers)}", self.integer(start), self.integer(stop)
        surely_runs = isinstance(start, int) and isinstance(stop, int) and start < stop
        with contextlib.nullcontext() if surely_runs else self.when(first.test("<", end)):
            self.write(f"br label %{label}.start\n{label}.start:\nbr label %{label}\n{label}:")
            index = self.value("i64", 1, f"phi i64 [{first.name}, %{label}.start], [%{label}.next, %{label}.step]")
            yield index
            self.write(f"br label %{label}.step\n{label}.step:\n%{label}.next = add nsw {index}, {step}")
            more = Value(self, "i64", 1, f"%{label}.next").test("<", end)
            self.write(f"br {more}, label %{label}, label %{label}.end\n{label}.end:")

    def blocks(self, count: int, lanes: int, unroll: bool = False) -> Iterator[tuple[Value, int]]:
        """(start, length) of vectors that cover `count` elements: a loop of whole ones, then one of the rest."""
        whole = count - count % lanes
        if whole:
            for start in map(self.integer, range(0, whole, lanes)) if unroll else self.range(0, whole, lanes):
                yield start, lanes
        if whole < count:
            yield self.integer(whole), count - whole


def module(*functions: Function) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    return "\n".join([*declarations, *map(str, functions)])
