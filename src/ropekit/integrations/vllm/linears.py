"""vLLM's linear layers: which of them the launch can compute, and from which tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...call.description import Call
from ...call.operands import SCALE_GROUP
from ...torch_ops import projection
from ...torch_ops.projection import Cut
from . import private
from .private import compiled_ops

# Hopper's. Each is one opaque matmul, so the compiler loses nothing when an operator hides it.
FP8_KERNELS = ("CutlassFp8LinearKernel", "CutlassFp8BlockLinearKernel", "DeepGemmFp8BlockLinearKernel")
# Those that only call their kernel. Others may transform its input or its result.
FP8_METHODS = (
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "Fp8PerBlockOnlineLinearMethod",
    "Fp8PtpcOnlineLinearMethod",
    "FBGEMMFp8LinearMethod",
    "CompressedTensorsLinearMethod",
    "ModelOptLinearMethod",
)
PLAIN = "F.linear"
_kernels: dict[str, Any] = {}  # by `Linear.matmul`. They hold no weights.


class Linear(NamedTuple):
    outputs: int  # on this rank
    returns_pair: bool  # the result, then None
    matmul: str  # all that it does: PLAIN, or an FP8 kernel and its settings. Empty for anything else.


class Factors(NamedTuple):
    """As the layer's matmul takes them."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    x_scale: Tensor | None
    weight_scale: Tensor | None


def as_linear(module: nn.Module) -> Linear | None:
    layer = getattr(module, "base_layer", module)  # under LoRA
    if not isinstance(layer, private.LinearBase) or layer.skip_bias_add:
        return None
    is_shard = isinstance(layer, private.ColumnParallelLinear) and not layer.gather_output
    is_bare = is_shard and type(module).forward is private.ColumnParallelLinear.forward
    matmul = _matmul(layer) if is_bare and not private.envs.VLLM_BATCH_INVARIANT else ""
    return Linear(layer.output_size_per_partition if is_shard else layer.output_size, layer.return_bias, matmul)


def _matmul(layer: Any) -> str:
    method, kernel = layer.quant_method, _kernel_of(layer)
    if type(kernel).__name__ in FP8_KERNELS and type(method).__name__ in FP8_METHODS:
        _kernels.setdefault(name := f"{type(kernel).__name__}: {kernel.config}", kernel)
        return name
    is_plain = type(method) is private.UnquantizedLinearMethod and not getattr(layer, "use_skinny_gemm", False)
    return PLAIN if is_plain and getattr(method, "_gemm_impl", 0) in (private.default_gemm, private.cuda_gemm) else ""


def _kernel_of(layer: Any) -> Any:
    owner = getattr(layer, "scheme", layer.quant_method)
    return getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)


def _has_blocks(matmul: str) -> bool:
    return "Block" in matmul.partition(":")[0]


def factors(x: Tensor, layer: Any, matmul: str) -> tuple[Any, ...]:
    """The `Factors`, with one token axis. Quantising stays in the graph, where the compiler fuses it with a norm."""
    x = x.flatten(0, -2)
    if matmul == PLAIN:
        return x, layer.weight, layer.bias, None, None
    kernel = _kernel_of(layer)
    stored = kernel._get_layer_params(layer)
    if not _has_blocks(matmul):
        x, x_scale = kernel.quant_fp8(x, *stored[2:])
        return x, stored[0], layer.bias, x_scale, stored[1]
    x, x_scale = kernel.quant_fp8(x, stored.input_scale, stored.input_scale_ub, use_triton=kernel.use_triton)
    return x, stored.weight, layer.bias, x_scale, stored.block_scale


def multiply(given: Factors, matmul: str, dtype: torch.dtype) -> Tensor:
    """With vLLM's own matmul."""
    x, weight, bias, x_scale, weight_scale = given
    if matmul == PLAIN:
        return F.linear(x, weight, bias)
    if _has_blocks(matmul):
        result = _kernels[matmul].apply_block_scaled_mm(A=x, B=weight, As=x_scale, Bs=weight_scale)
        return result if bias is None else result + bias
    # The bare operator, as in vLLM's compiled code. The Python around it takes as long again.
    result = x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)
    compiled_ops.cutlass_scaled_mm.default(result, x, weight, x_scale, weight_scale, bias)
    return result


def projecting(call: Call, given: Factors, matmul: str, cuts: tuple[Cut, ...]) -> Call:
    """The same call, on the layer's product."""
    x, weight, bias, x_scale, scale = given
    rows = weight if matmul == PLAIN or _has_blocks(matmul) else weight.T
    if not rows.is_contiguous():  # The kernel would read it by rows all the same.
        raise ValueError("a qkv weight is no longer contiguous, as it was when loaded: set ROPEKIT_VLLM_PROJECTION=0")
    biases = [None if bias is None else cut.of(bias) for cut in cuts]
    call = projection.projecting(call, x, [cut.of(rows) for cut in cuts], biases, packed=True)
    if x_scale is None or scale is None:
        return call
    if _has_blocks(matmul):
        blocks = [Cut(cut.heads, 1, cut.first // SCALE_GROUP, cut.head_stride // SCALE_GROUP) for cut in cuts]
        q, k, v = [cut.of(scale).expand(-1, SCALE_GROUP, -1) for cut in blocks]
    else:
        q, k, v = [cut.of(scale.view(-1, 1).expand(len(rows), 1)) for cut in cuts]
    x_scale = torch.atleast_2d(x_scale).expand(len(x), -1).unsqueeze(1)
    return call._replace(hidden_scale=x_scale, q_matrix_scale=q, k_matrix_scale=k, v_matrix_scale=v)


def token_limit(layer: Any, matmul: str, cuts: tuple[Cut, ...], dtype: torch.dtype) -> int:
    """Up to how many tokens the launch computes the product faster. 0 if it never does, or cannot."""
    weight, head_dim = layer.weight, cuts[0].head_dim
    if matmul == PLAIN:
        return projection.token_limit(dtype, (weight,), (layer.bias,), head_dim, packed=True)
    sizes = [size for cut in cuts for size in (cut.head_dim, cut.first, cut.head_stride)]
    if dtype.itemsize != 2 or (_has_blocks(matmul) and any(size % SCALE_GROUP for size in sizes)):
        return 0  # A head must be one row of the weight's blocks.
    return projection.most_for(weight, layer.output_size_per_partition // head_dim, head_dim, packed=True)
