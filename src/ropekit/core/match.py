"""Recognising a call that a plan serves, and reading what changes from one such call to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

# The stream, the number of tokens, and each distinct tensor's data pointer.
Site = tuple[Any, ...]


def first_places(tensors: Sequence[Any]) -> dict[int, int]:
    """By its id, each distinct tensor's first index. A site's data pointers come in this order."""
    places: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            places.setdefault(id(tensor), index)
    return places


def matcher(
    tensors: Sequence[Any], token_dims: dict[int, int], dense: int | None, tokens: int, device: torch.device
) -> Callable[..., Any]:
    """A function that gives the `Site` of tensors like these, and None for any others.

    The tensors whose index is in `token_dims` may differ in that axis, all by the same size. The one at index
    `dense` stays contiguous, and the others keep their strides. The function is written out as source, since loops over
    the tensors would double a call's time in Python. For q, k, None and positions:

        def match(t0, t1, t2, t3):
            if t2 is None and alike(t0, t1, t3) and (n := t0.numel() // 4096) >= 0 and t1.numel() == n * 1024 and ...:
                return stream(0), n, t0.data_ptr(), t1.data_ptr(), t3.data_ptr()
    """
    places = first_places(tensors)
    conditions = []
    for index, tensor in enumerate(tensors):
        if tensor is None:
            conditions.append(f"t{index} is None")
        elif places[id(tensor)] != index:  # TensorGuards refuses a tensor that it meets twice.
            conditions.append(f"t{index} is t{places[id(tensor)]}")
    distinct = list(places.values())
    conditions.append(f"alike({', '.join(f't{index}' for index in distinct)})")
    if dense is not None:
        conditions.append(f"t{dense}.is_contiguous()")
    for order, index in enumerate(token_dims):
        size, each = f"t{index}.numel()", tensors[index].numel() // tokens
        conditions.append(f"{size} == n * {each}" if order else f"(n := {size} // {each}) >= 0")
    site = [f"stream({device.index})" if device.type == "cuda" else "0", "n" if token_dims else str(tokens)]
    site += [f"t{index}.data_ptr()" for index in distinct]
    source = f"""
def match({", ".join(f"t{index}" for index in range(len(tensors)))}):
    if {" and ".join(conditions)}:
        return {", ".join(site)}
"""
    names: dict[str, Any] = {
        "alike": _guard({index: tensors[index] for index in distinct}, token_dims, dense),
        "stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),
    }
    exec(source, names)
    return names["match"]


def _guard(tensors: dict[int, Any], token_dims: dict[int, int], dense: int | None) -> Callable[..., bool]:
    """One C++ call that compares type, dtype, device, sizes, strides, requires_grad and active modes."""
    sizes, strides = [], []
    for index, tensor in tensors.items():
        free = token_dims.get(index)
        sizes.append([None if dim == free else size for dim, size in enumerate(tensor.shape)])
        # A batch of one has a stride that grows with the sequence, and is never used.
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        strides.append(
            [None if index == dense or (size == 1 and free is not None) else stride for size, stride in axes]
        )
    dims: dict[str, Any] = {"dynamic_dims_sizes": sizes, "dynamic_dims_strides": strides}
    return TensorGuards(*tensors.values(), **dims).check
