"""What a fused forward's graph holds. vLLM traces once for all token counts, so whatever depends on them is in here.

Neither operator writes to an argument, which leaves the compiler no copies to add.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...torch_ops.operators import LIBRARY
from ...torch_ops.projection import kernel_wins
from ...torch_ops.router import run
from .private import LayerName, attention_context, decode_layer_name, scales
from .prologue import describe, variant

PROLOGUE = "ropekit::vllm_prologue"


def prologue_projects(hidden: Tensor, matrix: Tensor, bias: Tensor | None, head_size: int) -> bool:
    return kernel_wins(hidden, (matrix,), (bias,), head_size, (), packed=True)


def _project(hidden: Tensor, matrix: Tensor, bias: Tensor | None, head_size: int) -> Tensor:
    """qkv, or only its shape where the prologue will project. Apart from that, it stays in a piece's CUDA graph."""
    if prologue_projects(hidden, matrix, bias, head_size):
        return _fake_project(hidden, matrix)
    return F.linear(hidden, matrix, bias)


def _fake_project(hidden: Tensor, matrix: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(*hidden.shape[:-1], matrix.shape[0])


def _prologue(
    qkv: Tensor,
    heads: int,
    head_size: int,
    dtype: torch.dtype,
    first: Tensor,
    second: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    hidden: Tensor | None,
    matrix: Tensor | None,
    bias: Tensor | None,
    layer_name: LayerName,
) -> Tensor:
    """q for attention. Like vLLM's own cache write, it finds the cache and the slots by the layer's name."""
    _, layer, cache, slots = attention_context(decode_layer_name(layer_name))
    q = _fake_prologue(qkv, heads, head_size, dtype)
    if not cache.numel():  # vLLM is measuring its memory, and attention reads nothing.
        return q
    tokens = q.shape[0]
    if slots is None:
        slots = qkv.new_full((tokens,), -1, dtype=torch.int64)
    elif slots.shape[0] != tokens:  # The other tokens pad a CUDA graph's batch.
        slots = F.pad(slots, (0, tokens - slots.shape[0]), value=-1)
    q_scale, k_scale, v_scale = scales(layer)
    if q_scale is not None and q_scale.numel() not in (1, heads):  # vLLM has one for each head of k.
        q_scale = q_scale.repeat_interleave(heads // q_scale.numel())
    tensors = (qkv, q, first, second, q_weight, k_weight, cache, slots, q_scale, k_scale, v_scale)
    projects = hidden is not None and matrix is not None and prologue_projects(hidden, matrix, bias, head_size)
    form = layer.ropekit_forms[variant(first)]
    run(describe, (form,), (*tensors, hidden, matrix, bias) if projects else tensors)
    return q


def _fake_prologue(qkv: Tensor, heads: int, head_size: int, dtype: torch.dtype, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape[-2], heads, head_size, dtype=dtype)


for _name, _real, _fake in (("vllm_project", _project, _fake_project), ("vllm_prologue", _prologue, _fake_prologue)):
    LIBRARY.define(_name + torch.library.infer_schema(_real, mutates_args=()))  # type: ignore[arg-type]
    LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ropekit::{_name}", _fake, lib=LIBRARY)  # type: ignore[arg-type]
