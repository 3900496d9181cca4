"""Moving one token's rotated keys where they lie, rounded as `reference/shift.py` defines."""

from __future__ import annotations

import torch

from ..formats import COLUMN_STEP, FIRST_MIX, FORMATS, SECOND_MIX
from .heads import Heads
from .ir import Value
from .rotation import Rotation
from .rows import LANES, Row, lane_sums, total_of
from .variant import Token


def shift(token: Token) -> None:
    args, f = token.args, token.args.f
    moves = f.stack("i64", 1)
    moves.store(f.integer(0))
    for axis in f.range(0, args.get("positions.shape", 0)):
        moves.store(moves.load("i64") | token.position(axis))
    has_moved = moves.load("i64").test("!=", 0)
    with f.when(has_moved & token.has_slot() if "slots" in args else has_moved):
        heads, rotation, start = Heads(token, "k"), Rotation(token, False), args.variant.starts[1]
        for head in heads.each():
            key = heads.input(head)
            new = args.scratch("new", heads.width) if key.dtype in FORMATS else key
            rotation.of_head(heads, head, key, new, rest_is_there=True)
            if new is not key:
                _dither(new.after(start), key.after(start), 2 * args.variant.pairs)


def _dither(new: Row, key: Row, width: int) -> None:
    def add_squares(total: Value, x: Value) -> Value:
        return (total.bits() + (x.bits() >> 13) * (x.bits() >> 13)).view("float")

    f, kept, tiny = key.f, FORMATS[key.dtype].mantissa, torch.finfo(key.dtype).tiny
    seed = total_of(lane_sums(f, torch.float32, key, width, False, add_squares).bits())
    for start, lanes in f.blocks(width, LANES):
        column = Value(f, "i32", lanes, f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")
        mixed = (column + start.cast("trunc", "i32")) * COLUMN_STEP + seed
        mixed = (mixed ^ mixed >> 16) * FIRST_MIX
        noise = (mixed ^ mixed >> 15) * SECOND_MIX >> 16
        noise -= noise * (noise.like(2**16) - noise) >> (17 + kept)
        x = new.load(start, lanes)
        anchor = x.like(0).replace(x.call("fabs").test("<", tiny), x.like(tiny).call("copysign", x))
        bits = ((x + anchor).bits() + (noise << 7 >> kept)) & -(1 << (23 - kept))
        key.store(start, (bits.view("float") - anchor).replace(x.test("!=", x), x))
