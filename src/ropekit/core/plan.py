"""A plan: all that can be settled about a call before its pointers and its number of tokens are known."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .call import WRITTEN, Call
from .layout import Binder, Launch, layout_of, token_dims
from .match import first_places, matcher
from .overlap import Footprint, overlap, overlaps_itself

# Takes its settings, then the caller's tensors (or None), and arranges views of them into a Call. It also runs on
# meta tensors, so it must not read, compute or allocate. Where outputs are to be allocated, q and k are the
# caller's own tensors and not views.
Describe = Callable[..., Call]

MANY_TOKENS = 1 << 40
_LABELS = {"q_out": "the output for q", "k_out": "the output for k", "v_out": "the output for v"}


class Operand(NamedTuple):
    """Where one of a Call's tensors lies within the caller's."""

    name: str
    source: int  # index into the caller's distinct tensors, followed by the new outputs
    offset: int  # in bytes
    footprint: Footprint  # without the token axis, if the plan is for any number of tokens
    extent: int
    token_stride: int  # in bytes; 0 if footprint is all of it

    def with_tokens(self, tokens: int) -> Footprint:
        return Footprint(self.footprint.itemsize, (*self.footprint.axes, (self.token_stride, tokens)))


class Plan:
    """Serves every call that `match` accepts. It holds no tensor of the caller's."""

    def __init__(self, describe: Describe, settings: Any, tensors: Sequence[Any], device: torch.device) -> None:
        places = list(first_places(tensors).values())
        given = [tensors[index] for index in places]
        self.tracks_grad = any(tensor.requires_grad for tensor in given)
        self.negated = any(tensor.is_neg() for tensor in given)

        # Each stand-in has its own storage, which tells whose view an operand is.
        stand_ins = {id(t): torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in given}
        sources = list(stand_ins.values())
        described = describe(settings, *[stand_ins.get(id(tensor)) for tensor in tensors])
        call = described.with_outputs()
        missing = described.missing_outputs()
        dtype = call.options.out_dtype
        self.empty_like = torch.empty_like if dtype is None else functools.partial(torch.empty_like, dtype=dtype)
        like = {name: places[list(map(id, sources)).index(id(getattr(call, name)))] for name in missing}
        self.new_q, self.new_k = like.get("q"), like.get("k")  # which of the tensors each new output is shaped like
        self.allocates = bool(missing)
        sources += [getattr(call, f"{name}_out") for name in missing]
        owners = {source.untyped_storage()._cdata: index for index, source in enumerate(sources)}
        owner = {name: owners[view.untyped_storage()._cdata] for name, view in call.tensors().items()}

        self.layout = layout_of(call, device)
        self.tokens = math.prod(self.layout.token_shape)
        varying = _varying_dims(call, sources, owner)
        stacked = "positions" in varying and _has_stacked_axes(call, sources, owner)
        self.layout = self.layout._replace(stacked_axes=stacked)
        self.operands = [_operand(call, name, index, name in varying, stacked) for name, index in owner.items()]
        theirs = {name: places[index] for name, index in owner.items() if index < len(given)}
        free = {theirs[name]: dim for name, dim in varying.items() if name in theirs}
        self.match = matcher(tensors, free, theirs["positions"] if stacked else None, self.tokens, device)
        written = sorted({theirs[name] for name in WRITTEN if name in theirs})
        self.written = _picker(written) if written else None
        self.watched = [
            (index, operand)
            for index, operand in enumerate(self.operands)
            if operand.source < len(given)
            and getattr(call, operand.name).numel()
            and not (call.options.inplace and f"{operand.name}_out" in owner)
        ]
        for _, operand in self.watched:
            if operand.name in WRITTEN and overlaps_itself(operand.footprint):
                view = getattr(call, operand.name)
                raise ValueError(
                    f"{self._label(operand)} overlaps itself (shape {list(view.shape)}, strides {view.stride()}), "
                    "so it cannot be written"
                )

    @functools.cached_property
    def binder(self) -> Binder | None:
        if self.negated:
            backends.warn_slow("a tensor is a lazily negated view")
            return None
        return backends.prepare(self.layout)

    def bind(self, pointers: Sequence[int], stream: int, tokens: int) -> Launch | None:
        """Check what depends on pointers, and return the launch; None stands for the reference."""
        binder = self.binder
        if tokens == 0:
            return bool
        addresses = [pointers[operand.source] + operand.offset for operand in self.operands]
        if self.written is not None:
            self._check_overlap(addresses, tokens)
        return binder and binder(addresses, stream, tokens)

    def _check_overlap(self, addresses: list[int], tokens: int) -> None:
        open_spans: list[tuple[int, int, Operand]] = []
        for start, operand in sorted([(addresses[index], operand) for index, operand in self.watched]):
            for earlier_start, earlier_end, earlier in open_spans:
                if start < earlier_end and self._clash(earlier, operand, start - earlier_start, tokens):
                    raise ValueError(
                        f"{self._label(earlier)} and {self._label(operand)} overlap in memory; "
                        "a tensor that is written may only coincide exactly with its own input"
                    )
            open_spans.append((start, start + operand.extent + (tokens - 1) * operand.token_stride, operand))

    def _clash(self, a: Operand, b: Operand, distance: int, tokens: int) -> bool:
        if a.name not in WRITTEN and b.name not in WRITTEN:
            return False
        if distance == 0 and b.name == f"{a.name}_out" and self.layout.views[a.name] == self.layout.views[b.name]:
            return False
        # Slices of one packed tensor stay apart at any length, and that answer is remembered across lengths.
        if a.token_stride == b.token_stride and not _overlap_at_any_length(a, b, distance):
            return False
        return overlap(a.with_tokens(tokens), b.with_tokens(tokens), distance)

    def _label(self, operand: Operand) -> str:
        in_place = self.layout.options.inplace and operand.name in ("q_out", "k_out")
        return operand.name[0] if in_place else _LABELS.get(operand.name, operand.name)


