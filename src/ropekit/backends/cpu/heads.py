"""What a kernel does to the heads of one token: normalise, rotate and store them, or take the norm's gradient."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from . import angles, formats
from .ir import Value
from .rows import LANES, Pairs, Row, Sum
from .variant import Arguments, Token

CACHE_LINE = 64
MAX_PREFETCHED = 1024  # bytes of a head; the processor sees longer runs coming by itself


class Heads:
    def __init__(self, args: Arguments, index: Value) -> None:
        self.args, self.f, self.variant = args, args.f, args.variant
        self.token = Token(args, index)
        ends = self.variant.pairing, self.variant.out_pairing
        # The norm's backward applies the rotation's transpose, which `prepare` has asked for.
        self.source_pairing, self.result_pairing = ends[::-1] if self.variant.transpose else ends
        # Where bfloat16 need not be split into even and odd elements, doing so still saves every shuffle.
        self.split = args.operands["q"].dtype == torch.bfloat16 and "interleaved" not in ends
        self.coefficients: list[Row] = []
        for start, lanes, split in self._pair_blocks():
            values = angles.coefficients(args, self.token, start, lanes)
            self.coefficients = self.coefficients or [self._scratch(self.variant.pairs) for _ in values]
            for row, value in zip(self.coefficients, values, strict=True):
                row.store(start, formats.evens_then_odds(value) if split else value)

    def forward(self) -> None:
        args, row = self.args, self.token.row
        if self.variant.pairing == "across":
            for head in self._each_head("q"):
                self._rotate_pairs(Pairs(row("q", head), row("k", head)), Pairs(row("q_out", head), row("k_out", head)))
        else:
            for name in filter(args.__contains__, "qk"):
                self._forward(name)
        if "v_out" in args:
            for head in self._each_head("v"):
                row("v", head).copy_to(row("v_out", head), args.operands["v"].width)
        if "v_cache" in args:
            with self.f.when(self._is_stored()):
                for head in self._each_head("v"):
                    self._store("v", head, row("v", head))

    def backward(self, chunk: Value) -> None:
        for name in filter(self.args.__contains__, "qk"):
            for head in self._each_head(name):
                self._norm_backward(name, head, chunk)

    def _forward(self, name: str) -> None:
        args, operand = self.args, self.args.operands[name]
        kept, cached = f"{name}_out" in args, f"{name}_cache" in args
        if not kept and not cached:
            return
        for head in self._each_head(name):
            x = self.token.row(name, head)
            if "eps" in args:
                x = self._normed(name, head, x)
            if kept:
                result = self.token.row(f"{name}_out", head)
            else:
                result = Row.scratch(self.f, args.operands["q_out"].dtype, operand.width)
            self._rotate(name, x, result, rest_is_there=self.variant.inplace and kept and "eps" not in args)
            if cached:
                with self.f.when(self._is_stored()):
                    self._store(name, head, result)

    def _each_head(self, name: str) -> Iterator[Value]:
        for head in self.f.range(0, self.args.get(f"{name}.shape", 0)):
            self._prefetch(name, head)
            yield head

    def _prefetch(self, name: str, head: Value) -> None:
        """Ask for the next token's head, since the processor's own prefetcher stops at every page's end."""
        operand = self.args.operands[name]
        size = operand.width * operand.dtype.itemsize
        if operand.dense and size <= MAX_PREFETCHED:
            ahead = self.token.row(name, head).address(self.args.get(f"{name}.token_strides", -1))
            for offset in range(0, size, CACHE_LINE):
                ahead.at(offset, "i8").prefetch()

    def _scratch(self, width: int) -> Row:
        return Row.scratch(self.f, self.args.arithmetic, width)

    def _pair_blocks(self) -> Iterator[tuple[Value, int, bool]]:
        for start, lanes in self.f.blocks(self.variant.pairs, 2 * LANES if self.split else LANES):
            yield start, lanes, self.split and lanes % 2 == 0

    def _rotate(self, name: str, x: Row, result: Row, rest_is_there: bool = False) -> None:
        pairs, width = self.variant.pairs, self.args.operands[name].width
        start = self.variant.starts[name == "k"]
        end = start + 2 * pairs
        if not rest_is_there:
            x.copy_to(result, start)
            x.after(end).copy_to(result.after(end), width - end)
        span = x.after(start)
        if self.source_pairing != self.result_pairing:  # In place, results would land on values not yet read.
            span = Row.scratch(self.f, x.dtype, 2 * pairs)
            x.after(start).copy_to(span, 2 * pairs)
        self._rotate_pairs(
            Pairs.of(span, self.source_pairing, pairs), Pairs.of(result.after(start), self.result_pairing, pairs)
        )

    def _rotate_pairs(self, source: Pairs, result: Pairs) -> None:
        dtype = self.args.operands["q"].dtype

        def step(x: Value) -> Value:
            return formats.rounded(x, dtype) if self.variant.stepwise else x

        for start, lanes, split in self._pair_blocks():
            x1, x2 = (x.to(self.args.kind) for x in source.load(start, lanes, split))
            values = [row.load(start, lanes) for row in self.coefficients]
            (cos1, sin1), (cos2, sin2) = values[:2], values[-2:]
            y1, y2 = step(x1 * cos1) - step(x2 * sin1), step(x2 * cos2) + step(x1 * sin2)
            if result.first.dtype != dtype:
                y1, y2 = step(y1), step(y2)
            result.store(start, y1, y2, split)

    def _with_inverse_rms(self, x: Row, width: int) -> tuple[Row, Value]:
        """A copy of a head in the arithmetic's dtype, and its scale."""
        copy, squares = self._scratch(width), Sum(self.f, self.args.arithmetic)
        for start, lanes in self.f.blocks(width, LANES):
            values = x.load(start, lanes).to(self.args.kind)
            copy.store(start, values)
            squares.add(values * values)
        rms = (squares.total() / width + self.args.number("eps", self.args.kind)).call("sqrt")
        return copy, rms.like(1) / rms

    def _weighted(self, name: str, head: Value, start: Value, x: Value) -> Value:
        if f"{name}_weight" not in self.args:
            return x
        weight = self.token.row(f"{name}_weight", head).load(start, x.lanes).to(x.kind)
        return x * (weight + self.args.number("weight_offset", x.kind))

    def _normed(self, name: str, head: Value, x: Row) -> Row:
        width = self.args.operands[name].width
        x, scale = self._with_inverse_rms(x, width)
        for start, lanes in self.f.blocks(width, LANES):
            x.store(start, self._weighted(name, head, start, x.load(start, lanes) * scale))
        return x

    def _norm_backward(self, name: str, head: Value, chunk: Value) -> None:
        width, row = self.args.operands[name].width, self.token.row
        grad, products = self._scratch(width), Sum(self.f, self.args.arithmetic)
        self._prefetch(f"{name}_grad", head)
        self._rotate(name, row(f"{name}_grad", head), grad)
        x, scale = self._with_inverse_rms(row(name, head), width)
        for start, lanes in self.f.blocks(width, LANES):
            unit, normed_grad = x.load(start, lanes) * scale, grad.load(start, lanes)
            if f"{name}_sums" in self.args:
                sums = row(f"{name}_sums", chunk, head)
                sums.store(start, sums.load(start, lanes).to(unit.kind) + normed_grad * unit)
            unit_grad = self._weighted(name, head, start, normed_grad)
            grad.store(start, unit_grad)
            products.add(unit_grad * unit)
        mean, result = products.total() / width, row(f"{name}_out", head)
        for start, lanes in self.f.blocks(width, LANES):
            result.store(start, (grad.load(start, lanes) - x.load(start, lanes) * scale * mean) * scale)

    def _is_stored(self) -> Value:
        return self.token.row("slots").load().test(">=", 0)

    def _store(self, name: str, head: Value, x: Row) -> None:
        args, width = self.args, self.args.operands[name].width
        slot, page_size = self.token.row("slots").load(), args.get(f"{name}_cache.shape", 1)
        cache = self.token.row(f"{name}_cache", slot // page_size, slot % page_size, head)
        if f"{name}_scale" not in args:
            x.copy_to(cache, width)
            return
        scale = self.token.row(f"{name}_scale").load(head).to(formats.float_kind(x.dtype))
        for start, lanes in self.f.blocks(width, LANES):
            cache.store(start, x.load(start, lanes) / scale)
