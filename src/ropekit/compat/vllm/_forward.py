"""The forward pass of a layer that has vLLM's attributes: one of ropekit's, or one of vLLM's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...core.call import Call, Options, as_call
from ...core.dispatch import run
from .._shared import flat_call, needs_grad, new_like, pairing, same_dtype, unpack

# A function of ropekit.axes and its sections. The axes themselves are built only when a plan is.
Sections = tuple[Callable[[Sequence[int]], tuple[int, ...]], tuple[int, ...]]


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
    if isinstance(query, Tensor) and table.device != query.device:
        table = table.to(query.device)
        if not torch.compiler.is_compiling() and not query.is_meta:
            layer.cos_sin_cache = table
    return table


def rotate_in_place(
    layer: Any, positions: Tensor, query: Tensor, key: Any, offsets: Any, sections: Sections | None
) -> tuple[Tensor, Any]:
    settings = (layer.head_size, layer.is_neox_style, sections, True)
    run(_describe, settings, (positions, query, key, table_of(layer, query), offsets))
    return query, key


def rotate_copies(
    layer: Any, positions: Tensor, query: Tensor, key: Any, offsets: Any, sections: Sections | None
) -> tuple[Tensor, Any]:
    """New, differentiable results."""
    settings, table = (layer.head_size, layer.is_neox_style, sections, False), table_of(layer, query)
    if not (torch.compiler.is_compiling() or needs_grad(query, key, table)):
        outs = new_like(query), new_like(key)
        run(_describe, settings, (positions, query, key, table, offsets, *outs))
        return outs
    # Autograd and compilers want the core to allocate. It shapes results like its inputs, which must then have heads.
    call = _describe(settings, positions, query, key, table, offsets)
    q, k = run(as_call, call.options, (call.q, call.k, call.cos, call.sin, call.positions, call.offsets))
    return q.reshape(query.shape), None if key is None else k.reshape(key.shape)


def _describe(
    settings: Any,
    positions: Tensor,
    query: Tensor,
    key: Any,
    table: Tensor,
    offsets: Any,
    q_out: Any = None,
    k_out: Any = None,
) -> Call:
    head_size, is_neox, sections, inplace = settings
    options = Options(
        pairing=pairing(is_neox),
        axes=sections and sections[0](sections[1]),
        stepwise=same_dtype(query, table),
        inplace=inplace,
    )
    return flat_call(Call(options, query, key, *unpack(table), positions, offsets, q_out=q_out, k_out=k_out), head_size)
