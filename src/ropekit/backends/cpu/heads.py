"""What a kernel does to the heads of one token: normalise, rotate and store them, or take the norm's gradient."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from . import angles, formats
from .ir import Value
from .rows import LANES, Normed, Pairs, Row, Sum, copy
from .variant import Arguments, Token

NORMED_TOGETHER = 8  # One head alone would wait for its own sum, root and division.
MAX_UNROLLED = 64  # pairs. bfloat16 is bound by its instructions, so even a loop's own count.
CACHE_LINE = 64
PREFETCH_DISTANCE = 4096
MAX_PREFETCHED = 1024  # bytes of a head; the processor sees longer runs coming by itself


class TokenHeads:
    def __init__(self, args: Arguments, index: Value) -> None:
        self.args, self.f, self.variant = args, args.f, args.variant
        self.token = Token(args, index)
        ends = self.variant.pairing, self.variant.out_pairing
        self.source_pairing, self.result_pairing = ends[::-1] if self.variant.transpose else ends
        # Where bfloat16 need not be split into even and odd elements, doing so still saves every shuffle.
        self.split = args.dtype == torch.bfloat16 and "interleaved" not in ends
        self.places = {name: self._place(name) for name in "kv" if f"{name}_cache" in args}
        self.coefficients: list[Row] = []
        for start, lanes, split in self._pair_blocks():
            values = angles.coefficients(args, self.token, start, lanes)
            self.coefficients = self.coefficients or [self._scratch(self.variant.pairs) for _ in values]
            for row, value in zip(self.coefficients, values, strict=True):
                row.store(start, formats.evens_then_odds(value) if split else value)

    def forward(self) -> None:
        args, row = self.args, self.token.row
        if self.variant.pairing == "two_tensors":
            for head, q in self._each_head("q"):
                self._prefetch("k", head)
                self._rotate_pairs(Pairs(q, row("k", head)), Pairs(row("q_out", head), row("k_out", head)))
        else:
            for name in filter(args.__contains__, "qk"):
                self._forward(name)
        if "v_out" in args:
            for head, v in self._each_head("v"):
                self._write(v, row("v_out", head), "v_out_scale", head, args.operands["v"].width)
        if "v_cache" in args:
            with self.f.when(self._is_stored()):
                for head, v in self._each_head("v"):
                    self._store("v", head, v)

    def backward(self, chunk: Value) -> None:
        for name in filter(self.args.__contains__, "qk"):
            for head, normed in self._each_normed(name):
                self._norm_backward(name, head, normed, chunk)

    def _forward(self, name: str) -> None:
        args, operand = self.args, self.args.operands[name]
        kept, cached = f"{name}_out" in args, f"{name}_cache" in args
        if not kept and not cached:
            return
        for head, x in self._each_normed(name) if "eps" in args else self._each_head(name):
            quantised = f"{name}_out_scale" in args
            if kept and not quantised:
                result = self.token.row(f"{name}_out", head)
            else:
                result = Row.scratch(self.f, args.result_dtype, operand.width)
            self._rotate(name, x, result, rest_is_there=name in self.variant.in_place and "eps" not in args)
            if quantised:
                self._write(result, self.token.row(f"{name}_out", head), f"{name}_out_scale", head, operand.width)
            if cached:
                with self.f.when(self._is_stored()):
                    self._store(name, head, result)

    def _each_head(self, name: str, *span: Value) -> Iterator[tuple[Value, Row]]:
        start, stop = span or (0, self.args.get(f"{name}.shape", 0))
        for head in self.f.range(start, stop):
            for walked in (
                (name, f"{name}_grad") if name in self.variant.in_place else (name, f"{name}_grad", f"{name}_out")
            ):
                if walked in self.args:
                    self._prefetch(walked, head)
            yield head, self.token.row(name, head)

    def _each_normed(self, name: str) -> Iterator[tuple[Value, Normed]]:
        args, f, heads = self.args, self.f, self.args.get(f"{name}.shape", 0)
        sums, scales = self._scratch(NORMED_TOGETHER), self._scratch(NORMED_TOGETHER)
        sums.store(0, f.constant(1, args.kind, NORMED_TOGETHER))
        for first in f.range(0, heads, NORMED_TOGETHER):
            stop = (first + NORMED_TOGETHER).at_most(heads)
            for head in f.range(first, stop):
                sums.store(head - first, self._sum_of_squares(self.token.row(name, head), args.operands[name].width))
            means = sums.load(0, NORMED_TOGETHER) / args.operands[name].width
            scales.store(0, means.like(1) / (means + args.number("eps", args.kind)).call("sqrt"))
            for head, x in self._each_head(name, first, stop):
                weight = self.token.row(f"{name}_weight", head) if f"{name}_weight" in args else None
                yield head, Normed(x, scales.load(head - first), weight, args.number("weight_offset", args.kind))

    def _prefetch(self, name: str, head: Value) -> None:
        """Ask for a head whose turn comes soon, since the processor's own prefetcher stops at every page's end."""
        args, operand = self.args, self.args.operands[name]
        size = operand.width * operand.dtype.itemsize
        if not operand.dense or not 0 < size <= MAX_PREFETCHED:
            return
        heads, lead = args.get(f"{name}.shape", 0), PREFETCH_DISTANCE // size
        later = head + heads.at_most(lead)
        wraps = later.test(">=", heads)
        row = self.token.row(name, later.replace(wraps, later - heads))
        first = row.address(self.f.integer(0).replace(wraps, args.get(f"{name}.token_strides", -1)))
        for offset in range(0, size, CACHE_LINE):
            first.at(offset, "i8").prefetch()

    def _scratch(self, width: int) -> Row:
        return Row.scratch(self.f, self.args.arithmetic, width)

    def _pair_blocks(self, unroll: bool = False) -> Iterator[tuple[Value, int, bool]]:
        for start, lanes in self.f.blocks(self.variant.pairs, 2 * LANES if self.split else LANES, unroll):
            yield start, lanes, self.split and lanes % 2 == 0

    def _rotate(self, name: str, x: Row | Normed, result: Row, rest_is_there: bool = False) -> None:
        pairs, width = self.variant.pairs, self.args.operands[name].width
        start = self.variant.starts[name == "k"]
        end = start + 2 * pairs
        if not rest_is_there:
            copy(x, result, start)
            copy(x.after(end), result.after(end), width - end)
        span = x.after(start)
        if self.source_pairing != self.result_pairing:  # In place, results would land on values not yet read.
            span = self._scratch(2 * pairs)
            copy(x.after(start), span, 2 * pairs)
        self._rotate_pairs(
            Pairs.of(span, self.source_pairing, pairs), Pairs.of(result.after(start), self.result_pairing, pairs)
        )

    def _rotate_pairs(self, source: Pairs, result: Pairs) -> None:
        dtype = self.args.dtype

        def step(x: Value) -> Value:
            return formats.rounded(x, dtype) if self.variant.stepwise else x

        for start, lanes, split in self._pair_blocks(unroll=self.split and self.variant.pairs <= MAX_UNROLLED):
            x1, x2 = (x.to(self.args.kind) for x in source.load(start, lanes, split))
            values = [row.load(start, lanes) for row in self.coefficients]
            (cos1, sin1), (cos2, sin2) = values[:2], values[-2:]
            y1, y2 = step(x1 * cos1) - step(x2 * sin1), step(x2 * cos2) + step(x1 * sin2)
            if result.first.dtype != dtype:
                y1, y2 = step(y1), step(y2)
            result.store(start, y1, y2, split)

    def _sum_of_squares(self, x: Row, width: int) -> Value:
        squares = Sum(self.f, self.args.arithmetic)
        for start, lanes in self.f.blocks(width, Sum.LANES):
            values = x.load(start, lanes, split=x.dtype == torch.bfloat16 and lanes % 2 == 0).to(self.args.kind)
            squares.add(values * values)
        return squares.total()

    def _norm_backward(self, name: str, head: Value, normed: Normed, chunk: Value) -> None:
        width, row = self.args.operands[name].width, self.token.row
        units = normed._replace(weight=None)
        grad, products = self._scratch(width), Sum(self.f, self.args.arithmetic)
        self._rotate(name, row(f"{name}_grad", head), grad)
        for start, lanes in self.f.blocks(width, Sum.LANES):
            unit, normed_grad = units.load(start, lanes), grad.load(start, lanes)
            if f"{name}_sums" in self.args:
                sums = row(f"{name}_sums", chunk, head)
                sums.store(start, sums.load(start, lanes).to(unit.kind) + normed_grad * unit)
            unit_grad = normed.weighted(normed_grad, start)
            grad.store(start, unit_grad)
            products.add(unit_grad * unit)
        mean, result = products.total() / width, row(f"{name}_out", head)
        for start, lanes in self.f.blocks(width, LANES):
            result.store(start, (grad.load(start, lanes) - units.load(start, lanes) * mean) * normed.scale)

    def _place(self, name: str) -> tuple[Value, Value]:
        """The token's page in a cache, and its slot there."""
        slot, page_size = self.token.row("slots").load(), self.args.get(f"{name}_cache.shape", 1)
        page_size = page_size.replace(page_size.test("<", 1), 1)  # A cache may be empty if every token is skipped.
        return slot // page_size, slot % page_size

    def _is_stored(self) -> Value:
        return self.token.row("slots").load().test(">=", 0)

    def _store(self, name: str, head: Value, x: Row) -> None:
        cache = self.token.row(f"{name}_cache", *self.places[name], head)
        self._write(x, cache, f"{name}_scale", head, self.args.operands[name].width)

    def _write(self, x: Row, destination: Row, scale_name: str, head: Value, width: int) -> None:
        if scale_name not in self.args:
            copy(x, destination, width)
            return
        scale = self.token.row(scale_name).load(head).to(formats.float_kind(x.dtype))
        for start, lanes in self.f.blocks(width, LANES):
            destination.store(start, x.load(start, lanes) / scale)
