"""What a kernel is compiled for, and the arguments in which it finds the rest of a layout."""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

import torch

from ...core.call import arithmetic_dtype, unpack_frequencies
from ...core.layout import Layout, View
from . import formats
from .ir import Value
from .rows import Row

_SCALARS = ("positions", "offsets", "slots", "k_scale", "v_scale")  # read an element at a time


class Operand(NamedTuple):
    name: str
    dtype: torch.dtype
    width: int  # of its last axis; 0 for those read an element at a time
    dense: bool  # along that axis


class Variant(NamedTuple):
    """Numbers of tokens and heads, strides and the values of options are left out, so they compile nothing."""

    operands: tuple[Operand, ...]
    arguments: tuple[tuple[str, int], ...]  # each one's name and number of 8-byte words
    pairs: int
    starts: tuple[int, int]  # q's and k's
    pairing: str
    out_pairing: str
    transpose: bool
    stepwise: bool
    inplace: bool
    stacked_axes: bool


def split(layout: Layout, pool_address: int, grain: int) -> tuple[Variant, bytes]:
    """A layout's variant, and the arguments that follow each launch's number of tokens and addresses."""
    options = layout.options
    integers: dict[str, tuple[int, ...]] = {
        "pool": (pool_address,),
        "grain": (grain,),
        "token_shape": layout.token_shape,
        "negate_sin": (options.inverse != options.transpose,),
    }
    for name, view in layout.views.items():
        integers[f"{name}.token_strides"] = view.token_strides
        integers[f"{name}.shape"] = view.shape
        integers[f"{name}.strides"] = view.strides
    if options.axes is not None:
        integers["axes"] = options.axes
    floats: dict[str, tuple[float, ...]] = {"position_divisor": (options.position_divisor,)}
    if options.eps is not None:
        floats["eps"], floats["weight_offset"] = (options.eps,), (options.weight_offset,)
    if options.frequencies is not None:
        floats["frequencies"], factor = unpack_frequencies(options.frequencies)
        floats["factor"] = (factor,)

    sizes = [(name, len(values)) for name, values in (*integers.items(), *floats.items())]
    variant = Variant(
        operands=tuple([_operand(name, view) for name, view in layout.views.items()]),
        arguments=(("tokens", 1), *[(name, 1) for name in layout.views], *sizes),
        pairs=layout.pairs,
        starts=(options.q_start, options.k_start),
        pairing=options.pairing,
        out_pairing=options.out_pairing or options.pairing,
        transpose=options.transpose,
        stepwise=options.stepwise,
        inplace=options.inplace,
        stacked_axes=layout.stacked_axes,
    )
    form = f"{sum(map(len, integers.values()))}q{sum(map(len, floats.values()))}d"
    return variant, struct.pack(form, *itertools.chain(*integers.values(), *floats.values()))


def _operand(name: str, view: View) -> Operand:
    if name in _SCALARS:
        return Operand(name, view.dtype, 0, False)
    return Operand(name, view.dtype, view.shape[-1], view.strides[-1] == 1 or view.shape[-1] == 1)


class Arguments:
    """A kernel's view of what `split` packed."""

    def __init__(self, variant: Variant, pointer: Value) -> None:
        self.variant, self.f = variant, pointer.f
        self.operands = {operand.name: operand for operand in variant.operands}
        self.sizes = dict(variant.arguments)
        result = self.operands["q"].dtype if variant.stepwise else self.operands["q_out"].dtype
        self.arithmetic = arithmetic_dtype(self.operands["q"].dtype, result)
        self.kind = formats.float_kind(self.arithmetic)
        self._pointer = pointer
        self._offsets = dict(zip(self.sizes, itertools.accumulate(self.sizes.values(), initial=0), strict=False))
        self._loaded: dict[tuple[str, int], Value] = {}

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


class Token:
    """Where one token lies in each operand."""

    def __init__(self, args: Arguments, index: Value) -> None:
        self._args = args
        self._coordinates: list[Value] = []
        for axis in range(args.sizes["token_shape"] - 1, 0, -1):
            size = args.get("token_shape", axis)
            self._coordinates.insert(0, index % size)
            index = index // size
        self._coordinates.insert(0, index)

    def row(self, name: str, *indices: Value) -> Row:
        """An operand's last axis, at these indices of the axes before it."""
        args, operand = self._args, self._args.operands[name]
        offset = args.f.integer(0)
        for axis in range(args.sizes[f"{name}.token_strides"]):
            offset += self._coordinates[axis] * args.get(f"{name}.token_strides", axis)
        for axis, index in enumerate(indices):
            offset += index * args.get(f"{name}.strides", axis)
        pointer = args.get(name, kind="ptr").at(offset, formats.storage_kind(operand.dtype))
        if name == "positions" and args.variant.stacked_axes:
            return Row.at(pointer, operand.dtype, args.get("tokens"))
        strided = not operand.dense and args.sizes[f"{name}.strides"] > 0
        return Row.at(pointer, operand.dtype, args.get(f"{name}.strides", -1) if strided else None)

    def position(self, axis: Value | int) -> Value:
        position = self.row("positions").load(axis)
        return position + self.row("offsets").load() if "offsets" in self._args else position
