"""Build the ``axes`` argument, which says for each pair of a head which position axis it follows.

`sections` is a config's ``mrope_section``: numbers of pairs, which add up to ``rotary_dim / 2``.
"""

from collections.abc import Sequence
from numbers import Integral

from .call.validate import MAX_HEAD_DIM, is_positive_float, shown

__all__ = ["axial", "chunked", "interleaved", "spatial_first"]

_MAX_TOTAL = 4 * MAX_HEAD_DIM


def chunked(sections: Sequence[int]) -> tuple[int, ...]:
    """One run of pairs per axis, as in Qwen2-VL and GLM-4V.

    >>> chunked([1, 2, 2])
    (0, 1, 1, 2, 2)
    """
    return tuple(axis for axis, size in enumerate(_sizes("sections", sections)) for _ in range(size))


def interleaved(sections: Sequence[int]) -> tuple[int, ...]:
    """The axes alternate, as in Qwen3-VL. Axis 0 gets the pairs of any axis whose section is used up.

    >>> interleaved([3, 1, 1])
    (0, 1, 2, 0, 0)
    """
    sizes = _sizes("sections", sections)
    places = (divmod(pair, len(sizes)) for pair in range(sum(sizes)))
    return tuple(axis if taken < sizes[axis] else 0 for taken, axis in places)


def spatial_first(sections: Sequence[int]) -> tuple[int, ...]:
    """Height and width alternate, then time follows, as in ERNIE 4.5 VL.

    `sections` is (height, width, time), as in that model's config. Positions stay (time, height, width).

    >>> spatial_first([2, 2, 1])
    (1, 2, 1, 2, 0)
    """
    sizes = _sizes("sections", sections)
    if len(sizes) != 3 or sizes[0] != sizes[1]:
        raise ValueError(f"sections must be (height, width, time) with height equal to width, got {sizes}")
    return (1, 2) * sizes[0] + (0,) * sizes[2]


def axial(dims: Sequence[int], base: float = 10_000.0) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """``(axes, inv_freq)`` for models in which each axis has a whole RoPE of its own, such as FLUX and Wan.

    `dims` counts values, not pairs: it is FLUX's ``axes_dims_rope``, and adds up to ``rotary_dim``.

    >>> axial([2, 4], base=100)
    ((0, 1, 1), (1.0, 1.0, 0.1))
    """
    sizes = _sizes("dims", dims)
    if any(size % 2 for size in sizes):
        raise ValueError(f"dims must be even, since values rotate in pairs, got {sizes}")
    if not is_positive_float(base):
        raise ValueError(f"base must be finite and positive, got {shown(base)}")
    inv_freq = tuple(float(base) ** (-i / size) for size in sizes for i in range(0, size, 2))
    return chunked([size // 2 for size in sizes]), inv_freq


def _sizes(name: str, values: Sequence[int]) -> list[int]:
    if isinstance(values, Sequence) and len(values) > MAX_HEAD_DIM:
        raise ValueError(f"{name} has {len(values)} entries, more than any head has pairs")
    if not isinstance(values, Sequence) or any(isinstance(v, bool) or not isinstance(v, Integral) for v in values):
        raise TypeError(f"{name} must be a sequence of ints, got {shown(values)}")
    if not any(values) or min(values) < 0:
        raise ValueError(f"{name} must have a positive entry and no negative one, got {shown(list(values))}")
    if sum(values) > _MAX_TOTAL:
        raise ValueError(f"{name} is {shown(list(values))}, which adds up to more than the limit of {_MAX_TOTAL}")
    return [int(value) for value in values]
