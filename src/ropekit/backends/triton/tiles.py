"""How much work a block takes: a short rule fitted to `benchmarks/tiles.py`. Nothing is tuned at run time."""

from __future__ import annotations

import math
from typing import NamedTuple

from triton import next_power_of_2

from ...core.call import FP8
from ...core.layout import Layout

MB = 1e6
CACHE_LINE = 128


class Tile(NamedTuple):
    warps: int
    bytes_a_thread: int
    repeat: int = 1  # how many heads a thread draws those bytes from, with the same cos and sin
    positions_first: bool = False  # whether positions are loaded before the values
    by_head: bool = False  # whether blocks finish a head before the next, and not a token


def tiles_for(layout: Layout) -> list[tuple[float, Tile]]:
    """The tiles for a layout at any length, each with the most tokens that it is meant for."""
    views = layout.views
    if "q_grad" in views:
        return [(math.inf, Tile(4, 16))]
    q, cos, widths = views["q"], views.get("cos"), widths_read(layout)
    token_bytes = sum(views[name].shape[0] * next_power_of_2(widths[name]) for name in widths) * q.dtype.itemsize
    tokens_a_mb = MB / max(token_bytes, 1)
    looked_up, has_axes = cos is not None and "positions" in views, layout.options.axes is not None
    padded, head_major = widths["q"] != next_power_of_2(widths["q"]), 0 < q.token_strides[-1] < q.strides[0]

    # Small calls are bound by latency, so a thread does little. Large ones are bound by memory, once the arithmetic
    # and the table reads are spread over enough values.
    light, heavy = Tile(4, 16), Tile(4, 64, 4, positions_first=True)
    if layout.options.eps is not None or any(view.dtype in FP8 for view in views.values()):
        tiles, large = [(3 * tokens_a_mb, light)], heavy
    elif looked_up and has_axes:
        tiles, large = [(1.5 * tokens_a_mb, light)], heavy
    else:
        tiles = [(6 * tokens_a_mb, Tile(4, 32, 2))]
        if looked_up:
            in_l2 = Tile(4, 32, 2 if padded or head_major else 1, positions_first=True)
            tiles = [(1.5 * tokens_a_mb, light), (6 * tokens_a_mb, in_l2)]
        if padded:
            large = Tile(4, 64, 2)
        elif widths["q"] * q.dtype.itemsize < CACHE_LINE:
            large = Tile(8, 16)
        elif has_axes or (cos is not None and cos.shape[1] != layout.pairs):
            large = Tile(4, 32, 2)
        else:
            large = Tile(4, 32, positions_first=looked_up and widths["q"] > 128)

    if head_major:
        # Memory is walked in its own order, as long as L2 keeps the table from one head to the next.
        most = math.inf if cos is None else 10 * MB / (2 * cos.shape[1] * cos.dtype.itemsize)
        tiles.append((most, large._replace(by_head=True)))
    return tiles if tiles[-1][0] == math.inf else [*tiles, (math.inf, large)]


def moves_rest(layout: Layout, name: str) -> bool:
    """Whether the values of q, k or v that do not rotate are read at all."""
    options = layout.options
    return name == "v" or not options.inplace or options.eps is not None or f"{name}_cache" in layout.views


def widths_read(layout: Layout) -> dict[str, int]:
    """For each of q, k and v that gets blocks, how many values of a head to allow for. q and k get the same."""
    if layout.options.pairing == "across":
        return {"q": 2 * layout.pairs}
    dims = {name: layout.views[name].shape[1] for name in "qkv" if name in layout.views}
    rotated = max(dims[name] if moves_rest(layout, name) else 2 * layout.pairs for name in dims if name != "v")
    return {name: dim if name == "v" else rotated for name, dim in dims.items() if dim}
