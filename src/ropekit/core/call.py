"""The description of one call: the only operation that backends implement."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Options(NamedTuple):
    """Everything about a call that is not a tensor. Exported programs store these: only append."""

    head_axis: int = -2
    rotary_dim: int | None = None  # None: all of q's head from q_start on
    q_start: int = 0
    k_start: int = 0
    # "half", "interleaved", or "across": q holds each pair's first member and k its second.
    pairing: str = "half"
    out_pairing: str | None = None  # None: as pairing. Tables with a value per element follow this one.
    axes: tuple[int, ...] | None = None
    frequencies: str | None = None  # from pack_frequencies, in place of cos and sin
    position_divisor: float = 1.0  # with Call.inv_freq only
    inverse: bool = False
    transpose: bool = False  # apply the transpose of the rotation that the other options describe
    stepwise: bool = False
    eps: float | None = None  # None: no norm
    weight_offset: float = 0.0
    inplace: bool = False
    keep_k: bool = True
    out_dtype: torch.dtype | None = None  # of q's and k's results, and so of the arithmetic; None: q's


class Call(NamedTuple):
    """Normalise, rotate and write q and k; copy v.

    Angles come from `cos` and `sin`, from `options.frequencies`, or from `inv_freq`, which gives
    `position / position_divisor * inv_freq` in its own dtype. `offsets` are added to `positions`.
    A missing `q_out` or `k_out` is allocated, unless the options say `inplace` or drop k.

    With `q_grad` the call is the norm's backward: it writes the gradients of q and k to `q_out` and `k_out`, and
    partial sums of the weights' gradients to `q_sums` and `k_sums`, each [chunks, heads, head_dim].

    Every tensor is optional but q. They are typed Any since which ones exist depends on the others.
    """

    options: Options
    q: Tensor
    k: Any = None
    cos: Any = None
    sin: Any = None
    positions: Any = None
    offsets: Any = None
    inv_freq: Any = None
    q_weight: Any = None
    k_weight: Any = None
    q_out: Any = None
    k_out: Any = None
    v: Any = None
    v_out: Any = None
    k_cache: Any = None
    v_cache: Any = None
    slots: Any = None
    k_scale: Any = None
    v_scale: Any = None
    q_grad: Any = None
    k_grad: Any = None
    q_sums: Any = None
    k_sums: Any = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in zip(TENSORS, self[1:], strict=True) if value is not None}

    def writes(self) -> bool:
        """Whether the call changes a tensor of the caller's."""
        return self.options.inplace or any(getattr(self, name) is not None for name in WRITTEN)

    def missing_outputs(self) -> list[str]:
        """Which of "q" and "k" need a new tensor for their result."""
        if self.options.inplace:
            return []
        needs_k = self.k is not None and self.k_out is None and self.options.keep_k
        return ["q"] * (self.q_out is None) + ["k"] * needs_k

    def with_outputs(self) -> Call:
        """The same call with every destination spelled out."""
        if self.options.inplace:
            return self._replace(q_out=self.q, k_out=self.k if self.options.keep_k else None)
        dtype = self.options.out_dtype
        new: dict[str, Any] = {
            f"{name}_out": torch.empty_like(getattr(self, name), dtype=dtype) for name in self.missing_outputs()
        }
        return self._replace(**new)

    def token_shape(self) -> tuple[int, ...]:
        axis = self.options.head_axis % self.q.dim()
        return (*self.q.shape[:axis], *self.q.shape[axis + 1 : -1])

    def pairs(self) -> int:
        if self.options.pairing == "across":
            return self.q.shape[-1]
        width = self.options.rotary_dim
        return (self.q.shape[-1] - self.options.q_start if width is None else width) // 2

    def k_alone(self) -> Call:
        """A call that treats k as this one does, in q's place."""
        options = self.options._replace(q_start=self.options.k_start, rotary_dim=2 * self.pairs())
        moved = self._replace(options=options, q=self.k, q_weight=self.k_weight, q_out=self.k_out, q_grad=self.k_grad)
        return moved.q_alone()

    def q_alone(self) -> Call:
        return self._replace(k=None, k_weight=None, k_out=None, k_grad=None)


TENSORS = Call._fields[1:]
DIFFERENTIATED = TENSORS[:9]  # all that a call without destinations can hold
WRITTEN = ("q_out", "k_out", "v_out", "k_cache", "v_cache", "q_sums", "k_sums")
HEADED = ("q", "k", "v", "q_out", "k_out", "v_out", "q_grad", "k_grad")  # [tokens..., dim] with a head axis
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Outputs = tuple[Any, Any]  # the results of q and k where they are new tensors, else None


def as_call(options: Options, *tensors: Any) -> Call:
    """The `describe` function of a call that is already described."""
    return Call(options, *tensors)


def pack_frequencies(inv_freq: Sequence[float], factor: float) -> str:
    """Host frequencies and the factor on cos and sin as one string: a constant to every tracer, and hashed once."""
    return struct.pack(f"<{len(inv_freq) + 1}d", *inv_freq, factor).hex()


def unpack_frequencies(packed: str) -> tuple[tuple[float, ...], float]:
    values = struct.unpack(f"<{len(packed) // 16}d", bytes.fromhex(packed))
    return values[:-1], values[-1]


def count_frequencies(packed: str) -> int:
    """Without unpacking them, which torch.compile cannot trace."""
    return len(packed) // 16 - 1


def arithmetic_dtype(*dtypes: torch.dtype | None) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
