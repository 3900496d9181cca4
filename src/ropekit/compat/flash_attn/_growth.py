"""The tables of flash-attn's layer, which grow with the longest sequence. Subclasses use their private names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.reference.angles import FLOAT64_DEVICES
from ...call import private
from ...call.constants import constant
from ...call.operands import FLOATS
from ...call.values import are_checked
from .._tables import check_size, is_watched, outside_modes
from ._frequencies import Frequencies

MIN_HEADROOM = 256  # Values of q and k up to this size stay finite under xPos, or the call raises.

# The calls that a table can serve. Each kind of call also takes the tables before its own.
ANY = 0
COMPILED = 1
COMPILED_WITHOUT_GRAD = 2  # It may be an inference tensor, which compiled code can neither tell nor avoid.
NO_CALL = 3  # It is fake, traced, computed only when a CUDA graph is replayed, or made from values that have changed.

Tables = tuple[Tensor, Tensor]  # cos and sin


class GrowingTables(Frequencies):
    _serves = ANY
    _centre: int | None = None  # the row at which xPos scales by 1
    _edits = (0, 0)  # how often inv_freq and scale had been overwritten when the tables were made
    _captured: Mapping[int, object] = {}  # CUDA graphs read these, even once the layer has outgrown them.

    def __init__(self, dim: int, base: float, scale_base: float | None) -> None:
        super().__init__(dim, base, scale_base)
        self._seq_len_cached = 0
        self._cos_cached: Any = None  # Each is a tensor from the first call on; k's only with xPos.
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _tables_for(self, rows: int | None, q: Tensor, kv: Tensor | None) -> tuple[Tables, Tables | None]:
        """q's tables and, with xPos, k's, in q's dtype and on its device. They have at least `rows` rows."""
        is_eager, device, dtype = not torch.compiler.is_dynamo_compiling(), q.device, q.dtype
        if is_eager and self._edits != (edits := (private.version_of(self.inv_freq), private.version_of(self.scale))):
            self._edits, self._serves = edits, NO_CALL
        if rows is not None or not self._is_fresh(device, dtype):
            self._update_cos_sin_cache(len(self._cos_cached) if rows is None else rows, device, dtype)
        tables, k_tables = (self._cos_cached, self._sin_cached), None
        if self.scale is not None:
            k_tables = self._cos_k_cached, self._sin_k_cached
            if is_eager and self._centre is not None and (longest := _longest_pair(q, kv)) > MIN_HEADROOM:
                self._check_range(longest, self._seq_len_cached, self._centre, dtype)
        if is_eager and q.is_cuda and type(q) is Tensor and torch.cuda.is_current_stream_capturing():
            self._captured = {**self._captured, id(tables[0]): (tables, k_tables)}
        return tables, k_tables

    def _is_fresh(self, device: torch.device, dtype: torch.dtype | None) -> bool:
        table = self._cos_cached
        if table is None or table.dtype != dtype or table.device != device:
            return False
        return not self._serves or NO_CALL > self._serves <= _kind_of_call(device)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if not isinstance(device, torch.device):
            device = torch.get_default_device() if device is None else torch.device(device)
        if seqlen > self._seq_len_cached or not self._is_fresh(device, dtype or torch.float32):
            self._build(max(seqlen, self._seq_len_cached), device, dtype or torch.float32)

    def _build(self, rows: int, device: torch.device, dtype: torch.dtype) -> None:
        kind = _kind_of_call(device)
        if dtype not in FLOATS:
            raise TypeError(f"qkv has dtype {dtype}, expected {' or '.join(map(str, FLOATS))}")
        check_size("max_seqlen, or seqlen_offset and the sequence,", rows, self.dim)
        centre = rows // 2 if self._centre is None else self._centre
        if self.scale is not None:
            self._check_range(MIN_HEADROOM, rows, centre, dtype)

        def make() -> list[Tensor]:
            return self._tables(rows, centre, device, dtype)

        self._cos_cached, self._sin_cached, *for_k = outside_modes(make, device) if kind == ANY else make()
        self._cos_k_cached, self._sin_k_cached = for_k or (None, None)
        if isinstance(rows, Tensor):  # as under jit.trace
            rows, centre = int(rows), int(centre)
        self._seq_len_cached, self._centre, self._serves = rows, centre if for_k else None, kind

    def _tables(self, rows: int, centre: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """cos and sin; then, with xPos, k's."""
        place = device if device.type in FLOAT64_DEVICES else torch.device("cpu")
        positions = torch.arange(rows, dtype=torch.float64, device=place)[:, None]
        angles = positions * self._exact_frequencies(place)
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None and self.scale_base is not None:
            scale = _in_float64("scale", self.scale, place) ** ((positions - centre) / self.scale_base)
            tables = [table * scale for table in tables] + [table / scale for table in tables]
        return [table.to(dtype).to(device) for table in tables]

    def _exact_frequencies(self, place: torch.device) -> Tensor:
        """A buffer is cast with its model. If it holds `_compute_inv_freq`'s values, rounded, those count."""
        if self.inv_freq.is_meta:
            return _in_float64("inv_freq", self._compute_inv_freq(place), place)
        given = _in_float64("inv_freq", self.inv_freq, place)
        if self.inv_freq.dtype.itemsize > 2:
            return given
        exact, limits = _in_float64("inv_freq", self._compute_inv_freq(place), place), torch.finfo(self.inv_freq.dtype)
        return torch.where(given.isclose(exact, limits.eps, limits.tiny).all(), exact, given)

    def _check_range(self, value: float, rows: int, centre: int, dtype: torch.dtype) -> None:
        """That xPos leaves a pair of this length finite in every row."""
        if self.scale_base is None:
            raise ValueError("scale is set, which turns xPos on, so scale_base is needed")
        distance = max(centre, rows - 1 - centre)
        if distance * self._steepest / abs(self.scale_base) > max(math.log(torch.finfo(dtype).max / value), 0):
            advice = "a larger scale_base" + (", bfloat16 or float32" if dtype == torch.float16 else "")
            raise ValueError(
                f"under xPos, values of {value:.4g} overflow {dtype} at {distance} positions from the centre, which "
                f"the layer's first call put at {centre}: pass max_seqlen in that call, or use {advice}"
            )

    def _changed(self) -> None:
        self._serves = NO_CALL

    def __setattr__(self, name: str, value: object) -> None:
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


def _longest_pair(q: Tensor, kv: Tensor | None) -> float:
    """A bound on the finite ones, where looking costs no wait or was asked for. Otherwise 0."""
    if type(q) is not Tensor or q.is_meta or not are_checked(q.is_cpu) or is_watched() or _is_captured(q.device):
        return 0
    sizes = [x.detach().abs().nan_to_num(0, 0).max().item() for x in (q, kv) if x is not None and x.numel()]
    return math.sqrt(2) * max(sizes, default=0)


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
