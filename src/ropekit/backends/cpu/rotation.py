"""One token's rotation, applied a head at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from . import angles, formats, jit
from .heads import Heads
from .ir import Value
from .rows import LANES, MAX_UNROLLED, Pairs, Row, Source, copy
from .variant import Token


class Rotation:
    def __init__(self, token: Token, transpose: bool) -> None:
        args, variant = token.args, token.args.variant
        self._token, self._args, self._transpose = token, args, transpose
        ends = variant.pairing, variant.out_pairing
        self._source_pairing, self._result_pairing = ends[::-1] if transpose else ends
        # Where bfloat16 need not be split into even and odd elements, doing so still saves every shuffle.
        self._splits = args.dtype == torch.bfloat16 and "interleaved" not in ends
        # Products of two short values often lie halfway between two results.
        short_tables = "cos" in args and args.operands["cos"].dtype.itemsize == 2
        self._ties_are_rare = not variant.stepwise and ("eps" in args or not short_tables)
        self._shared: list[Row] = []  # by all heads
        for start, lanes, split in () if variant.angles_by_head else self._blocks():
            values = self._coefficients(args.f.integer(0), start, lanes, split)
            self._shared = self._shared or [Row.scratch(args.f, args.arithmetic, variant.pairs) for _ in values]
            for row, value in zip(self._shared, values, strict=True):
                row.store(start, value)

    def of_head(self, heads: Heads, head: Value, x: Source, result: Row, rest_is_there: bool = False) -> None:
        pairs = self._args.variant.pairs
        start = self._args.variant.starts[heads.side == "k"]
        end = start + 2 * pairs
        if not rest_is_there:
            copy(x, result, start)
            copy(x.after(end), result.after(end), heads.width - end)
        span = x.after(start)
        if self._source_pairing != self._result_pairing:  # In place, results would land on values not yet read.
            span = self._args.scratch("span", 2 * pairs)
            copy(x.after(start), span, 2 * pairs)
        source = Pairs.of(span, self._source_pairing, pairs)
        self.of_pairs(head, source, Pairs.of(result.after(start), self._result_pairing, pairs))

    def of_pairs(self, head: Value, source: Pairs, result: Pairs) -> None:
        args = self._args

        def step(x: Value) -> Value:
            return formats.rounded(x, args.dtype) if args.variant.stepwise else x

        for start, lanes, split in self._blocks(unroll=self._splits and 2 * args.variant.pairs <= MAX_UNROLLED):
            x1, x2 = (x.to(args.kind) for x in source.load(start, lanes, split))
            values = [row.load(start, lanes) for row in self._shared] or self._coefficients(head, start, lanes, split)
            (cos1, sin1), (cos2, sin2) = values[:2], values[-2:]
            y1, y2 = step(x1 * cos1) - step(x2 * sin1), step(x2 * cos2) + step(x1 * sin2)
            if result.first.dtype != args.dtype:
                y1, y2 = step(y1), step(y2)
            result.store(start, y1, y2, split, self._ties_are_rare)

    def _coefficients(self, head: Value, start: Value, lanes: int, split: bool) -> list[Value]:
        values = angles.coefficients(self._token, head, start, lanes, self._transpose)
        return [formats.evens_then_odds(value) for value in values] if split else values

    def _blocks(self, unroll: bool = False) -> Iterator[tuple[Value, int, bool]]:
        whole = 2 * LANES if self._splits and jit.has_wide_vectors() else LANES  # one register of bfloat16
        for start, lanes in self._args.f.blocks(self._args.variant.pairs, whole, unroll):
            yield start, lanes, self._splits and lanes % 2 == 0
