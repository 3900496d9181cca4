"""One token's cos and sin, looked up or computed once for all of its heads."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from . import formats
from .ir import BITS, Value
from .rows import Pairs, Row
from .variant import Token

# pi / 2 as a sum. All but the last have 24 bits, so their products with a count below 2^29 are exact.
_QUARTER_TURN = tuple(map(float.fromhex, ("0x1.921fb4p+0", "0x1.4442dp-24", "0x1.846988p-48", "0x1.8cc51701b839ap-72")))
_MAX_REDUCED_ANGLE = 2.0**29
_TO_INTEGER = 1.5 * 2**52  # Adding it rounds a double to an integer, and leaves that in the lowest bits.
_TERMS = 9  # of each Taylor series; within an eighth of a turn the next is below 1e-17


def coefficients(token: Token, head: Value, start: Value, lanes: int, transpose: bool) -> list[Value]:
    """cos and sin of some pairs; then those of their second members, if the tables hold a value per element."""
    args, variant = token.args, token.args.variant
    if "cos" not in args:
        values = list(_computed(token, start, lanes))
    elif args.operands["cos"].width == variant.pairs:
        values = [_table_row(token, name, head).load(start, lanes) for name in ("cos", "sin")]
    else:
        (cos1, cos2), (sin1, sin2) = (
            Pairs.of(_table_row(token, name, head), variant.out_pairing, variant.pairs).load(start, lanes)
            for name in ("cos", "sin")
        )
        values = [cos1, sin2, cos2, sin1] if transpose else [cos1, sin1, cos2, sin2]
    if variant.stepwise and "cos" not in args:
        values = [formats.rounded(value, args.dtype) for value in values]
    values = [value.to(args.kind) for value in values]
    values[1::2] = [_negated(sin, args.get("inverse") ^ int(transpose)) for sin in values[1::2]]
    return values


def _negated(x: Value, flag: Value) -> Value:
    """-x where the lowest bit of `flag` is set."""
    bits = x.bits()
    return (bits ^ (flag.cast("trunc", bits.kind) << (BITS[x.kind] - 1))).view(x.kind)


def _table_row(token: Token, name: str, head: Value) -> Row:
    args = token.args
    if "positions" not in args:
        return token.row(name, head)
    if "axes" not in args:
        return token.row(name, token.position(0))
    variant, table = args.variant, args.operands[name]
    side_by_side = table.width != variant.pairs and variant.out_pairing == "interleaved"

    def address(entry: Value) -> Value:
        axis = args.array("axes", torch.int64).load(entry // 2 if side_by_side else entry % variant.pairs)
        return token.row(name, token.position(axis)).address(entry)

    return Row(args.f, table.dtype, address, dense=False)


def _computed(token: Token, start: Value, lanes: int) -> Iterator[Value]:
    args, f = token.args, token.args.f
    frequencies = args.array("frequencies", torch.float64) if "frequencies" in args else token.row("inv_freq")
    exact = torch.float64 if frequencies.dtype == torch.float64 else torch.float32
    kind = formats.float_kind(exact)
    if "axes" in args:
        gathered = Row.scratch(f, exact, lanes)
        for lane in f.range(0, lanes):
            gathered.store(lane, token.position(args.array("axes", torch.int64).load(start + lane)))
        positions = gathered.load(0, lanes)
    else:
        positions = token.position(0).to(kind)
    if "inv_freq" in args:
        positions /= args.number("position_divisor", kind)
    for value in _cos_sin((frequencies.load(start, lanes) * positions).to("double")):
        yield value * args.number("factor", "double") if "factor" in args else value.to(kind)


def _cos_sin(angles: Value) -> tuple[Value, Value]:
    f, lanes = angles.f, angles.lanes
    cos, sin, saved = (Row.scratch(f, torch.float64, lanes) for _ in range(3))
    for row, value in zip((cos, sin, saved), (*_reduced_cos_sin(angles), angles), strict=True):
        row.store(0, value)

    huge = angles.call("fabs").test(">", _MAX_REDUCED_ANGLE)
    with f.when(huge.any()):
        for lane in f.range(0, lanes):
            cos.store(lane, saved.load(lane).call("cos"))  # the C library's
            sin.store(lane, saved.load(lane).call("sin"))
    return cos.load(0, lanes), sin.load(0, lanes)


def _reduced_cos_sin(angles: Value) -> tuple[Value, Value]:
    shifted = angles * (2 / math.pi) + _TO_INTEGER
    quarters, count = shifted.bits(), shifted - _TO_INTEGER
    rest = angles
    for part in _QUARTER_TURN:
        rest = count.call("fmuladd", -part, rest)

    square = rest * rest
    cos, sin = _series(square, 0), _series(square, 1) * rest
    swap = (quarters & 1).test("!=", 0)
    return _negated(cos.replace(swap, sin), (quarters + 1) >> 1), _negated(sin.replace(swap, cos), quarters >> 1)


def _series(square: Value, first_power: int) -> Value:
    terms = [(-1) ** n / math.factorial(2 * n + first_power) for n in range(_TERMS)]
    total = square.like(terms.pop())
    for term in reversed(terms):
        total = total.call("fmuladd", square, term)
    return total
