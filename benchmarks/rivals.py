"""The rivals' calls for each job, at their lowest entry points and on inputs laid out as they like best."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from fetch_rivals import FLASHINFER_FUSED, FOLDER
from workloads import EPS, FP8, MROPE_SECTIONS, PAGE_SIZE, Job, Workload, formula

from ropekit.cli.workload import BASE, Rotation

Calls = dict[str, Rotation]
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@functools.cache
def libraries() -> SimpleNamespace:
    if not (FOLDER / "vllm.so").exists():
        sys.exit("the rivals' kernels are missing: run benchmarks/fetch_rivals.py")
    sys.path.append(str(FOLDER))
    torch.ops.load_library(FOLDER / "vllm.so")
    load = importlib.import_module("tvm_ffi").load_module
    built = {name: load(str(FOLDER / f"{name}.so")) for name in ("flashinfer", "sglang_rope", "sglang_qknorm_rope")}
    names = ("flash_attn_rotary", "liger_rope", "liger_mrope", "lmdeploy_rotary")
    fused = importlib.import_module(FLASHINFER_FUSED)
    fused.cake_build.load_library = lambda name: load(str(FOLDER / f"{name}.so"))
    return SimpleNamespace(**built, **{name: importlib.import_module(name) for name in names}, flashinfer_fused=fused)


def rivals(x: Workload) -> Calls:
    libraries()
    if x.job.store:
        return _stored(x)
    return _mrope(x) if x.axes else _rope(x) if x.job.norm is None else _normed(x)


def compiled(x: Workload) -> Rotation:
    """The job in plain PyTorch, compiled for its sizes. On a packed qkv, it is what engines hand to Inductor."""
    torch._dynamo.config.recompile_limit = 64
    if x.qkv[0] is None:
        tables = x.per_pair(torch.float32 if x.job.angles == "by token" else x.dtype)
        function = torch.compile(formula, dynamic=False)
        return lambda i: function(x.job, x.q[i], x.k[i], *tables, *x.weights)
    function = torch.compile(
        _as_engines_write_it, dynamic=False, options={"combo_kernels": True, "benchmark_combo_kernel": True}
    )
    caches = [[cache.flatten(0, 1).detach() for cache in pair] for pair in x.caches] or [[]] * x.sets
    return lambda i: function(x.job, x.qkv[i], x.table(x.dtype), x.positions, x.weights, x.slots, caches[i])


def _as_engines_write_it(job: Job, qkv: Any, table: Any, positions: Any, weights: Any, slots: Any, caches: Any) -> Any:
    q_heads, k_heads, head_dim, *_ = job.shape
    q, k, v = qkv.view(len(qkv), -1, head_dim).split([q_heads, k_heads, k_heads], 1)
    q, k = formula(job, q, k, *table[positions].chunk(2, -1), *weights)
    for cache, values in zip(caches, (k, v), strict=False):
        cache[slots] = values
    return q, k


def _in_place(x: Workload, *steps: Callable[[int], Any]) -> Callable[[int], Any]:
    def call(i: int) -> Any:
        for step in steps:
            step(i)
        return x.q[i], x.k[i]

    return call


def _for_liger(x: Workload) -> tuple[list[torch.Tensor], ...]:
    """Liger would copy slices of a packed qkv first, so it is handed dense copies."""
    dense = x.job.layout != "BHSD"
    return tuple(
        [(t.clone(memory_format=torch.contiguous_format) if dense else t)[None].transpose(1, 2) for t in heads]
        for heads in (x.q, x.k)
    )


def _from_liger(results: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return [result[0].transpose(0, 1) for result in results[:2]]


def _rope(x: Workload) -> Calls:
    lib, shape, q, k, positions = libraries(), x.shape, x.q, x.k, x.positions
    interleaved, positions32 = shape.pairing == "interleaved", positions.int()
    (cos, sin), table, table32 = x.per_pair(x.dtype), x.table(x.dtype), x.table(torch.float32)
    wide = cos.repeat(1, 2), sin.repeat(1, 2)

    def into(rotate: Callable[..., Any]) -> Callable[[int], Any]:
        def call(i: int) -> Any:
            outs = (q[i], k[i]) if x.job.inplace else (torch.empty_like(q[i]), torch.empty_like(k[i]))
            rotate(q[i], k[i], *outs)
            return outs

        return call

    def flash_attn(i: int) -> Any:
        options = {"interleaved": interleaved, "inplace": x.job.inplace}
        return [lib.flash_attn_rotary.apply_rotary(t[None], cos, sin, **options)[0] for t in (q[i], k[i])]

    lmdeploy, flashinfer = lib.lmdeploy_rotary.apply_rotary_pos_emb, lib.flashinfer
    calls = {
        "flash-attn": flash_attn,
        "LMDeploy": into(lambda *t: lmdeploy(*t[:2], *((cos, sin) if interleaved else wide), *t[2:], interleaved)),
    }
    if shape.head_dim in (64, 128, 256) and x.dtype != torch.float32:
        with_table, without = flashinfer.apply_rope_pos_ids_cos_sin_cache, flashinfer.apply_rope_pos_ids
        calls["FlashInfer"] = into(lambda *t: with_table(*t, table32, positions, interleaved))
        calls["FlashInfer, no table"] = into(
            lambda *t: without(*t, positions32, shape.rotary_dim, interleaved, 1.0, BASE)
        )
    if not interleaved and x.job.inplace:
        dense_q, dense_k = _for_liger(x)
        calls["Liger"] = lambda i: _from_liger(lib.liger_rope.rope_forward(dense_q[i], dense_k[i], *wide))
    elif not interleaved:
        strided = lib.liger_rope._rope_strided
        calls["Liger"] = lambda i: [t[0] for t in strided(q[i][None], k[i][None], cos, sin, shape.rotary_dim, 1, False)]
    if x.job.inplace:
        sglang = getattr(lib.sglang_rope, f"{shape.pairing}_{shape.rotary_dim}_{DTYPES[x.dtype]}")
        q_span, k_span = ([t[..., : shape.rotary_dim] for t in heads] for heads in (q, k))
        vllm = torch.ops._C.rotary_embedding.default
        calls["SGLang"] = _in_place(x, lambda i: sglang(q_span[i], k_span[i], table32, positions))
        calls["vLLM"] = _in_place(x, lambda i: vllm(positions, q[i], k[i], shape.head_dim, table, not interleaved))
    return calls


def _mrope(x: Workload) -> Calls:
    q, k = _for_liger(x)
    cos, sin = (half.repeat(1, 1, 2)[:, None] for half in x.table(x.dtype)[x.positions].chunk(2, -1))
    liger = libraries().liger_mrope.qwen2vl_mrope_forward
    return {"Liger": lambda i: _from_liger(liger(q[i], k[i], cos, sin, MROPE_SECTIONS))}


def _normed(x: Workload) -> Calls:
    (q_heads, k_heads, head_dim, *_), table, table32 = x.shape, x.table(x.dtype), x.table(torch.float32)
    vllm, sglang = torch.ops._C.fused_qk_norm_rope.default, libraries().sglang_qknorm_rope.norm
    sizes = (q_heads, k_heads, k_heads, head_dim)
    return {
        "vLLM": _in_place(x, lambda i: vllm(x.qkv[i], *sizes, EPS, *x.weights, table, True, x.positions)),
        "SGLang": _in_place(x, lambda i: sglang(x.q[i], x.k[i], *x.weights, table32, x.positions, EPS)),
    }


def _stored(x: Workload) -> Calls:
    (q_heads, k_heads, head_dim, width, _), q, k, v, fp8 = x.shape, x.q, x.k, x.v, x.job.store == "FP8"
    cache_dtype, table32 = "fp8" if fp8 else "auto", x.table(torch.float32)

    def vllm_store(i: int) -> None:
        torch.ops._C_cache_ops.reshape_and_cache_flash.default(
            k[i], v[i], *x.caches[i], x.slots, cache_dtype, x.scale, x.scale
        )

    if x.job.norm is None:
        flat, store = (
            [[cache.flatten(0, 1).flatten(1) for cache in pair] for pair in x.caches],
            libraries().sglang_rope.store,
        )
        sglang = _in_place(x, lambda i: store(q[i], k[i], v[i], *flat[i], table32, x.positions, x.slots))
        return {"vLLM": _in_place(x, _rope(x)["vLLM"], vllm_store), "SGLang": sglang}

    in_steps, (cos, sin) = _in_place(x, _normed(x)["vLLM"], vllm_store), x.table(x.dtype).chunk(2, -1)
    q_outs = [t.flatten(1).to(FP8 if fp8 else x.dtype, copy=True) for t in q]
    others = [t.flatten(1).clone() for t in (k[0], v[0])]

    def vllm_fused(i: int) -> Any:
        tensors = (q_outs[i], *others, x.qkv[i], *x.weights, cos, sin, x.positions, x.slots, *x.caches[i])
        scales = (cache_dtype, 0.5, x.scale, x.scale) if fp8 else ()
        torch.ops._C.fused_qknorm_rope_cache.default(
            *tensors, head_dim, q_heads, k_heads, width // 2, EPS, 0.0, *scales
        )
        return q_outs[i], None

    def vllm_fp8(i: int) -> Any:
        in_steps(i)
        torch.ops._C.static_scaled_fp8_quant.default(q_outs[i], q[i].flatten(1), x.scale)
        return q_outs[i], None

    calls = {"vLLM": vllm_fp8 if fp8 else in_steps, "vLLM, one op": vllm_fused}
    return calls | {"FlashInfer": _flashinfer_fp8(x, q_outs)} if fp8 else calls


def _flashinfer_fp8(x: Workload, q_outs: list[torch.Tensor]) -> Rotation:
    """It takes requests and their pages in place of slots: one for each token that decodes, or else one in all."""
    if x.decodes:
        lengths, bounds = x.positions + 1, torch.arange(x.tokens + 1, device=x.device)
        pages = x.pages[: x.tokens, None].repeat(1, int(x.positions.max()) // PAGE_SIZE + 1)
    else:
        lengths, bounds, pages = x.positions[-1:] + 1, x.positions.new_tensor([0, x.tokens]), x.pages[None]
    requests, table = [t.int() for t in (lengths, bounds, pages)], x.table(torch.float32)
    options = {"q_scale_inv": 1 / x.scale, "qk_norm_policy": 2, "enable_pdl": True}
    options |= {"q_norm_weight": x.weights[0].float(), "k_norm_weight": x.weights[1].float()}
    fused = libraries().flashinfer_fused.cake_fused_qk_rmsnorm_rope_quantize_fp8_append_paged_kv_cache
    outs = [out.view(x.q[0].shape) for out in q_outs]
    return lambda i: fused(
        x.qkv[i], table, *requests, x.caches[i], not x.decodes, x.scale, x.scale, 2, out_q=outs[i], **options
    )
