"""What a kernel is compiled for, and the arguments in which it finds the rest of a layout."""

from __future__ import annotations

import array
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...call.constants import unpack_frequencies
from ...call.description import arithmetic_dtype
from ...call.layout import Growing, Layout, View
from ...call.operands import FP8, OPERANDS, Kind
from . import formats
from .ir import Value
from .rows import Decoded, Row

_SCALARS = (Kind.POSITIONS, Kind.INDEX, Kind.SCALE)  # read an element at a time


class Access(NamedTuple):
    """What is compiled in about an operand."""

    name: str
    dtype: torch.dtype
    width: int  # of its last axis; 0 for those read an element at a time
    dense: bool  # along that axis
    shared: bool = False  # a weight or bias that is the same for all heads


class Variant(NamedTuple):
    """Numbers of tokens and heads, strides and the values of options are left out, so they compile nothing."""

    operands: tuple[Access, ...]
    arguments: tuple[tuple[str, int], ...]  # each one's name and number of 8-byte words
    pairs: int
    starts: tuple[int, int]  # q's and k's
    pairing: str
    out_pairing: str
    transpose: bool
    stepwise: bool
    shift: bool
    angles_by_head: bool
    subtract_mean: bool
    across_heads: bool
    after_rotation: bool
    in_place: tuple[str, ...]


def split(layout: Layout, pool_address: int, grain: int) -> tuple[Variant, Callable[[Sequence[int]], bytes]]:
    """A layout's variant, and a function that packs a `Binder`'s numbers and the rest into its arguments."""
    options = layout.options
    integers: dict[str, tuple[int | Growing, ...]] = {
        "pool": (pool_address,),
        "grain": (grain,),
        "token_shape": layout.token_shape,
        "inverse": (options.inverse,),
    }
    for name, view in layout.views.items():
        integers[f"{name}.token_strides"] = view.token_strides
        integers[f"{name}.shape"] = view.shape
        integers[f"{name}.strides"] = view.strides
    if options.axes is not None:
        integers["axes"] = options.axes
    floats: dict[str, tuple[float, ...]] = {"position_divisor": (options.position_divisor,)}
    if options.has_norm():
        floats["eps"], floats["weight_offset"] = (options.eps or 0.0,), (options.weight_offset,)
    if options.v_eps is not None:
        floats["v_eps"], floats["v_weight_offset"] = (options.v_eps,), (options.v_weight_offset,)
    if options.frequencies is not None:
        floats["frequencies"], factor = unpack_frequencies(options.frequencies)
        floats["factor"] = (factor,)

    sizes = [(name, len(values)) for name, values in (*integers.items(), *floats.items())]
    variant = Variant(
        operands=tuple([_access(name, view) for name, view in layout.views.items()]),
        arguments=(("tokens", 1), *[(name, 1) for name in layout.views], *sizes),
        pairs=layout.pairs,
        starts=(options.q_start, options.k_start),
        pairing=options.pairing,
        out_pairing=options.out_pairing or options.pairing,
        transpose=options.transpose,
        stepwise=options.stepwise,
        shift=options.shift,
        angles_by_head=layout.angles_by_head(),
        subtract_mean=options.has_norm() and options.subtract_mean,
        across_heads=options.has_norm() and options.across_heads,
        after_rotation=options.has_norm() and options.after_rotation,
        in_place=tuple(sorted(layout.in_place)),
    )
    return variant, _packer(layout, [*itertools.chain(*integers.values())], [*itertools.chain(*floats.values())])


def _packer(layout: Layout, integers: list[int | Growing], floats: list[float]) -> Callable[[Sequence[int]], bytes]:
    count = 1 + len(layout.views)  # the tokens and the addresses
    fixed = [0 if isinstance(value, Growing) else value for value in integers]
    template = bytes(8 * count) + struct.pack(f"{len(fixed)}q{len(floats)}d", *fixed, *floats)
    growing = [(count + i, count + layout.growing.index(x)) for i, x in enumerate(integers) if isinstance(x, Growing)]
    pack_into = struct.Struct(f"{count}q").pack_into

    def pack(numbers: Sequence[int]) -> bytes:
        arguments = array.array("q", template)
        pack_into(arguments, 0, *numbers[:count])
        for place, source in growing:
            arguments[place] = numbers[source]
        return arguments.tobytes()

    return pack


