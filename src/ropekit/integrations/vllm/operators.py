"""What a fused forward runs. vLLM traces once for all token counts, so whatever depends on them is in an operator.

The operator stays inside the compiled pieces, and so in prefill's CUDA graphs, where it costs the host nothing. vLLM
allows that for its own cache write too: the slots have a fixed address, and are -1 for the tokens that pad a batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...call.description import Call, Options
from ...call.private import skip_dispatcher
from ...proof.tables import View
from ...torch_ops.operators import LIBRARY
from ...torch_ops.projection import Cut
from ...torch_ops.router import run
from . import linears, private
from .linears import Factors
from .private import LayerName, Layout, attend, attend_to_latent, attention_context, decode_layer_name
from .private import encode_layer_name as encoded

_FACTORS = len(Factors._fields)


@dataclass(frozen=True, eq=False)  # Each call looks its plan up by it, and comparing all this would be slow.
class Settings:
    """Of a launch. Its tensors are those of a `Call` that `names` lists.

    With `cuts`, the operator gets `Factors` in place of the first, "q", which stands for their product.
    """

    layout: Layout
    options: Options
    names: tuple[str, ...]
    cos: View
    sin: View
    cuts: tuple[Cut, ...] = ()  # of the matrix, for q, k and v
    outputs: int = 0  # of the matrix
    most_projected: int = 0  # tokens
    matmul: str = ""  # as in `Linear`


def prologue(layer: Any, settings: Settings, variant: int, factors: Any, *operands: Tensor) -> tuple[Any, ...]:
    """Attention's q, k and v, and room for its result. Only MLA reads k and v from elsewhere than the cache."""
    layout, tensors = settings.layout, [*factors, *operands]

    def new(*shape: int, dtype: torch.dtype = layout.dtype) -> Tensor:
        return tensors[0].new_empty(tensors[0].shape[0], *shape, dtype=dtype)

    # A buffer from the piece before attention has a fixed address, which a CUDA graph of the next one needs.
    output, q = new(*layout.output), new(*layout.heads[0], dtype=layout.q_dtype)
    k, latent = (new(*layout.heads[1]), new(layout.heads[2][1])) if layout.is_latent else (None, None)
    torch.ops.ropekit.vllm_prologue.default(q, k, latent, tensors, variant, encoded(layer.layer_name))
    return q, k, latent, output


def attention(layer: Any, q: Tensor, k: Tensor | None, latent: Tensor | None, output: Tensor) -> Tensor:
    if latent is None:
        attend(q, None, None, output, encoded(layer.layer_name))
    else:
        attend_to_latent(q, latent, k, output, encoded(layer.layer_name))
    return output


def _prologue(
    q: Tensor, k: Tensor | None, v: Tensor | None, tensors: list[Tensor | None], variant: int, name: LayerName
) -> None:
    """Like vLLM's own cache write, it finds the cache and the slots by the layer's name."""
    _, layer, cache, slots = attention_context(decode_layer_name(name))
    settings, tokens = layer.ropekit_settings[variant], q.shape[0]
    layout = settings.layout
    if settings.cuts:
        factors, others = Factors._make(tensors[:_FACTORS]), tensors[_FACTORS:]
        if tokens > settings.most_projected:
            tensors = [linears.multiply(factors, settings.matmul, layout.dtype), *others]
        else:  # The launch computes the product, and needs only its shape.
            tensors = [q.new_empty(tokens, settings.outputs, dtype=layout.dtype), *others, *factors]
    if not cache.numel():  # vLLM is measuring its memory, and attention reads nothing.
        return
    if slots is None:
        slots = q.new_full((tokens,), -1, dtype=torch.int64)
    elif slots.shape[0] != tokens:  # The other tokens pad a CUDA graph's batch.
        slots = F.pad(slots, (0, tokens - slots.shape[0]), value=-1)
    q_scale, k_scale, v_scale = private.scales(layer, layout.is_latent)
    if layout.q_dtype is layout.dtype:
        q_scale = None
    elif q_scale is not None and q_scale.numel() > 1:  # vLLM has one for each head of k.
        q_scale = q_scale.repeat_interleave(q.shape[1] // q_scale.numel())
    run(_describe, (settings,), (q, k, v, q_scale, cache, slots, k_scale, v_scale, *tensors))


def _describe(settings: Settings, q: Tensor, k: Any, v: Any, q_scale: Any, cache: Tensor, *tensors: Any) -> Call:
    (slots, k_scale, v_scale, *tensors), layout = tensors, settings.layout  # type: ignore[assignment]
    named = dict(zip(settings.names, tensors, strict=False))
    named |= {name: cut.of_result(tensors[0]) for name, cut in zip("qkv", settings.cuts, strict=False)}
    call = Call(settings.options, q_out=q, q_out_scale=q_scale, **named)
    call = call._replace(
        cos=settings.cos.of(call.cos, 0).flatten(0, -2), sin=settings.sin.of(call.sin, 0).flatten(0, -2)
    )
    if call.k is None:
        return call
    if cache.dtype != layout.cache_dtype:  # vLLM holds FP8 as bytes.
        cache = cache.view(layout.cache_dtype)
    if layout.is_latent:
        v_cache, k_cache = cache.unsqueeze(2).split([v.shape[-1], k.shape[-1]], -1)
        call = call._replace(k_out=k, v_out=v.unsqueeze(1))
    else:
        k_cache, v_cache = cache.transpose(1, 2).split(q.shape[-1], -1)
    call = call._replace(k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=k_scale, v_scale=v_scale)
    if len(tensors) == len(settings.names):
        return call
    return linears.projecting(call, Factors(*tensors[len(settings.names) :]), settings.matmul, settings.cuts)


LIBRARY.define("vllm_prologue" + torch.library.infer_schema(_prologue, mutates_args=("q", "k", "v")))
LIBRARY.impl("vllm_prologue", _prologue, "CompositeExplicitAutograd")
torch.library.register_fake("ropekit::vllm_prologue", lambda *_: None, lib=LIBRARY)
skip_dispatcher(torch.ops.ropekit.vllm_prologue.default, _prologue)  # It would take a quarter of a layer's host time.
