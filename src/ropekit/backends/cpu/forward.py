"""What a kernel does to one token: get its heads, normalise and rotate them, quantise, and write."""

from __future__ import annotations

from collections.abc import Iterator

from . import formats, norm
from .heads import Heads
from .ir import Value
from .rotation import Rotation
from .rows import LANES, Pairs, Row, Source, copy
from .variant import Token


def forward(token: Token) -> None:
    args = token.args
    rotation = Rotation(token, args.variant.transpose)
    if args.variant.pairing == "two_tensors":
        q, k = Heads(token, "q"), Heads(token, "k")
        for head in q.each():
            k.prefetch(head)
            rotation.of_pairs(head, Pairs(q.input(head), k.input(head)), Pairs(q.row("out", head), k.row("out", head)))
    else:
        for side in filter(args.__contains__, "qk"):
            _run_steps(Heads(token, side), rotation)
    if "v" in args and args.operands["v"].width:
        (_run_steps if "v_eps" in args else _pass_on)(Heads(token, "v"))


def _run_steps(heads: Heads, rotation: Rotation | None = None) -> None:
    args, normed = heads.args, heads.eps in heads.args
    if "out" not in heads and "cache" not in heads:
        return
    for head, x in _normalised(heads, rotation) if normed else ((head, heads.input(head)) for head in heads.each()):
        direct = "out" in heads and "out_scale" not in heads
        result = heads.row("out", head) if direct else args.scratch("result", heads.width, args.result_dtype)
        if rotation is None or args.variant.after_rotation:
            copy(x, result, heads.width)
        else:
            rotation.of_head(heads, head, x, result, rest_is_there=heads.in_place and not normed)
        if "out_scale" in heads:
            _write(heads, head, result, "out", "out_scale")
        if "cache" in heads:
            with heads.f.when(heads.token.has_slot()):
                _write(heads, head, result, "cache", "scale")


def _normalised(heads: Heads, rotation: Rotation | None) -> Iterator[tuple[Value, Source]]:
    for group in norm.groups(heads):
        unit, _ = group.standardised(norm_input(heads, group, rotation))
        for head in group.each():
            yield head, norm.biased(heads, head, norm.weighted(heads, head, unit(head)))


def norm_input(heads: Heads, group: norm.Group, rotation: Rotation | None) -> norm.ByHead:
    if rotation is None or not heads.args.variant.after_rotation:
        return heads.input
    return group.computed("rotated", lambda head, row: rotation.of_head(heads, head, heads.input(head), row))


def _pass_on(heads: Heads) -> None:
    if "out" in heads:
        for head in heads.each():
            _write(heads, head, heads.input(head), "out", "out_scale")
    if "cache" in heads:
        with heads.f.when(heads.token.has_slot()):
            for head in heads.each():
                _write(heads, head, heads.input(head), "cache", "scale")


def _write(heads: Heads, head: Value, x: Row, part: str, scale_part: str) -> None:
    destination = heads.row(part, head)
    if scale_part not in heads:
        copy(x, destination, heads.width)
        return
    scale = heads.row(scale_part).load(head).to(formats.float_kind(x.dtype))
    for start, lanes in heads.f.blocks(heads.width, LANES):
        destination.store(start, x.load(start, lanes) / scale)
