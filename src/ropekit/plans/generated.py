"""A plan's small functions, written out as source because loops would double a call's time in Python.

For `rope(q, None, positions)` on [batch, seq, heads, head_dim], `match` comes out much like this:

    def match(s, tensors):
        t0, t1, t2 = tensors
        if t1 is None and not (t0.is_nested or t2.is_nested) and type(s[1]) is int and s[2] is False and ...:
            if (known := guards.get(key := t0.shape) or learn(key, t0, t2)) and known[0](t0, t2):
                return stream(0), known[1], t0.data_ptr(), t2.data_ptr()

The others evaluate expressions in the variable sizes. Only integers and names that are made here enter the source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..call import private
from ..call.layout import Growing
from .growth import Shape

# The stream, the variable sizes, and the data pointer of each distinct tensor and then of each new output.
Site = tuple[Any, ...]
Guard = Callable[..., bool]
Guards = dict[Any, tuple[Guard, tuple[int, ...]]]  # for some values of the variable sizes: a guard, and those values


def first_places(tensors: Sequence[Any]) -> dict[int, int]:
    """By its id, each distinct tensor's first index."""
    places: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            places.setdefault(id(tensor), index)
    return places


def function(parameters: Sequence[str], result: str) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(parameters)}: ({result})", {})


def matcher(
    settings: Any, tensors: Sequence[Any], shapes: Sequence[Shape], device: torch.device, guards: Guards
) -> Callable[..., Site | None]:
    """A function of the settings and the tensors, which gives their `Site` if they have these shapes at some sizes."""
    places = first_places(tensors)
    names = [f"t{index}" for index in places.values()]
    shapes, distinct = shapes[: len(names)], ", ".join(names)
    reads, keys = _size_reads(names, shapes)
    learn = _learner([tensors[index] for index in places.values()], shapes, function(names, reads), guards)
    scope: dict[str, Any] = {"guards": guards, "learn": learn, "stream": private.current_cuda_stream}

    # TensorGuards refuses a tensor that it meets twice, and ends the process if it meets a nested one.
    same = {index: "None" if t is None else f"t{places[id(t)]}" for index, t in enumerate(tensors)}
    conditions = [f"t{index} is {other}" for index, other in same.items() if other != f"t{index}"]
    conditions += [f"not ({' or '.join(f'{t}.is_nested' for t in names)})", *_same_types("s", settings, scope)]
    stream = f"stream({device.index})" if device.type == "cuda" else "0"
    source = f"""
def match(s, tensors):
    {"".join(f"t{index}, " for index in same)}= tensors
    try:
        if {" and ".join(conditions)}:
            if (known := guards.get(key := ({keys})) or learn(key, {distinct})) and known[0]({distinct}):
                return {stream}, known[1], {", ".join(f"{t}.data_ptr()" for t in names)}
    except AttributeError:  # not a tensor
        pass
"""
    exec(source, scope)
    return scope["match"]


def _size_reads(names: list[str], shapes: Sequence[Shape]) -> tuple[str, str]:
    """An expression for the variable sizes, and a cheaper one that tells them apart."""
    reads: dict[int, str] = {}
    keys = []
    for name, shape in zip(names, shapes, strict=True):
        own = {size.sizes[0]: dim for dim, size in enumerate(shape.sizes) if isinstance(size, Growing)}
        if own.keys() - reads.keys():
            keys.append(f"{name}.numel()" if len(own) == 1 else f"{name}.shape")
        reads = {size: f"{name}.shape[{dim}]" for size, dim in own.items()} | reads
    return "".join(f"{reads[size]}, " for size in sorted(reads)), ", ".join(keys)


def _learner(tensors: list[Any], shapes: Sequence[Shape], sizes_of: Callable[..., Any], guards: Guards) -> Any:
    """A function that makes the guard for its tensors' variable sizes, if they are alike in all else."""
    # An axis of size 1 may have any stride. A batch of one has one that grows with the sequence.
    sizes = [list(shape.sizes) for shape in shapes]
    strides = [[None if n == 1 else stride for n, stride in zip(*shape[1:], strict=True)] for shape in shapes]
    fixed = [[[None if isinstance(n, Growing) else n for n in each] for each in all_] for all_ in (sizes, strides)]
    alike, at = _guard(tensors, *fixed), function(["n"], f"{sizes}, {strides}")

    def learn(key: Any, *others: Any) -> Any:
        if not alike(*others):
            return None
        values = sizes_of(*others)
        guards[key] = known = _guard(others, *at(values)), values
        return known

    return learn


def _guard(tensors: Sequence[Any], sizes: Any, strides: Any) -> Guard:
    return private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _same_types(path: str, value: Any, scope: dict[str, Any]) -> list[str]:
    """Equal settings find a plan, but 8.0 equals 8, and 1 equals True."""
    if value is None or isinstance(value, str) or callable(value):
        return []
    if isinstance(value, bool):
        return [f"{path} is {value}"]
    scope[name := f"c{len(scope)}"] = value if isinstance(value, tuple) else type(value)
    if not isinstance(value, tuple):
        return [f"type({path}) is {name}"]
    own = path if path == "s" else f"s{name}"
    checks = [check for index, item in enumerate(value) for check in _same_types(f"{own}[{index}]", item, scope)]
    return checks if path == "s" or not checks else [f"(({own} := {path}) is {name} or {' and '.join(checks)})"]
