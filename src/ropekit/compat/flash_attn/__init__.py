"""The calls of `flash_attn.layers.rotary`. All are differentiable, and rounding is single.

cos and sin are `[rows, rotary_dim / 2]`. `seqlen_offsets`, an int or a `[batch]` tensor, is each sequence's first row.
After an in-place call, go on with the tensor that it returns: only that one carries the rotation's gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...call import private
from ...call.validate import shown
from .._shared import as_integer, check_tensors
from ._calls import (
    Form,
    angles_of,
    apply_rotary_emb,
    apply_rotary_emb_func,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    overwrite,
)
from ._growth import GrowingTables

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


class RotaryEmbedding(GrowingTables):
    """Rotates the first `dim` values of each head. `scale_base` turns xPos on.

    Its tables grow with the longest sequence seen, on the input's device and in its dtype, so `device` is not needed.
    They are computed in float64 from `inv_freq` and `scale`, which may be assigned. xPos is centred on the middle of
    the tables that a sequence starts with, and stays there while it goes on.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10_000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(dim, base, scale_base)
        self.interleaved = interleaved

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Overwrite and return qkv, as `apply_rotary_emb_qkv_` does; with kv, the first is q, and both are returned.

        With a tensor for `seqlen_offset`, `max_seqlen` says how many rows the tables need.
        """
        if type(qkv) is not Tensor or qkv.dim() < 4:
            self._admit(qkv)
        alike = kv is None or (isinstance(kv, Tensor) and kv.shape[:2] == qkv.shape[:2])
        rows: Any = max_seqlen
        if rows is not None and (type(rows) is not int or rows < 0):
            rows = _as_length("max_seqlen", rows)
        if not isinstance(seqlen_offset, Tensor):
            if type(seqlen_offset) is not int:
                seqlen_offset = as_integer("seqlen_offset", seqlen_offset)
            seq = qkv.shape[1] if alike else _longer(qkv, kv)
            if rows is None or rows < seq + seqlen_offset:
                rows = seq + seqlen_offset if seqlen_offset > 0 else seq
        elif rows is None and self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor and there are no tables yet, so max_seqlen is needed")

        k_angles = None
        if rows is None:
            if self._serves:
                self._update_cos_sin_cache(self._seq_len_cached, qkv.device, self._cos_cached.dtype)
        elif self.scale is None:
            self._update_cos_sin_cache(rows, qkv.device, qkv.dtype)
        else:
            self._update_for_xpos(rows, seqlen_offset, qkv)
        angles = angles_of(qkv, self._cos_cached, self._sin_cached, seqlen_offset)
        if self.scale is not None:
            k_angles = angles_of(qkv, self._cos_k_cached, self._sin_k_cached, seqlen_offset)
        if kv is None:
            return overwrite(Form(self.interleaved, True, num_heads_q), qkv, None, angles, k_angles)[0]
        if not alike:
            tables = (
                (self._cos_cached, self._sin_cached) if k_angles is None else (self._cos_k_cached, self._sin_k_cached)
            )
            kv = apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)
            return overwrite(Form(self.interleaved), qkv, None, angles, None)[0], kv
        return overwrite(Form(self.interleaved), qkv, kv, angles, k_angles)

    def _admit(self, qkv: Any) -> None:
        check_tensors(qkv=qkv)
        if qkv.dim() < 4:
            raise ValueError(f"qkv has shape {list(qkv.shape)}, expected [batch, seq, ..., heads, head_dim]")
        if not torch.compiler.is_compiling() and private.is_faking():  # Fake tensors do not mix with real tables.
            self._changed()


def _longer(q: Tensor, kv: Any) -> int:
    """Of the two sequences. A kv that has none is left for the checks to name."""
    return max(q.shape[1], kv.shape[1]) if isinstance(kv, Tensor) and kv.dim() > 1 else q.shape[1]


def _as_length(name: str, value: Any) -> int:
    length = int(value) if isinstance(value, float) and value.is_integer() else as_integer(name, value)
    if length < 0:
        raise ValueError(f"{name} is {shown(value)}, expected a number of rows")
    return length
