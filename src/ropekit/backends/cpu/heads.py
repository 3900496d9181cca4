"""Where one token's heads of q, k or v lie in each operand, and the walk over them."""

from __future__ import annotations

from collections.abc import Iterator

from ...call.operands import PARTS
from .ir import Value
from .rows import Row
from .variant import Token

CACHE_LINE = 64
PREFETCH_DISTANCE = 4096
MAX_PREFETCHED = 1024  # bytes of a head; the processor sees longer runs coming by itself


class Heads:
    """Operands go by their part in a `Side`: "x", "out", "cache" and so on."""

    def __init__(self, token: Token, side: str) -> None:
        self.token, self.side, self.args, self.f = token, side, token.args, token.args.f
        self._names = {part: name for part, name in PARTS[side].items() if name in self.args}
        self._source = "x" if "x" in self else "cache"
        source = self.args.operands[self._names[self._source]]
        self.count, self.width, self.dtype = self.args.get(f"{source.name}.shape", -2), source.width, source.dtype
        self.in_place = side in self.args.variant.in_place
        self.variant, self.eps = self.args.variant, "eps"
        if side == "v":  # Its norm is always a plain RMSNorm.
            self.variant = self.variant._replace(subtract_mean=False, across_heads=False, after_rotation=False)
            self.eps = "v_eps"
        self._place = self._page_and_slot() if "cache" in self else ()

    def __contains__(self, part: str) -> bool:
        return part in self._names

    def row(self, part: str, *indices: Value) -> Row:
        return self.token.row(self._names[part], *(self._place if part == "cache" else ()), *indices)

    def input(self, head: Value) -> Row:
        return self.row(self._source, head)

    def each(self, *span: Value) -> Iterator[Value]:
        """A loop over all heads, or from one to another, that fetches ahead."""
        start, stop = span or (0, self.count)
        for head in self.f.range(start, stop):
            self.prefetch(head)
            yield head

    def prefetch(self, head: Value) -> None:
        """Ask for a head that comes soon, since the processor's own prefetcher stops at every page's end."""
        args = self.args
        for part in filter(self.__contains__, ("x", "grad") if self.in_place else ("x", "grad", "out")):
            operand = args.operands[self._names[part]]
            size = operand.width * operand.dtype.itemsize
            if not operand.dense or not 0 < size <= MAX_PREFETCHED:
                continue
            with self.f.prologue():
                # Across heads, all of this token's have been read before the walk starts.
                lead = self.count if self.variant.across_heads else self.count.at_most(PREFETCH_DISTANCE // size)
                last, stride = self.count - lead, args.get(f"{operand.name}.strides", 0)
                in_this_token = lead * stride
                in_the_next = args.get(f"{operand.name}.token_strides", -1) - last * stride
            first = self.row(part, head).address(in_this_token.replace(head.test(">=", last), in_the_next))
            for offset in range(0, size, CACHE_LINE):
                first.at(offset, "i8").prefetch()

    def _page_and_slot(self) -> tuple[Value, Value]:
        slot, page_size = self.token.slot(), self.args.get(f"{self._names['cache']}.shape", 1)
        page_size = page_size.replace(page_size.test("<", 1), 1)  # A cache may be empty if every token is skipped.
        return slot // page_size, slot % page_size
