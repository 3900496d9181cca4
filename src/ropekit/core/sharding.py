"""DTensors: each rank rotates its own shard, and the forward pass communicates nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from . import dispatch
from .call import HEADED, TENSORS, WRITTEN, Call, Outputs, as_call
from .layout import token_dims
from .validate import validate


def run_sharded(call: Call) -> Outputs:
    """Run a call that holds a DTensor."""
    _check_sharded(call)
    validate(call)
    q: Any = call.q
    if call.k is None or call.k.placements == q.placements or call.writes():
        return _run_locally(call)
    # With few k heads, tensor parallelism shards q and replicates k. Only q's share of a gradient is then partial.
    _check_placements("k", call.k, call.k_alone())
    return _run_locally(call.q_alone())[0], _run_locally(call.k_alone())[0]


def _check_sharded(call: Call) -> None:
    follow_tokens = ("cos", "sin") if call.positions is None else ("positions", "offsets")
    for name, tensor in call.tensors().items():
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != call.q.device_mesh:  # type: ignore[attr-defined]
                raise ValueError(f"{name} is on {tensor.device_mesh}, expected the same mesh as q")
        elif name in (*HEADED, *WRITTEN, *follow_tokens, "slots"):
            raise TypeError(
                f"{name} is a plain tensor among DTensors, so it could be local or global; "
                "wrap it with DTensor.from_local or distribute_tensor"
            )


def _check_placements(name: str, x: Any, call: Call) -> None:
    for placement in x.placements:
        dim = _sharded_dim(placement, x)
        if not placement.is_replicate() and (dim is None or dim == x.dim() - 1):
            raise ValueError(
                f"{name} has placements {x.placements}, expected it replicated or sharded over tokens or heads; "
                "redistribute it first"
            )
        if call.slots is not None and dim is not None and dim != call.options.head_axis % x.dim():
            raise ValueError(f"{name} has placements {x.placements}, but store takes sharding over heads only")


def _run_locally(call: Call) -> Outputs:
    _check_placements("q", call.q, call)
    shards = tuple([None if getattr(call, name) is None else _shard(call, name) for name in TENSORS])
    q, k = dispatch.run(as_call, call.options, shards)
    if call.writes() and not is_dynamo_compiling():  # A DTensor counts versions apart from its shard.
        complete = call.with_outputs() if call.options.inplace else call
        torch.autograd.graph.increment_version([x for name, x in complete.tensors().items() if name in WRITTEN])
    return _placed_like(call.q, q), _placed_like(call.k, k)


def _sharded_dim(placement: Any, x: Tensor) -> int | None:
    return None if placement.is_replicate() or placement.is_partial() else placement.dim % x.dim()


def _matching_dim(call: Call, name: str, q_dim: int) -> int | None:
    """The axis of an operand that runs along an axis of q, or None if the operand is the same all along it."""
    tensor = getattr(call, name)
    if name in HEADED:
        return q_dim
    if q_dim != call.options.head_axis % call.q.dim():
        for ours, theirs in zip(token_dims(call, "q")[::-1], token_dims(call, name)[::-1], strict=False):
            if ours == q_dim and tensor.shape[theirs] == call.q.shape[ours]:
                return theirs
        return None
    if name.endswith("_cache"):
        return tensor.dim() - 2
    per_head = (name.endswith("_weight") and tensor.dim() == 2) or (name.endswith("_scale") and tensor.numel() > 1)
    return 0 if per_head else None


def _shard(call: Call, name: str) -> Tensor:
    """The part of an operand that goes with this rank's part of q."""
    q: Any = call.q
    tensor = getattr(call, name)
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, q.device_mesh, [Replicate()] * len(q.placements), run_check=False)

    needed: list[Placement] = []
    of_gradient: list[Placement] = []
    for placement in q.placements:
        q_dim = _sharded_dim(placement, q)
        dim = None if q_dim is None else _matching_dim(call, name, q_dim)
        needed.append(Replicate() if dim is None else _along(placement, dim))
        of_gradient.append(Partial() if dim is None and q_dim is not None else needed[-1])

    if tensor.placements != tuple(needed):
        if name in HEADED or name in WRITTEN or not _is_slicing(tensor.placements, needed):
            raise ValueError(
                f"{name} has placements {tensor.placements}, expected {tuple(needed)} to match {q.placements}; "
                "redistribute it first"
            )
        tensor = tensor.redistribute(placements=needed)
    return tensor.to_local(grad_placements=of_gradient)


def _along(placement: Any, dim: int) -> Placement:
    """The same way of sharding, on another axis."""
    return Shard(dim) if type(placement) is Shard else type(placement)(dim, split_factor=placement.split_factor)


def _is_slicing(given: tuple[Placement, ...], needed: list[Placement]) -> bool:
    """Whether each rank already holds what it needs. Shards of one axis nest in the order of the mesh's axes."""
    return all(
        have == need or (have.is_replicate() and type(need) is Shard and need not in given[index + 1 :])
        for index, (have, need) in enumerate(zip(given, needed, strict=True))
    )


def _placed_like(x: Any, shard: Tensor | None) -> Tensor | None:
    if shard is None:
        return None
    ways = [1] * x.dim()
    for mesh_dim, placement in enumerate(x.placements):
        if not placement.is_replicate():
            ways[placement.dim] *= x.device_mesh.size(mesh_dim)
    if all(size % n == 0 for size, n in zip(x.shape, ways, strict=True)):  # Compilers take no symbolic shape below.
        return DTensor.from_local(shard, x.device_mesh, x.placements, run_check=False)
    stride = torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta")).stride()
    return DTensor.from_local(shard, x.device_mesh, x.placements, run_check=False, shape=x.shape, stride=stride)
