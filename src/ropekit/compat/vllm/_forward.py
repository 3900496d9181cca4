"""The forward pass of a layer that has vLLM's attributes: one of ropekit's, or one of vLLM's own."""

from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...call import private
from ...call.description import Call
from ...torch_ops.router import run
from .._shared import Sections, run_on_copies, table_call, unpack
from .._tables import outside_modes


def sections_of(layer: Any, positions: Tensor, layout: Any = None) -> Sections | None:
    """An M-RoPE layer's sections, or None for the one-axis positions of text."""
    if not isinstance(positions, Tensor) or positions.dim() == 1:
        return None
    if not layer.mrope_section:
        raise ValueError(f"positions has shape {list(positions.shape)}, but without mrope_section it must be [tokens]")
    return layout or (axes.interleaved if layer.mrope_interleaved else axes.chunked), tuple(layer.mrope_section)


def table_of(layer: Any, query: Tensor) -> Tensor:
    """The layer's table, which follows query to its device as in vLLM."""
    table = layer.cos_sin_cache
    if type(table) is type(query) and table.device == query.device:
        return table
    if not isinstance(query, Tensor) or not isinstance(table, Tensor):  # left for the checks to name
        return table
    if torch.compiler.is_compiling():
        return table.to(query.device)
    if private.is_faking():  # This operator is how a real tensor enters a fake mode.
        return (torch.ops.aten.lift_fresh_copy(table) if type(table) is Tensor else table).to(query.device)
    if getattr(layer, "_has_fake_table", False) and type(table) not in (Tensor, torch.nn.Parameter):
        layer._build_table(table.dtype)
        table = layer.cos_sin_cache
    if query.is_meta:
        return table.to(query.device)
    if table.device != query.device:
        layer.cos_sin_cache = outside_modes(lambda: table.to(query.device), query.device)
    return layer.cos_sin_cache


def rotate_in_place(
    layer: Any, positions: Tensor, query: Tensor, key: Tensor | None, offsets: Tensor | None, sections: Sections | None
) -> tuple[Tensor, Tensor | None]:
    settings = (layer.head_size, layer.is_neox_style, sections)
    run(_describe, settings, (positions, query, key, table_of(layer, query), offsets))
    return query, key


def rotate_copies(
    layer: Any, positions: Tensor, query: Tensor, key: Tensor | None, offsets: Tensor | None, sections: Sections | None
) -> tuple[Tensor, Tensor | None]:
    """New, differentiable results."""
    settings = (layer.head_size, layer.is_neox_style, sections)
    return run_on_copies(_describe, settings, (positions, query, key, table_of(layer, query), offsets))


def _describe(
    head_size: int,
    is_neox: bool,
    sections: Sections | None,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    table: Tensor,
    offsets: Tensor | None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
) -> Call:
    return table_call(head_size, is_neox, sections, positions, query, key, unpack(table), offsets, q_out, k_out)
