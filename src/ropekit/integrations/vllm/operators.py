"""What a fused forward runs. vLLM traces once for all token counts, so whatever depends on them is in an operator.

The operators stay inside the compiled pieces, and so in prefill's CUDA graphs, where they cost the host nothing. vLLM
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


@dataclass(frozen=True, eq=False)  # Each call looks its plan up by it, and comparing all this would be slow.
class Settings:
    """Of a launch. Its tensors are those of a `Call` that `names` lists, then any `Factors`."""

    layout: Layout
    options: Options
    names: tuple[str, ...]
    cos: View
    sin: View
    cuts: tuple[Cut, ...] = ()  # of the matrix, for q, k and v
    most_projected: int = 0  # tokens
    matmul: str = ""  # as in `Linear`


def project(hidden: Tensor, factors: tuple[Any, ...], outputs: int, settings: Settings) -> Tensor:
    limits = settings.matmul, outputs, hidden.dtype, settings.most_projected
    result = torch.ops.ropekit.vllm_project.default(factors[0], [*factors[1:]], *limits)
    return result if hidden.dim() == 2 else result.view(*hidden.shape[:-1], outputs)


def prologue(layer: Any, settings: Settings, variant: int, factors: Any, *tensors: Tensor) -> tuple[Any, ...]:
    """Attention's q, k and v, and room for its result. Only MLA reads k and v from elsewhere than the cache."""
    layout, q = settings.layout, tensors[0]
    # A buffer from the piece before attention has a fixed address, which a CUDA graph of the next one needs.
    output, q_out = q.new_empty(q.shape[0], *layout.output), q.new_empty(q.shape, dtype=layout.q_dtype)
    k = latent = None
    if layout.is_latent:
        k, latent = q.new_empty(q.shape[0], *layout.heads[1]), q.new_empty(q.shape[0], layout.heads[2][1])
    torch.ops.ropekit.vllm_prologue.default(q_out, k, latent, [*tensors, *factors], variant, encoded(layer.layer_name))
    return q_out, k, latent, output


def attention(layer: Any, q: Tensor, k: Tensor | None, latent: Tensor | None, output: Tensor) -> Tensor:
    if latent is None:
        attend(q, None, None, output, encoded(layer.layer_name))
    else:
        attend_to_latent(q, latent, k, output, encoded(layer.layer_name))
    return output


def _project(
    x: Tensor, others: list[Tensor | None], matmul: str, outputs: int, dtype: torch.dtype, most: int
) -> Tensor:
    """qkv, or only its shape where the prologue will project."""
    if x.shape[0] <= most:
        return _fake_project(x, others, matmul, outputs, dtype, most)
    return linears.multiply(Factors._make([x, *others]), matmul, outputs, dtype)


def _fake_project(x: Tensor, others: object, matmul: str, outputs: int, dtype: torch.dtype, most: int) -> Tensor:
    return x.new_empty(x.shape[0], outputs, dtype=dtype)


def _prologue(
    q: Tensor, k: Tensor | None, v: Tensor | None, tensors: list[Tensor | None], variant: int, name: LayerName
) -> None:
    """Like vLLM's own cache write, it finds the cache and the slots by the layer's name."""
    _, layer, cache, slots = attention_context(decode_layer_name(name))
    settings, tokens = layer.ropekit_settings[variant], q.shape[0]
    layout = settings.layout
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
    if tokens > settings.most_projected:
        tensors = tensors[: len(settings.names)]
    run(_describe, (settings,), (q, k, v, q_scale, cache, slots, k_scale, v_scale, *tensors))


def _describe(settings: Settings, q: Tensor, k: Any, v: Any, q_scale: Any, cache: Tensor, *tensors: Any) -> Call:
    (slots, k_scale, v_scale, *tensors), layout = tensors, settings.layout  # type: ignore[assignment]
    call = Call(settings.options, q_out=q, q_out_scale=q_scale, **dict(zip(settings.names, tensors, strict=False)))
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


LIBRARY.define("vllm_project" + torch.library.infer_schema(_project, mutates_args=()))
LIBRARY.define("vllm_prologue" + torch.library.infer_schema(_prologue, mutates_args=("q", "k", "v")))
for _name, _real, _fake in (("vllm_project", _project, _fake_project), ("vllm_prologue", _prologue, lambda *_: None)):
    skip_dispatcher(getattr(torch.ops.ropekit, _name).default, _real)  # It would take a quarter of a layer's host time.
    LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ropekit::{_name}", _fake, lib=LIBRARY)  # type: ignore[arg-type]
