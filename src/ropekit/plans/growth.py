"""Which sizes of a call may change under one plan, and how every other number follows them.

The call is described again on meta tensors whose variable sizes are large primes. A number in that description which
is a multiple of such a prime grows with that size. If this does not give the real call's numbers, nothing may vary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call.description import Call
from ..call.layout import Growing
from ..call.operands import OPERANDS, Kind
from ..call.validate import validate

PRIMES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049, 1051, 1061)
MAX_VARIABLE_SIZES = 5


class Shape(NamedTuple):
    """One of the caller's tensors, or a new output."""

    dtype: torch.dtype
    sizes: tuple[int | Growing, ...]
    strides: tuple[int | Growing, ...]

    def stand_in(self, values: Sequence[int]) -> Tensor:
        """Each has its own storage, which tells whose view an operand is."""
        sizes, strides = ([value_of(number, values) for number in numbers] for numbers in self[1:])
        return torch.empty_strided(sizes, strides, dtype=self.dtype, device="meta")


class Family(NamedTuple):
    """The calls that one plan serves."""

    shapes: list[Shape]
    primes: tuple[int, ...]  # the variable sizes in `call`
    call: Call  # on stand-ins, with its outputs spelled out
    sources: dict[str, int]  # for each operand, the shape that it is a view of

    def number(self, value: int) -> Any:
        """A number of `call`, as it is in any call of the family."""
        sizes = tuple([index for index, prime in enumerate(self.primes) if value and value % prime == 0])
        return Growing(value // math.prod([self.primes[index] for index in sizes]), sizes) if sizes else value


def value_of(number: int | Growing, values: Sequence[int]) -> int:
    return number.unit * math.prod([values[i] for i in number.sizes]) if isinstance(number, Growing) else number


def family_of(describe: Callable[[list[Tensor]], Call], tensors: Sequence[Tensor]) -> Family:
    """`describe` arranges stand-ins for the tensors, which are distinct, into a call."""
    fixed = _family(describe, [Shape(t.dtype, tuple(t.shape), t.stride()) for t in tensors], ())
    dims, values = _variable_dims(fixed)
    if not 0 < len(values) <= MAX_VARIABLE_SIZES or any(tensor.numel() == 0 for tensor in tensors):
        return fixed
    shapes = [_growing(shape, own, values) for shape, own in zip(fixed.shapes, dims, strict=True)]
    try:
        family = _family(describe, shapes, tuple([p for p in PRIMES if p not in values][: len(values)]))
        validate(family.call)
    except Exception:  # An adapter refuses the other sizes in its own way.
        return fixed
    return family if _numbers(family, values) == _numbers(fixed, ()) else fixed


def _family(describe: Callable[[list[Tensor]], Call], shapes: list[Shape], primes: tuple[int, ...]) -> Family:
    stand_ins = [shape.stand_in(primes) for shape in shapes]
    call, storages = describe(stand_ins), [id(stand_in.untyped_storage()) for stand_in in stand_ins]
    sources = {name: storages.index(id(view.untyped_storage())) for name, view in call.tensors().items()}
    return Family(shapes, primes, call, sources)


def _numbers(family: Family, values: Sequence[int]) -> Any:
    def real(value: Any) -> int:
        return value_of(family.number(value), values)

    def of(view: Tensor) -> Any:
        axes = [
            (real(size), real(stride) * (size != 1)) for size, stride in zip(view.shape, view.stride(), strict=True)
        ]
        return real(view.storage_offset()), axes

    return family.call.options, family.sources, [of(view) for view in family.call.tensors().values()]


def _variable_dims(fixed: Family) -> tuple[list[dict[int, int]], list[int]]:
    """For each shape, the variable size that each of its axes has; and those sizes' values."""
    call, rank = fixed.call, len(fixed.call.token_shape())
    dims: list[dict[int, int]] = [{} for _ in fixed.shapes]
    found: dict[Any, tuple[int, int]] = {}  # by what it counts: a size's number and value
    for name, view in call.tensors().items():
        own, kind = call.token_dims(name), OPERANDS[name].kind
        counted: dict[int, Any] = dict(zip(own, range(rank - len(own), rank), strict=True))
        if kind is Kind.SUMS or (kind is Kind.TABLE and call.positions is not None):
            counted[0] = kind
        shape, taken = fixed.shapes[fixed.sources[name]], dims[fixed.sources[name]]
        for dim, what in counted.items():
            size, step = view.shape[dim], view.stride(dim) * view.itemsize
            axes = enumerate(zip(shape.sizes, shape.strides, strict=True))
            alike = [axis for axis, (n, stride) in axes if n == size > 1 and stride == step / shape.dtype.itemsize]
            if alike:
                taken[alike[0]] = found.setdefault(what, (len(found), size))[0]
    return dims, [value for _, value in found.values()]


def _growing(shape: Shape, dims: dict[int, int], values: Sequence[int]) -> Shape:
    """If each stride is a multiple of the variable axes within it, as in dense and packed tensors, it grows."""
    sizes = tuple([Growing(1, (dims[dim],)) if dim in dims else size for dim, size in enumerate(shape.sizes)])
    axes = [(value_of(stride, ()), value_of(size, ())) for size, stride in zip(*shape[1:], strict=True)]
    strides = list(shape.strides)
    within: list[int] = []
    extent, after_variable = 1, False  # of the last variable axis
    for (stride, size), dim in sorted(zip(axes, range(len(axes)), strict=True)):
        if size == 1 or stride == 0:
            after_variable &= stride != extent
            continue
        # A gap right after a variable axis marks the start of a longer buffer, whose strides stay as they are.
        if within and (stride % extent or (after_variable and stride != extent)):
            return shape._replace(sizes=sizes)
        if within:
            strides[dim] = Growing(stride // math.prod([values[i] for i in within]), tuple(sorted(within)))
        if after_variable := dim in dims:
            within, extent = [*within, dims[dim]], stride * size
    return Shape(shape.dtype, sizes, tuple(strides))
