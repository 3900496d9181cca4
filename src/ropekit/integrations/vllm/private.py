"""Every private name of vLLM that the plugin uses.

Each is imported on first use: vLLM loads plugins early, and in processes that must not import its layers.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

RELEASE = "0.35"  # whose attention layer and cache writes the fused forward stands in for
LOGGER = "vllm.plugins.ropekit"  # Only loggers below vLLM's show by default.

_LAYERS = "vllm.model_executor.layers"
_NAMES = {
    "Attention": f"{_LAYERS}.attention.attention:Attention",
    "MLAAttention": f"{_LAYERS}.attention:MLAAttention",
    "attention_context": f"{_LAYERS}.attention.attention:get_attention_context",
    "attend": "torch:ops.vllm.unified_attention_with_output",
    "LinearBase": f"{_LAYERS}.linear:LinearBase",
    "ColumnParallelLinear": f"{_LAYERS}.linear:ColumnParallelLinear",
    "UnquantizedLinearMethod": f"{_LAYERS}.linear:UnquantizedLinearMethod",
    "default_gemm": f"{_LAYERS}.utils:default_unquantized_gemm",
    "cuda_gemm": f"{_LAYERS}.utils:cuda_unquantized_gemm",
    "LayerName": "vllm.utils.torch_utils:LayerNameType",
    "encode_layer_name": "vllm.utils.torch_utils:_encode_layer_name",
    "decode_layer_name": "vllm.utils.torch_utils:_resolve_layer_name",
    "WorkerBase": "vllm.v1.worker.worker_base:WorkerBase",
    "replaced_layers": "vllm.model_executor.custom_op:op_registry_oot",
    "settings": "vllm.envs:environment_variables",
}
NEEDED_AT_START = ("WorkerBase", "replaced_layers", "settings")
ROPE_PACKAGE = f"{_LAYERS}.rotary_embedding"
_CACHE_WRITE = "vllm::unified_kv_cache_update"
# They keep k beside v, as [pages, heads, page_size, 2 * head_size], and read both from there alone.
_BACKENDS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionImpl",
)
_FP8_CACHES = ("fp8", "fp8_e4m3")
_WEIGHT_OFFSETS = {
    f"{_LAYERS}.layernorm.RMSNorm": 0.0,
    f"{_LAYERS}.layernorm.GemmaRMSNorm": 1.0,
    "vllm.model_executor.models.transformers.fusers.rms_norm.TPAwareRMSNorm": 0.0,
    "vllm.model_executor.models.transformers.fusers.rms_norm.TPAwareGemmaRMSNorm": 1.0,
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    return _find(name)


def _find(name: str) -> Any:
    return pkgutil.resolve_name(_NAMES[name])


def class_path(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"


def mismatch() -> str | None:
    """How this vLLM differs from the one that the plugin knows, if it does."""
    import vllm

    if not vllm.__version__.startswith(f"{RELEASE}."):
        return f"this is vLLM {vllm.__version__}, and ropekit knows the attention layer of {RELEASE}"
    return missing(_NAMES)


def missing(names: Iterable[str]) -> str | None:
    for name in names:
        try:
            _find(name)
        except (ImportError, AttributeError):
            return f"this vLLM has no {_NAMES[name].replace(':', '.')}"
    return None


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


def attention_layers(config: Any) -> dict[str, nn.Module]:
    kinds = _find("Attention"), _find("MLAAttention")
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, kinds)}


def split_as_the_cache_write(config: Any, operator: str) -> None:
    """Where vLLM keeps its cache write out of the compiled pieces, this operator stays out too."""
    splitting = config.compilation_config.splitting_ops or []
    if _CACHE_WRITE in splitting and operator not in splitting:
        splitting.append(operator)


def obstacle(layer: Any, config: Any) -> str | None:
    """Why ropekit cannot write this attention layer's cache, if it cannot."""
    parallel = config.parallel_config
    if type(layer) is not _find("Attention"):
        return f"it is a {type(layer).__name__}"
    if class_path(layer.impl) not in _BACKENDS or layer.attn_backend.forward_includes_kv_cache_update:
        return f"its backend is {layer.attn_backend.get_name()}, not FlashAttention or Triton attention"
    if layer.attn_type != "decoder" or layer.kv_cache_update_bypass or layer.head_size_v != layer.head_size:
        return "it does not write k and v to its cache in the usual way"
    if layer.kv_sharing_target_layer_name is not None:
        return "it shares another layer's cache"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "context parallelism is on"
    if layer.kv_cache_dtype not in ("auto", str(layer.dtype).removeprefix("torch."), *_FP8_CACHES):
        return f"its cache's format is {layer.kv_cache_dtype}"
    if any(scale is not None and scale.numel() not in (1, layer.num_kv_heads) for scale in scales(layer)):
        return "its FP8 scales are neither one for all heads nor one for each"
    return None


def fp8_dtypes(layer: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """Of q as attention takes it, and of the cache; None for each that is not FP8."""
    from vllm.platforms import current_platform

    q_scale, k_scale, _ = scales(layer)
    fp8 = current_platform.fp8_dtype()
    return None if q_scale is None else fp8, None if k_scale is None else fp8


def scales(layer: Any) -> tuple[Any, Any, Any]:
    """Of q, k and v; None for each that is not FP8. Reloading the weights may replace them."""
    if layer.kv_cache_dtype not in _FP8_CACHES:
        return None, None, None
    quantises_q = layer.query_quant is not None and layer.impl.supports_quant_query_input
    return layer._q_scale if quantises_q else None, layer._k_scale, layer._v_scale


class Norm(NamedTuple):
    eps: float
    weight_offset: float
    width: int
    has_weight: bool


def as_norm(module: Any) -> Norm | None:
    offset = _WEIGHT_OFFSETS.get(class_path(module))
    if offset is None or getattr(module, "variance_size_override", None) is not None:
        return None
    return Norm(float(module.variance_epsilon), offset, len(module.weight), norm_weight(module) is not None)


def norm_weight(module: Any) -> Tensor | None:
    return module.weight if getattr(module, "pass_weight", True) else None


class Linear(NamedTuple):
    inputs: int
    outputs: int  # on this rank
    returns_pair: bool  # the result, then None


def as_linear(module: Any) -> Linear | None:
    layer = getattr(module, "base_layer", module)  # under LoRA
    if not isinstance(layer, _find("LinearBase")) or layer.skip_bias_add:
        return None
    is_shard = isinstance(layer, _find("ColumnParallelLinear")) and not layer.gather_output
    outputs = layer.output_size_per_partition if is_shard else layer.output_size
    return Linear(layer.input_size, outputs, layer.return_bias)


def plain_weight(linear: Any) -> Tensor | None:
    """The layer's weight, if all that it does is `F.linear(x, linear.weight, linear.bias)`."""
    from vllm import envs

    is_plain = (
        type(linear).forward is _find("ColumnParallelLinear").forward
        and not linear.gather_output
        and type(linear.quant_method) is _find("UnquantizedLinearMethod")
        and getattr(linear.quant_method, "_gemm_impl", None) in (_find("default_gemm"), _find("cuda_gemm"))
        and not getattr(linear, "use_skinny_gemm", False)
        and not envs.VLLM_BATCH_INVARIANT
    )
    return linear.weight if is_plain else None
