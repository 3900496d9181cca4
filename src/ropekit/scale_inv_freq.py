"""Applying a scaling that goes by a pair's place on a ladder to frequencies that were given as numbers.

A ladder is what a base gives: frequencies that fall by a constant ratio. Axial RoPE has one for each axis.
"""

import math
from collections.abc import Sequence

from .scaling import Scaling

TOLERANCE = 1e-5  # allows for frequencies that were computed in float32


class NotGeometric(ValueError):
    pass


def scale_each(scaling: Scaling, inv_freq: Sequence[float], axes: Sequence[int] | None, base: float) -> list[float]:
    """`base` is used where it fits a ladder, and for a ladder of one rung."""
    ladders = [list(range(len(inv_freq)))]
    if axes is not None and _base_of(inv_freq, base) is None:
        ladders = [[pair for pair, own in enumerate(axes) if own == axis] for axis in sorted(set(axes))]
    scaled = list(inv_freq)
    for pairs in ladders:
        ladder = [inv_freq[pair] for pair in pairs]
        own_base = _base_of(ladder, base)
        # Axes that start on different rungs may be sharing one ladder, in another order.
        if own_base is None or not math.isclose(ladder[0], inv_freq[0], rel_tol=TOLERANCE):
            raise NotGeometric(
                f"{type(scaling).__name__} scaling needs inv_freq to be one ladder of frequencies that fall by a "
                "constant ratio, or one for each axis with the same start. Scale each part yourself, as "
                "Rope(dim, base, scaling=...).inv_freq does, and pass the result without scaling"
            )
        for pair, value in zip(pairs, scaling._scale_ladder(ladder, own_base), strict=True):
            scaled[pair] = value
    return scaled


def _base_of(ladder: Sequence[float], given: float) -> float | None:
    if min(ladder) <= 0 <= max(ladder):  # All may be negative, where a model rotates the other way.
        return None
    count = len(ladder)
    for base in (given, (ladder[0] / ladder[-1]) ** (count / max(count - 1, 1))):
        rungs = (ladder[0] * base ** (-pair / count) for pair in range(count))
        if base >= 1 and all(math.isclose(*both, rel_tol=TOLERANCE) for both in zip(ladder, rungs, strict=True)):
            return base
    return None
