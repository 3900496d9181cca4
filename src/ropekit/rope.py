"""`Rope`: a model's rotation, with angles computed exactly inside the kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .backends import reference
from .core import validate
from .core.call import pack_frequencies, unpack_frequencies
from .options import QKNorm, Store
from .rotation import apply, as_axes
from .scaling import Scaling

PICKLE_FORMAT = 1


class Rope(nn.Module):
    """Rotary position embedding without a table. It never changes, and has no parameters or buffers.

    At integer positions up to 2**24 its cos and sin are within 2e-6 of the float64 values, whatever the module was
    cast to.

    Args:
        head_dim: The width of a head.
        base: Pair i turns by `base ** (-2 * i / rotary_dim)` radians a position, before scaling.
        rotary_dim, rotary_start, pairing, axes: As in `rotate`.
        scaling: A value from `ropekit.scaling`.
        inv_freq: The `rotary_dim / 2` unscaled frequencies, in place of those from `base`.
    """

    def __init__(
        self,
        head_dim: int,
        base: float = 10_000.0,
        *,
        rotary_dim: int | None = None,
        rotary_start: int = 0,
        pairing: str = "half",
        axes: Sequence[int] | None = None,
        scaling: Scaling | None = None,
        inv_freq: Tensor | Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        validate.check_integer("head_dim", head_dim)
        validate.check_integer("rotary_start", rotary_start)
        rotary_dim = head_dim - rotary_start if rotary_dim is None else rotary_dim
        validate.check_integer("rotary_dim", rotary_dim)
        validate.check_span(head_dim, rotary_start, rotary_dim)
        validate.check_pairing(pairing)
        if axes is not None:
            axes = as_axes(axes)
            validate.check_axes(axes, rotary_dim // 2)
        if not isinstance(base, (int, float, Real)) or not 0 < float(base) < math.inf:
            raise ValueError(f"base is {base!r}, expected a positive number")
        if scaling is not None and not isinstance(scaling, Scaling):
            raise TypeError(f"scaling must be a value from ropekit.scaling or None, got {scaling!r}")
        self._arguments: dict[str, Any] = {
            "head_dim": head_dim,
            "base": float(base),
            "rotary_dim": rotary_dim,
            "rotary_start": rotary_start,
            "pairing": pairing,
            "axes": axes,
            "scaling": scaling,
            "inv_freq": None if inv_freq is None else _as_frequencies(inv_freq, rotary_dim // 2),
        }
        self._resolve(None)

    @classmethod
    def from_config(cls, config: Any, *, layer_type: str | None = None, **overrides: Any) -> Rope:
        """The rotation of a published model.

        Args:
            config: The path of a config.json or of its folder, a dict, or a transformers config.
            layer_type: Which layers' rotation, for models that have several.
            overrides: Arguments of `Rope` that replace what the config says.
        """
        from .config import read_config

        return cls(**read_config(config, layer_type=layer_type, **overrides).arguments)

    def for_length(self, seq_len: int) -> Rope:
        """The rotation for sequences of this length: a new `Rope` if the scaling depends on it, else this one."""
        validate.check_integer("seq_len", seq_len)
        if seq_len < 1:
            raise ValueError(f"seq_len is {seq_len}, expected a positive length")
        scaling = self._arguments["scaling"]
        if scaling is None or not scaling._needs_length:
            return self
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break(msg="Rope.for_length computes new frequencies: call it outside compiled code")
            return torch.compiler.disable(self._at_length)(seq_len)
        return self._at_length(seq_len)

    def _at_length(self, seq_len: int) -> Rope:
        rope = Rope(**self._arguments)
        rope._resolve(seq_len)
        return rope

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        positions: Tensor,
        *,
        head_axis: int = -2,
        inverse: bool = False,
        norm: QKNorm | None = None,
        store: Store | None = None,
        inplace: bool = False,
        out: tuple[Tensor, Tensor | None] | None = None,
        rounding: str = "single",
    ) -> tuple[Tensor, Any]:
        """Rotate q and k, `[tokens..., heads, head_dim]`, in one kernel, and return `(q, k)`.

        `positions` follows the token axes, after a leading `n_axes` if this `Rope` has `axes`. It is int32, int64,
        float32 or float64, and may be negative. The options are `rotate`'s: nothing is overwritten without `inplace`,
        `out` or `store`, and results are rounded once unless `rounding="stepwise"`, which also rounds cos and sin.
        """
        geometry = self._geometry or self._no_length()
        return apply(geometry, q, k, None, None, positions, head_axis, inverse, norm, store, inplace, out, rounding)

    def cos_sin(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """cos and sin, each `[tokens..., rotary_dim / 2]`: computed in float64, times `attention_factor`, then cast."""
        if not isinstance(positions, Tensor):
            raise TypeError(f"positions must be a tensor, got {type(positions).__name__}")
        validate.check_dtype("positions", positions, validate.POSITIONS)
        if dtype not in validate.FLOATS:
            raise TypeError(f"dtype is {dtype}, expected one of {validate.FLOATS}")
        if self.axes is not None:
            validate.check_position_axes(positions, self.axes)
        return reference.cos_sin(self._frequencies(), positions, self.axes, dtype)

    @property
    def head_dim(self) -> int:
        return self._arguments["head_dim"]

    @property
    def rotary_dim(self) -> int:
        return self._arguments["rotary_dim"]

    @property
    def rotary_start(self) -> int:
        return self._arguments["rotary_start"]

    @property
    def pairing(self) -> str:
        return self._arguments["pairing"]

    @property
    def axes(self) -> tuple[int, ...] | None:
        return self._arguments["axes"]

    @property
    def inv_freq(self) -> Tensor:
        """Radians a position for each pair, after scaling: a new float64 tensor on the CPU."""
        return torch.tensor(unpack_frequencies(self._frequencies())[0], dtype=torch.float64, device="cpu")

    @property
    def attention_factor(self) -> float:
        """Already multiplied into cos and sin."""
        return 1.0 if self._scaling is None else self._scaling._attention_factor

    @property
    def softmax_factor(self) -> float:
        """What the caller's attention scale is to be multiplied by."""
        return 1.0 if self._scaling is None else self._scaling._softmax_factor

    def extra_repr(self) -> str:
        shown = {**self._arguments, "seq_len": self._seq_len}
        long = ("axes", "inv_freq")
        return ", ".join(f"{k}={'...' if k in long else repr(v)}" for k, v in shown.items() if v is not None)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):  # nn.Module would register a Parameter instead
            raise AttributeError(f"{name} is read-only: a Rope never changes")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # What can be derived is left out, so that its form is free to change.
        state = {name: value for name, value in super().__getstate__().items() if name not in ("_geometry", "_scaling")}
        return {**state, "_format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] > PICKLE_FORMAT:
            raise ValueError(f"this Rope was saved in format {state['_format']}, which needs a newer ropekit")
        super().__setstate__(state)
        self._resolve(self._seq_len)

    def _resolve(self, seq_len: int | None) -> None:
        base, scaling, inv_freq = (self._arguments[name] for name in ("base", "scaling", "inv_freq"))
        self._seq_len = seq_len
        self._scaling: Scaling | None = scaling if seq_len is None else scaling._for_length(seq_len)
        self._geometry: tuple[Any, ...] | None = None
        inv_freq = inv_freq or [base ** (-i / self.rotary_dim) for i in range(0, self.rotary_dim, 2)]
        if seq_len is None and scaling is not None and scaling._needs_length:
            scaling._for_length(1)._scale(inv_freq, base)  # A scaling that does not fit fails here, not at first use.
            return
        if self._scaling is not None:
            inv_freq = self._scaling._scale(inv_freq, base)
        frequencies = pack_frequencies(inv_freq, self.attention_factor)
        self._geometry = (self.head_dim, self.rotary_dim, self.rotary_start, self.pairing, self.axes, frequencies)

    def _frequencies(self) -> str:
        return (self._geometry or self._no_length())[-1]

    def _no_length(self) -> tuple[Any, ...]:
        raise ValueError(
            f"{type(self._scaling).__name__} scaling depends on the sequence length: use rope.for_length(seq_len)"
        )


def _as_frequencies(inv_freq: Any, pairs: int) -> tuple[float, ...]:
    if isinstance(inv_freq, Tensor) and inv_freq.requires_grad:
        raise ValueError("inv_freq requires grad; to learn frequencies, compute cos and sin and call ropekit.rotate")
    if isinstance(inv_freq, Tensor) and inv_freq.is_meta:
        raise ValueError("inv_freq is on the meta device and has no values; pass a list or a CPU tensor")
    values = torch.as_tensor(inv_freq, dtype=torch.float64, device="cpu")
    if values.shape != (pairs,):
        raise ValueError(f"inv_freq has shape {list(values.shape)}, expected [{pairs}]: one value for each pair")
    if not values.isfinite().all():
        raise ValueError("inv_freq holds a value that is not finite")
    return tuple(values.tolist())
