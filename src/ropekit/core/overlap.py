"""Whether strided tensors share bytes. Exact, since slices of one packed tensor interleave without touching."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

SEARCH_STEPS = 200_000  # Slices and permutations need a few. Past this, overlap is assumed.


class Footprint(NamedTuple):
    """The bytes of a tensor, relative to its first element."""

    itemsize: int
    axes: tuple[tuple[int, int], ...]  # (stride in bytes, size) of each axis longer than 1

    @classmethod
    def of(cls, tensor: Tensor) -> Footprint:
        axes = zip(tensor.stride(), tensor.shape, strict=True)
        return cls(tensor.itemsize, tuple([(stride * tensor.itemsize, size) for stride, size in axes if size != 1]))

    def extent(self) -> int:
        return self.itemsize + sum([stride * (size - 1) for stride, size in self.axes])


@functools.lru_cache(maxsize=1024)
def overlaps_itself(footprint: Footprint) -> bool:
    axes = sorted(footprint.axes, reverse=True)
    for first, (stride, size) in enumerate(axes):
        # Two elements coincide if their indices first differ on this axis and the later axes make up for it.
        later = [(step, 1 - count, count - 1) for step, count in axes[first + 1 :] if step]
        if stride == 0 or _reaches([(stride, 1, size - 1), *later], 0, 0):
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
