"""The norm and the rotation. Heads are on the last axis but one throughout."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...call import private
from ...call.description import Call, Options, Outputs, Side, arithmetic_dtype
from .angles import angles_of, table_pairing
from .pairs import Pair, cast, join, moved, split, stored, swapped


def forward(call: Call) -> Outputs:
    """The results for q and k, before any quantising. Writes nothing, and is differentiable."""
    options = call.options
    with private.autocast_off(call.device()):
        if options.pairing == "two_tensors":
            halves = options._replace(pairing="half", rotary_dim=None)
            return split(forward(call._replace(options=halves, q=torch.cat([call.q, call.k], -1), k=None))[0], "half")
        sides = call.rotated_sides()
        multipliers = multipliers_of(call, _arithmetic(call, sides[0]))
        results = {side.name: _result(call, side, multipliers) for side in sides}
        return results.get("q"), results.get("k")


def forward_into(call: Call) -> None:
    """The same bits straight into the outputs, with fewer operators and temporaries. For plain memory, and a call with
    no step after the rotation."""
    options, sides, (source, destination) = call.options, call.sides(), call.options.pairings()
    with private.autocast_off(call.device()):
        own_factor, partner_factor = multipliers_of(call, _arithmetic(call, sides[0]))
        for side in sides:
            given, out = heads_last(call, side.x), heads_last(call, side.out)
            x = normalised(call, side, cast(given, own_factor.dtype)) if options.has_norm() else given
            if own_factor.shape[-1] != side.dim:
                if side.out is not side.x or options.has_norm():
                    out.copy_(x)
                x, out = span(call, side, x), span(call, side, out)
            own = cast(x if source == destination else join(*split(x, source), destination), own_factor.dtype)
            partner = swapped(own, destination).mul_(partner_factor)
            torch.add(own * own_factor if own is x else own.mul_(own_factor), partner, out=out)


def v_result(call: Call) -> Tensor:
    """v, after its norm if it has one."""
    options = call.options
    if options.v_eps is None:
        return call.v
    side, plain = (
        call.side("v"),
        call._replace(options=Options(eps=options.v_eps, weight_offset=options.v_weight_offset)),
    )
    with private.autocast_off(call.device()):
        return cast(normalised(plain, side, cast(side.x, arithmetic_dtype(side.dtype))), side.dtype)


def _arithmetic(call: Call, side: Side) -> torch.dtype:
    return side.dtype if call.options.stepwise else arithmetic_dtype(side.dtype, call.options.out_dtype)


def _result(call: Call, side: Side, multipliers: Pair) -> Tensor:
    options, x = call.options, heads_last(call, side.x)
    if options.has_norm():
        x = cast(x, multipliers[0].dtype)
    if options.has_norm() and not options.after_rotation:
        x = normalised(call, side, x)
    dtype = options.out_dtype or side.dtype
    if options.has_norm() and options.after_rotation:
        x = normalised(call, side, rotated(call, side, x, multipliers, x.dtype)).to(dtype)
    else:
        x = rotated(call, side, x, multipliers, dtype)
    return moved(x, -2, options.head_axis)


def heads_last(call: Call, x: Tensor) -> Tensor:
    return moved(x, call.options.head_axis, -2)


def multipliers_of(call: Call, dtype: torch.dtype) -> Pair:
    """For each value of the result: the factor on its own input, and the factor on its partner's."""
    options, (cos, sin) = call.options, angles_of(call, dtype)
    if call.cos is None:
        cos, sin = stored(cos, sin)
    destination = options.pairings()[1]
    if options.inverse != options.transpose:
        sin = -sin
    sin1 = sin2 = sin
    if cos.shape[-1] == call.pairs():
        cos = join(cos, cos, destination)
    else:
        sin1, sin2 = split(sin, table_pairing(call))[:: -1 if options.transpose else 1]
        cos = cos if table_pairing(call) == destination else join(*split(cos, table_pairing(call)), destination)
    return cos, join(sin1 * -1, sin2, destination)  # Unlike `-`, it leaves a NaN as it is.


def span(call: Call, side: Side, x: Tensor) -> Tensor:
    """The values that rotate."""
    width = 2 * call.pairs()
    return x if width == side.dim else x.narrow(-1, call.start(side.name), width)


def rotated(call: Call, side: Side, x: Tensor, multipliers: Pair, dtype: torch.dtype) -> Tensor:
    source, destination = call.options.pairings()
    own = cast(span(call, side, x), multipliers[0].dtype)
    if source != destination:
        own = join(*split(own, source), destination)
    terms = own * multipliers[0], swapped(own, destination) * multipliers[1]
    y = cast(torch.add(*(stored(*terms) if own.itemsize == 2 else terms)), dtype)
    if y.shape[-1] == side.dim:
        return y
    start = call.start(side.name)
    return torch.cat([x[..., :start].to(dtype), y, x[..., start + y.shape[-1] :].to(dtype)], -1)


def _mean(call: Call, x: Tensor) -> Tensor:
    """Over what one statistic of the norm covers, with those axes kept."""
    total = _sum_in_order(x)
    if call.options.across_heads:
        return _sum_in_order(total.transpose(-1, -2)) / (x.shape[-2] * x.shape[-1])
    return total / x.shape[-1]


def _sum_in_order(x: Tensor) -> Tensor:
    """`sum` adds in an order that depends on the batch."""
    width = int(x.shape[-1])
    steps = (width - 1).bit_length()
    if width != 1 << steps:
        x = F.pad(x, (0, (1 << steps) - width))
    while steps:
        now = min(steps, 4)  # Some devices take few axes.
        x, steps = x.reshape(*x.shape[:-1], 1 << (steps - now), *[2] * now), steps - now
        for _ in range(now):
            x = torch.add(*x.unbind(-1))
    return x


def standardised(call: Call, x: Tensor) -> Pair:
    """x with a mean square of 1, and the factor that gave it that."""
    if call.options.subtract_mean:
        x = x - _mean(call, x)
    scale = 1 / torch.sqrt(_mean(call, x * x) + (call.options.eps or 0.0))
    return x * scale, scale


def _by_head(side: Side, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(parameter if parameter.shape[-1] == side.dim else parameter.view(side.heads, side.dim), dtype)


def weighted(call: Call, side: Side, x: Tensor) -> Tensor:
    return x if side.weight is None else x * (_by_head(side, side.weight, x.dtype) + call.options.weight_offset)


def normalised(call: Call, side: Side, x: Tensor) -> Tensor:
    y = weighted(call, side, standardised(call, x)[0])
    return y if side.bias is None else y + _by_head(side, side.bias, y.dtype)
