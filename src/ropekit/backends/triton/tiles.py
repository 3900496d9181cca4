"""How much work a block takes: a short rule fitted to `benchmarks/tiles.py`. Nothing is tuned at run time."""

from __future__ import annotations

import math
from typing import NamedTuple

from triton import next_power_of_2

from ...call.layout import Growing, Layout, unit_of
from ...call.operands import FP8
from ..waves import MIN_CORES, hopper_cores, most_tokens

MB = 1e6
CACHE_LINE = 128
MAX_WARPS = 16
PASSES = 5
CORES_FOR_BANDWIDTH, MAX_CLUSTER = 56, 8  # of an H100 or H200


class Matmul(NamedTuple):
    tokens: int
    block_k: int  # how much of the hidden size a step takes
    split_k: int = 1  # how many blocks share a head, where there are clusters


class Tile(NamedTuple):
    warps: int
    bytes_a_thread: int  # Across heads, a block takes one token instead.
    repeat: int = 1  # how many heads a thread draws those bytes from, with the same cos and sin; across heads: at most
    positions_first: bool = False  # whether positions are loaded before the values
    by_head: bool = False  # whether blocks finish a head before the next, and not a token
    keeps_table: bool = False  # whether L2 is asked to keep the positions and their angles for the next layer
    stages: int = 1  # in a kernel with a loop, how many steps' operands are on their way at once
    matmul: Matmul | None = None


Tiles = list[tuple[float, Tile]]  # each with the most tokens that it is meant for


def tiles_for(layout: Layout) -> Tiles:
    """For a layout at any length. One that no length would use is left out, since all are compiled."""
    used: Tiles = []
    for most, tile in _for_projection(layout) if "hidden" in layout.views else _for_rotation(layout):
        if most >= 1 and (not used or most > used[-1][0]):
            used.append((most, tile))
    return [*used[:-1], (math.inf, used[-1][1])]


def _for_rotation(layout: Layout) -> Tiles:
    if layout.options.across_heads:
        return [(math.inf, _across_heads(layout))]
    if layout.is_backward():
        return [(math.inf, Tile(4, 32, stages=3) if layout.options.subtract_mean else Tile(4, 16))]
    views, tokens_a_mb = layout.views, _tokens_a_mb(layout)
    (name, x), cos = next(iter(layout.sides.items())), views.get("cos")
    width = widths_read(layout).get(name, 0)
    looked_up, has_axes = cos is not None and "positions" in views, layout.options.axes is not None
    padded, head_major = width != next_power_of_2(width), _is_head_major(layout)

    # Small calls are bound by latency, so a thread does little. Large ones are bound by memory, once the arithmetic
    # and the table reads are spread over enough values.
    light, heavy = Tile(4, 16, keeps_table=looked_up), Tile(4, 64, 4, positions_first=True)
    if layout.angles_by_head():
        tiles, large = [(3 * tokens_a_mb, light)], Tile(4, 32)
    elif any(view.dtype in FP8 for view in views.values()):
        tiles, large = [(1.5 * tokens_a_mb, light), (10 * tokens_a_mb, Tile(4, 32, 2))], heavy
    elif layout.options.has_norm():
        tiles, large = [(3 * tokens_a_mb, light)], heavy
    elif looked_up and has_axes:
        tiles, large = [(1.5 * tokens_a_mb, light)], heavy
    else:
        in_l2 = Tile(4, 32, 2, positions_first=cos is None, keeps_table="positions" in views)
        small = Tile(4, 16, positions_first=True, keeps_table="positions" in views)
        tiles = [(1.2 * tokens_a_mb, small), ((6 if head_major else 20) * tokens_a_mb, in_l2)]
        if padded:
            large = Tile(4, 64, 2)
        elif width * x.dtype.itemsize < CACHE_LINE:
            large = Tile(8, 16)
        elif has_axes or (cos is not None and cos.shape[1] * unit_of(cos.strides[1]) != layout.pairs):
            large = Tile(4, 32, 2)
        else:
            large = Tile(4, 32, positions_first=looked_up and width > 128)

    if head_major:
        # Memory is walked in its own order, as long as L2 keeps the table from one head to the next.
        most = math.inf if cos is None else 10 * MB / (2 * cos.shape[1] * cos.dtype.itemsize)
        tiles.append((most, large._replace(by_head=True)))
    return [*tiles, (math.inf, large)]


