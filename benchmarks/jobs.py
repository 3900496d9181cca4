"""The jobs that are measured, by name."""

from __future__ import annotations

import contextlib
import os
from typing import Any
from unittest import mock

import torch
from workloads import Job, Workload, rope, with_table

from ropekit.cli.workload import Rotation, Shape
from ropekit.plans import cache

TOLERANCE = 0.03  # of the largest value; passes bfloat16 tables and float32 angles, and fails any wrong angle


def _job(q_heads: int, k_heads: int, head_dim: int, rotary_dim: int = 0, pairing: str = "half", **others: Any) -> Job:
    return Job(Shape(q_heads, k_heads, head_dim, rotary_dim or head_dim, pairing), **{"angles": "decoding"} | others)


def _named(*jobs: Job) -> dict[str, Job]:
    def name(job: Job) -> str:
        q_heads, k_heads, head_dim, rotary_dim, pairing = job.shape
        words = [f"{q_heads}+{k_heads} x {head_dim}", *[f"rotating {rotary_dim}"] * (rotary_dim < head_dim)]
        words += [pairing] * (pairing != "half") + [str(job.dtype).removeprefix("torch.")] * (
            job.dtype != torch.bfloat16
        )
        return ", ".join(words + [job.layout] * (job.layout != "packed") + ["out of place"] * (not job.inplace))

    return {name(job): job for job in jobs}


USUAL = _job(32, 8, 128)
SERVING = {
    "RoPE": USUAL,
    "norm + RoPE": USUAL._replace(norm=()),
    "RoPE + store": USUAL._replace(store="k kept"),
    "norm + RoPE + store": USUAL._replace(norm=(), store="k dropped"),
    "norm + RoPE + FP8 q + FP8 store": _job(64, 8, 128, norm=(), store="FP8", inplace=False),
    "M-RoPE": USUAL._replace(angles="M-RoPE"),
}

_NEW = {"layout": "dense", "inplace": False, "angles": "by token"}
# By the model that has it: a norm, and the model's own number of tokens or a long prefill's.
NORMS = {
    "Qwen3: RMS": (_job(32, 8, 128, norm=(), **_NEW), 16384),
    "Wan 14B: RMS across heads": (_job(40, 40, 128, 0, "interleaved", norm=("across_heads",), **_NEW), 32760),
    "MiniMax-M2: RMS across heads": (_job(48, 8, 128, 64, norm=("across_heads",), **_NEW), 16384),
    "LTX: RMS across heads, angles by head": (
        _job(32, 32, 64, 0, "interleaved", norm=("across_heads",), **_NEW | {"angles": "by head"}),
        16384,
    ),
    "CogVideoX: LayerNorm": (_job(48, 48, 64, 0, "interleaved", norm=("subtract_mean", "bias"), **_NEW), 17550),
    "Hunyuan: RMS after the rotation": (_job(32, 8, 128, norm=("after_rotation",), **_NEW), 16384),
}

ODD = _named(_job(40, 10, 128), _job(14, 2, 64), _job(16, 2, 256, 64), _job(96, 8, 128, 64, "interleaved"))
# The tile rule was fitted to these, and checked on the ones after.
FITTED = ODD | _named(
    _job(28, 4, 128),
    _job(64, 1, 64),
    _job(32, 32, 128),
    _job(4, 1, 128),
    _job(32, 32, 80),
    _job(32, 32, 96),
    _job(16, 8, 192),
    _job(16, 8, 256),
    _job(32, 32, 80, 32),
    _job(32, 8, 128, 0, "interleaved"),
    _job(128, 1, 64, 0, "interleaved", layout="MLA"),
    _job(32, 8, 128, dtype=torch.float32),
    _job(32, 8, 128, layout="BHSD"),
    _job(32, 8, 128, inplace=False),
)
HELD_OUT = _named(
    _job(64, 8, 128, dtype=torch.float16),
    _job(9, 3, 64),
    _job(71, 1, 64),
    _job(8, 1, 256),
    _job(32, 2, 128, 64, "interleaved"),
    _job(16, 1, 64, 0, "interleaved", layout="MLA"),
    _job(16, 8, 128, layout="BHSD", inplace=False),
    _job(24, 8, 96, inplace=False),
)


def ours(x: Workload) -> dict[str, Rotation]:
    """`rotate` gets a table in q's dtype, or float32 rows as diffusion models have them."""
    calls = {"rotate": with_table(x, torch.float32 if x.job.angles == "by token" else x.dtype)}
    return calls if x.job.angles == "by head" else {"Rope": rope(x), **calls}


def always_dependent(call: Rotation) -> Rotation:
    """The same call as with ROPEKIT_PDL=1, which is read when a plan is made."""
    plans: dict[Any, Any] = {}

    def dependent(i: int) -> Any:
        asking = contextlib.nullcontext() if plans else mock.patch.dict(os.environ, ROPEKIT_PDL="1")
        with asking, mock.patch.object(cache, "_plans", plans):
            return call(i)

    return dependent


def checked(x: Workload, calls: dict[str, Rotation]) -> tuple[dict[str, Rotation], dict[str, str]]:
    """The contenders whose every output is right, and why each of the others is left out."""
    faults = {}
    for name, call in calls.items():
        try:
            fault = x.fault(call, TOLERANCE)
        except (RuntimeError, ValueError) as error:  # A rival may refuse a shape.
            fault = str(error).strip().splitlines()[0][:100]
        if fault:
            faults[name] = fault
    return {name: call for name, call in calls.items() if name not in faults}, faults
