"""The forward pass of a layer that has vLLM's attributes: one of ropekit's, or one of vLLM's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...call.call import Call
from ...torch_ops.router import run
from .._shared import Sections, run_on_copies, table_call, unpack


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
    if not isinstance(query, Tensor) or table.device == query.device:
        return table
    if torch.compiler.is_compiling() or query.is_meta:
        return table.to(query.device)
    with torch.inference_mode(False):  # A later training step saves the table for its backward.
        layer.cos_sin_cache = table.to(query.device)
    return layer.cos_sin_cache


def rotate_in_place(
    layer: Any, positions: Tensor, query: Tensor, key: Any, offsets: Any, sections: Sections | None
) -> tuple[Tensor, Any]:
    settings = (layer.head_size, layer.is_neox_style, sections)
    run(_describe, settings, (positions, query, key, table_of(layer, query), offsets))
    return query, key


def rotate_copies(
    layer: Any, positions: Tensor, query: Tensor, key: Any, offsets: Any, sections: Sections | None
) -> tuple[Tensor, Any]:
    """New, differentiable results."""
    settings = (layer.head_size, layer.is_neox_style, sections)
    return run_on_copies(_describe, settings, (positions, query, key, table_of(layer, query), offsets))


def _describe(
    head_size: int,
    is_neox: bool,
    sections: Sections | None,
    positions: Tensor,
    query: Tensor,
    key: Any,
    table: Tensor,
    offsets: Any,
    q_out: Any = None,
    k_out: Any = None,
) -> Call:
    return table_call(head_size, is_neox, sections, positions, query, key, unpack(table), offsets, q_out, k_out)
