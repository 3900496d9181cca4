"""A plan's two small functions, written out as source because loops would double a call's time in Python.

For `rope(q, k, positions, inplace=True)` on [batch, seq, heads, 128], `match` comes out much like this:

    def match(s, t0, t1, t2):
        if not (t0.is_nested or t1.is_nested or t2.is_nested) and alike(t0, t1, t2) and s[2] is False and ...:
            n0, n1, _, _ = t0.shape
            if t0.is_contiguous() and t1.shape == (n0, n1, 8, 128) and t1.is_contiguous() and t2.numel() == n1:
                return stream(0), n0, n1, t0.data_ptr(), t1.data_ptr(), t2.data_ptr()

`measure` takes what `match` returned, and gives the numbers of a launch.
Only integers and names made here enter the source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..call import private
from ..call.layout import Growing, unit_of
from .growth import Family, Shape

# The stream, the variable sizes, and the data pointer of each distinct tensor and then of each new output.
Site = tuple[Any, ...]


def first_places(tensors: Sequence[Any]) -> dict[int, int]:
    """By its id, each distinct tensor's first index."""
    places: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            places.setdefault(id(tensor), index)
    return places


def measurer(family: Family, result: str) -> Callable[..., Any]:
    """A function of a `Site`. `result` may use the sizes `n0`, `n1`, ... and the pointers `p0`, `p1`, ..."""
    sizes, pointers = (
        [f"{letter}{i}" for i in range(len(of))] for letter, of in (("n", family.primes), ("p", family.shapes))
    )
    return eval(f"lambda stream, {', '.join(sizes + pointers)}: ({result})", {})


def matcher(settings: Any, tensors: Sequence[Any], family: Family, device: torch.device) -> Callable[..., Any]:
    """A function of the settings and the tensors that gives the `Site` of a call of the family, and None for others."""
    places = first_places(tensors)
    shapes = {f"t{index}": shape for index, shape in zip(places.values(), family.shapes, strict=False)}
    names: dict[str, Any] = {"alike": _guard([tensors[i] for i in places.values()], list(shapes.values()))}
    names["stream"] = private.current_cuda_stream

    # TensorGuards refuses a tensor that it meets twice, and ends the process if it meets a nested one.
    fixed = [
        f"t{i} is {None if t is None else f't{places[id(t)]}'}" for i, t in enumerate(tensors) if f"t{i}" not in shapes
    ]
    fixed += [f"not ({' or '.join(f'{t}.is_nested' for t in shapes)})", f"alike({', '.join(shapes)})"]
    fixed += _same_types("s", settings, names)
    reads, variable = _size_checks(shapes, family)
    site = [f"stream({device.index})" if device.type == "cuda" else "0", *[f"n{i}" for i in range(len(family.primes))]]
    source = f"""
def match(s, {", ".join(f"t{index}" for index in range(len(tensors)))}):
    try:
        if {" and ".join(fixed)}:
            {"; ".join(reads) or "pass"}
            if {" and ".join(variable) or True}:
                return {", ".join(site + [f"{t}.data_ptr()" for t in shapes])}
    except AttributeError:  # not a tensor
        pass
"""
    exec(source, names)
    return names["match"]


def _same_types(path: str, value: Any, names: dict[str, Any]) -> list[str]:
    """Equal settings find a plan, but 8.0 equals 8 and 1 equals True."""
    if value is None or isinstance(value, str) or callable(value):
        return []
    if isinstance(value, bool):
        return [f"{path} is {value}"]
    names[name := f"c{len(names)}"] = value if isinstance(value, tuple) else type(value)
    if not isinstance(value, tuple):
        return [f"type({path}) is {name}"]
    checks = [check for index, item in enumerate(value) for check in _same_types(f"{path}[{index}]", item, names)]
    if path == "s" or not checks:
        return checks
    return [f"({path} is {name} or {' and '.join(checks)})"]


def _size_checks(shapes: dict[str, Shape], family: Family) -> tuple[list[str], list[str]]:
    """Statements that read the variable sizes, and conditions on whatever else the guard leaves open."""
    reads, checks, known = [], [], set[int]()
    for t, shape in shapes.items():
        own = [size.sizes[0] for size in shape.sizes if isinstance(size, Growing)]
        each = math.prod(map(unit_of, shape.sizes))
        if len(own) == 1 and own[0] in known:  # numel costs half of what shape does.
            checks.append(f"{t}.numel() == {Growing(each, (own[0],))}")
        elif len(own) == 1:
            reads.append(f"n{own[0]} = {t}.numel(){f' // {each}' * (each != 1)}")
        elif own and known.isdisjoint(own) and len(set(own)) == len(own):
            reads.append(f"{', '.join(str(n) if isinstance(n, Growing) else '_' for n in shape.sizes)} = {t}.shape")
        elif own:
            reads += [
                f"{n} = {t}.shape[{dim}]"
                for dim, n in enumerate(shape.sizes)
                if isinstance(n, Growing) and n.sizes[0] not in known
            ]
            checks.append(f"{t}.shape == {shape.sizes}")
        known.update(own)
        growing = {dim: stride for dim, stride in enumerate(shape.strides) if isinstance(stride, Growing)}
        if growing and shape.stand_in(family.primes).is_contiguous():
            checks.append(f"{t}.is_contiguous()")
        elif growing:
            reads.append(f"{t}_strides = {t}.stride()")
            checks += [f"{t}_strides[{dim}] == {stride}" for dim, stride in growing.items()]
    return reads, checks


def _guard(tensors: list[Any], shapes: list[Shape]) -> Callable[..., bool]:
    sizes = [[None if isinstance(size, Growing) else size for size in shape.sizes] for shape in shapes]
    # An axis of size 1 may have any stride. A batch of one has one that grows with the sequence.
    strides = [
        [None if size == 1 or isinstance(stride, Growing) else stride for size, stride in zip(*shape[1:], strict=True)]
        for shape in shapes
    ]
    return private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
