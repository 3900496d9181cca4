"""The private names of vLLM that the plugin uses, and what it reads from vLLM's layers.

Each name is imported on first use: vLLM loads plugins early, and in processes that must not import its layers.
"""

from __future__ import annotations

import ast
import functools
import logging
import pkgutil
import re
from collections.abc import Callable, Iterable
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...proof import Refused, source

logger = logging.getLogger("vllm.plugins.ropekit")  # Only loggers below vLLM's show by default.

_LAYERS, _BACKENDS = "vllm.model_executor.layers", "vllm.v1.attention.backends"
NEEDED_AT_START = {
    "WorkerBase": "vllm.v1.worker.worker_base:WorkerBase",
    "settings": "vllm.envs:environment_variables",
}
NAMES = NEEDED_AT_START | {
    "module_call": "torch:nn.Module._call_impl",
    "Attention": f"{_LAYERS}.attention.attention:Attention",
    "MLAAttention": f"{_LAYERS}.attention:MLAAttention",
    "AttentionLayerBase": f"{_LAYERS}.attention_layer_base:AttentionLayerBase",
    "MambaBase": f"{_LAYERS}.mamba.abstract:MambaBase",
    "attention_context": f"{_LAYERS}.attention.attention:get_attention_context",
    "forward_context": "vllm.forward_context:set_forward_context",
    "attend": "torch:ops.vllm.unified_attention_with_output",
    "attend_to_latent": "torch:ops.vllm.unified_mla_attention_with_output",
    "write_latent": "vllm.v1.attention.backend:MLAAttentionImpl.do_kv_cache_update",
    "CustomOp": "vllm.model_executor.custom_op:CustomOp",
    "IrOp": "vllm.ir.op:IrOp",
    "LinearBase": f"{_LAYERS}.linear:LinearBase",
    "ColumnParallelLinear": f"{_LAYERS}.linear:ColumnParallelLinear",
    "UnquantizedLinearMethod": f"{_LAYERS}.linear:UnquantizedLinearMethod",
    "default_gemm": f"{_LAYERS}.utils:default_unquantized_gemm",
    "cuda_gemm": f"{_LAYERS}.utils:cuda_unquantized_gemm",
    "compiled_ops": "torch:ops._C",  # Only a GPU's build fills it.
    "LayerName": "vllm.utils.torch_utils:LayerNameType",
    "encode_layer_name": "vllm.utils.torch_utils:_encode_layer_name",
    "decode_layer_name": "vllm.utils.torch_utils:_resolve_layer_name",
    "platform": "vllm.platforms:current_platform",
    "envs": "vllm.envs",
}
FLASHINFER = f"{_BACKENDS}.flashinfer.FlashInferImpl"
# They keep k beside v, as [pages, heads, page_size, 2 * head_size], and read both from there alone.
KNOWN_BACKENDS = (
    f"{_BACKENDS}.flash_attn.FlashAttentionImpl",
    f"{_BACKENDS}.triton_attn.TritonAttentionImpl",
    FLASHINFER,
)
_FP8_CACHES = ("fp8", "fp8_e4m3")


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return _find(name)


def _find(name: str) -> Any:
    return pkgutil.resolve_name(NAMES[name])


def require(names: Iterable[str]) -> None:
    for name in names:
        try:
            _find(name)
        except (ImportError, AttributeError):
            raise Refused(f"this vLLM has no {NAMES[name].replace(':', '.')}") from None


def add_setting(name: str, value: str) -> None:
    """vLLM keys its compile cache on its settings, and hands those that are in the environment to Ray's workers."""
    _find("settings")[name] = lambda: value


