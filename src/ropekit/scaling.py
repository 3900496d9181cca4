"""Ways to stretch RoPE's frequencies over a longer context.

Each is a small frozen value for ``Rope(..., scaling=...)``. Fields carry the names of the matching
config.json keys. All arithmetic is in Python floats, that is float64.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import ClassVar

from .call.validate import MAX_HEAD_DIM, shown

__all__ = ["DynamicNTK", "Linear", "Llama3", "LongRope", "Ntk", "Proportional", "Scaling", "Yarn"]


class Scaling:
    """The type of every scaling. Subclasses outside ropekit are not supported."""

    # Whether it goes by a pair's place among frequencies that fall by a constant ratio, and not by its own frequency.
    _needs_ladder: ClassVar[bool] = False
    _needs_length: ClassVar[bool] = False

    def _for_length(self, seq_len: int) -> "Scaling":
        """The fixed scaling that holds for sequences of `seq_len` tokens."""
        return self

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        raise ValueError(f"{type(self).__name__} has no frequencies until the length is known: call for_length(n)")

    def _scale_ladder(self, ladder: Sequence[float], base: float) -> tuple[float, ...]:
        """As `_scale`, for a ladder that need not start at 1."""
        return self._scale(ladder, base)

    @property
    def _attention_factor(self) -> float:
        return 1.0

    @property
    def _softmax_factor(self) -> float:
        return 1.0


@dataclass(frozen=True)
class Linear(Scaling):
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        _store_numbers(self, "factor")

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        return tuple(freq / self.factor for freq in inv_freq)


@dataclass(frozen=True)
class Ntk(Scaling):
    """Static NTK scaling: the slowest frequency is divided by `factor`, and faster ones by less.

    By default the base becomes ``base * factor ** (d / (d - 2))`` for d rotated values; configs call
    this factor ``alpha``. With `mixed_b`, pair i of n is divided by
    ``factor ** (((i + 1) / n) ** mixed_b)`` instead, which is vLLM's rope type ``ntk``.
    """

    factor: float
    _: KW_ONLY
    mixed_b: float | None = None
    _needs_ladder = True

    def __post_init__(self) -> None:
        _store_numbers(self, "factor")
        _store_numbers(self, "mixed_b", optional=True, zero=True)

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        pairs = len(inv_freq)
        if self.mixed_b is None:
            powers = [i / max(pairs - 1, 1) for i in range(pairs)]
        else:
            powers = [((i + 1) / pairs) ** self.mixed_b for i in range(pairs)]
        return tuple(freq / self.factor**power for freq, power in zip(inv_freq, powers, strict=True))


@dataclass(frozen=True)
class DynamicNTK(Scaling):
    """NTK scaling that starts once a sequence outgrows `max_position_embeddings`. Needs ``for_length``.

    At r times that length it is ``Ntk(factor * (r - 1) + 1)``. With `doubling`, r is first rounded up
    to a power of two, as in the first Qwen models.
    """

    factor: float
    max_position_embeddings: int
    _: KW_ONLY
    doubling: bool = False
    _needs_length = True

    def __post_init__(self) -> None:
        _store_numbers(self, "factor")
        _store_length(self, "max_position_embeddings")
        _check_flag(self, "doubling")

    def _for_length(self, seq_len: int) -> Scaling:
        ratio = max(seq_len / self.max_position_embeddings, 1.0)
        if self.doubling:
            ratio = 2.0 ** math.ceil(math.log2(ratio))
        return Ntk(self.factor * (ratio - 1) + 1)


@dataclass(frozen=True)
class Yarn(Scaling):
    """YaRN: slow frequencies are divided by `factor`, fast ones are kept, and a ramp joins them.

    The ramp runs from the pair that makes `beta_fast` full circles over the original length to the one that
    makes `beta_slow`; `truncate` widens it to whole pairs. With ``m(s) = 1 + 0.1 * s * ln(factor)``,
    cos and sin are multiplied by `attention_factor`, by default ``m(mscale) / m(mscale_all_dim)``, and
    the Rope's ``softmax_factor`` is ``m(mscale_all_dim) ** 2``, as in DeepSeek's models.
    """

    factor: float
    original_max_position_embeddings: int
    _: KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    _needs_ladder = True

    def __post_init__(self) -> None:
        _store_numbers(self, "factor", "beta_fast", "beta_slow")
        _store_numbers(self, "mscale", "mscale_all_dim", zero=True)
        _store_numbers(self, "attention_factor", optional=True)
        _store_length(self, "original_max_position_embeddings")
        _check_flag(self, "truncate")
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"Yarn: beta_fast ({self.beta_fast}) must be at least beta_slow ({self.beta_slow})")

    def _ramp(self, pairs: int, base: float, fastest: float = 1.0) -> tuple[float, float]:
        """The pair indices at which the ramp starts and ends."""
        if base <= 1:
            raise ValueError(f"Yarn needs a base above 1, got {base}")
        start, end = (
            pairs * math.log(self.original_max_position_embeddings * fastest / (circles * math.tau), base)
            for circles in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        # The paper's code clamps to the number of values, not of pairs, and models were trained that way.
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        return start, end + 0.001 if start == end else end

    def _scale_ladder(self, ladder: Sequence[float], base: float) -> tuple[float, ...]:
        return self._scale(ladder, base, abs(ladder[0]))

    def _scale(self, inv_freq: Sequence[float], base: float, fastest: float = 1.0) -> tuple[float, ...]:
        start, end = self._ramp(len(inv_freq), base, fastest)
        return tuple(_blend(freq, self.factor, (i - start) / (end - start)) for i, freq in enumerate(inv_freq))

    def _magnitude(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1.0))

    @property
    def _attention_factor(self) -> float:
        return self.attention_factor or self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)

    @property
    def _softmax_factor(self) -> float:
        return self._magnitude(self.mscale_all_dim) ** 2


@dataclass(frozen=True)
class LongRope(Scaling):
    """LongRoPE (``su``): each pair has its own divisor. Needs ``for_length``.

    Divisors come from `short_factor` up to the original length, and from `long_factor` beyond it.
    `factor` is the extended length over the original one. cos and sin are multiplied by `short_mscale` or
    `long_mscale` if given, else by `attention_factor`, by default ``sqrt(1 + ln(factor) / ln(original))``.
    """

    factor: float
    original_max_position_embeddings: int
    short_factor: Sequence[float]
    long_factor: Sequence[float]
    _: KW_ONLY
    attention_factor: float | None = None
    short_mscale: float | None = None
    long_mscale: float | None = None
    _needs_length = True

    def __post_init__(self) -> None:
        _store_numbers(self, "factor")
        _store_numbers(self, "attention_factor", "short_mscale", "long_mscale", optional=True)
        _store_length(self, "original_max_position_embeddings", least=2)
        for name in ("short_factor", "long_factor"):
            values = getattr(self, name)
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise TypeError(f"LongRope: {name} must be a list of numbers, one per pair, got {shown(values)}")
            if len(values) > MAX_HEAD_DIM:
                raise ValueError(f"LongRope: {name} has {len(values)} values, expected one per pair")
            object.__setattr__(self, name, tuple(_number(f"LongRope: each of {name}", value) for value in values))
        if len(self.short_factor) != len(self.long_factor):
            raise ValueError(
                f"LongRope: short_factor has {len(self.short_factor)} values and long_factor has "
                f"{len(self.long_factor)}; both need one per pair"
            )

    def _for_length(self, seq_len: int) -> Scaling:
        if seq_len > self.original_max_position_embeddings:
            return _PerPair(tuple(self.long_factor), self._magnitude(self.long_mscale))
        return _PerPair(tuple(self.short_factor), self._magnitude(self.short_mscale))

    def _magnitude(self, mscale: float | None) -> float:
        stretch = math.log(max(self.factor, 1.0), self.original_max_position_embeddings)
        return mscale or self.attention_factor or math.sqrt(1 + stretch)

    @property
    def _attention_factor(self) -> float:
        if self._magnitude(self.short_mscale) != self._magnitude(self.long_mscale):
            raise ValueError("this LongRope's attention factor depends on the sequence length: call for_length(n)")
        return self._magnitude(self.short_mscale)


@dataclass(frozen=True)
class _PerPair(Scaling):
    """LongRoPE at one length."""

    divisors: tuple[float, ...]
    attention_factor: float

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        if len(self.divisors) != len(inv_freq):
            raise ValueError(
                f"LongRope: short_factor and long_factor have {len(self.divisors)} values, "
                f"expected {len(inv_freq)} (rotary_dim / 2)"
            )
        return tuple(freq / divisor for freq, divisor in zip(inv_freq, self.divisors, strict=True))

    @property
    def _attention_factor(self) -> float:
        return self.attention_factor


@dataclass(frozen=True)
class Llama3(Scaling):
    """Llama 3.1's scaling, by how many full circles a pair makes over the original length.

    Below `low_freq_factor` circles a frequency is divided by `factor`, above `high_freq_factor` it is
    kept, and between them the two are blended.
    """

    factor: float
    original_max_position_embeddings: int = 8192
    _: KW_ONLY
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _store_numbers(self, "factor", "low_freq_factor", "high_freq_factor")
        _store_length(self, "original_max_position_embeddings")
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"Llama3: high_freq_factor ({self.high_freq_factor}) must be at least "
                f"low_freq_factor ({self.low_freq_factor})"
            )

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        return tuple(_blend(freq, self.factor, self._share(freq)) for freq in inv_freq)

    def _share(self, freq: float) -> float:
        circles = self.original_max_position_embeddings * abs(freq) / math.tau
        if self.high_freq_factor == self.low_freq_factor:  # Llama 4: a step, not a ramp
            return float(circles < self.low_freq_factor)
        return (self.high_freq_factor - circles) / (self.high_freq_factor - self.low_freq_factor)


@dataclass(frozen=True)
class Proportional(Scaling):
    """Gemma 4's scaling: the fastest `partial_rotary_factor` of the pairs rotate, divided by `factor`.

    The others get frequency zero. Unlike a smaller ``rotary_dim``, this keeps the whole head's
    frequencies and pairs.
    """

    factor: float = 1.0
    partial_rotary_factor: float = 1.0
    _needs_ladder = True

    def __post_init__(self) -> None:
        _store_numbers(self, "factor")
        _store_numbers(self, "partial_rotary_factor", zero=True)
        if self.partial_rotary_factor > 1:
            raise ValueError(f"Proportional: partial_rotary_factor must be at most 1, got {self.partial_rotary_factor}")

    def _scale(self, inv_freq: Sequence[float], base: float) -> tuple[float, ...]:
        rotating = int(self.partial_rotary_factor * len(inv_freq))
        return tuple(freq / self.factor if i < rotating else 0.0 for i, freq in enumerate(inv_freq))


def _blend(freq: float, factor: float, share: float) -> float:
    """`freq` at share 0 or less, ``freq / factor`` at share 1 or more."""
    share = min(max(share, 0.0), 1.0)
    return freq * (1 - share) + freq / factor * share


def _number(name: str, value: object, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {shown(value)}")
    # Within these limits no formula above overflows.
    if (value < 1e-30 or not value <= 1e30) and not (zero and value == 0):
        raise ValueError(f"{name} must be {'zero or ' if zero else ''}positive, from 1e-30 to 1e30, got {shown(value)}")
    return float(value)


def _store_numbers(scaling: Scaling, *names: str, optional: bool = False, zero: bool = False) -> None:
    for name in names:
        value = getattr(scaling, name)
        if not (optional and value is None):
            object.__setattr__(scaling, name, _number(f"{type(scaling).__name__}: {name}", value, zero))


def _store_length(scaling: Scaling, name: str, least: int = 1) -> None:
    value, label = getattr(scaling, name), f"{type(scaling).__name__}: {name}"
    if _number(label, value) < least or not (isinstance(value, Integral) or float(value).is_integer()):
        raise ValueError(f"{label} must be a whole number of at least {least}, got {shown(value)}")
    object.__setattr__(scaling, name, int(value))


def _check_flag(scaling: Scaling, name: str) -> None:
    if not isinstance(value := getattr(scaling, name), bool):
        raise TypeError(f"{type(scaling).__name__}: {name} must be True or False, got {shown(value)}")
