"""The calls of `flash_attn.layers.rotary`. All are differentiable, and rounding is single.

cos and sin are `[rows, rotary_dim / 2]`. `seqlen_offsets`, an int or a `[batch]` tensor, is each sequence's first row.
An in-place call always overwrites its input, in training too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...call import private
from ...call.validate import shown
from .._shared import as_integer, check_tensors
from ._calls import (
    Packing,
    angles_of,
    apply_rotary_emb,
    apply_rotary_emb_func,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    overwrite,
    overwrite_both,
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
    the first tables and stays there, so that cached keys always match their queries.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10_000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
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
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Overwrite and return qkv, as `apply_rotary_emb_qkv_` does; with kv, the first is q, and both are returned.

        With a tensor for `seqlen_offset`, `max_seqlen` says how many rows the tables need.
        """
        if type(qkv) is not Tensor or qkv.dim() < 4:
            self._admit("qkv", qkv)
        if kv is not None and (type(kv) is not Tensor or kv.dim() < 4):
            self._admit("kv", kv)
        rows, alike = max_seqlen, kv is None or kv.shape[:2] == qkv.shape[:2]
        if rows is not None and (type(rows) is not int or rows < 0):
            rows = _as_length("max_seqlen", rows)
        if not isinstance(seqlen_offset, Tensor):
            if type(seqlen_offset) is not int:
                seqlen_offset = as_integer("seqlen_offset", seqlen_offset)
            seq = qkv.shape[1] if alike or kv is None else max(qkv.shape[1], kv.shape[1])
            if rows is None or rows < seq + seqlen_offset:
                rows = seq + seqlen_offset if seqlen_offset > 0 else seq
        elif rows is None and self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor and there are no tables yet, so max_seqlen is needed")
        tables, k_tables = self._tables_for(rows, qkv, kv)

        angles = angles_of(qkv, *tables, seqlen_offset)
        if kv is None:
            k_angles = None if k_tables is None else angles_of(qkv, *k_tables, seqlen_offset)
            return overwrite(Packing(self.interleaved, "qkv", num_heads_q), qkv, angles, k_angles)
        k_angles = None if alike and k_tables is None else angles_of(kv, *(k_tables or tables), seqlen_offset)
        return overwrite_both(self.interleaved, qkv, kv, angles, k_angles)

    def _admit(self, name: str, x: Tensor) -> None:
        check_tensors(**{name: x})
        if x.dim() < 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, expected [batch, seq, ..., heads, head_dim]")
        if not torch.compiler.is_compiling() and private.is_faking():  # Fake tensors do not mix with real tables.
            self._changed()


def _as_length(name: str, value: object) -> int:
    length = int(value) if isinstance(value, float) and value.is_integer() else as_integer(name, value)
    if length < 0:
        raise ValueError(f"{name} is {shown(value)}, expected a number of rows")
    return length
