"""The rivals' calls for each job, at their lowest entry points and on inputs laid out as they like best."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from fetch_rivals import FOLDER
from workloads import BASE, MROPE_SECTIONS, Inputs

Calls = dict[str, Callable[[int], Any]]  # each returns the rotated q and k as [tokens, heads, head_dim]
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
EPS = 1e-6


@functools.cache
def libraries() -> SimpleNamespace:
    if not (FOLDER / "vllm.so").exists():
        sys.exit("the rivals' kernels are missing: run benchmarks/fetch_rivals.py")
    sys.path.append(str(FOLDER))
    torch.ops.load_library(FOLDER / "vllm.so")
    load = importlib.import_module("tvm_ffi").load_module
    built = {name: load(str(FOLDER / f"{name}.so")) for name in ("flashinfer", "sglang_rope", "sglang_qknorm_rope")}
    names = ("flash_attn_rotary", "liger_rope", "liger_mrope", "lmdeploy_rotary")
    return SimpleNamespace(**built, **{name: importlib.import_module(name) for name in names})


def rivals(job: str, x: Inputs) -> Calls:
    libraries()
    return {"rope": _rope, "mrope": _mrope}.get(job, functools.partial(_fused, job))(x)


def _in_place(x: Inputs, *steps: Callable[[int], Any]) -> Callable[[int], Any]:
    def call(i: int) -> Any:
        for step in steps:
            step(i)
        return x.q[i], x.k[i]

    return call


def _for_liger(x: Inputs) -> tuple[list[torch.Tensor], ...]:
    """Liger would copy slices of a packed qkv first, so it is handed dense copies."""
    dense = x.shape.layout != "BHSD"
    return tuple([(t.contiguous() if dense else t)[None].transpose(1, 2) for t in heads] for heads in (x.q, x.k))


def _from_liger(results: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return [result[0].transpose(0, 1) for result in results[:2]]


def _rope(x: Inputs) -> Calls:
    lib, shape, q, k, positions = libraries(), x.shape, x.q, x.k, x.positions
    interleaved, positions32 = shape.pairing == "interleaved", positions.int()
    cos, sin = (half.contiguous() for half in x.table[positions].chunk(2, -1))
    wide = cos.repeat(1, 2), sin.repeat(1, 2)

    def into(rotate: Callable[..., Any]) -> Callable[[int], Any]:
        def call(i: int) -> Any:
            outs = (q[i], k[i]) if shape.inplace else (torch.empty_like(q[i]), torch.empty_like(k[i]))
            rotate(q[i], k[i], *outs)
            return outs

        return call

    def flash_attn(i: int) -> Any:
        options = {"interleaved": interleaved, "inplace": shape.inplace}
        return [lib.flash_attn_rotary.apply_rotary(t[None], cos, sin, **options)[0] for t in (q[i], k[i])]

    lmdeploy, flashinfer = lib.lmdeploy_rotary.apply_rotary_pos_emb, lib.flashinfer
    calls = {
        "flash-attn": flash_attn,
        "LMDeploy": into(lambda *t: lmdeploy(*t[:2], *((cos, sin) if interleaved else wide), *t[2:], interleaved)),
    }
    if shape.head_dim in (64, 128, 256) and shape.dtype != torch.float32:
        with_table, without = flashinfer.apply_rope_pos_ids_cos_sin_cache, flashinfer.apply_rope_pos_ids
        calls["FlashInfer"] = into(lambda *t: with_table(*t, x.table32, positions, interleaved))
        calls["FlashInfer, no table"] = into(lambda *t: without(*t, positions32, shape.width, interleaved, 1.0, BASE))
    if not interleaved and shape.inplace:
        dense_q, dense_k = _for_liger(x)
        calls["Liger"] = lambda i: _from_liger(lib.liger_rope.rope_forward(dense_q[i], dense_k[i], *wide))
    elif not interleaved:
        strided = lib.liger_rope._rope_strided
        calls["Liger"] = lambda i: [t[0] for t in strided(q[i][None], k[i][None], cos, sin, shape.width, 1, False)]
    if shape.inplace:
        sglang = getattr(lib.sglang_rope, f"{shape.pairing}_{shape.width}_{DTYPES[shape.dtype]}")
        q_span, k_span = ([t[..., : shape.width] for t in heads] for heads in (q, k))
        vllm = torch.ops._C.rotary_embedding.default
        calls["SGLang"] = _in_place(x, lambda i: sglang(q_span[i], k_span[i], x.table32, positions))
        calls["vLLM"] = _in_place(x, lambda i: vllm(positions, q[i], k[i], shape.head_dim, x.table, not interleaved))
    return calls


def _mrope(x: Inputs) -> Calls:
    q, k = _for_liger(x)
    cos, sin = (half.repeat(1, 1, 2)[:, None] for half in x.table[x.three_positions].chunk(2, -1))
    liger = libraries().liger_mrope.qwen2vl_mrope_forward
    return {"Liger": lambda i: _from_liger(liger(q[i], k[i], cos, sin, MROPE_SECTIONS))}


def _fused(job: str, x: Inputs) -> Calls:
    lib, shape, q, k, v, positions, weight = libraries(), x.shape, x.q, x.k, x.v, x.positions, x.weight
    heads, fp8 = (shape.q_heads, shape.k_heads), job.endswith("fp8")

    def vllm_norm(i: int) -> None:
        sizes = (*heads, shape.k_heads, shape.head_dim)
        torch.ops._C.fused_qk_norm_rope.default(x.qkv[i], *sizes, EPS, weight, weight, x.table, True, positions)

    if job == "norm + rope":
        norm = lib.sglang_qknorm_rope.norm
        sglang = _in_place(x, lambda i: norm(q[i], k[i], weight, weight, x.table32, positions, EPS))
        return {"vLLM": _in_place(x, vllm_norm), "SGLang": sglang}

    caches = x.caches(fp8)

    def vllm_store(i: int) -> None:
        store = torch.ops._C_cache_ops.reshape_and_cache_flash.default
        store(k[i], v[i], *caches[i], x.slots, "fp8" if fp8 else "auto", x.scale, x.scale)

    if job == "rope + store":
        flat, store = [[cache.view(x.slot_count, -1) for cache in pair] for pair in caches], lib.sglang_rope.store
        sglang = _in_place(x, lambda i: store(q[i], k[i], v[i], *flat[i], x.table32, positions, x.slots))
        return {"vLLM, two ops": _in_place(x, _rope(x)["vLLM"], vllm_store), "SGLang": sglang}

    outs = [t.new_empty(x.tokens, t.shape[1] * t.shape[2]) for t in (q[0], k[0], v[0])]
    cos, sin = x.table.chunk(2, -1)

    def vllm_fused(i: int) -> Any:
        tensors = (*outs, x.qkv[i], weight, weight, cos, sin, positions, x.slots, *caches[i])
        torch.ops._C.fused_qknorm_rope_cache.default(*tensors, shape.head_dim, *heads, shape.width // 2, EPS, 0.0)
        return outs[0].view_as(q[0]), outs[1].view_as(k[0])

    return {"vLLM, two ops": _in_place(x, vllm_norm, vllm_store), **({} if fp8 else {"vLLM, one op": vllm_fused})}
