"""What a path's launches will take in, told before any call from its operators alone. The report rests on this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..proof import allowed
from ..proof.graph import Node, Path, ancestors, equal, nodes_in
from ..proof.match import INEXACT
from ..proof.norms import Norm, norm_at
from ..proof.outline import Outline, followers, origins, outlines
from ..proof.paths import Traced
from ..proof.rotations import is_needed, views_between
from .segment import PatchOptions

_VIEWS = allowed.RESHAPES | allowed.PERMUTES | allowed.CASTS


@dataclass
class Forecast:
    steps: list[Node] = field(default_factory=list)  # that launches take in
    fused: bool = False
    refusal: str = ""
    layers: list[list[Node]] = field(default_factory=list)  # for each projection on each path, its linear steps
    # Where a rotation has no norm: the inputs that it reads, and steps that come between it and a norm.
    bare_inputs: list[Node] = field(default_factory=list)
    in_the_way: list[Node] = field(default_factory=list)
    called: list[str] = field(default_factory=list)  # functions' names
    untraced: list[str] = field(default_factory=list)  # why each submodule is only called
    absorbed: set[str] = field(default_factory=set)  # the sources of submodules that hold a rotation's step

    @property
    def projected(self) -> bool:
        return bool(self.layers)


def forecast(paths: Iterable[Traced], options: PatchOptions) -> Forecast:
    found = Forecast()
    for tracer, path in paths:
        found.called += tracer.called
        found.untraced += tracer.untraced
        chains: list[list[Node]] = []  # from each rotation, or its norm, back to a linear layer
        candidates = _distinct(outlines(path), path)
        rotated = {node for each in candidates for node in followers(path, each.total)}
        for outline in candidates:
            before = _norm_before(outline, candidates, path) if options.fuse_norm else None
            norm = before or (_norm_after(outline, path) if options.fuse_norm else None)
            if norm is None and not outline.is_exact:
                found.refusal = INEXACT
                _look_for_norm(outline.origins[0], found)
                continue
            found.absorbed |= {name for name, first, last in tracer.entered if outline.total in path.nodes[first:last]}
            found.fused |= norm is not None
            found.steps += _own_steps(outline, path) + ([*norm.steps(), *outline.origins[:-1]] if norm else [])
            if norm is None:
                _look_for_norm(outline.origins[0], found)
            chain = origins(before.x) if before else outline.origins
            if chain[-1].op == "linear" and not any(each.op in allowed.COPIES for each in chain):
                chains.append(chain)
        for projections in _projections(chains, rotated, path) if options.fuse_projection else ():
            found.steps += projections
            found.layers.append([node for node in projections if node.op == "linear"])
    return found


def _distinct(found: list[Outline], path: Path) -> list[Outline]:
    """Of two readings of one sum, the one in which x is not the table."""
    by_total: dict[Node, list[Outline]] = {}
    for outline in found:
        by_total.setdefault(outline.total, []).append(outline)
    best = [max(each, key=lambda o: o.origins[-1].op in allowed.ARITHMETIC) for each in by_total.values()]
    return [each for each in best if is_needed(each.total, path, set()) and _is_of_tensors(each, path)]


def _is_of_tensors(outline: Outline, path: Path) -> bool:
    """Sizes are multiplied and added too. A rotation swaps or joins its halves, which only tensors do."""
    moves = [node for product in outline.products for factor in product.data for node in origins(factor)]
    return any(node.is_tensor for node in (*moves, *followers(path, outline.total)))


def _own_steps(outline: Outline, path: Path) -> list[Node]:
    """From the cut that sets apart the values which rotate, to the join that puts them back."""
    steps, upstream = followers(path, outline.total), ancestors([outline.total])
    for node in outline.origins:
        steps += [each for each in upstream if node in each.data]
        if node.op not in allowed.CASTS and not _cuts_last_axis(node):
            break
    return steps


def _cuts_last_axis(node: Node) -> bool:
    if node.op in ("split", "chunk", "unbind"):
        return node.argument(1 if node.op == "unbind" else 2, "dim") in (-1, 3)
    index = node.args[1] if node.op == "getitem" else None
    if isinstance(index, tuple) and index and isinstance(index[-1], slice):
        is_whole = all(part is ... or equal(part, slice(None)) for part in index[:-1])
        return is_whole and (index[0] is ... or len(index) > 3)
    return node.op == "unpack" or (type(index) is int and node.args[0].op in ("unpack", "split", "chunk", "unbind"))


def _norm_before(outline: Outline, candidates: list[Outline], path: Path) -> Norm | None:
    *steps, root = outline.origins
    norm = norm_at(root)
    if norm is None or not all(each.op in _VIEWS or _cuts_last_axis(each) or _splits_pairs(each) for each in steps):
        return None
    readers = [each for each in candidates if each.origins[-1] is root]
    rotated = [{*followers(path, each.total)} for each in readers]  # The halves of one rotation are joined again.
    return norm if set.intersection(*rotated) and not is_needed(root, path, set.union(*rotated)) else None


def _splits_pairs(node: Node) -> bool:
    return node.op in ("view_as_complex", "complex")


def _norm_after(outline: Outline, path: Path) -> Norm | None:
    rotated = followers(path, outline.total)
    for norm in filter(None, map(norm_at, reversed(path.nodes[path.nodes.index(outline.total) :]))):
        start, _ = views_between(norm.x, lambda _: False)
        if start in rotated and not norm.subtract_mean and not is_needed(start, path, {norm.result}):
            return norm
    return None


def _look_for_norm(x: Node, found: Forecast) -> None:
    def parents(node: Node) -> list[Node]:
        return (
            [] if node.op == "linear" or norm_at(node) else nodes_in(node.args[:1]) if node.op == "mul" else node.data
        )

    upstream = ancestors([x], parents)
    found.bare_inputs += [node for node in upstream if node.op == "input"]
    if any(map(norm_at, upstream)):
        found.in_the_way += [views_between(x, lambda _: False)[0]]


def _projections(chains: list[list[Node]], rotated: set[Node], path: Path) -> Iterator[list[Node]]:
    """The steps from each input to a q, a k and a third part. q's and k's layers come first, as in one matmul."""
    rotating = {chain[-1] for chain in chains}
    whole = {chain[-1] for chain in chains if all(node.op in _VIEWS for node in chain[:-1])}  # These hold no third.
    linears = [node for node in path.nodes if node.op == "linear"]
    groups = [tuple([node for node in linears if equal(node.args[0], chain[-1].args[0])]) for chain in chains]
    for siblings in dict.fromkeys(groups):
        if len({chain[0] for chain in chains if chain[-1] in siblings}) > 1 and any(
            node not in whole and is_needed(node, path, rotated) for node in siblings
        ):
            steps = [node for node in path.nodes if origins(node)[-1] in siblings]
            yield sorted(steps, key=lambda node: node not in rotating)