def wrap_model_loading(wrapper: Callable[..., None]) -> None:
    """Each worker's `load_model(...)` becomes `wrapper(worker, load_model, ...)`, whatever its class."""
    base = _find("WorkerBase")
    original = getattr(base.__init__, "ropekit_original", base.__init__)  # vLLM may load a plugin twice.

    @functools.wraps(original)
    def initialise(worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        worker.load_model = functools.partial(wrapper, worker, worker.load_model)

    vars(initialise)["ropekit_original"] = original
    base.__init__ = initialise


def give_stack_room(model: nn.Module) -> None:
    """Python 3.11 and 3.12 map and unmap memory at each call that passes the end of a 16 KB piece of their stack.

    Where that end falls in a layer's calls is luck, which the plugin's frames change, and can cost a fifth of a step's
    host time. A frame of 256 KB starts a piece with as much to spare. That maps memory once, which a step that only
    replays a graph would feel, so the frame goes around the model and not around the step.
    """

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(self)._call_impl(self, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=2**15)
    vars(model)["_call_impl"] = MethodType(call, model)


def keep_rewritten_source(config: Any) -> None:
    """The Transformers backend edits a forward's syntax tree and compiles that. No file has the result."""

    def remembering(tree: Any, *args: Any, **kwargs: Any) -> CodeType:
        code = compile(tree, *args, dont_inherit=True, **kwargs)
        if isinstance(tree, ast.Module) and len(tree.body) == 1 and isinstance(tree.body[0], ast.FunctionDef):
            source.remember([each for each in code.co_consts if isinstance(each, CodeType)][-1], tree.body[0])
        return code

    if config.model_config.using_transformers_backend():
        vars(pkgutil.resolve_name("vllm.model_executor.models.transformers.fx_utils"))["compile"] = remembering


def attention_layers(config: Any) -> dict[str, nn.Module]:
    """Recurrent layers, and the caches of indexers and the like, have the same base class."""
    return {
        name: layer
        for name, layer in config.compilation_config.static_forward_context.items()
        if isinstance(layer, _find("AttentionLayerBase"))
        and not (isinstance(layer, _find("MambaBase")) or re.search("(Cache|State)$", type(layer).__name__))
    }


class Layout(NamedTuple):
    """What the launch must know of an attention layer. With MLA, v is the latent."""

    heads: tuple[tuple[int, int], ...]  # how many of which size, for q, k and v; for q alone if it writes no cache
    output: tuple[int, ...]  # the shape of a token's result
    dtype: torch.dtype
    q_dtype: torch.dtype  # as attention takes it
    cache_dtype: torch.dtype
    is_latent: bool
    backends: tuple[str, ...]


def layout_of(layer: Any, config: Any) -> Layout:
    """Refuses a layer whose cache ropekit cannot write."""
    is_latent, parallel = isinstance(layer, _find("MLAAttention")), config.parallel_config
    if not is_latent and not isinstance(layer, _find("Attention")):
        raise Refused(f"it is a {type(layer).__name__}")
    dtype, impl = getattr(layer, "dtype", config.model_config.dtype), layer.impl
    backends = tuple([f"{type(each).__module__}.{type(each).__name__}" for each in impl.get_impl_variants()])
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Refused("context parallelism is on")
    if layer.kv_cache_dtype not in ("auto", str(dtype).removeprefix("torch."), *_FP8_CACHES):
        raise Refused(f"its cache's format is {layer.kv_cache_dtype}")
    if any(scale is not None and scale.numel() not in (1, layer.num_kv_heads) for scale in scales(layer, is_latent)):
        raise Refused("its FP8 scales are neither one for all heads nor one for each")
    if is_latent:
        if layer.use_sparse or layer.hisparse_cache is not None:
            raise Refused("it has a sparse indexer")
        is_known = type(impl).do_kv_cache_update is _find("write_latent") and getattr(layer, "writes_kv_cache", True)
        heads = [(layer.num_heads, layer.qk_head_dim), (1, layer.qk_rope_head_dim), (1, layer.kv_lora_rank)]
    else:
        if not {*backends} <= {*KNOWN_BACKENDS} or layer.attn_backend.forward_includes_kv_cache_update:
            name = layer.attn_backend.get_name()
            raise Refused(f"its backend is {name}, not FlashAttention, FlashInfer or Triton attention")
        is_known = layer.attn_type == "decoder" and layer.head_size_v == layer.head_size
        heads = [(layer.num_heads, layer.head_size)]
        heads += [(layer.num_kv_heads, layer.head_size)] * 2 * (layer.kv_sharing_target_layer_name is None)
    if not is_known:
        raise Refused("it does not write k and v to its cache in the usual way")
    q, cache = [dtype if scale is None else _find("platform").fp8_dtype() for scale in scales(layer, is_latent)[:2]]
    output = (layer.num_heads * layer.v_head_dim,) if is_latent else heads[0]
    return Layout(tuple(heads), output, dtype, q, cache, is_latent, backends)


def scales(layer: Any, is_latent: bool) -> tuple[Tensor | None, ...]:
    """Of q, k and v; None for each that is not FP8. Reloading the weights may replace them."""
    if layer.kv_cache_dtype not in _FP8_CACHES:
        return None, None, None
    if is_latent:
        return None, layer._k_scale, layer._k_scale
    quantises_q = layer.query_quant is not None and layer.impl.supports_quant_query_input
    return layer._q_scale if quantises_q else None, layer._k_scale, layer._v_scale
