"""The attributes that flash-attn's layer makes its tables from. Models assign to them, and override how they arise."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.reference.angles import FLOAT64_DEVICES
from ...call.validate import shown
from ...rope import Rope
from .._shared import as_float, check_rank
from .._tables import outside_modes

_NUMBERS, _TENSORS = ("dim", "base", "scale_base"), ("inv_freq", "scale")


class Frequencies(nn.Module):
    """`inv_freq` and `scale` are not buffers, as they are in flash-attn, so casting a model leaves them exact."""

    dim: int
    base: float
    scale_base: float | None
    inv_freq: Tensor
    scale: Tensor | None  # xPos's factor on each pair for `scale_base` positions; None without xPos
    _has_given_frequencies = False

    def __init__(self, dim: int, base: float, scale_base: float | None) -> None:
        super().__init__()
        Rope(dim, as_float("base", base))
        self.__dict__.update(dim=dim, base=float(base), scale=None, scale_base=None)
        self._reset_frequencies()
        self.scale_base = scale_base

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        """`[dim / 2]`, in float64 if the device has it."""
        inv_freq, device = Rope(self.dim, self.base).inv_freq, torch.device(device or "cpu")
        return inv_freq.to(device, torch.float64 if device.type in FLOAT64_DEVICES else torch.float32)

    def _changed(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TENSORS:
            self._note_tensor(name, value)
        if name in _NUMBERS:
            self._set_number(name, value)
        else:
            super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in _TENSORS:
            self._note_tensor(name, tensor)
            self.__dict__.pop(name, None)
        super().register_buffer(name, tensor, persistent)

    def _note_tensor(self, name: str, value: Any) -> None:
        if name == "inv_freq" or value is not None:
            check_rank(name, value, 1, "[dim / 2]")
        if name == "inv_freq":
            self._has_given_frequencies = True
        elif value is not None:
            factors = outside_modes(value.tolist) if type(value) is Tensor and not value.is_meta else self._factors()
            self._steepest = max([abs(math.log(factor)) if factor > 0 else math.inf for factor in factors])
        self._changed()

    def _set_number(self, name: str, value: Any) -> None:
        if name != "dim" and (name == "base" or value is not None):
            value = as_float(name, value)
        if name != "scale_base":
            Rope(*((value, self.base) if name == "dim" else (self.dim, value)))
        elif value is not None and not abs(value) > 0:
            raise ValueError(f"scale_base is {shown(value)}, expected None or a number other than 0")
        if value == getattr(self, name):
            return
        super().__setattr__(name, value)
        self._changed()
        if name != "scale_base" and not self._has_given_frequencies:
            self._reset_frequencies()
        if name == "dim" or (name == "scale_base" and (value is None or self.scale is None)):
            self._reset_scale()

    def _reset_frequencies(self) -> None:
        self.inv_freq = outside_modes(lambda: self._compute_inv_freq(None))
        self._has_given_frequencies = False

    def _reset_scale(self) -> None:
        if self.scale_base is None:
            self.scale = None
        else:
            self.scale = outside_modes(lambda: torch.tensor(self._factors(), dtype=torch.float64, device="cpu"))

    def _factors(self) -> list[float]:
        return [(i + 0.4 * self.dim) / (1.4 * self.dim) for i in range(0, self.dim, 2)]
