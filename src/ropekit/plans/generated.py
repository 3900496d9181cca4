"""A plan's small functions, written out as source because loops would double a call's time in Python.

For `rope(q, None, positions)` on [tokens, 4, 128], `run` comes out much like this:

    def run(s, tensors, differentiate):
        t0, t1, t2 = tensors
        if not (t1 is None and not (t0.is_nested or t2.is_nested) and type(s[1]) is int and guard(t0, t2)): return None
        n0 = t0.numel() // 512
        if not (t2.numel() == n0): return None
        new = q_out, k_out = empty_like(t0), None
        site = stream(0), n0, t0.data_ptr(), t2.data_ptr(), q_out.data_ptr()
        if (launch := launches.get(site)) and not getenv(CHECK): launch()
        else: finish(plan, site, s, tensors, new)
        return new

Only integers and names that are made here enter the source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..call import private
from ..call.description import Call, Outputs
from ..call.layout import Growing, unit_of
from ..call.values import check_values
from .growth import Shape

# The stream, the variable sizes, and the data pointer of each distinct tensor and then of each new output.
Site = tuple[int, ...]


def first_places(tensors: Sequence[Any]) -> dict[int, int]:
    """By its id, each distinct tensor's first index."""
    places: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            places.setdefault(id(tensor), index)
    return places


def function(parameters: Sequence[str], lines: Sequence[str], **scope: Any) -> Callable[..., Any]:
    exec("\n    ".join([f"def generated({', '.join(parameters)}):", *lines]), scope)
    return scope["generated"]


def runner(
    settings: Any, tensors: Sequence[Any], shapes: Sequence[Shape], call: Call, written: Sequence[int], **scope: Any
) -> Callable[..., Outputs | None]:
    """A function that runs the call if its tensors have these shapes at some sizes, and else returns None.

    `written` are places among the tensors. `scope` holds `plan`, `launches`, `screen`, `describe` and `finish`.
    """
    places, device, dtype = first_places(tensors), call.device(), call.options.out_dtype
    given = {f"t{index}": tensors[index] for index in places.values()}
    scope |= {name: getattr(private, name) for name in ("current_cuda_stream", "getenv", "increment_version")}
    scope |= {"guard": _guard([*given.values()], shapes[: len(given)]), "CHECK": private.env_key("ROPEKIT_CHECK")}
    scope |= {"torch": torch, "empty_like": torch.empty_like, "check_values": check_values}

    # TensorGuards refuses a tensor that it meets twice, and ends the process if it meets a nested one.
    same = {index: "None" if t is None else f"t{places[id(t)]}" for index, t in enumerate(tensors)}
    conditions = [f"t{index} is {other}" for index, other in same.items() if other != f"t{index}"]
    conditions += [f"not ({' or '.join(f'{t}.is_nested' for t in given)})", *_same_types("s", settings, scope)]
    reads, agreements = _variable_sizes(dict(zip(given, shapes, strict=False)))
    cast = f", dtype={dtype}" * (dtype is not None)
    new = {f"{side}_out": f"empty_like(t{places[id(getattr(call, side))]}{cast})" for side in call.missing_outputs()}
    site = [f"current_cuda_stream({device.index})" if device.type == "cuda" else "0"]
    site += [*sorted(size for size in reads if size.startswith("n")), *[f"{t}.data_ptr()" for t in (*given, *new)]]
    learns = any(tensor.requires_grad for tensor in given.values())
    is_suspect = "getenv(CHECK)" + " or screen(tensors)" * bool(scope["screen"])
    lines = [
        f"{''.join(f't{index}, ' for index in same)}= tensors",
        "try:",
        f"    if not ({' and '.join(conditions)} and guard({', '.join(given)})): return None",
        "except AttributeError: return None  # not a tensor",
        *[f"{size} = {read}" for size, read in reads.items()],
        f"if not ({' and '.join(agreements) or True}): return None",
        "if differentiate and torch.is_grad_enabled(): return differentiate(describe(*s, *tensors))" * learns,
        f"new = q_out, k_out = {new.get('q_out')}, {new.get('k_out')}",
        f"site = {', '.join(site)}",
        "try:",
        f"    if (launch := launches.get(site)) and not ({is_suspect}): launch()",
        "    else: finish(plan, site, s, tensors, new)",
        "except IndexError:",
        "    check_values(describe(*s, *tensors))  # names the index",
        "    raise",
        f"increment_version(({''.join(f't{index}, ' for index in written)}))" * bool(written),
        "return new",
    ]
    return function(["s", "tensors", "differentiate"], lines, **scope)


def _guard(tensors: Sequence[Any], shapes: Sequence[Shape]) -> Callable[..., bool]:
    """Of all but the numbers that grow. An axis of size 1 may have any stride: a batch of one has one that grows."""
    sizes = [[None if isinstance(n, Growing) else n for n in shape.sizes] for shape in shapes]
    strides = [
        [None if n == 1 or isinstance(stride, Growing) else stride for n, stride in zip(*shape[1:], strict=True)]
        for shape in shapes
    ]
    return private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _variable_sizes(shapes: dict[str, Shape]) -> tuple[dict[str, str], list[str]]:
    """An expression that reads each variable size, and the conditions that all that grows agrees with them."""
    reads: dict[str, str] = {}
    agreements = []
    for name, (_, sizes, strides) in shapes.items():
        own = {dim: str(size) for dim, size in enumerate(sizes) if isinstance(size, Growing)}
        if len(own) == 1:  # `numel` takes a third as long as `shape`.
            read, (size,) = f"{name}.numel() // {math.prod(map(unit_of, sizes))}".removesuffix(" // 1"), own.values()
            agreements += [f"{read} == {size}"] * (reads.setdefault(size, read) != read)
        elif own:
            shape = f"shape_{name}"
            reads |= {shape: f"{name}.shape"}
            for dim, size in own.items():
                read = f"{shape}[{dim}]"
                agreements += [f"{read} == {size}"] * (reads.setdefault(size, read) != read)
        grown = [dim for dim, stride in enumerate(strides) if isinstance(stride, Growing) and sizes[dim] != 1]
        for dim in grown:
            agreements.append(
                f"{f'(steps := {name}.stride())' if dim == grown[0] else 'steps'}[{dim}] == {strides[dim]}"
            )
    return reads, agreements


def _same_types(path: str, value: object, scope: dict[str, Any]) -> list[str]:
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
