"""A plan: all that can be settled about a call before its pointers and its variable sizes are known."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Broken, warn_slow
from ..call.description import Call, Describe
from ..call.layout import Growing, Launch, Layout, View, layout_of, no_launch
from ..call.operands import OPERANDS, PARTS, Kind
from ..call.values import is_half_wide
from . import choice, overlap
from .generated import Site, first_places, function, runner
from .growth import Family, family_of, value_of
from .overlap import Footprint

_ELEMENTS: Any = {torch.int32: ctypes.c_int32, torch.int64: ctypes.c_int64, torch.float32: ctypes.c_float}
_ARRAYS = {dtype: element * 2**40 for dtype, element in _ELEMENTS.items()}


class Region(NamedTuple):
    """The memory of an operand that could clash with another."""

    label: str
    written: bool
    footprint: Footprint  # whose numbers may be Growing
    twin: str | None  # the operand that it may coincide with

    def at(self, sizes: Sequence[int]) -> Footprint:
        axes = [(value_of(stride, sizes), value_of(size, sizes)) for stride, size in self.footprint.axes]
        return Footprint(self.footprint.itemsize, tuple(axes))


class Plan:
    """Serves every call that `run` accepts. It holds no tensor of the caller's."""

    def __init__(
        self, describe: Describe, settings: Any, tensors: Sequence[Any], call: Call, finish: Callable[..., None]
    ) -> None:
        """`call` is what `describe` gave for these tensors, and is valid. `finish` ends what is not a plain launch."""
        places, missing = first_places(tensors), call.missing_outputs()
        given = [tensors[index] for index in places.values()]
        # Only real outputs show the strides that PyTorch gives them.
        new = [torch.empty_like(getattr(call, side), dtype=call.options.out_dtype) for side in missing]

        def on_stand_ins(stand_ins: list[Tensor]) -> Call:
            by_id = dict(zip(places, stand_ins, strict=False))
            outputs: Any = {PARTS[side]["out"]: out for side, out in zip(missing, stand_ins[len(given) :], strict=True)}
            return describe(*settings, *[by_id.get(id(t)) for t in tensors])._replace(**outputs).with_outputs()

        family = family_of(on_stand_ins, given + new)
        theirs = {name: [*places.values()][source] for name, source in family.sources.items() if source < len(given)}
        written = sorted({place for name, place in theirs.items() if OPERANDS[name].written})
        watched = [name for name in overlap.watched(family.call) if name in theirs] if written else []

        layout = _layout(family, call.device())
        self.describe, self.doubts_tables, self.screen = describe, is_half_wide(call), _screen(call, theirs)
        self.launches: dict[Site, Launch] = {}
        scope = {"plan": self, "launches": self.launches, "screen": self.screen, "describe": describe, "finish": finish}
        self.run = runner(settings, tensors, family.shapes, call, written, **scope)
        self._measure = _measurer(family, layout, {name: _region(family, name, watched) for name in watched})
        self._is_empty = not any(math.prod(view.shape[-2:]) for view in layout.sides.values())
        self._binder = None
        if any(tensor.is_neg() or tensor.is_conj() for tensor in given):
            warn_slow("a tensor is a lazily negated view")
        else:
            self._binder = choice.prepare(layout)

    def bind(self, site: Site) -> Launch | None:
        """Check what depends on pointers and sizes, and return the launch; None stands for the reference."""
        numbers = self._measure(*site)
        if numbers is None or self._is_empty:
            return no_launch
        try:
            return self._binder and self._binder(site[0], numbers)
        except Broken as reason:
            choice.fall_back(str(reason))
            self._binder = None
            return None


def _screen(call: Call, places: dict[str, int]) -> Callable[[tuple[Any, ...]], bool] | None:
    """On a CPU, a quick look at the caller's tensors: whether a slot may repeat, or a scale be unusable."""
    scales = {place for name, place in places.items() if OPERANDS[name].kind is Kind.SCALE}
    slots = places.get("slots")
    if call.device().type != "cpu" or (slots is None and not scales):
        return None

    def listed(tensor: Tensor) -> list[Any]:
        if tensor.dtype in _ARRAYS and tensor.is_contiguous():  # `tolist` goes through the dispatcher.
            return _ARRAYS[tensor.dtype].from_address(tensor.data_ptr())[: tensor.numel()]
        return tensor.flatten().tolist()

    def is_suspect(tensors: tuple[Any, ...]) -> bool:
        for place in scales:
            for scale in listed(tensors[place]):
                if not 1e-37 < scale < 1e38:
                    return True
        values = [] if slots is None else listed(tensors[slots])
        repeats = len(values) - len(set(values))
        return repeats > 0 and repeats != values.count(-1) - 1

    return is_suspect


