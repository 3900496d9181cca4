"""The description of one call: the only operation that backends implement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operands import OPERANDS, PARTS, SIDES, WRITTEN, Kind


class Options(NamedTuple):
    """Everything about a call that is not a tensor. A default leaves its step out."""

    head_axis: int = -2
    rotary_dim: int | None = None  # None: all of a head from its start on
    q_start: int = 0
    k_start: int = 0
    # "half", "interleaved", or "two_tensors": q holds each pair's first member and k its second.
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
    out_dtype: torch.dtype | None = None  # of q's and k's results, and so of the arithmetic; None: their own
    subtract_mean: bool = False
    across_heads: bool = False
    after_rotation: bool = False
    shift: bool = False  # k is overwritten where it lies, which with slots is in k_cache. It may be FP8, unscaled.
    v_eps: float | None = None  # None: no norm of v. It is a plain RMSNorm, whatever the options of q's and k's say.
    v_weight_offset: float = 0.0
    packed: bool = False  # The matrices are one, so the projection kernel gets few tokens, and needs fewer tiles.

    def has_norm(self) -> bool:
        """Of q and k."""
        return self.eps is not None

    def pairings(self) -> tuple[str, str]:
        """How the input is paired, and the output."""
        ends = self.pairing, self.out_pairing or self.pairing
        return (ends[1], ends[0]) if self.transpose else ends


class Side(NamedTuple):
    """The operands of one of q, k and v; None where there is none."""

    name: str
    heads: int
    dim: int
    dtype: torch.dtype
    x: Any = None
    weight: Any = None
    bias: Any = None
    out: Any = None
    out_scale: Any = None
    cache: Any = None
    scale: Any = None
    grad: Any = None
    sums: Any = None
    bias_sums: Any = None
    matrix: Any = None
    matrix_bias: Any = None
    matrix_scale: Any = None


class Call(NamedTuple):
    """Get q, k and v; normalise; rotate q and k; quantise; write. `OPERANDS` says what each tensor is.

    Angles come from `cos` and `sin`, from `options.frequencies`, or from `inv_freq`, which gives
    `position / position_divisor * inv_freq` in its own dtype. `offsets` are added to `positions`.
    A missing `q_out` or `k_out` is allocated, unless the options say `inplace` or drop k. `inplace` overwrites v too
    if it has a norm.

    With `q_grad` or `k_grad` the call is the norm's backward: it writes the gradients of q and k to their outputs, and
    partial sums of the weights' and biases' gradients to the `sums`.

    With `hidden`, [tokens..., 1, size], the values of q, k and v are its products with their matrices, plus the
    matrices' biases, rounded to their dtype. The tensors `q`, `k` and `v` are then not read. With `hidden_scale`,
    it and the matrices are FP8, and each has a scale for every row, or for every `SCALE_GROUP` values of it.

    Every tensor is optional. They are typed Any since which ones exist depends on the others.
    """

    options: Options
    q: Any = None
    k: Any = None
    cos: Any = None
    sin: Any = None
    positions: Any = None
    offsets: Any = None
    inv_freq: Any = None
    q_weight: Any = None
    k_weight: Any = None
    q_bias: Any = None
    k_bias: Any = None
    v: Any = None
    v_weight: Any = None
    q_out: Any = None
    k_out: Any = None
    v_out: Any = None
    q_out_scale: Any = None
    k_out_scale: Any = None
    v_out_scale: Any = None
    k_cache: Any = None
    v_cache: Any = None
    slots: Any = None
    k_scale: Any = None
    v_scale: Any = None
    q_grad: Any = None
    k_grad: Any = None
    q_sums: Any = None
    k_sums: Any = None
    q_bias_sums: Any = None
    k_bias_sums: Any = None
    hidden: Any = None
    q_matrix: Any = None
    k_matrix: Any = None
    v_matrix: Any = None
    q_matrix_bias: Any = None
    k_matrix_bias: Any = None
    v_matrix_bias: Any = None
    hidden_scale: Any = None
    q_matrix_scale: Any = None
    k_matrix_scale: Any = None
    v_matrix_scale: Any = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in zip(OPERANDS, self[1:]) if value is not None}  # noqa: B905

    def lead(self) -> str:
        """The operand whose token axes and device the others follow."""
        return "q" if self.q is not None else "k" if self.k is not None else "slots"

    def device(self) -> torch.device:
        return getattr(self, self.lead()).device

    def reads_cache(self) -> bool:
        return self.options.shift and self.slots is not None

    def is_backward(self) -> bool:
        return self.q_grad is not None or self.k_grad is not None

    def side(self, name: str) -> Side:
        x, head_axis = (self.k_cache, -2) if self.reads_cache() else (getattr(self, name), self.options.head_axis)
        shape = x.shape
        parts = [None if place is None else self[place] for place in _PLACES[name]]
        return Side(name, shape[head_axis], shape[-1], x.dtype, *parts)

    def sides(self) -> list[Side]:
        """Those of q, k and v that the call has, in that order."""
        names = ["k"] if self.reads_cache() else [name for name in SIDES if getattr(self, name) is not None]
        return [self.side(name) for name in names]

    def rotated_sides(self) -> list[Side]:
        return [side for side in self.sides() if side.name != "v"]

    def without(self, side: str) -> Call:
        """The same call for the other sides."""
        dropped = {name: None for name in PARTS[side].values()}
        return self._replace(options=self.options._replace(rotary_dim=2 * self.pairs()), **dropped)

    def start(self, side: str) -> int:
        return self.options.q_start if side == "q" else self.options.k_start

    def pairs(self) -> int:
        if self.options.pairing == "two_tensors":
            return self.q.shape[-1]
        if self.options.rotary_dim is not None:
            return self.options.rotary_dim // 2
        side = "k" if self.q is None else "q"
        return ((self.k_cache if self.reads_cache() else getattr(self, side)).shape[-1] - self.start(side)) // 2

    def compiled_sizes(self) -> list[int]:
        """Those that a GPU kernel is compiled for."""
        sizes = [size for side in self.sides() for size in (side.heads, side.dim)]
        return sizes if self.options.axes is None else [*sizes, self.positions.shape[0]]

    def tables_have_heads(self) -> bool:
        """Whether cos and sin are laid out like q."""
        return self.cos is not None and self.positions is None and self.cos.dim() == getattr(self, self.lead()).dim()

    def token_dims(self, name: str) -> list[int]:
        """The axes of an operand that follow the last of the token axes."""
        kind, rank = OPERANDS[name].kind, getattr(self, name).dim()
        if kind is Kind.HEADS or (kind is Kind.TABLE and self.tables_have_heads()):
            return [dim for dim in range(rank - 1) if dim != self.options.head_axis % rank]
        if kind is Kind.TABLE:
            return list(range(rank - 1)) if self.positions is None else []
        if kind is Kind.POSITIONS:
            return list(range(0 if self.options.axes is None else 1, rank))
        return list(range(rank)) if kind is Kind.INDEX else []

    def token_shape(self, name: str | None = None) -> tuple[int, ...]:
        name = name or self.lead()
        shape = getattr(self, name).shape
        return tuple([shape[dim] for dim in self.token_dims(name)])

    def writes(self) -> bool:
        """Whether the call changes a tensor of the caller's."""
        for name in WRITTEN:
            if getattr(self, name) is not None:
                return True
        return self.options.inplace

    def missing_outputs(self) -> list[str]:
        """Which of "q" and "k" need a new tensor for their result."""
        if self.options.inplace:
            return []
        needs_k = self.k is not None and self.k_out is None and self.options.keep_k
        return ["q"] * (self.q is not None and self.q_out is None) + ["k"] * needs_k

    def with_outputs(self) -> Call:
        """The same call with every destination spelled out. A side is in place if its `out` is its `x`."""
        if self.options.inplace:
            v_out = self.v if self.options.v_eps is not None and self.v_out is None else self.v_out
            return self._replace(q_out=self.q, k_out=self.k if self.options.keep_k else None, v_out=v_out)
        dtype = self.options.out_dtype
        new: dict[str, Any] = {
            PARTS[side]["out"]: torch.empty_like(getattr(self, side), dtype=dtype) for side in self.missing_outputs()
        }
        return self._replace(**new)

    def new_outputs(self, complete: Call) -> Outputs:
        """Those outputs of `complete` that this call lacks."""
        missing = self.missing_outputs()
        return complete.q_out if "q" in missing else None, complete.k_out if "k" in missing else None


# Where each side's parts are in a Call.
_PLACES = {
    side: tuple([Call._fields.index(parts[part]) if part in parts else None for part in Side._fields[4:]])
    for side, parts in PARTS.items()
}

Outputs = tuple[Any, Any]  # the results of q and k where they are new tensors, else None

# Takes a caller's settings, then its tensors (or None), and arranges views of them into a Call. It also runs on meta
# tensors of other sizes, so it must not read, compute or allocate. Where outputs are to be allocated, q and k are the
# caller's own tensors and not views.
Describe = Callable[..., Call]


def flattened(call: Call) -> tuple[Describe, tuple[Any, ...], tuple[Any, ...]]:
    """The `describe` function, settings and tensors of a call that is already described."""
    tensors = call.tensors()
    return from_names, (call.options, tuple(tensors)), tuple(tensors.values())


def from_names(options: Options, names: tuple[str, ...], *tensors: Tensor) -> Call:
    return Call(options, **dict(zip(names, tensors)))  # noqa: B905


def arithmetic_dtype(*dtypes: torch.dtype | None) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
