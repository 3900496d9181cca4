"""What compiled graphs need besides the operators: keys for their caches, and care for views that are written."""

from __future__ import annotations

import functools
import hashlib
import importlib
import operator
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..backends import SlowPathWarning
from ..call import private
from ..call.description import Call
from ..plans import choice

KERNEL_DEVICES = ("cuda",)
FIRST_UNTRIED_TORCH = "2.17.0.dev0"  # `lowering.py` builds on parts of Inductor that each release changes.


def key_compiled_graphs() -> None:
    """A graph on disk holds ropekit's code, as its release and its switches made it."""
    if private.dynamo_output() is not None:
        switches = choice.asked_for(), os.environ.get("ROPEKIT_CHECK"), os.environ.get("ROPEKIT_PDL")
        private.add_to_cache_keys("ropekit", f"{_source_digest()} {switches}")


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for part in ("call", "backends", "torch_ops") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def register_lowering(call_of: Callable[..., Call]) -> None:
    """Call from the fake implementation of `rotate_into`, which Inductor runs before it lowers it.

    The projection stays an operator, since only the driver launches its clusters.
    """
    inductor, rotate_into = private.inductor_lowering(), torch.ops.ropekit.rotate_into.default
    if inductor is None or rotate_into in inductor.lowerings:
        return

    def lower(*arguments: Any, **named: Any) -> None:
        _refuse_offset_inputs(inductor.V.graph)
        call = call_of(*arguments, **named)
        if call.hidden is None and getattr(call, call.lead()).get_device().type in KERNEL_DEVICES:
            if torch.__version__ >= FIRST_UNTRIED_TORCH:
                message = f"with torch {torch.__version__}, compiled code launches ropekit's kernel from Python"
                warnings.warn(f"{message}, which takes more host time", SlowPathWarning, stacklevel=1)
            elif importlib.import_module(".lowering", __package__).lower(call):
                return
        inductor.fallback_handler(rotate_into, add_to_fallback_set=False)(*arguments, **named)

    inductor.lowerings[rotate_into] = lower


def protect_written_views(written: list[Tensor]) -> None:
    """Two faults in how PyTorch rebuilds a view that an operator writes. Either would silently write elsewhere."""
    if (output := private.dynamo_output()) is not None:
        output.add_graph_finalizer(functools.partial(_guard_offsets, [x.untyped_storage() for x in written]))
    lowering = private.inductor_lowering()
    if lowering is None:
        return
    # Without a lowering, an offset that depends on a dynamic size becomes 0: pytorch/pytorch#198068.
    # No release from 2.10 to 2.16 has one. One that does keeps its own.
    offset = torch.ops.aten.sym_storage_offset.default
    if offset not in lowering.lowerings or getattr(lowering.lowerings[offset], "_is_fallback_handler", False):
        lowering.register_lowering(offset)(lambda tensor: _traced_value(lowering.V.graph.current_node))


def _refuse_offset_inputs(graph: Any) -> None:
    """Releases that do not record their inputs' offsets add them twice."""
    for view in () if hasattr(graph, "graph_input_storage_offsets") else graph.current_node.all_input_nodes:
        if view.target is torch.ops.aten.as_strided.default and _is_offset_input(view.args[0]):
            raise RuntimeError(
                f"Inductor in torch {torch.__version__} would write to the wrong place: ropekit writes a slice of "
                "an input that does not start at its storage's start. Pass the whole buffer and slice it inside "
                "the compiled function, or use torch 2.13 or later"
            )


def _guard_offsets(storages: list[torch.UntypedStorage], module: GraphModule) -> None:
    """Inputs that may overlap are cut from their buffer at the offsets of the first call. Others need a new graph."""
    inputs = {node: node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")}
    for storage in storages:
        nodes = [node for node, x in inputs.items() if isinstance(x, Tensor) and x.untyped_storage() is storage]
        for index in sorted(private.merged_inputs([inputs[node] for node in nodes])) if len(nodes) > 1 else ():
            if isinstance(offset := inputs[nodes[index]].storage_offset(), int):
                private.guard_storage_offset(nodes[index])
                with module.graph.inserting_before(module.graph.output_node()):
                    module.graph.call_function(operator.mul, (offset, 1))  # The caches on disk overlook offsets too.
                module.recompile()


def _traced_value(node: Node) -> Any:
    value = node.meta["val"]
    return value.node.expr if isinstance(value, torch.SymInt) else value


def _is_offset_input(node: Node) -> bool:
    return node.op == "placeholder" and bool(node.meta["val"].storage_offset() != 0)
