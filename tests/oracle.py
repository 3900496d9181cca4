"""What a call must write, in float64 and by index arithmetic. It shares no code with the reference backend."""

import torch

from ropekit.core.call import FP8, unpack_frequencies


def expected_results(call):
    """For each written tensor's name: its right values, and how far from them each may lie."""
    call = call._replace(**{name: tensor.cpu() for name, tensor in call.tensors().items()})
    options, results = call.options, {}
    # Table-free angles are promised to 2e-6; the rest is float32's rounding, times the few steps there are.
    double = call.q.dtype == torch.float64
    slack = {"frequencies": 1e-8 if double else 3e-6, "inv_freq": 2e-5, "cos": 1e-14 if double else 1e-6}
    slack = slack["frequencies" if options.frequencies else "cos" if call.inv_freq is None else "inv_freq"]
    rounding = torch.finfo(call.q.dtype).eps / 2
    slack += 4 * rounding * options.stepwise

    def bound(values, size):
        return rounding * values.abs() + slack * size + torch.finfo(call.q.dtype).tiny * rounding * 4

    def heads_last(x):
        return x.double().movedim(options.head_axis, -2)

    def put(name, values, allowed):
        if getattr(call, f"{name}_out") is not None:
            results[f"{name}_out"] = values.movedim(-2, options.head_axis), allowed.movedim(-2, options.head_axis)
        if getattr(call, f"{name}_cache", None) is not None:
            results[f"{name}_cache"] = _cached(call, name, values, allowed)

    if options.pairing == "across":
        y, size = _rotated(call, torch.cat([heads_last(call.q), heads_last(call.k)], -1), 0, None)
        for name, values, allowed in zip("qk", y.chunk(2, -1), bound(y, size).chunk(2, -1), strict=True):
            put(name, values, allowed)
        return results
    for name, start in (("q", options.q_start), ("k", options.k_start)):
        if getattr(call, name) is None:
            continue
        x, weight = heads_last(getattr(call, name)), getattr(call, f"{name}_weight")
        weight = None if weight is None else weight.double().expand(x.shape[-2:]).clone()
        if call.q_grad is None:
            y, size = _rotated(call, x, start, weight)
            put(name, y, bound(y, size))
            continue
        leaves = [leaf.requires_grad_() for leaf in (x, weight) if leaf is not None]
        grad = heads_last(getattr(call, f"{name}_grad"))
        dx, *dweight = torch.autograd.grad(_rotated(call, x, start, weight)[0], leaves, grad)
        gain = (x.detach().square().mean(-1, keepdim=True) + options.eps).rsqrt()
        put(name, dx, bound(dx, 20 * gain * grad.abs().amax(-1, keepdim=True)))
        if dweight:
            results[f"{name}_sums"] = dweight[0], torch.tensor(100 * slack)
    if call.v is not None:
        put("v", heads_last(call.v), torch.zeros_like(heads_last(call.v)))
    return results


def _members(pairing, pairs):
    pair = torch.arange(pairs)
    return (2 * pair, 2 * pair + 1) if pairing == "interleaved" else (pair, pair + pairs)


def _angles(call, members):
    """cos and sin for each member, [tokens..., 1, pairs]."""
    options, pair = call.options, torch.arange(call.pairs())
    position = None
    if call.positions is not None:
        position = call.positions.double() + (0 if call.offsets is None else call.offsets)
        position = position[..., None] if options.axes is None else position[list(options.axes)].movedim(0, -1)
    if call.cos is None:
        if options.frequencies:
            inv_freq, factor = unpack_frequencies(options.frequencies)
            angle = position * torch.tensor(inv_freq, dtype=torch.float64)
        else:
            angle, factor = position / options.position_divisor * call.inv_freq.double(), 1
        values = [factor * angle.cos()] * 2 + [factor * angle.sin()] * 2
    else:
        columns = (pair, pair) if call.cos.shape[-1] == len(pair) else members
        row = ... if position is None else position.long()
        values = [table.double()[row, column] for table in (call.cos, call.sin) for column in columns]
    return [value[..., None, :] * (-1 if options.inverse and index > 1 else 1) for index, value in enumerate(values)]


def _rotated(call, x, start, weight):
    """The result, and the size of the terms that each value was summed from."""
    options = call.options
    if options.eps is not None:
        x = x / (x.square().mean(-1, keepdim=True) + options.eps).sqrt()
        x = x if weight is None else x * (weight + options.weight_offset)
    source, destination = (_members(p, call.pairs()) for p in (options.pairing, options.out_pairing or options.pairing))
    cos1, cos2, sin1, sin2 = _angles(call, destination)
    matrix = [[cos1, -sin1], [sin2, cos2]]
    if options.transpose:
        source, destination, matrix = destination, source, list(zip(*matrix, strict=True))
    y, size = x.clone(), x.detach().abs()
    first, second = x[..., start + source[0]], x[..., start + source[1]]
    for (a, b), place in zip(matrix, destination, strict=True):
        y[..., start + place] = a * first + b * second
        size[..., start + place] = (first.abs() + second.abs()).detach()
    # Adding the offset to a weight may cancel, which leaves its rounding error large beside the result.
    return y, size + (options.eps is not None)


def _cached(call, name, values, allowed):
    cache, scale = getattr(call, f"{name}_cache"), getattr(call, f"{name}_scale")
    if cache.dtype in FP8:
        info, scale = torch.finfo(cache.dtype), scale.double().reshape(-1, 1)
        values = (values / scale).clamp(-info.max, info.max)
        allowed = allowed / scale * 1.2 + (values.abs() + info.tiny) * info.eps * 0.51
    right = cache.double().reshape(-1, *cache.shape[-2:]).clone()
    bounds = torch.zeros_like(right)
    rows = [tensor.reshape(-1, *cache.shape[-2:]) for tensor in (values, allowed)]
    for token, slot in enumerate(call.slots.flatten().tolist()):
        if slot >= 0:
            right[slot], bounds[slot] = rows[0][token], rows[1][token]
    return right.reshape(cache.shape), bounds.reshape(cache.shape)
