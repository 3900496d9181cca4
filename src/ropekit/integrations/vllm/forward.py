"""The forward that a proven attention module gets. It runs eagerly and under vLLM's compiler alike."""

from __future__ import annotations

import dataclasses
import logging
import types
from typing import Any

import torch
from torch import Tensor, nn

from ...call.private import assume_constant_result
from ...compat.vllm._forward import table_of
from . import operators, private
from .private import attend, encode_layer_name
from .prologue import variant
from .proof import HIDDEN, POSITIONS, TABLES, UNREAD, Proof

_warned: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Fusion:
    proof: Proof
    q_dtype: torch.dtype  # as attention takes it
    projects: bool  # whether the launch takes in the qkv projection where that is faster


def install(module: nn.Module, proof: Proof, may_project: bool) -> Fusion:
    layer = getattr(module, proof.parts.attention)
    q_dtype, cache_dtype = private.fp8_dtypes(layer)
    fusion = Fusion(proof, q_dtype or layer.dtype, may_project and _can_project(module, proof, layer.head_size))
    layer.ropekit_forms = {key: form._replace(cache_dtype=cache_dtype) for key, form in proof.forms.items()}
    vars(module).update(ropekit_fusion=fusion, forward=types.MethodType(_forward, module))
    return fusion


def _can_project(module: nn.Module, proof: Proof, head_size: int) -> bool:
    linear = getattr(module, proof.parts.qkv)
    weight = private.plain_weight(linear)
    if weight is None or any(form.options.across_heads for form in proof.forms.values()):
        return False
    with torch.no_grad():
        return operators.prologue_projects(weight.new_empty(1, weight.shape[1]), weight, linear.bias, head_size)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    fusion: Fusion = module.ropekit_fusion
    proof, parts = fusion.proof, fusion.proof.parts
    given = {**dict(zip(proof.defaults, args)), **kwargs}  # noqa: B905
    unproven = "more arguments" if len(args) > len(proof.defaults) else _unproven_argument(proof, given)
    if unproven is not None:
        _warn(f"ropekit leaves a call of {type(module).__name__} to vLLM: its proof does not cover {unproven}")
        return proof.forward(module, *args, **kwargs)

    hidden, layer, linear = given[HIDDEN], getattr(module, parts.attention), getattr(module, parts.qkv)
    if fusion.projects:
        projection = hidden, linear.weight, linear.bias
        qkv = torch.ops.ropekit.vllm_project.default(*projection, layer.head_size)
    else:
        projection, qkv = (None, None, None), _result(linear(hidden))
    angles = given[TABLES] if parts.rope is None else (given[POSITIONS], table_of(getattr(module, parts.rope), qkv))
    weights = [
        None if name is None else private.norm_weight(getattr(module, name)) for name in (parts.q_norm, parts.k_norm)
    ]
    shape, name = (layer.num_heads, layer.head_size), encode_layer_name(layer.layer_name)
    output = torch.empty(hidden.shape[-2], *shape, dtype=layer.dtype, device=hidden.device)
    # No step may come between these two: it would make a compiled piece whose input has no fixed address.
    q = torch.ops.ropekit.vllm_prologue.default(qkv, *shape, fusion.q_dtype, *angles, *weights, *projection, name)
    attend(q, q, q, output, name)  # It reads k and v from the cache.
    result = _result(getattr(module, parts.output)(output.view(*hidden.shape[:-1], shape[0] * shape[1])))
    return (result, None) if parts.returns_pair else result


def _unproven_argument(proof: Proof, given: dict[str, Any]) -> str | None:
    """The name of an argument that is unlike those of the trials, if there is one."""
    hidden, has_tables = given.get(HIDDEN), proof.parts.rope is None
    if not isinstance(hidden, Tensor) or hidden.shape[:-2] != ((1,) if has_tables else ()) or hidden.dim() < 2:
        return HIDDEN
    if has_tables:
        tables = given.get(TABLES)
        if not isinstance(tables, (tuple, list)) or len(tables) != 2:
            return TABLES
        for table in tables:
            if not isinstance(table, Tensor) or table.shape[:-2] != (1,) or variant(table) not in proof.forms:
                return TABLES
    elif not isinstance(given.get(POSITIONS), Tensor) or variant(given[POSITIONS]) not in proof.forms:
        return POSITIONS
    for name, value in given.items():
        if name not in ((HIDDEN, TABLES, UNREAD) if has_tables else (HIDDEN, POSITIONS)):
            default = proof.defaults.get(name)
            if value is not default and not (value is False and default is None):
                return name
    return None


def _result(returned: Any) -> Tensor:
    """A linear layer's, without the None that it may put beside it."""
    return returned[0] if isinstance(returned, tuple) else returned


@assume_constant_result  # so that compiled code warns as it is traced
def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logging.getLogger(private.LOGGER).warning(message)
