"""Other libraries' kernels, called through their Python functions, in place, on tables made beforehand."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .workload import Rotation, Workload


class Rival(NamedTuple):
    name: str
    module: str
    build: Callable[[ModuleType, Workload], Rotation]
    devices: tuple[str, ...] = ("cuda",)

    def load(self, x: Workload) -> Rotation:
        return self.build(importlib.import_module(self.module), x)


def installed(device: torch.device) -> list[Rival]:
    """Imports none of them."""
    return [r for r in RIVALS if device.type in r.devices and importlib.util.find_spec(r.module.partition(".")[0])]


def _in_place(x: Workload, rotate: Callable[[Tensor, Tensor], object], view: Callable[[Tensor], Tensor]) -> Rotation:
    views = [(view(q), view(k)) for q, k in zip(x.q, x.k, strict=True)]

    def call(i: int) -> tuple[Tensor, Tensor]:
        rotate(*views[i])
        return x.q[i], x.k[i]

    return call


def _flat(heads: Tensor) -> Tensor:
    return heads.view(len(heads), -1)


def _vllm(ops: ModuleType, x: Workload) -> Rotation:
    rest = x.shape.head_dim, x.table(x.dtype), not x.interleaved
    return _in_place(x, lambda q, k: ops.rotary_embedding(x.positions, q, k, *rest), _flat)


def _sglang(ops: ModuleType, x: Workload) -> Rotation:
    table, width = x.table(torch.float32), x.shape.rotary_dim
    return _in_place(
        x,
        lambda q, k: ops.apply_rope_inplace(q, k, table, x.positions, is_neox=not x.interleaved),
        lambda heads: heads[..., :width],
    )


def _flashinfer(ops: ModuleType, x: Workload) -> Rotation:
    rest = x.shape.head_dim, x.table(torch.float32), not x.interleaved
    return _in_place(x, lambda q, k: ops.apply_rope_with_cos_sin_cache_inplace(x.positions, q, k, *rest), _flat)


def _flash_attn(ops: ModuleType, x: Workload) -> Rotation:
    cos, sin = x.per_pair(x.dtype)
    return _in_place(
        x,
        lambda q, k: [ops.apply_rotary_emb(t, cos, sin, interleaved=x.interleaved, inplace=True) for t in (q, k)],
        lambda heads: heads[None],
    )


def _lmdeploy(ops: ModuleType, x: Workload) -> Rotation:
    cos, sin = x.per_pair(x.dtype) if x.interleaved else x.per_value(x.dtype)
    options = {"complex_mode": True} if x.interleaved else {}  # Older releases lack the keyword.
    return _in_place(
        x, lambda q, k: ops.apply_rotary_pos_emb(q, k, cos, sin, q_embed=q, k_embed=k, **options), lambda heads: heads
    )


def _liger(ops: ModuleType, x: Workload) -> Rotation:
    if x.interleaved:
        raise NotImplementedError("it rotates half pairs only")
    cos, sin = (t[None] for t in x.per_value(x.dtype))
    # It would copy slices of a packed qkv first, so it is handed dense copies.
    q, k = ([t.contiguous()[None].transpose(1, 2) for t in heads] for heads in (x.q, x.k))
    return lambda i: [t.transpose(1, 2) for t in ops.liger_rotary_pos_emb(q[i], k[i], cos, sin)]


RIVALS = [
    Rival("vLLM", "vllm._custom_ops", _vllm, ("cuda", "cpu")),
    Rival("SGLang", "sglang.kernels.ops.attention.rope", _sglang),
    Rival("FlashInfer", "flashinfer.rope", _flashinfer),
    Rival("flash-attn", "flash_attn.layers.rotary", _flash_attn),
    Rival("LMDeploy", "lmdeploy.pytorch.kernels.cuda", _lmdeploy),
    Rival("Liger", "liger_kernel.transformers.rope", _liger),
]
