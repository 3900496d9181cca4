"""Two faults in how Inductor rebuilds a view that an operator writes. Either would silently write elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ..call import private


def protect_written_views() -> None:
    """Call from the fake implementation of an operator that writes, which Inductor runs before and as it lowers it."""
    lowering = private.inductor_lowering()
    if lowering is None:
        return
    # Without a lowering, an offset that depends on a dynamic size becomes 0: pytorch/pytorch#198068.
    # No release from 2.10 to 2.16 has one. One that does keeps its own.
    offset = torch.ops.aten.sym_storage_offset.default
    if offset not in lowering.lowerings or getattr(lowering.lowerings[offset], "_is_fallback_handler", False):
        lowering.register_lowering(offset)(lambda tensor: _traced_value(lowering.V.graph.current_node))

    # Releases that do not record their inputs' offsets add them twice.
    graph = lowering.V.graph
    node = getattr(graph, "current_node", None)
    if node is not None and not hasattr(graph, "graph_input_storage_offsets"):
        for view in node.all_input_nodes:
            if view.target is torch.ops.aten.as_strided.default and _is_offset_input(view.args[0]):
                raise RuntimeError(
                    f"Inductor in torch {torch.__version__} would write to the wrong place: ropekit writes a slice of "
                    "an input that does not start at its storage's start. Pass the whole buffer and slice it inside "
                    "the compiled function, or use torch 2.13 or later"
                )


def _traced_value(node: Node) -> Any:
    value = node.meta["val"]
    return value.node.expr if isinstance(value, torch.SymInt) else value


def _is_offset_input(node: Node) -> bool:
    return node.op == "placeholder" and bool(node.meta["val"].storage_offset() != 0)
