"""vLLM's RoPE layers whose arithmetic ropekit knows, and replacements for those that are built outside an engine."""

from __future__ import annotations

import contextlib
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...compat._shared import Sections
from ...compat.vllm._forward import rotate_copies, rotate_in_place, sections_of
from . import private

logger = logging.getLogger(private.LOGGER)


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


def is_known(layer: object) -> bool:
    return _mixin_of(layer) is not None


def sections(layer: Any, positions: Tensor) -> Sections | None:
    """How a known layer shares its pairs among the axes of these positions."""
    return _mixin_of(layer)._sections(layer, positions)


def _mixin_of(layer: object) -> Any:
    if isinstance(layer, _Layer):
        return type(layer)
    return _LAYERS.get(private.class_path(layer).removeprefix(f"{private.ROPE_PACKAGE}."))


def replace() -> dict[str, type]:
    """Have vLLM build ropekit's layers in place of its own. Returns the new classes by name."""
    from vllm.model_executor.custom_op import CustomOp

    made = {}
    for path, mixin in _LAYERS.items():
        module, name = path.split(".")
        if (other := private.replaced_layers.get(name)) is not None:
            if not issubclass(other, _Layer):
                logger.warning("ropekit leaves %s alone: %s already replaces it", name, other)
            continue
        try:
            original = pkgutil.resolve_name(f"{private.ROPE_PACKAGE}.{module}:{name}")
        except (ImportError, AttributeError) as error:
            logger.warning("ropekit cannot find %s in this vLLM: %s", name, error)
            continue
        replacement: Any = type(f"Ropekit{name}", (mixin, original), {"__module__": __package__})
        CustomOp.register_oot(replacement, name=name)
        replacement.name = original.name  # register_oot renames it, which would hide it from `custom_ops`
        made[replacement.__name__] = replacement
    return made


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """An engine gets vLLM's own layers. A rotation that is not fused is faster where Inductor can see into it."""
    registry = private.replaced_layers
    ours = {name: registry.pop(name) for name, cls in list(registry.items()) if issubclass(cls, _Layer)}
    try:
        yield
    finally:
        registry.update(ours)
