"""A plan: all that can be settled about a call before its pointers and its variable sizes are known."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Broken, warn_slow
from ..call.description import Call, Describe
from ..call.layout import Growing, Launch, Layout, View, layout_of, no_launch
from ..call.operands import OPERANDS, PARTS
from . import choice, overlap
from .generated import Guards, Site, first_places, function, matcher
from .growth import Family, family_of, value_of
from .overlap import Footprint


class Region(NamedTuple):
    """The memory of an operand that could clash with another."""

    label: str
    written: bool
    footprint: Footprint  # whose numbers may be Growing
    twin: int  # the region that it may coincide with, or -1

    def at(self, sizes: Sequence[int]) -> Footprint:
        axes = [(value_of(stride, sizes), value_of(size, sizes)) for stride, size in self.footprint.axes]
        return Footprint(self.footprint.itemsize, tuple(axes))


class Plan:
    """Serves every call that `match` accepts. It holds no tensor of the caller's."""

    def __init__(self, describe: Describe, settings: Any, tensors: Sequence[Any], call: Call) -> None:
        """`call` is what `describe` gave for these tensors, and is valid."""
        places = first_places(tensors)
        given = [tensors[index] for index in places.values()]
        self.tracks_grad = any(tensor.requires_grad for tensor in given)

        # Which of the tensors each new output is like. Only real outputs show the strides that PyTorch gives them.
        missing, dtype = call.missing_outputs(), call.options.out_dtype
        self.new_q, self.new_k = (places[id(getattr(call, side))] if side in missing else None for side in "qk")
        self.allocates = bool(missing)
        self.empty_like = torch.empty_like if dtype is None else functools.partial(torch.empty_like, dtype=dtype)
        new = [self.empty_like(getattr(call, side)) for side in missing]

        def on_stand_ins(stand_ins: list[Tensor]) -> Call:
            by_id = dict(zip(places, stand_ins, strict=False))
            outputs: Any = {PARTS[side]["out"]: out for side, out in zip(missing, stand_ins[len(given) :], strict=True)}
            return describe(*settings, *[by_id.get(id(t)) for t in tensors])._replace(**outputs).with_outputs()

        family = family_of(on_stand_ins, given + new)
        theirs = {name: source for name, source in family.sources.items() if source < len(given)}
        written = sorted({list(places.values())[source] for name, source in theirs.items() if OPERANDS[name].written})
        self.written = _picker(written) if written else None
        watched = [name for name in overlap.watched(family.call) if name in theirs] if written else []
        self._regions = [_region(family, name, watched) for name in watched]
        self._might_overlap_itself = [r for r in self._regions if r.written and not _stays_nested(r.footprint)]

        layout = _layout(family, call.device())
        self.guards: Guards = {}
        self.launches: dict[Site, Launch] = {}
        self.match = matcher(settings, tensors, family.shapes, layout.device, self.guards)
        site = ["stream", "n", *[f"p{index}" for index in range(len(family.shapes))]]
        self._measure = function(site, _numbers(family, layout, dict(zip(watched, self._regions, strict=True))))
        self._is_empty = not any(math.prod(view.shape[-2:]) for view in layout.sides.values())
        self._binder = None
        if any(tensor.is_neg() or tensor.is_conj() for tensor in given):
            warn_slow("a tensor is a lazily negated view")
        else:
            self._binder = choice.prepare(layout)

    def bind(self, site: Site) -> Launch | None:
        """Check what depends on pointers and sizes, and return the launch; None stands for the reference."""
        numbers, spans = self._measure(*site)
        if numbers[0] == 0 or self._is_empty:
            return no_launch
        if spans:
            self._check_overlap(spans, site[1])
        try:
            return self._binder and self._binder(site[0], numbers)
        except Broken as reason:
            choice.fall_back(str(reason))
            self._binder = None
            return None

    def _check_overlap(self, spans: list[tuple[int, ...]], sizes: Sequence[int]) -> None:
        for region in self._might_overlap_itself:
            if overlap.overlaps_itself(region.at(sizes)):
                raise overlap.self_clash(region.label)
        spans.sort()
        for place, (start, index, end, period, run) in enumerate(spans, 1):
            for later_start, later, _, later_period, later_run in spans[place:]:
                if later_start >= end:
                    break
                distance = later_start - start
                # Slices of one packed tensor take turns, each within its own part of every period.
                if period == later_period != 0 and run <= distance % period <= period - later_run:
                    continue
                a, b = self._regions[index], self._regions[later]
                is_in_place = distance == 0 and a.twin == later
                if (a.written or b.written) and not is_in_place and overlap.overlap(a.at(sizes), b.at(sizes), distance):
                    raise overlap.clash(a.label, b.label)


def _picker(indices: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(indices[0], indices[0] + 1))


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
    twins = [index for index, other in enumerate(watched) if overlap.may_coincide(family.call, name, other)]
    return Region(overlap.label(family.call, name), OPERANDS[name].written, footprint, twins[0] if twins else -1)


def _stays_nested(footprint: Footprint) -> bool:
    """Whether, at every size, each stride steps past all that lies within it."""
    within = Growing(footprint.itemsize, ())
    for axis in reversed(footprint.axes):
        stride, size = (number if isinstance(number, Growing) else Growing(number, ()) for number in axis)
        if stride.unit < within.unit or sorted(stride.sizes) != sorted(within.sizes):
            return False
        within = Growing(stride.unit * size.unit, stride.sizes + size.sizes)
    return True


def _numbers(family: Family, layout: Layout, regions: dict[str, Region]) -> str:
    """An expression for a `Binder`'s numbers, and for each region its start, index, end, largest stride, and the
    extent of what that stride repeats."""

    def address(name: str) -> str:
        view = getattr(family.call, name)
        return f"p{family.sources[name]} + {family.number(view.storage_offset() * view.itemsize)}"

    def extent(itemsize: int, axes: Sequence[tuple[int, int]]) -> str:
        return " + ".join([f"({itemsize}", *[f"{stride} * ({size} - 1)" for stride, size in axes]]) + ")"

    spans = []
    for index, (name, region) in enumerate(regions.items()):
        (itemsize, axes), start = region.footprint, address(name)
        period = axes[0][0] if axes else 0
        spans.append(f"({start}, {index}, {start} + {extent(itemsize, axes)}, {period}, {extent(itemsize, axes[1:])})")
    numbers = [" * ".join(map(str, layout.token_shape)), *map(address, layout.views), *map(str, layout.growing)]
    return f"({', '.join(numbers)}), [{', '.join(spans)}]"
