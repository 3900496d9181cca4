"""A vLLM plugin: with ROPEKIT_VLLM=1, vLLM's RoPE layers rotate with ropekit, from their own tables."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from .. import axes
from ..compat._shared import Sections
from ..compat.vllm._forward import rotate_copies, rotate_in_place, sections_of

__all__ = ["register"]


class _Layer:
    """Goes before one of vLLM's classes. It overrides `forward`, since vLLM skips `forward_cuda` under Inductor."""

    rope_is_inplace = False  # vLLM's flag for "also when compiled"

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        # Eager callers rely on the writes. A compiler would only have to undo them.
        rotate = rotate_copies if torch.compiler.is_compiling() else rotate_in_place
        return rotate(self, positions, query, key, offsets, self._sections(positions))

    def _sections(self, positions: Tensor) -> Sections | None:
        return None


class _MropeLayer(_Layer):
    def _sections(self, positions: Tensor) -> Sections | None:
        return sections_of(self, positions)


class _ErnieLayer(_Layer):
    def _sections(self, positions: Tensor) -> Sections | None:
        return sections_of(self, positions, axes.spatial_first)


# vLLM replaces a class by its exact name, so a subclass that is not listed keeps its own forward.
_LAYERS = {
    "base.RotaryEmbedding": _Layer,
    "deepseek_scaling_rope.DeepseekScalingRotaryEmbedding": _Layer,
    "dynamic_ntk_alpha_rope.DynamicNTKAlphaRotaryEmbedding": _Layer,
    "dynamic_ntk_scaling_rope.DynamicNTKScalingRotaryEmbedding": _Layer,
    "ernie45_vl_rope.Ernie4_5_VLRotaryEmbedding": _ErnieLayer,
    "gemma4_rope.Gemma4RotaryEmbedding": _Layer,
    "linear_scaling_rope.LinearScalingRotaryEmbedding": _Layer,
    "llama3_rope.Llama3RotaryEmbedding": _Layer,
    "mrope.MRotaryEmbedding": _MropeLayer,
    "ntk_scaling_rope.NTKScalingRotaryEmbedding": _Layer,
    "yarn_scaling_rope.YaRNScalingRotaryEmbedding": _Layer,
}


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. It does nothing unless ROPEKIT_VLLM is 1."""
    switch = os.environ.get("ROPEKIT_VLLM", "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise ValueError(f"ROPEKIT_VLLM is {switch!r}, expected 1 or 0")
    from vllm import envs
    from vllm.logger import init_logger
    from vllm.model_executor.custom_op import CustomOp, op_registry_oot

    # vLLM keys its compile cache on these, and hands them to Ray workers. Otherwise a graph compiled with the plugin
    # would be reused without it, and the reverse.
    envs.environment_variables["ROPEKIT_VLLM"] = lambda: switch
    logger = init_logger("vllm.plugins.ropekit")
    routed = []
    for path, mixin in _LAYERS.items():
        module, name = path.split(".")
        if name in op_registry_oot:
            if not issubclass(op_registry_oot[name], _Layer):
                logger.warning("ropekit leaves %s alone: %s already replaces it", name, op_registry_oot[name])
            continue
        try:
            original = getattr(importlib.import_module(f"vllm.model_executor.layers.rotary_embedding.{module}"), name)
        except (ImportError, AttributeError) as error:
            logger.warning("ropekit cannot find %s in this vLLM: %s", name, error)
            continue
        replacement: Any = type(f"Ropekit{name}", (mixin, original), {"__module__": __name__})
        CustomOp.register_oot(replacement, name=name)
        replacement.name = original.name  # register_oot renames it, which would hide it from `custom_ops`
        globals()[replacement.__name__] = replacement  # where pickle looks for it
        routed.append(name)
    if routed:
        logger.info("ropekit runs these RoPE layers: %s", ", ".join(routed))
