"""The tables of flash-attn's layer, which grow with the longest sequence. Subclasses use their private names."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...backends.reference.angles import FLOAT64_DEVICES
from ...call import private
from ...call.constants import constant
from ...call.operands import FLOATS
from .._shared import warn
from .._tables import check_size, outside_modes
from ._frequencies import Frequencies

MIN_HEADROOM = 256  # Values of q and k up to this size stay finite under xPos, or there is a warning.

# The calls that a table can serve. Each kind of call also takes the tables before its own.
ANY = 0
COMPILED = 1
COMPILED_WITHOUT_GRAD = 2  # It may be an inference tensor, which compiled code can neither tell nor avoid.
NO_CALL = 3  # It is fake, traced, computed only when a CUDA graph is replayed, or made from values that have changed.


class GrowingTables(Frequencies):
    _serves = ANY
    _centre: int | None = None  # the row at which xPos scales by 1
    _rows_off_centre = 0  # Cached keys of this many rows may have been scaled about an earlier centre.

    def __init__(self, dim: int, base: float, scale_base: float | None) -> None:
        super().__init__(dim, base, scale_base)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if table is not None and table.dtype == dtype and table.device == device:
            if seqlen <= self._seq_len_cached and (not self._serves or NO_CALL > self._serves <= _kind_of_call(device)):
                return
            seqlen = max(seqlen, self._seq_len_cached)
        self._build(seqlen, torch.get_default_device() if device is None else torch.device(device), dtype)

    def _update_for_xpos(self, seqlen: int, offset: Any, x: Tensor) -> None:
        """Only a new sequence may move the centre: a query must be scaled about the same one as its cached keys."""
        centre, rows, table = self._centre, self._seq_len_cached, self._cos_cached
        if isinstance(offset, Tensor) or offset > 0:
            if self._rows_off_centre and (isinstance(offset, Tensor) or offset <= self._rows_off_centre):
                warn(
                    "xPos's centre moved when a new sequence needed new tables, so keys that were cached before then "
                    "no longer match their queries; pass the same max_seqlen in every call"
                )
        elif table is None or seqlen > rows or table.dtype != x.dtype or table.device != x.device:
            self._centre = None
        try:
            self._update_cos_sin_cache(seqlen, x.device, x.dtype)
        finally:
            if self._centre is None and centre is not None:
                self._centre = centre
        if centre is not None and self._centre != centre:
            self._rows_off_centre = max(rows, self._rows_off_centre)

    def _build(self, rows: int, device: torch.device, dtype: Any) -> None:
        dtype, kind = dtype or torch.float32, _kind_of_call(device)
        if dtype not in FLOATS:
            raise TypeError(f"qkv has dtype {dtype}, expected {' or '.join(map(str, FLOATS))}")
        check_size("max_seqlen, or seqlen_offset and the sequence,", rows, self.dim)
        centre = rows // 2 if self._centre is None else self._centre
        if self.scale is not None:
            self._check_range(max(centre, rows - 1 - centre), dtype)

        def make() -> list[Tensor]:
            return self._tables(rows, centre, device, dtype)

        self._cos_cached, self._sin_cached, *for_k = outside_modes(make, device) if kind == ANY else make()
        self._cos_k_cached, self._sin_k_cached = for_k or (None, None)
        if isinstance(rows, Tensor):  # as under jit.trace
            rows, centre = int(rows), int(centre)
        self._seq_len_cached, self._centre, self._serves = rows, centre if for_k else None, kind

    def _tables(self, rows: int, centre: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """cos and sin; then, with xPos, k's."""
        place, inv_freq = device if device.type in FLOAT64_DEVICES else torch.device("cpu"), self.inv_freq
        if inv_freq.is_meta or inv_freq.dtype in (torch.float16, torch.bfloat16):  # a buffer, cast with its model
            inv_freq = self._compute_inv_freq(place)
        positions = torch.arange(rows, dtype=torch.float64, device=place)[:, None]
        angles = positions * _in_float64("inv_freq", inv_freq, place)
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None:
            scale = _in_float64("scale", self.scale, place) ** ((positions - centre) / self.scale_base)
            tables = [table * scale for table in tables] + [table / scale for table in tables]
        return [table.to(dtype).to(device) for table in tables]

    def _check_range(self, distance: int, dtype: torch.dtype) -> None:
        if self.scale_base is None:
            raise ValueError("scale is set, which turns xPos on, so scale_base is needed")
        headroom = math.log(torch.finfo(dtype).max) - distance * self._steepest / abs(self.scale_base)
        advice = "use bfloat16 or float32, or " * (dtype == torch.float16) + "a larger scale_base"
        advice += "; when decoding, pass max_seqlen from the first call on, which puts the centre in the middle"
        if headroom < 0:
            raise ValueError(f"xPos's factors overflow {dtype} at {distance} positions from their centre: {advice}")
        if headroom < math.log(MIN_HEADROOM):
            warn(f"xPos's factors are so large that q and k may overflow {dtype}: {advice}")

    def _changed(self) -> None:
        self._serves = NO_CALL

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_cos_cached":  # A subclass may make its own.
            self._serves = ANY

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rope" in self._modules:  # The first release kept its frequencies there.
            self.__dict__["inv_freq"] = outside_modes(lambda: self._modules.pop("_rope").inv_freq)  # type: ignore
            self._reset_scale()
            self._serves, self._centre = ANY, None if self._cos_k_cached is None else self._seq_len_cached // 2
        if self._cos_cached is not None and self._cos_cached.is_inference():
            self._changed()


def _kind_of_call(device: torch.device) -> int:
    if torch.compiler.is_dynamo_compiling():
        return COMPILED if torch.is_grad_enabled() else COMPILED_WITHOUT_GRAD
    return NO_CALL if private.is_faking() or torch.jit.is_tracing() or _is_captured(device) else ANY


def _is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _in_float64(name: str, values: Tensor, place: torch.device) -> Tensor:
    if values.requires_grad:
        raise RuntimeError(f"{name} requires grad, which an in-place call cannot give; use apply_rotary_emb")
    if not torch.compiler.is_dynamo_compiling() and type(values) is Tensor and values.is_cpu:
        if private.is_faking():
            return torch.tensor(outside_modes(values.tolist), dtype=torch.float64, device=place)
        if _is_captured(place):  # A copy from the host would spoil the capture.
            return constant(tuple(values.tolist()), torch.float64, place)
    return values.to(place, non_blocking=place.type == "cuda").double()
