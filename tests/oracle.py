"""What a call must write, in float64 and by index arithmetic. It shares no code with the reference backend."""

import torch

from ropekit.call.constants import unpack_frequencies
from ropekit.call.operands import FP8


def expected_results(call):
    """For each written tensor's name: its right values, and how far from them each may lie."""
    call = call._replace(**{name: tensor.cpu() for name, tensor in call.tensors().items()})
    options, results = call.options, {}
    dtype = next(x.dtype for x in (call.q, call.k, call.k_cache) if x is not None)
    dtype = torch.float32 if dtype in FP8 else dtype
    # Table-free angles are promised to 2e-6; the rest is float32's rounding, times the few steps there are.
    double = dtype == torch.float64
    slack = {"frequencies": 1e-8 if double else 3e-6, "inv_freq": 2e-5, "cos": 1e-14 if double else 1e-6}
    slack = slack["frequencies" if options.frequencies else "cos" if call.inv_freq is None else "inv_freq"]
    rounding = torch.finfo(dtype).eps / (1 if options.shift and dtype.itemsize == 2 else 2)  # A shift may round away.
    slack += 4 * rounding * options.stepwise

    def bound(values, size):
        return rounding * values.abs() + slack * size + torch.finfo(dtype).tiny * rounding * 4

    def heads_last(x):
        return x.double().movedim(options.head_axis, -2)

    def put(name, values, allowed):
        if (out := getattr(call, f"{name}_out")) is not None:
            both = _quantised(values, allowed, out.dtype, getattr(call, f"{name}_out_scale"), options.shift)
            results[f"{name}_out"] = [x.movedim(-2, options.head_axis) for x in both]
        if (cache := getattr(call, f"{name}_cache", None)) is not None:
            both = _quantised(values, allowed, cache.dtype, getattr(call, f"{name}_scale"), options.shift)
            if dtype == torch.float32 and cache.itemsize == 2:
                info = torch.finfo(cache.dtype)
                both = values, allowed + (values.abs() + info.tiny) * info.eps * 0.51
            results[f"{name}_cache"] = _cached(cache, call.slots, *both)

    if options.pairing == "two_tensors":
        y, size = _rotated(call, torch.cat([heads_last(call.q), heads_last(call.k)], -1), 0)
        for name, values, allowed in zip("qk", y.chunk(2, -1), bound(y, size).chunk(2, -1), strict=True):
            put(name, values, allowed)
        return results
    if options.shift and call.slots is not None:
        call = call._replace(k=call.k_cache.double().flatten(0, -3)[call.slots.long().clamp(min=0)])
    for name, start in (("q", options.q_start), ("k", options.k_start)):
        if getattr(call, name) is None:
            continue
        x = heads_last(getattr(call, name))
        weight, bias = (_by_head(getattr(call, f"{name}_{part}"), x) for part in ("weight", "bias"))
        if getattr(call, f"{name}_grad") is None:
            y, size, _ = _normed_and_rotated(call, x, start, weight, bias)
            put(name, y, bound(y, size))
            continue
        bias = torch.zeros(x.shape[-2:], dtype=torch.float64)
        leaves = [t.requires_grad_() for t in (x, bias + 1 - options.weight_offset if weight is None else weight, bias)]
        grad, (y, _, gain) = heads_last(getattr(call, f"{name}_grad")), _normed_and_rotated(call, x, start, *leaves[1:])
        dx, dweight, dbias = torch.autograd.grad(y, leaves, grad)
        largest = grad.abs().amax((-2, -1) if options.across_heads else -1, keepdim=True)
        put(name, dx, bound(dx, 20 * gain * largest))
        for sums, total in (("sums", dweight), ("bias_sums", dbias)):
            if getattr(call, f"{name}_{sums}") is not None:
                results[f"{name}_{sums}"] = total, torch.tensor(100 * slack)
    if options.v_eps is not None:
        v = heads_last(call.v)
        unit = v * (v.square().mean(-1, keepdim=True) + options.v_eps).rsqrt()
        y = unit if call.v_weight is None else unit * (call.v_weight.double() + options.v_weight_offset)
        allowed = (rounding + (1e-14 if double else 1e-6)) * y.abs() + torch.finfo(dtype).tiny * rounding * 4
        put("v", y, allowed + (1e-15 if double else 2e-7) * unit.abs())  # The offset may cancel a weight.
    elif call.v is not None:
        put("v", heads_last(call.v), torch.zeros_like(heads_last(call.v)))
    return results


def _by_head(parameter, x):
    return None if parameter is None else parameter.double().reshape(-1, x.shape[-1]).expand(x.shape[-2:]).clone()


def _members(pairing, pairs):
    pair = torch.arange(pairs)
    return (2 * pair, 2 * pair + 1) if pairing == "interleaved" else (pair, pair + pairs)


def _angles(call, members):
    """cos and sin for each member, [tokens..., 1 or heads, pairs]."""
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
    like_q = position is None and call.cos.dim() == (call.k if call.q is None else call.q).dim()
    values = [value.movedim(options.head_axis, -2) if like_q else value[..., None, :] for value in values]
    return [value * (-1 if options.inverse and index > 1 else 1) for index, value in enumerate(values)]


def _normed_and_rotated(call, x, start, weight, bias):
    """The result, the size of the terms that each value was summed from, and the norm's factor."""
    options = call.options
    if options.eps is None:
        return *_rotated(call, x, start), None
    over = (-2, -1) if options.across_heads else -1
    x, size = _rotated(call, x, start) if options.after_rotation else (x, x.abs())
    if options.subtract_mean:
        x, size = x - x.mean(over, keepdim=True), size + size.mean(over, keepdim=True)
    gain = (x.square().mean(over, keepdim=True) + options.eps).rsqrt()
    factor = gain if weight is None else gain * (weight + options.weight_offset)
    x, size = x * factor, size * factor.abs()
    if bias is not None:
        x, size = x + bias, size + bias.abs()
    if not options.after_rotation:
        x, size = _rotated(call, x, start)[0], _rotated(call, size, start)[1]
    # Adding the offset to a weight may cancel, which leaves its rounding error large beside the result.
    return x, size.detach() + 1, gain.detach()


def _rotated(call, x, start):
    """The result, and the size of the terms that each value was summed from."""
    options = call.options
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
    return y, size


def _quantised(values, allowed, dtype, scale, dithered):
    if dtype not in FP8:
        return values, allowed
    info, scale = torch.finfo(dtype), 1 if scale is None else scale.double().reshape(-1, 1)
    values, eps = (values / scale).clamp(-info.max, info.max), 0.125 if "e4m3" in str(dtype) else 0.25
    return values, allowed / scale * 1.2 + (values.abs() + info.tiny) * eps * (1.01 if dithered else 0.51)


def _cached(cache, slots, values, allowed):
    right = cache.double().reshape(-1, *cache.shape[-2:]).clone()
    bounds = torch.zeros_like(right)
    rows = [tensor.reshape(-1, *cache.shape[-2:]) for tensor in (values, allowed)]
    for token, slot in enumerate(slots.flatten().tolist()):
        if slot >= 0:
            right[slot], bounds[slot] = rows[0][token], rows[1][token]
    return right.reshape(cache.shape), bounds.reshape(cache.shape)