def fewest_dependent_tokens(layout: Layout) -> float:
    """From where on a launch may start before the previous kernel has ended.

    cuBLAS never lets it start early, and after a matmul the permission alone costs a small call 0.3 µs.
    """
    return math.inf if "hidden" in layout.views else 8 * _tokens_a_mb(layout)


def _tokens_a_mb(layout: Layout) -> float:
    values = sum(layout.sides[side].shape[-2] * next_power_of_2(width) for side, width in widths_read(layout).items())
    return MB / max(values * next(iter(layout.sides.values())).dtype.itemsize, 1)


def _for_projection(layout: Layout) -> Tiles:
    """A block fills most of a core's shared memory, so the aim is one wave of blocks, as large as will fit."""
    heads = sum(view.shape[-2] for view in layout.sides.values())
    width = max(_padded_spans(layout, side) for side in layout.sides)
    block_k = min(128 * 128 // next_power_of_2(width), 128)
    split_k = min(next_power_of_2(-(-CORES_FOR_BANDWIDTH // heads)), MAX_CLUSTER)
    cores = (layout.device.type == "cuda" and hopper_cores(layout.device.index)) or MIN_CORES
    most = most_tokens(cores, heads, layout.sides["q"].shape[-1], layout.options.packed)

    def tile(warps: int, stages: int, tokens: int, split_k: int = 1) -> Tile:
        stages += 2 * ("hidden_scale" in layout.views and tokens == 16)  # A step of FP8 has half the bytes.
        return Tile(warps, 16, by_head=True, stages=stages, matmul=Matmul(tokens, block_k, split_k))

    few: Tiles = [(tokens, tile(4, 4, tokens, split_k)) for tokens in (16, 32)]
    many = [(most, tile(8, 4, 64))] if width > 128 else [(most // 2, tile(4, 4, 64)), (most, tile(8, 3, 128))]
    return [(min(tokens, max(most, 1)), own) for tokens, own in (*few, *many)]


def _padded_spans(layout: Layout, side: str) -> int:
    dim, start, rotated = layout.sides[side].shape[-1], layout.start(side), 2 * layout.pairs * (side != "v")
    return sum(next_power_of_2(span) for span in (rotated, start, dim - start - rotated) if span)


def _across_heads(layout: Layout) -> Tile:
    """One tile for every length, since its `repeat` decides the order of the additions."""
    x = max((view for name, view in layout.sides.items() if name != "v"), key=lambda view: view.shape[0])
    pass_bytes = heads_a_pass(x.shape[0], PASSES) * next_power_of_2(x.shape[1]) * x.dtype.itemsize
    warps = max(min(pass_bytes // (32 * 16), 4), min(pass_bytes // (32 * 32), MAX_WARPS), 1)
    return Tile(warps, 16, PASSES, stages=3 if layout.is_backward() else 1)


def heads_a_pass(heads: int, most_passes: int) -> int:
    """For a norm across heads. It decides the order of the additions."""
    return next_power_of_2(max(-(-heads // most_passes), min(heads, 8), 1))


def _is_head_major(layout: Layout) -> bool:
    x = next(iter(layout.sides.values()))
    if layout.reads_cache() or isinstance(x.token_strides[-1], Growing) or x.token_strides[-1] == 0:
        return False
    return isinstance(x.strides[0], Growing) or x.token_strides[-1] < unit_of(x.strides[0])


def moves_rest(layout: Layout, side: str) -> bool:
    """Whether the values of q, k or v that do not rotate are read at all."""
    stays = layout.options.shift or (side in layout.in_place and layout.part(side, "cache") is None)
    return side == "v" or layout.options.has_norm() or "hidden" in layout.views or not stays


def widths_read(layout: Layout) -> dict[str, int]:
    """For each of q, k and v that gets blocks, how many values of a head to allow for. q and k get the same."""
    if layout.options.pairing == "two_tensors":
        return {"q": 2 * layout.pairs}
    dims = {side: view.shape[-1] for side, view in layout.sides.items()}
    # A short span beside a long one, as in MLA's 512 + 64, does not halve a thread's work.
    whole = {side: min(dim, next_power_of_2(_padded_spans(layout, side) * 4 // 5)) for side, dim in dims.items()}
    rotated = max(whole[side] if moves_rest(layout, side) else 2 * layout.pairs for side in dims if side != "v")
    return {side: dim if side == "v" else rotated for side, dim in dims.items() if dim and layout.sides[side].shape[-2]}
