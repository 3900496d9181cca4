"""Before any request: a fused forward and vLLM's own run on the worker's device, and attention must get the same."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ...proof import Refused
from ...proof.samples import Like
from . import private
from .forward import Fusion, Variant
from .linears import Linear, as_linear

_PAGE_SIZE, _FEW_TOKENS, _FEWEST_POSITIONS = 16, 3, 2048


class _Attended(Exception):
    """Ends a run where attention would start."""


def check(module: nn.Module, layer: Any, fusion: Fusion, config: Any, device: torch.device) -> None:
    layer.ropekit_settings = fusion.settings
    for variant in fusion.variants:
        most = variant.settings.most_projected
        for tokens in [min(_FEW_TOKENS, most), most + 1] if most else [_FEW_TOKENS]:
            run = functools.partial(_seen_by_attention, module, layer, variant, tokens, config, device)
            theirs, ours = run(fusion.own), run(fusion.copy)
            for name in theirs | ours:
                if not _is_close(ours.get(name), theirs.get(name), variant.settings.layout.dtype):
                    raise Refused(f"in the start-up check, {name} differs from vLLM's")


@torch.inference_mode()
def _seen_by_attention(
    module: nn.Module, layer: Any, variant: Variant, tokens: int, config: Any, device: torch.device,
    forward: Callable[..., Any],
) -> dict[str, Any]:  # fmt: skip
    layout, generator, seen = variant.settings.layout, torch.Generator().manual_seed(0), {}

    def sample(form: object) -> Any:
        if type(form) is not Like:
            return tuple(map(sample, form)) if type(form) is tuple else form
        if form.dtype == torch.int64:
            # A server may be allowed more positions than its tables have, and a read past them would stop a GPU.
            rows = getattr(config.model_config.hf_text_config, "max_position_embeddings", None) or _FEWEST_POSITIONS
            length = min(config.model_config.max_model_len, rows)
            return torch.randint(length, form.shape(tokens), generator=generator, device="cpu").to(device)
        return torch.randn(form.shape(tokens), generator=generator, dtype=form.dtype, device="cpu").to(device)

    def project(linear: Linear, x: Tensor) -> Any:
        """Random, since a quantised layer or an adapter may not be ready to run."""
        generator.manual_seed(linear.outputs)
        result = sample(Like(layout.dtype, (*x.shape[:-1], linear.outputs)))
        return (result, None) if linear.returns_pair else result

    def attend(*args: Any, output: Tensor, **others: Any) -> None:
        seen.update({"q": args[0], "the latent": args[1], "k": args[2]} if layout.is_latent else {"q": args[1]})
        seen.update(others, **{"the result's buffer": torch.zeros_like(output)})
        raise _Attended

    pages, width = tokens // _PAGE_SIZE + 2, layer.head_size * (1 if layout.is_latent else 2)
    cache = torch.zeros(pages, _PAGE_SIZE, layer.num_kv_heads, width, dtype=layout.cache_dtype, device=device)
    held = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    slots = torch.randperm(pages * _PAGE_SIZE, generator=generator, device="cpu")[:tokens].to(device)
    arguments = {name: sample(form) for name, form in variant.forms.items()}
    with contextlib.ExitStack() as stack:

        def shadow(owner: object, **values: Any) -> None:
            stack.enter_context(mock.patch.dict(vars(owner), values))

        for each in module.modules():
            linear = as_linear(each)
            if linear is not None and not (linear.matmul and variant.settings.most_projected):
                shadow(each, forward=functools.partial(project, linear))
        shadow(layer, kv_cache=held.squeeze(2) if layout.is_latent else held.transpose(1, 2), forward_impl=attend)
        shadow(layer.impl, forward=attend)
        stack.enter_context(private.forward_context(None, config, slot_mapping={layer.layer_name: slots}))
        with contextlib.suppress(_Attended):
            forward(module, **arguments)
    if not seen:
        raise Refused("in the start-up check, its attention did not run")
    widths = [dim for _, dim in layout.heads[:0:-1]] if layout.is_latent else layer.head_size
    first, second = cache.split(widths, -1)  # Apart, since large values in one would hide an error in the other.
    return seen | {"the cache": first, "the rest of the cache": second}


def _is_close(ours: object, theirs: object, dtype: torch.dtype) -> bool:
    """Within a few roundings of a head's largest value. FP8 is too coarse for that, and is compared on average."""
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return ours is theirs
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    error, size = (ours.float() - theirs.float()).abs(), theirs.float().abs()
    if ours.element_size() == 1:
        return bool(error.sum() <= torch.finfo(ours.dtype).eps / 2 * size.sum())
    return bool((error <= max(4 * torch.finfo(dtype).eps, 1e-5) * size.amax(-1, keepdim=True)).all())
