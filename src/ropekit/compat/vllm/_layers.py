"""The layers of `vllm.model_executor.layers.rotary_embedding`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...call import private
from ...call.operands import FLOATS
from ...call.validate import check_integer, shown
from ...rope import Rope
from ...scaling import DynamicNTK, Linear, Scaling, Yarn
from .._shared import Sections, as_float, as_integer, as_sections
from .._tables import check_size, outside_modes
from . import _forward

MAX_FACTORS = 4096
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
        if not 0 < max_position_embeddings < 2**63:
            raise ValueError(f"max_position_embeddings is {shown(max_position_embeddings)}, expected a positive length")
        self.head_size = head_size
        self.rotary_dim = rotary_dim
        self.max_position_embeddings = max_position_embeddings
        self.base = base
        self.is_neox_style = is_neox_style
        self.dtype = dtype
        self._scaled: tuple[Scaling, float] | None = None  # for get_rope's types that have no class here
        if init_cache:
            self._build_table()

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Overwrite query and key with their rotation by row `positions + offsets`, and return them.

        Shapes and rounding are those of `rotary_embedding`.
        """
        return _forward.rotate_in_place(self, positions, query, key, offsets, self._sections(positions))

    forward_cuda = forward

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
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

    @torch.inference_mode(False)  # get_rope may hand this layer to a model that trains.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> RotaryEmbedding:
        """No checkpoint holds the table, so it keeps its values through `to("meta")` and `to_empty`."""
        table = self._buffers.get("cos_sin_cache")
        super()._apply(fn, recurse)
        if table is not None and (moved := self.cos_sin_cache) is not table:
            self.cos_sin_cache = table if moved.is_meta else moved.copy_(table)
        return self

    def _parts(self) -> list[tuple[Scaling | None, float]]:
        """Of the table. Each is a scaling and a number of rows, which start again at position 0."""
        return [self._scaled or (None, self.max_position_embeddings)]

    def _compute_inv_freq(self, base: float) -> Tensor:
        """`[rotary_dim / 2]`, unscaled. As in vLLM, a subclass may override this or the next method."""
        return Rope(self.rotary_dim, base).inv_freq

    def _compute_cos_sin_cache(self) -> Tensor:
        """A new table from the layer's attributes as they are now, in its dtype."""
        parts, given = self._parts(), None
        if type(self)._compute_inv_freq is not RotaryEmbedding._compute_inv_freq:
            if not all([scaling is None or isinstance(scaling, Linear) for scaling, _ in parts]):
                raise NotImplementedError(
                    f"{type(self).__name__} overrides _compute_inv_freq, which ropekit supports with no scaling or a "
                    "linear one; override _compute_cos_sin_cache instead"
                )
            given = outside_modes(lambda: self._compute_inv_freq(self.base).tolist())
        check_integer("rotary_dim", self.rotary_dim)
        Rope(self.head_size, self.base, rotary_dim=self.rotary_dim)
        check_size("max_position_embeddings and any factors", sum([rows for _, rows in parts]), self.rotary_dim)
        sizes = [math.ceil(rows) for _, rows in parts]
        table = torch.empty(sum(sizes), self.rotary_dim, dtype=self.dtype)
        for (scaling, _), part in zip(parts, table.split(sizes), strict=True):
            rope = Rope(self.rotary_dim, self.base, scaling=scaling, inv_freq=given).for_length(len(part))
            steps = torch.arange(len(part)).split(_ROWS_A_STEP), part.split(_ROWS_A_STEP)
            for positions, step in zip(*steps, strict=True):
                torch.cat(rope.cos_sin(positions, self.dtype), -1, out=step)
            self.mscale = rope.attention_factor
        return table

    def _build_table(self, dtype: torch.dtype | None = None) -> None:
        if self.dtype not in FLOATS:
            raise TypeError(f"dtype is {shown(self.dtype)}, expected one of {FLOATS}")
        device = torch.get_default_device()
        device = torch.device("cpu") if device.type == "meta" else device

        def make() -> Tensor:
            with device:
                return self._compute_cos_sin_cache().to(dtype or self.dtype)

        self._has_fake_table = private.is_faking()
        table = make() if self._has_fake_table else outside_modes(make, device)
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
        factors = scaling_factors if isinstance(scaling_factors, Sequence) else [scaling_factors]
        if not 0 < len(factors) <= MAX_FACTORS:
            raise ValueError(f"scaling_factors is {shown(factors)}, expected from 1 to {MAX_FACTORS} factors")
        self.scaling_factors = list(factors)
        self._build_table()
        starts = itertools.accumulate([math.ceil(rows) for _, rows in self._parts()], initial=0)
        self.scaling_factor_to_offset = dict(zip(map(float, self.scaling_factors), starts, strict=False))

    def _parts(self) -> list[tuple[Scaling | None, float]]:
        return [(Linear(factor), self.max_position_embeddings * factor) for factor in self.scaling_factors]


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
        self._build_table()

    def _parts(self) -> list[tuple[Scaling | None, float]]:
        # Up to the trained length nothing is scaled, as in the models' own code. vLLM shrinks the base there.
        return [(DynamicNTK(self.scaling_factor, self.max_trained_positions), self.max_position_embeddings)]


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
        _build_yarn(self, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor, truncate)

    def _parts(self) -> list[tuple[Scaling | None, float]]:
        return [_yarn_part(self)]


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
        sizes = [as_float("each entry of mrope_section", size) for size in as_sections(mrope_section or ())]
        if sizes and sum(sizes) != as_integer("rotary_dim", rotary_dim) // 2:
            raise ValueError(
                f"mrope_section is {shown(mrope_section)}, expected a sum of rotary_dim / 2 = {shown(rotary_dim // 2)}"
            )
        check_integer("max_position_embeddings", max_position_embeddings)
        rows = max_position_embeddings * as_integer("positions_factor", positions_factor)
        super().__init__(head_size, rotary_dim, rows, base, is_neox_style, dtype, False)
        self.mrope_section = mrope_section
        self.mrope_interleaved = mrope_interleaved
        self.scaling_factor = scaling_factor
        if scaling_factor is None:
            self._build_table()
        else:
            _build_yarn(self, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor, truncate)

    def _parts(self) -> list[tuple[Scaling | None, float]]:
        return super()._parts() if self.scaling_factor is None else [_yarn_part(self)]

    def _sections(self, positions: Tensor) -> Sections | None:
        return _forward.sections_of(self, positions)


def _build_yarn(
    layer: Any,
    beta_fast: float,
    beta_slow: float,
    mscale: float | None,
    mscale_all_dim: float | None,
    attention_factor: float | None,
    truncate: bool,
) -> None:
    if not (mscale and mscale_all_dim):  # vLLM reads the two only together
        mscale, mscale_all_dim = 1.0, 0.0
    yarn = Yarn(layer.scaling_factor, layer.max_position_embeddings, mscale=mscale, mscale_all_dim=mscale_all_dim)
    layer.mscale = dataclasses.replace(yarn, attention_factor=attention_factor)._attention_factor
    layer.beta_fast, layer.beta_slow, layer.truncate = beta_fast, beta_slow, truncate
    layer._build_table()


def _yarn_part(layer: Any) -> tuple[Scaling, float]:
    ramp = {"beta_fast": layer.beta_fast, "beta_slow": layer.beta_slow, "truncate": bool(layer.truncate)}
    yarn = Yarn(layer.scaling_factor, layer.max_position_embeddings, attention_factor=layer.mscale, **ramp)
    return yarn, layer.max_position_embeddings * layer.scaling_factor
