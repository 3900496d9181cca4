"""The layers of `vllm.model_executor.layers.rotary_embedding`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...call.validate import check_integer
from ...rope import Rope
from ...scaling import DynamicNTK, Linear, Scaling, Yarn
from .._shared import Sections
from . import _forward

_ROWS_A_STEP = 1 << 15  # bounds the float64 temporaries of a table with millions of rows


class RotaryEmbedding(nn.Module):
    """RoPE from a table. The buffer `cos_sin_cache`, `[rows, rotary_dim]`, is computed in float64 and cast to dtype."""

    cos_sin_cache: Tensor
    mscale = 1.0  # what cos and sin were multiplied by

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        dtype: torch.dtype,
        init_cache: bool = True,
    ) -> None:
        super().__init__()
        check_integer("max_position_embeddings", max_position_embeddings)
        if max_position_embeddings < 1:
            raise ValueError(f"max_position_embeddings is {max_position_embeddings}, expected a positive number")
        self.head_size = head_size
        self.rotary_dim = rotary_dim
        self.max_position_embeddings = max_position_embeddings
        self.base = base
        self.is_neox_style = is_neox_style
        self.dtype = dtype
        if init_cache:
            self._build_table((None, max_position_embeddings))

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Overwrite query and key with their rotation by row `positions + offsets`, and return them.

        Shapes and rounding are those of `rotary_embedding`.
        """
        return _forward.rotate_in_place(self, positions, query, key, offsets, self._sections(positions))

    forward_cuda = forward

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The same values in new tensors. Differentiable."""
        return _forward.rotate_copies(self, positions, query, key, offsets, self._sections(positions))

    def get_cos_sin(self, seqlen: int) -> tuple[Tensor, Tensor]:
        """Views of the table's first rows, `[seqlen, rotary_dim / 2]` each."""
        cos, sin = self.cos_sin_cache[:seqlen].chunk(2, -1)
        return cos, sin

    def extra_repr(self) -> str:
        names = ("head_size", "rotary_dim", "max_position_embeddings", "base", "is_neox_style")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _sections(self, positions: Tensor) -> Sections | None:
        return None

    def _apply(self, fn: Any, recurse: bool = True) -> RotaryEmbedding:
        """No checkpoint holds the table, so it keeps its values through `to("meta")` and `to_empty`."""
        table = self._buffers.get("cos_sin_cache")
        super()._apply(fn, recurse)
        if table is not None and (moved := self.cos_sin_cache) is not table:
            self.cos_sin_cache = table if moved.is_meta else moved.copy_(table)
        return self

    @torch.inference_mode(False)  # get_rope may hand this layer to a model that trains.
    def _build_table(self, *parts: tuple[Scaling | None, int]) -> None:
        """Each part is a scaling and a number of rows, which start again at position 0."""
        device = "cpu" if torch.get_default_device().type == "meta" else None
        table = torch.empty(sum(rows for _, rows in parts), self.rotary_dim, dtype=self.dtype, device=device)
        for (scaling, rows), part in zip(parts, table.split([rows for _, rows in parts]), strict=True):
            rope = Rope(self.head_size, self.base, rotary_dim=self.rotary_dim, scaling=scaling).for_length(rows)
            steps = torch.arange(rows, device=device).split(_ROWS_A_STEP), part.split(_ROWS_A_STEP)
            for positions, step in zip(*steps, strict=True):
                torch.cat(rope.cos_sin(positions, self.dtype), -1, out=step)
            self.mscale = rope.attention_factor
        self.register_buffer("cos_sin_cache", table, persistent=False)


