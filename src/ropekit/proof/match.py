"""What the kernel can replace in a path, for the shapes of a call: each rotation, with its norm if that fits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from . import Refused, allowed, norms
from .graph import Node, Path
from .norms import Norm
from .outline import Outline, outlines
from .record import Record, holds, same
from .rotations import Rotation, is_needed, rotations_at, views_between
from .rows import order_of

INEXACT = "a complex product or `addcmul` can be matched only to a rounding, so it is taken only with its norm"
MISFIT = "has a norm whose axes or dtypes the kernel lacks"


class Match(NamedTuple):
    """`result` is `views_after(kernel(views(x)))`. The views keep dtypes; the nodes that they stand for may not."""

    rotation: Rotation
    x: Node
    result: Node
    views: Sequence[Node] = ()
    views_after: Sequence[Node] = ()
    norm: Norm | None = None
    after_rotation: bool = False
    across_heads: bool = False
    head_axis: int | None = None  # of the rotation's x, where the norm needs to know it


def matches(path: Path, record: Record, fuse_norm: bool) -> tuple[list[Match], list[str]]:
    """For a settled path. Also the reasons why something that looked like a rotation is none."""
    found: list[Match] = []
    reasons: dict[Node, str] = {}
    replaced: set[Node] = set()
    misfits: list[str] = []
    for outline in outlines(path):
        if is_needed(outline.total, path, replaced):
            try:
                found.append(_extended(_match_at(outline, path, record, fuse_norm, misfits), path, record))
                replaced.add(found[-1].result)
            except Refused as reason:
                reasons[outline.total] = str(reason)
    return found, misfits + [reason for total, reason in reasons.items() if is_needed(total, path, replaced)]


def _match_at(outline: Outline, path: Path, record: Record, fuse_norm: bool, misfits: list[str]) -> Match:
    is_inexact = has_norm = False
    try:
        for rotation in rotations_at(outline, path, record):
            for match, between in _with_norms(rotation, path) if fuse_norm else ():
                if checked := _checked(match, between, record):
                    return checked
                has_norm = True
            if rotation.is_exact:
                misfits += [MISFIT] * has_norm
                return Match(rotation, rotation.x, rotation.result)
            is_inexact = True
    except Refused:
        if not is_inexact:
            raise
    raise Refused(INEXACT)


def _only_readers(node: Node, path: Path, ops: frozenset[str]) -> Iterator[Node]:
    """Steps of these kinds, for as long as each is all that reads the one before."""
    while readers := [each for each in path.nodes if node in each.data and each.op in ops]:
        if is_needed(node, path, {readers[0]}):
            return
        yield (node := readers[0])


def _extended(match: Match, path: Path, record: Record) -> Match:
    """With the views that follow, which may undo a transpose, and a cast that the kernel's rounding can stand for."""
    for node in _only_readers(match.result, path, allowed.RESHAPES | allowed.PERMUTES | allowed.CASTS):
        old, new = record[match.result], record[node]
        if node.op not in allowed.CASTS and old.dtype == new.dtype:
            match = match._replace(result=node, views_after=[*match.views_after, node])
            continue
        is_unrounded = old.dtype == torch.float32 and record[match.x].dtype != torch.float64
        if node.op not in allowed.CASTS or old.device != new.device:
            break
        if old.dtype != new.dtype and not (is_unrounded and holds(old.dtype, new.dtype)):
            break
        match = match._replace(result=node)
    return match


def _with_norms(rotation: Rotation, path: Path) -> Iterator[tuple[Match, list[Node]]]:
    """With a norm before it, and with one after it. Also the nodes between the two."""
    start, views = views_between(rotation.x, lambda _: False)
    if (norm := norms.norm_at(start)) is not None and not is_needed(start, path, {rotation.result}):
        yield Match(rotation, norm.x, rotation.result, views, norm=norm), [*views, rotation.x]
    for node in reversed(path.nodes):  # The last one of a norm's steps comes first.
        if (norm := norms.norm_at(node)) is None or norm.subtract_mean:
            continue
        start, views = views_between(norm.x, lambda each: each is rotation.result)
        if start is rotation.result and not is_needed(start, path, {node}):
            node = [node, *_only_readers(node, path, allowed.CASTS)][-1]
            match = Match(rotation, rotation.x, node, (), views, norm._replace(result=node), after_rotation=True)
            yield match, [start, *views]
            return


def _checked(match: Match, between: Sequence[Node], record: Record) -> Match | None:
    rotation, dtype = match.rotation, record[match.result].dtype
    norm = match.norm and norms.checked(match.norm, record, dtype)
    if norm is None:
        return None
    x = match.x if match.after_rotation else norm.x
    given = record[x]
    for meta in [record[node] for node in (*between, match.result)]:
        if meta.device != given.device or not (holds(meta.dtype, given.dtype) or meta.dtype == dtype):
            return None
    steps = [*match.views, *match.views_after]
    if any(node.op not in allowed.CASTS and record[node].dtype != record[node.args[0]].dtype for node in steps):
        return None
    views, after = (
        [node for node in each if node.op not in allowed.CASTS] for each in (match.views, match.views_after)
    )
    match = match._replace(x=x, norm=norm, views=views, views_after=after)
    by_head = any(len(record[each].shape) == 2 for each in (norm.weight, norm.bias) if each is not None)
    if match.after_rotation:
        is_by_row = same(record[rotation.result].shape, record[rotation.x].shape) and not by_head
        covers = _covered(record[rotation.x].shape, after, record, False)
        return match if is_by_row and covers == (False, None) else None
    covers = _covered(given.shape, views, record, by_head)
    return None if covers is None else match._replace(across_heads=covers[0], head_axis=covers[1])


def _covered(
    shape: tuple[int, ...], views: Sequence[Node], record: Record, by_head: bool
) -> tuple[bool, int | None] | None:
    """After the views: whether a norm's last axis has become heads, and the axis of the heads if that matters."""
    width, across_heads = shape[-1], False
    head_axis = len(shape) - 2 if by_head else None
    for place, node in enumerate(views):
        new = record[node].shape
        if node.op in allowed.PERMUTES:
            order = order_of(node, len(new))
            if order[-1] != len(new) - 1:
                return None
            head_axis = None if head_axis is None else order.index(head_axis)
        elif any(each.op in allowed.RESHAPES for each in views[place + 1 : place + 2]):
            continue  # Only the last of several counts.
        elif head_axis is not None:
            if not same(new, shape) and not (head_axis == len(shape) - 2 and same(new[-2:], shape[-2:])):
                return None
            head_axis = head_axis if same(new, shape) else len(new) - 2
        elif not same(new[-1], width):
            if len(new) < 3 or not same(math.prod(new[-2:]), width):
                return None
            across_heads, head_axis = True, len(new) - 2
        shape = new
    return across_heads, head_axis
