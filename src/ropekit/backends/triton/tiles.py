"""How much work a block takes: a short rule fitted to `benchmarks/tiles.py`. Nothing is tuned at run time."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.layout import Layout


class Tile(NamedTuple):
    warps: int
    bytes_a_thread: int
    min_group: int = 1  # above 1, a block's rows step through that many tokens before they step through heads
    guess: int = 0
    policy: int = 0
    pdl: bool = True


def tiles_for(layout: Layout) -> list[tuple[float, Tile]]:
    """The tiles for a layout at any length, each with the most bytes of input that it is meant for."""
    if "q_grad" in layout.views:
        return [(math.inf, Tile(4, 32))]
    return [(1 << 20, Tile(2, 32)), (math.inf, Tile(8, 32))]