class LinearScalingRotaryEmbedding(RotaryEmbedding):
    """One table after another for each factor. `scaling_factor_to_offset` gives the `offsets` that select one."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        scaling_factors: Sequence[float] | float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(head_size, rotary_dim, max_position_embeddings, base, is_neox_style, dtype, False)
        self.scaling_factors = list(scaling_factors) if isinstance(scaling_factors, Sequence) else [scaling_factors]
        if not self.scaling_factors:
            raise ValueError("scaling_factors is empty, expected at least one factor")
        parts = [(Linear(factor), math.ceil(max_position_embeddings * factor)) for factor in self.scaling_factors]
        starts = itertools.accumulate([rows for _, rows in parts], initial=0)
        self.scaling_factor_to_offset = dict(zip(map(float, self.scaling_factors), starts, strict=False))
        self._build_table(*parts)


class DynamicNTKScalingRotaryEmbedding(RotaryEmbedding):
    """Dynamic NTK scaling, fixed at what it gives for `max_position_embeddings` tokens."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        max_trained_positions: int,
        base: float,
        is_neox_style: bool,
        scaling_factor: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(head_size, rotary_dim, max_position_embeddings, base, is_neox_style, dtype, False)
        self.scaling_factor = scaling_factor
        self.max_trained_positions = max_trained_positions
        # Up to the trained length nothing is scaled, as in the models' own code. vLLM shrinks the base there.
        self._build_table((DynamicNTK(scaling_factor, max_trained_positions), max_position_embeddings))


class YaRNScalingRotaryEmbedding(RotaryEmbedding):
    """YaRN. `max_position_embeddings` is the original length, and the table is `scaling_factor` times as long."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        scaling_factor: float,
        dtype: torch.dtype,
        *,
        beta_fast: float = 32,
        beta_slow: float = 1,
        mscale: float | None = None,
        mscale_all_dim: float | None = None,
        attention_factor: float | None = None,
        truncate: bool = True,
    ) -> None:
        super().__init__(head_size, rotary_dim, max_position_embeddings, base, is_neox_style, dtype, False)
        self.scaling_factor = scaling_factor
        _build_yarn(self, scaling_factor, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor, truncate)


class MRotaryEmbedding(RotaryEmbedding):
    """M-RoPE: positions are `[3, tokens]`, or `[tokens]` for text. `scaling_factor` turns YaRN on.

    As in vLLM, `positions_factor` multiplies `max_position_embeddings`, also as YaRN's original length.
    """

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        dtype: torch.dtype,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
        *,
        positions_factor: int = 4,
        scaling_factor: float | None = None,
        beta_fast: float = 32,
        beta_slow: float = 1,
        mscale: float | None = None,
        mscale_all_dim: float | None = None,
        attention_factor: float | None = None,
        truncate: bool = True,
    ) -> None:
        if mrope_section and sum(mrope_section) != rotary_dim // 2:
            raise ValueError(f"mrope_section is {mrope_section}, expected a sum of rotary_dim / 2 = {rotary_dim // 2}")
        rows = max_position_embeddings * positions_factor
        super().__init__(head_size, rotary_dim, rows, base, is_neox_style, dtype, scaling_factor is None)
        self.mrope_section = mrope_section
        self.mrope_interleaved = mrope_interleaved
        self.scaling_factor = scaling_factor
        if scaling_factor is not None:
            _build_yarn(self, scaling_factor, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor, truncate)

    def _sections(self, positions: Tensor) -> Sections | None:
        return _forward.sections_of(self, positions)


def _build_yarn(
    layer: RotaryEmbedding,
    factor: float,
    beta_fast: float,
    beta_slow: float,
    mscale: float | None,
    mscale_all_dim: float | None,
    attention_factor: float | None,
    truncate: bool,
) -> None:
    if not (mscale and mscale_all_dim):  # vLLM reads the two only together
        mscale, mscale_all_dim = 1.0, 0.0
    yarn = Yarn(
        factor,
        layer.max_position_embeddings,
        beta_fast=beta_fast,
        beta_slow=beta_slow,
        truncate=bool(truncate),
        attention_factor=attention_factor,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
    )
    layer._build_table((yarn, math.ceil(layer.max_position_embeddings * factor)))