def _access(name: str, view: View) -> Access:
    if OPERANDS[name].kind in _SCALARS:
        return Access(name, view.dtype, 0, False)
    shared = OPERANDS[name].kind is Kind.WEIGHT and view.strides[0] == 0
    return Access(name, view.dtype, view.shape[-1], view.strides[-1] == 1 or view.shape[-1] == 1, shared)


class Arguments:
    """A kernel's view of what `split` packed."""

    def __init__(self, variant: Variant, pointer: Value) -> None:
        self.variant, self.f = variant, pointer.f
        self.operands = {operand.name: operand for operand in variant.operands}
        self.sizes = dict(variant.arguments)
        self.dtype = next(self.operands[name].dtype for name in ("q", "k", "k_cache") if name in self.operands)
        results = [self.operands[name].dtype for name in ("q_out", "k_out") if name in self.operands]
        self.result_dtype = next((dtype for dtype in results if dtype not in FP8), self.dtype)  # before any quantising
        self.arithmetic = arithmetic_dtype(self.dtype, None if variant.stepwise else self.result_dtype)
        self.kind = formats.float_kind(self.arithmetic)
        self._pointer = pointer
        self._offsets = dict(zip(self.sizes, itertools.accumulate(self.sizes.values(), initial=0), strict=False))
        self._loaded: dict[tuple[str, int], Value] = {}
        self.decoded: dict[str, Decoded] = {}  # by operand
        self._scratch: dict[tuple[str, int], Row] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    def get(self, name: str, index: int = 0, kind: str = "i64") -> Value:
        index %= self.sizes[name]
        if (name, index) not in self._loaded:
            with self.f.prologue():
                self._loaded[name, index] = self._pointer.at(self._offsets[name] + index, "i64").load(kind)
        return self._loaded[name, index]

    def number(self, name: str, kind: str) -> Value:
        value = self.get(name, kind="double")
        with self.f.prologue():
            return value.to(kind)

    def array(self, name: str, dtype: torch.dtype) -> Row:
        return Row.at(self._pointer.at(self._offsets[name], "i64"), dtype)

    def scratch(self, purpose: str, width: int, dtype: torch.dtype | None = None) -> Row:
        """Stack memory that all uses for one purpose share. It is in the arithmetic's dtype by default."""
        if (purpose, width) not in self._scratch:
            self._scratch[purpose, width] = Row.scratch(self.f, dtype or self.arithmetic, width)
        return self._scratch[purpose, width]


class Token:
    """Where one token lies in each operand."""

    def __init__(self, args: Arguments, index: Value) -> None:
        self.args = args
        self._coordinates: list[Value] = []
        for axis in range(args.sizes["token_shape"] - 1, 0, -1):
            size = args.get("token_shape", axis)
            self._coordinates.insert(0, index % size)
            index = index // size
        self._coordinates.insert(0, index)

    def row(self, name: str, *indices: Value) -> Row:
        """An operand's last axis, at these indices of the axes before it."""
        args, operand = self.args, self.args.operands[name]
        offset = args.f.integer(0)
        for axis in range(args.sizes[f"{name}.token_strides"]):
            offset += self._coordinates[axis] * args.get(f"{name}.token_strides", axis)
        for axis, index in enumerate(indices):
            offset += index * args.get(f"{name}.strides", axis)
        pointer = args.get(name, kind="ptr").at(offset, formats.storage_kind(operand.dtype))
        strided = not operand.dense and args.sizes[f"{name}.strides"] > 0
        return Row.at(pointer, operand.dtype, args.get(f"{name}.strides", -1) if strided else None)

    def position(self, axis: Value | int) -> Value:
        position = self.row("positions").load(axis)
        return position + self.row("offsets").load() if "offsets" in self.args else position

    def slot(self) -> Value:
        return self.row("slots").load()

    def has_slot(self) -> Value:
        return self.slot().test(">=", 0)
