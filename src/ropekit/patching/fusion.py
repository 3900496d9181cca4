"""Choose which norms and projections of a function to put off, and say why the others run apart."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import norms, stand_ins
from .flow import Fact, Flow
from .probing import Unrecognised
from .targets import Targets


class Wishes(NamedTuple):
    fuse_norm: bool
    fuse_projection: bool


class Fusion(NamedTuple):
    flow: Flow
    forms: dict[str, norms.NormForm]  # of the norms that were recognised
    norms: frozenset[str]  # those that are put off
    projections: frozenset[str]
    why_not_norms: str  # empty if it has none
    why_not_projections: str


def choose(targets: Targets, wishes: Wishes, known_norms: dict[Any, Any]) -> Fusion:
    """Tries putting everything off, and keeps what arrives."""
    forms, faults, linears = {}, {}, {}
    for kind, name, module, _ in targets.values():
        try:
            if kind == "norm" and wishes.fuse_norm:
                forms[name] = norms.recognise(module, known_norms)
            elif kind == "linear" and (fault := stand_ins.linear_fault(module)):
                raise Unrecognised(fault)
            elif kind == "linear":
                linears[name] = module.out_features
            elif kind in ("norm", "module"):
                raise Unrecognised("runs before the rotation, and could write to a tensor")
        except Unrecognised as reason:
            faults[name] = f"{name} {reason}"

    flow = Flow(targets, forms, faults)
    fused, why_not_norms = _norms(flow, forms)
    projected, why_not_projections = frozenset[str](), "the q/k norm is not fused"
    if wishes.fuse_projection and not why_not_norms:
        projected, why_not_projections = _projections(Flow(targets, {*fused, *linears}, faults), linears)
    if {*forms} != fused | projected:
        flow = Flow(targets, fused | projected, faults)
    return Fusion(flow, forms, fused, projected, why_not_norms, why_not_projections)


def _norms(flow: Flow, forms: dict[str, norms.NormForm]) -> tuple[frozenset[str], str]:
    """All that reach a rotation, or none if any rotation gets a norm's result that has been computed."""
    before = [sorted(fact for fact in facts if fact.kind == "norm") for facts in flow.rotated]
    after = sorted(flow.followers)
    for index, fact in enumerate(after):
        if not fact.obstacle and (forms[fact.name].subtract_mean or forms[fact.name].by_head):
            after[index] = fact._replace(obstacle=f"{fact.name} follows the rotation, and is not a plain RMSNorm")
    spoiled = [facts[0] for facts in before if facts and all(fact.obstacle for fact in facts)]
    arriving = frozenset(fact.name for facts in (*before, after) for fact in facts if not fact.obstacle)
    if arriving and not spoiled:
        return arriving, ""
    return frozenset(), next(map(_explained, spoiled + after), "")


def _projections(flow: Flow, widths: dict[str, int]) -> tuple[frozenset[str], str]:
    """q's, k's, and a third of the same input that is still waiting when they rotate."""
    for facts in flow.rotated:
        linears = sorted((fact for fact in facts if fact.kind == "linear"), key=lambda fact: fact[:3])
        if linears and all(fact.obstacle for fact in linears):
            return frozenset(), _explained(linears[0])
    pair = {(f.name, f.source) for facts in flow.rotated for f in facts if f.kind == "linear" and not f.obstacle}
    names, sources = {name for name, _ in pair}, {source for _, source in pair}
    linears = [fact for fact in flow.at_last_rotation if fact.kind == "linear" and fact.source in sources]
    waiting = {fact.name for fact in linears if not fact.obstacle}
    thirds = [name for name in widths if name in waiting - names and widths[name] in map(widths.get, names)]
    if len(names) == 2 and len(sources) == 1 and names <= waiting and thirds:
        return frozenset({*names, min(thirds, key=widths.__getitem__)}), ""
    stopped = sorted(_explained(fact) for fact in linears if fact.obstacle and len(names) == 2)
    return frozenset(), stopped[0] if stopped else "q, k and v do not come from three nn.Linears of one input"


def _explained(fact: Fact) -> str:
    return f"{fact.name} runs first, since {fact.obstacle}" if fact.obstacle.startswith("`") else fact.obstacle