@functools.lru_cache(maxsize=1024)
def _overlap_at_any_length(a: Operand, b: Operand, distance: int) -> bool:
    return overlap(a.with_tokens(MANY_TOKENS), b.with_tokens(MANY_TOKENS), distance)


def _picker(indices: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(indices[0], indices[0] + 1))


def _long_token_dims(call: Call, name: str) -> list[int]:
    return [dim for dim in token_dims(call, name) if getattr(call, name).shape[dim] != 1]


def _has_stacked_axes(call: Call, sources: list[Tensor], owner: dict[str, int]) -> bool:
    """Whether positions are a whole, dense [n_axes, tokens], as M-RoPE models make them anew for each step."""
    view, source = call.positions, sources[owner["positions"]]
    whole = view.numel() == source.numel() and list(owner.values()).count(owner["positions"]) == 1
    same_order = [size for size in view.shape if size != 1] == [size for size in source.shape if size != 1]
    dense = view.is_contiguous() and source.is_contiguous()
    return call.options.axes is not None and len(view) > 1 and whole and same_order and dense


def _operand(call: Call, name: str, source: int, varies: bool, stacked: bool) -> Operand:
    view, token_stride = getattr(call, name), 0
    if stacked and name == "positions":
        view = view.view(-1, len(view))  # the same bytes, as a run that grows by one value an axis with each token
        return Operand(name, source, 0, Footprint.of(view[0]), view[0].nbytes, view[0].nbytes)
    if varies:
        (dim,) = _long_token_dims(call, name)
        view, token_stride = view.select(dim, 0), view.stride(dim) * view.itemsize
    footprint = Footprint.of(view)
    return Operand(name, source, view.storage_offset() * view.itemsize, footprint, footprint.extent(), token_stride)


def _varying_dims(call: Call, sources: list[Tensor], owner: dict[str, int]) -> dict[str, int]:
    """For each operand that grows with the number of tokens, the axis of its source that does.

    Empty unless changing just those sizes is sure to give a valid call with the same strides.
    """
    if len(_long_token_dims(call, "q")) != 1 or any(source.numel() == 0 for source in sources):
        return {}
    varying: dict[str, int] = {}
    of_source: dict[int, int | None] = {}
    for name, index in owner.items():
        view, source, found = getattr(call, name), sources[index], None
        for dim in _long_token_dims(call, name):
            size, stride = view.shape[dim], view.stride(dim) * view.itemsize
            axes = [(n, step * source.itemsize) for n, step in zip(source.shape, source.stride(), strict=True)]
            steps = [step for n, step in axes if n != 1]
            repeats = stride == 0 if name == "positions" else 0 in steps  # Axes may share one row of positions.
            if (size, stride) not in axes or repeats or len(set(steps)) < len(steps):
                return {}
            if name in WRITTEN and Footprint.of(view.select(dim, 0)).extent() > stride:
                return {}  # More tokens would run into the next head, or change a new output's strides.
            found = varying[name] = axes.index((size, stride))
        if of_source.setdefault(index, found) != found:
            return {}
    return varying