def _layout(family: Family, device: torch.device) -> Layout:
    layout = layout_of(family.call, device)
    growing: dict[Growing, None] = {}

    def grown(values: Sequence[Any]) -> tuple[Any, ...]:
        numbers = tuple(map(family.number, values))
        growing.update({number: None for number in numbers if isinstance(number, Growing)})
        return numbers

    views, sides = (
        {name: View(view.dtype, *map(grown, view[1:])) for name, view in some.items()}
        for some in (layout.views, layout.sides)
    )
    token_shape = grown(layout.token_shape)
    return layout._replace(token_shape=token_shape, views=views, sides=sides, growing=tuple(growing))


def _region(family: Family, name: str, watched: list[str]) -> Region:
    itemsize, axes = Footprint.of(getattr(family.call, name))
    footprint = Footprint(itemsize, tuple([(family.number(stride), family.number(size)) for stride, size in axes]))
    twin = next((other for other in watched if overlap.may_coincide(family.call, name, other)), None)
    return Region(overlap.label(family.call, name), OPERANDS[name].written, footprint, twin)


def _stays_nested(footprint: Footprint) -> bool:
    """Whether, at every size, each stride steps past all that lies within it."""
    within = Growing(footprint.itemsize, ())
    for axis in reversed(footprint.axes):
        stride, size = (number if isinstance(number, Growing) else Growing(number, ()) for number in axis)
        if stride.unit < within.unit or sorted(stride.sizes) != sorted(within.sizes):
            return False
        within = Growing(stride.unit * size.unit, stride.sizes + size.sizes)
    return True


def _measurer(family: Family, layout: Layout, regions: dict[str, Region]) -> Callable[..., tuple[int, ...] | None]:
    """A function of a `Site` that checks for overlap, and gives a `Binder`'s numbers, or None without tokens."""

    def extent(itemsize: int, axes: Sequence[tuple[int, int]]) -> str:
        return " + ".join([f"({itemsize}", *[f"{stride} * ({size} - 1)" for stride, size in axes]]) + ")"

    sizes = [f"n{index}" for index in range(len(family.primes))]
    lines = [f"if not (tokens := {' * '.join(map(str, layout.token_shape))}): return None"]
    for name in layout.views:
        offset = family.number((view := getattr(family.call, name)).storage_offset() * view.itemsize)
        lines.append(f"{name} = p{family.sources[name]}" + f" + {offset}" * bool(offset))
    for name, region in regions.items():
        lines.append(f"{name}_end = {name} + {extent(*region.footprint)}")
        if region.written and not _stays_nested(region.footprint):
            lines.append(f"check_itself(regions[{name!r}], [{', '.join(sizes)}])")
    for (a, first), (b, second) in itertools.combinations(regions.items(), 2):
        (size_a, axes_a), (size_b, axes_b) = first.footprint, second.footprint
        apart = [f"{a}_end <= {b}", f"{b}_end <= {a}", *[f"{a} == {b}"] * (first.twin == b)]
        if axes_a and axes_b and (period := axes_a[0][0]) == axes_b[0][0] != 0:
            # Slices of one packed tensor alternate, each within its own part of every period.
            runs = extent(size_a, axes_a[1:]), extent(size_b, axes_b[1:])
            apart.append(f"{runs[0]} <= ({b} - {a}) % ({period}) <= {period} - {runs[1]}")
        if first.written or second.written:
            exact = f"check_pair(regions[{a!r}], regions[{b!r}], {b} - {a}, [{', '.join(sizes)}])"
            lines.append(" or ".join([*apart, exact]))
    lines.append(f"return {', '.join(['tokens', *layout.views, *map(str, layout.growing)])}")
    site = ["stream", *sizes, *[f"p{index}" for index in range(len(family.shapes))]]
    return function(site, lines, regions=regions, check_itself=_check_itself, check_pair=_check_pair)


def _check_itself(region: Region, sizes: Sequence[int]) -> None:
    if overlap.overlaps_itself(region.at(sizes)):
        raise overlap.self_clash(region.label)


def _check_pair(a: Region, b: Region, distance: int, sizes: Sequence[int]) -> None:
    if distance < 0:
        a, b, distance = b, a, -distance
    if overlap.overlap(a.at(sizes), b.at(sizes), distance):
        raise overlap.clash(a.label, b.label)
