"""From a traced path to one in which a single launch stands for the norms, the rotation and the cache write."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor

from ...call.description import Options
from ...patching import launches
from ...patching.projections import columns_of
from ...proof import Refused
from ...proof.graph import Node, Path, ancestors, equal, nodes_in, with_replacements
from ...proof.heads import Heads
from ...proof.lookups import angles_of
from ...proof.match import Match, matches
from ...proof.samples import Sampler
from ...torch_ops.projection import Cut
from . import linears, operators
from .operators import Settings
from .private import Layout
from .tracing import Layer

_WIDEST_HEAD = 128  # that is projected. No engine has shown a gain for wider ones.


def fused(
    path: Path, kernels: dict[Node, Node], sampler: Sampler, layout: Layout, variant: int, may_project: bool
) -> tuple[Path, Settings]:
    """For a settled path. Steps before the launch's, and those on q after them, stay as they are."""
    attend = next(node for node in path.nodes if node.op == "attend")
    *given, layer = attend.args
    if given[1] is None or given[2] is None:
        layout = layout._replace(heads=layout.heads[:1])
    heads = [Heads(sampler.record, sampler.tokens, *each, layout.dtype) for each in layout.heads]
    sides = _rotations(path, sampler, given, heads)
    options = _options(sides, sampler)._replace(keep_k=layout.is_latent)
    sources = [each.source_of(side) for each, side in zip(heads, sides, strict=False)]
    operands: dict[str, Node | None] = {}
    for name, side in zip("qk", sides, strict=False):
        operands |= {f"{name}_{part}": getattr(side.norm, part, None) for part in ("weight", "bias")}
    if len(heads) > 1:
        v, norm = heads[2].normed_source(given[2])
        if not heads[2].is_view(given[2], norm.result if norm else v):
            raise Refused("it gives attention v in another order than by token")
        sources.append(v)
        if norm is not None:
            operands["v_weight"] = norm.weight
            options = options._replace(v_eps=norm.eps, v_weight_offset=norm.weight_offset)

    cos, sin = angles_of(sides[0].rotation, sampler)
    operands |= {"cos": cos.table, "sin": sin.table, "positions": cos.positions}
    operands = {name: each.by_token(node) for name, each, node in zip("qkv", heads, sources, strict=False)} | operands
    tensors = {name: node for name, node in operands.items() if node is not None}
    is_direct = heads[0].is_view(given[0], sides[0].result)
    own_layout = layout if is_direct else layout._replace(q_dtype=layout.dtype)

    def replaced(settings: Settings, factors: Any, tensors: dict[str, Node]) -> tuple[dict[Node, Node], Node]:
        launch = Node("launch", operators.prologue, (layer, settings, variant, factors, *tensors.values()))
        q, *others = [Node("getitem", operator.getitem, (launch, place)) for place in range(4)]
        new = {sides[0].result: heads[0].like(q, sides[0].result)} if own_layout.q_dtype == layout.dtype else {}
        if not is_direct:
            q = Node("query", _query, (layer, heads[0].by_token(given[0]), layout.q_dtype))
        result = Node("attend", operators.attention, (layer, q, *others))
        return kernels | new | {attend: Node("flatten", "flatten", (result, 1))}, launch

    settings = Settings(own_layout, options._replace(axes=cos.axes), tuple(tensors), cos.view, sin.view)
    new, launch = replaced(settings, (), tensors)
    if may_project and (projection := _projection(sources, heads, settings, sampler)):
        linear, cuts, most = projection
        hidden, module = linear.args
        rest = {name: node for name, node in tensors.items() if name not in ("q", "k", "v")}
        others = [new.get(node, node) for node in (*nodes_in(path.outputs), *rest.values())]
        if linear not in ancestors(others, lambda node: () if node is launch else [new.get(n, n) for n in node.data]):
            matmul = module.linear.matmul
            settings = dataclasses.replace(
                settings, names=("q", *rest), cuts=cuts, outputs=module.width, most_projected=most, matmul=matmul
            )
            new, _ = replaced(settings, Node("factors", linears.factors, (hidden, module, matmul)), rest)
            new[linear] = Node("new_empty", "new_empty", (hidden, tuple(sampler.record[linear].shape)))  # for its shape
    return with_replacements(path, new), settings


def _rotations(path: Path, sampler: Sampler, given: list[Any], heads: list[Heads]) -> list[Match]:
    """Of q, and of k if the layer writes its cache. Norms that one launch cannot hold stay apart."""
    upstream, reason = ancestors(given[:1]), ""
    for fuse_norm in (True, False):
        found, reasons = matches(path, sampler.record, fuse_norm)
        found = [m if m.after_rotation else m._replace(result=m.rotation.result, views_after=()) for m in found]
        ks = [[each] for each in found if heads[1].is_view(given[1], each.result)] if len(heads) > 1 else [[]]
        for sides in [[q, *k] for k in ks for q in found if q.result in upstream and [q] != k]:
            options = {_options([side], sampler)._replace(q_start=0, k_start=0) for side in sides}
            angles = [angles_of(side.rotation, sampler) for side in sides]
            is_apart = {side.result for side in sides}.isdisjoint(ancestors([side.x for side in sides]))
            if len(options) == 1 and equal(angles[0], angles[-1]) and is_apart:
                return sides
        reason = f"its forward {reasons[0]}" if reasons else "it does not rotate"
        if found:
            reason = "it does not rotate q and k alike" if ks else "a step comes between k's rotation and the cache"
    raise Refused(reason)


def _options(sides: list[Match], sampler: Sampler) -> Options:
    """The launch rounds once, as vLLM's compiled code does."""
    options = launches.options_of(sides[0], sampler.record)
    return options._replace(k_start=sides[-1].rotation.formula.start, stepwise=False, out_dtype=None)


def _projection(
    sources: list[Node], heads: list[Heads], settings: Settings, sampler: Sampler
) -> tuple[Node, tuple[Cut, ...], int] | None:
    """The one plain layer that q, k and v are cut from, and up to how many tokens the launch computes it faster."""
    if len(sources) < 3 or settings.layout.is_latent or settings.options.across_heads or heads[0].dim > _WIDEST_HEAD:
        return None
    try:
        columns = [columns_of(node, [], sampler.record) for node in sources]
        cuts = tuple([each.cut(heads[0].dim) for each in columns])
    except Refused:
        return None
    linear = columns[0].linear
    layer = linear.args[1]
    if any(each.linear is not linear for each in columns) or not isinstance(layer, Layer):
        return None
    if not (layer.linear and layer.linear.matmul) or sampler.record[linear.args[0]].strides[-1] != 1:
        return None
    most = linears.token_limit(layer.module, layer.linear.matmul, cuts, settings.layout.dtype)
    return (linear, cuts, most) if most and layer.module.weight.device == sampler.record[linear].device else None


def _query(layer: Any, q: Tensor, dtype: torch.dtype) -> Tensor:
    """As vLLM's attention layer prepares it."""
    return q if q.dtype == dtype else layer.query_quant(q.flatten(1), layer._q_scale)[0].view(q.shape)
