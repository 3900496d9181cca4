"""Whether strided tensors share bytes. Exact, since slices of one packed tensor interleave without touching."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import private
from ..call.description import Call
from ..call.operands import OPERANDS, PARTS

SEARCH_STEPS = 200_000  # Slices and permutations need a few. Past this, overlap is assumed.


class Footprint(NamedTuple):
    """The bytes of a tensor, relative to its first element."""

    itemsize: int
    axes: tuple[tuple[int, int], ...]  # (stride in bytes, size), with the largest stride first

    @classmethod
    def of(cls, tensor: Tensor) -> Footprint:
        """Axes of size 1 are left out, and axes that continue each other are merged."""
        axes: list[tuple[int, int]] = []
        for stride, size in sorted(zip(map(_traced, tensor.stride()), map(_traced, tensor.shape), strict=True)):
            if axes and stride * tensor.itemsize == axes[0][0] * axes[0][1]:
                axes[0] = axes[0][0], axes[0][1] * size
            elif size != 1:
                axes.insert(0, (stride * tensor.itemsize, size))
        return cls(tensor.itemsize, tuple(axes))


def _traced(number: int | torch.SymInt) -> int:
    return private.size_hint(number.node.shape_env, number.node.expr) if isinstance(number, torch.SymInt) else number


def watched(call: Call) -> list[str]:
    """The operands that could clash, in a call whose outputs are spelled out. A side in place counts once."""
    in_place = [side.name for side in call.sides() if side.out is side.x]
    return [name for name, tensor in call.tensors().items() if name not in in_place and _traced(tensor.numel())]


def label(call: Call, name: str) -> str:
    _, side, part, *_ = OPERANDS[name]
    if side is None or part != "out":
        return name
    return side if getattr(call, name) is getattr(call, side) else f"the output for {side}"


def may_coincide(call: Call, a: str, b: str) -> bool:
    """Whether the two are an input and its own output, laid out alike."""
    x, y = getattr(call, a), getattr(call, b)
    is_pair = any({a, b} == {parts["x"], parts["out"]} for parts in PARTS.values())
    return (
        is_pair
        and x.dtype == y.dtype
        and all(s == t or n == 1 for s, t, n in zip(x.stride(), y.stride(), x.shape, strict=True))
    )


def clash(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} overlap in memory; a tensor that is written may only coincide exactly with its own input"
    )


def self_clash(name: str) -> ValueError:
    return ValueError(f"{name} overlaps itself, as an expanded tensor does, so it cannot be written")


def check_storages(call: Call) -> None:
    """Raise if a written tensor overlaps anything. This needs no addresses, which not every device has."""
    tensors = {name: getattr(call, name) for name in watched(call)}
    written = {name for name in tensors if OPERANDS[name].written}
    check_named(tensors, written, functools.partial(label, call), functools.partial(may_coincide, call))


def check_named(
    tensors: dict[str, Tensor],
    written: Collection[str],
    label_of: Callable[[str], str] = str,
    can_coincide: Callable[[str, str], bool] = lambda a, b: False,
) -> None:
    for name, tensor in tensors.items():
        if name in written and overlaps_itself(Footprint.of(tensor)):
            raise self_clash(label_of(name))
    for (a, x), (b, y) in itertools.combinations(tensors.items(), 2):
        if (a in written or b in written) and x.untyped_storage() is y.untyped_storage():
            distance = _traced(y.storage_offset() * y.itemsize - x.storage_offset() * x.itemsize)
            if (distance or not can_coincide(a, b)) and overlap(Footprint.of(x), Footprint.of(y), distance):
                raise clash(label_of(a), label_of(b))


@functools.lru_cache(maxsize=1024)
def overlaps_itself(footprint: Footprint) -> bool:
    axes = sorted([axis for axis in footprint.axes if axis[1] > 1], reverse=True)
    for first, (stride, size) in enumerate(axes):
        # Two elements coincide if their indices first differ on this axis and the later axes make up for it.
        later = [(step, 1 - count, count - 1) for step, count in axes[first + 1 :] if step]
        is_nested = stride > sum([step * last for step, _, last in later])
        if not is_nested and (stride == 0 or _reaches([(stride, 1, size - 1), *later], 0, 0)):
            return True
    return False


@functools.lru_cache(maxsize=4096)
def overlap(a: Footprint, b: Footprint, distance: int) -> bool:
    """Whether a and b share a byte when b starts `distance` bytes after a."""
    ranges: dict[int, list[int]] = {}
    for stride, size in a.axes:
        ranges.setdefault(stride, [0, 0])[1] += size - 1
    for stride, size in b.axes:
        ranges.setdefault(stride, [0, 0])[0] -= size - 1
    terms = sorted(((stride, low, high) for stride, (low, high) in ranges.items() if stride), reverse=True)
    return _reaches(terms, distance - a.itemsize + 1, distance + b.itemsize - 1)


def _reaches(terms: list[tuple[int, int, int]], low: int, high: int) -> bool:
    """Whether a sum of stride * n, each term's n within its bounds, can lie in [low, high]."""

    def search(index: int, low: int, high: int) -> Iterator[bool]:
        if index == len(terms):
            yield low <= 0 <= high
            return
        yield False
        stride, first, last = terms[index]
        least = sum([step * bound for step, bound, _ in terms[index + 1 :]])
        most = sum([step * bound for step, _, bound in terms[index + 1 :]])
        for n in range(max(first, -((most - low) // stride)), min(last, (high - least) // stride) + 1):
            yield from search(index + 1, low - n * stride, high - n * stride)

    return any(found or step > SEARCH_STEPS for step, found in enumerate(search(0, low, high)))
