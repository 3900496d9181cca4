"""The arguments that an attention module may get. Only their names tell, so each call is checked against them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ...proof import Refused
from ...proof.graph import mapped
from ...proof.samples import Like

_TOKENS = 5  # No table has another axis of that size.


def forms_of(function: FunctionType, module: nn.Module, dtype: torch.dtype, worker: Any) -> Iterator[dict[str, Any]]:
    """For each parameter, a `Like`, a tuple of them, or its default."""
    _, *parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    defaults = {each.name: None if each.default is each.empty else each.default for each in named}
    angles = [name for name in ("positions", "position_ids", "position_embeddings") if name in defaults]
    x = next((name for name in defaults if name not in angles), None)
    if x is None:
        raise Refused(f"it belongs to a {type(module).__name__}, which takes no hidden states")
    width = worker.vllm_config.model_config.get_hidden_size()
    if "position_embeddings" in angles:
        given = defaults | {x: Like(dtype, (1, None, width))} | dict.fromkeys(angles, Like(torch.int64, (1, None)))
        for tables in dict.fromkeys(_tables(worker.get_model(), dtype, worker.device)):
            yield given | {"position_embeddings": tables}
        return
    sections = [getattr(each, "mrope_section", None) for each in module.children()]
    for axes in [(), *{(len(each),) for each in sections if each}]:
        yield defaults | {x: Like(dtype, (None, width))} | dict.fromkeys(angles, Like(torch.int64, (*axes, None)))


def _tables(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[Any]:
    """What transformers' RoPE layers give, for each type of layer, and for positions with one axis or three."""
    x, positions = torch.zeros(1, _TOKENS, 1, dtype=dtype, device=device), torch.arange(_TOKENS, device=device)[None]
    for path, name in [each.rpartition(".")[::2] for each, _ in model.named_buffers()]:
        layer = model.get_submodule(path)
        if not name.endswith("inv_freq") and "Rotary" not in type(layer).__name__:
            continue
        layer_type = [name.removesuffix("_inv_freq")] * name.endswith("_inv_freq")
        for given in (positions, positions.expand(3, 1, -1)):
            with contextlib.suppress(Exception):  # Most take only one of the two.
                tables = layer.forward(x, given, *layer_type)
                yield mapped(tables, lambda t: Like(t.dtype, tuple([None if n == _TOKENS else n for n in t.shape])))
