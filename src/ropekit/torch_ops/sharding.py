"""DTensors: each rank rotates its own shard, and the forward pass communicates nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..call.description import Call, Outputs
from ..call.operands import OPERANDS, PARTS, Kind
from ..call.validate import validate


def to_local(call: Call) -> list[Call]:
    """This rank's part of a call that holds a DTensor: one call, or one for q and then one for k."""
    _check_sharded(call)
    validate(call)
    if call.q is None or call.k is None or call.k.placements == call.q.placements or call.writes():
        return [_local(call)]
    # With few k heads, tensor parallelism shards q and replicates k. Only q's share of a gradient is then partial.
    return [_local(call.without("k")), _local(call.without("q"))]


def from_local(call: Call, outputs: Outputs) -> Outputs:
    """The results of the local calls, once they have run, as DTensors."""
    if call.writes() and not is_dynamo_compiling():  # A DTensor counts versions apart from its shard.
        complete = call.with_outputs() if call.options.inplace else call
        torch.autograd.graph.increment_version([x for name, x in complete.tensors().items() if OPERANDS[name].written])
    return _placed_like(call.q, outputs[0]), _placed_like(call.k, outputs[1])


def for_each_token(positions: Any, has_axes: bool, function: Callable[[Tensor], tuple[Tensor, ...]]) -> Any:
    """`function` of the local positions, which gives tensors [tokens..., width], placed as the tokens are."""
    dims = [_sharded_dim(placement, positions) for placement in positions.placements]
    if any(placement.is_partial() for placement in positions.placements) or (has_axes and 0 in dims):
        raise ValueError(
            f"positions has placements {positions.placements}, expected it replicated or sharded over tokens"
        )
    placements = [
        each if dim is None else _along(each, dim - has_axes)
        for each, dim in zip(positions.placements, dims, strict=True)
    ]
    results = function(positions.to_local())
    whole = torch.empty(*positions.shape[has_axes:], results[0].shape[-1], device="meta")
    return tuple(
        DTensor.from_local(
            x, positions.device_mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )
        for x in results
    )


def _check_sharded(call: Call) -> None:
    if call.reads_cache():
        raise TypeError("shift takes no DTensor together with slots; pass the local shard, k_cache.to_local()")
    tensors = call.tensors()
    for name, tensor in tensors.items():
        if (
            not isinstance(tensor, DTensor)
            and (call.token_dims(name) or _is_whole(name))
            and not _is_uniform(call, name)
        ):
            raise TypeError(
                f"{name} is a plain tensor among DTensors, so it could be local or global; "
                "wrap it with DTensor.from_local or distribute_tensor"
            )
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and tensor.device_mesh != getattr(call, call.lead()).device_mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, expected the same mesh as {call.lead()}")


def _is_whole(name: str) -> bool:
    """Whether the operand must be placed just as q is, since a part of it will not do."""
    return OPERANDS[name].kind is Kind.HEADS or OPERANDS[name].written


def _is_uniform(call: Call, name: str) -> bool:
    """Whether it is a shift's one delta for all tokens."""
    return call.options.shift and name == "positions" and not any(call.positions.stride())


def _check_placements(call: Call) -> None:
    name, x = call.lead(), getattr(call, call.lead())
    for placement in x.placements:
        dim = _sharded_dim(placement, x)
        if not placement.is_replicate() and (dim is None or dim == x.dim() - 1):
            raise ValueError(
                f"{name} has placements {x.placements}, expected it replicated or sharded over tokens or heads; "
                "redistribute it first"
            )
        if call.slots is not None and dim is not None and dim != call.options.head_axis % x.dim():
            raise ValueError(f"{name} has placements {x.placements}, but store takes sharding over heads only")
        if call.options.across_heads and dim == call.options.head_axis % x.dim():
            raise ValueError(
                f"{name} has placements {x.placements}, but across_heads needs all of a token's heads on one rank; "
                "shard over tokens, or normalise before the call"
            )


def _local(call: Call) -> Call:
    _check_placements(call)
    shards: dict[str, Any] = {name: _shard(call, name) for name in call.tensors()}
    in_place = {PARTS[side.name]["out"]: shards[side.name] for side in call.sides() if side.out is side.x}
    return Call(call.options, **shards | in_place)


def _sharded_dim(placement: Any, x: Tensor) -> int | None:
    return None if placement.is_replicate() or placement.is_partial() else placement.dim % x.dim()


def _matching_dim(call: Call, name: str, q_dim: int) -> int | None:
    """The axis of an operand that runs along an axis of q, or None if the operand is the same all along it."""
    q, tensor, kind = getattr(call, call.lead()), getattr(call, name), OPERANDS[name].kind
    if kind is Kind.HEADS or (kind is Kind.TABLE and call.tables_have_heads()):
        return q_dim if tensor.shape[q_dim] != 1 or kind is Kind.HEADS else None
    if q_dim != call.options.head_axis % q.dim():
        for ours, theirs in zip(call.token_dims(call.lead())[::-1], call.token_dims(name)[::-1], strict=False):
            if ours == q_dim and tensor.shape[theirs] == q.shape[ours]:
                return theirs
        return None
    if kind is Kind.CACHE:
        return tensor.dim() - 2
    per_head = (kind is Kind.WEIGHT and tensor.dim() == 2) or (kind is Kind.SCALE and tensor.numel() > 1)
    return 0 if per_head else None


def _shard(call: Call, name: str) -> Tensor:
    """The part of an operand that goes with this rank's part of q."""
    q, tensor = getattr(call, call.lead()), getattr(call, name)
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
        if _is_whole(name) or not _is_slicing(tensor.placements, needed):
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
