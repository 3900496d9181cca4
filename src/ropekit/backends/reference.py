"""The operation in plain PyTorch: its definition, and the fallback on any device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import FP8, Call, Options, Outputs, arithmetic_dtype
from ..core.constants import frequencies_on

Pair = tuple[Tensor, Tensor]


def run(call: Call) -> None:
    """Carry out a call whose outputs are spelled out."""
    if call.q_grad is not None:
        dq, dk, q_sum, k_sum = norm_backward(call)
        for sums, total in ((call.q_sums, q_sum), (call.k_sums, k_sum)):
            if sums is not None:
                sums.zero_()[0] = total
        results = dq, dk
    else:
        results = forward(call)
    for out, result in zip((call.q_out, call.k_out, call.v_out), (*results, call.v), strict=True):
        if out is not None:
            out.copy_(result)
    for x, cache, scale in ((results[1], call.k_cache, call.k_scale), (call.v, call.v_cache, call.v_scale)):
        if x is not None and cache is not None and x.numel() and cache.numel():
            _store(x.movedim(call.options.head_axis, -2), cache, call.slots, scale)


def forward(call: Call) -> Outputs:
    """The results for q and k. Writes nothing, and is differentiable."""
    traced = torch.compiler.is_dynamo_compiling()  # which cannot follow the cheaper switch
    with torch.autocast(call.q.device.type, enabled=False) if traced else torch._C._DisableAutocast():
        if call.options.pairing == "across":
            x = torch.cat([call.q, call.k], -1)
            y = _rotated(call._replace(options=call.options._replace(pairing="half", rotary_dim=None), q=x))
            return _split(y, "half")
        coefficients = _coefficients(call)
        return _rotated(call, coefficients), None if call.k is None else _rotated(call.k_alone(), coefficients)


def cos_sin(frequencies: str, positions: Tensor, axes: tuple[int, ...] | None, dtype: torch.dtype) -> Pair:
    """cos and sin [tokens..., pairs] of exact angles."""
    device = torch.device("cpu") if positions.device.type == "mps" else positions.device  # MPS has no float64
    inv_freq, factor = frequencies_on(frequencies, device)
    angles = _per_pair(positions.to(device).double(), axes) * inv_freq
    cos, sin = (angles.cos() * factor).to(dtype), (angles.sin() * factor).to(dtype)
    return cos.to(positions.device), sin.to(positions.device)


def norm_backward(call: Call) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The gradients of q and k, then those of their weights as [heads, head_dim]. Differentiable."""
    with torch._C._DisableAutocast():
        dq, q_sum = _norm_backward(call)
        dk, k_sum = (None, None) if call.k is None else _norm_backward(call.k_alone())
    return dq, dk, q_sum, k_sum


def table_gradients(call: Call) -> Pair:
    """The gradients of cos and sin, from q_grad and k_grad. Differentiable."""
    with torch._C._DisableAutocast():
        dcos, dsin = _table_gradients(call)
        if call.k is not None:
            k_dcos, k_dsin = _table_gradients(call.k_alone())
            dcos, dsin = dcos + k_dcos, dsin + k_dsin
        return _to_table(call, dcos).to(call.cos.dtype), _to_table(call, dsin).to(call.sin.dtype)


def _split(x: Tensor, pairing: str) -> Pair:
    if pairing == "interleaved":
        return x[..., 0::2], x[..., 1::2]
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _join(first: Tensor, second: Tensor, pairing: str) -> Tensor:
    both = torch.stack([first, second], -1 if pairing == "interleaved" else -2)
    return both.reshape(*first.shape[:-1], 2 * first.shape[-1])


def _table_pairing(options: Options) -> str:
    return options.out_pairing or options.pairing


def _pairings(options: Options) -> tuple[str, str]:
    """How the input is paired, and the output."""
    ends = options.pairing, _table_pairing(options)
    return (ends[1], ends[0]) if options.transpose else ends


def _arithmetic(call: Call) -> torch.dtype:
    return call.q.dtype if call.options.stepwise else arithmetic_dtype(call.q.dtype, call.options.out_dtype)


def _per_pair(positions: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    return positions[..., None] if axes is None else torch.stack([positions[axis] for axis in axes], -1)


def _positions(call: Call) -> Tensor:
    return call.positions if call.offsets is None else call.positions.long() + call.offsets


def _rows(call: Call) -> Tensor:
    """Each table entry's row, [tokens..., 1 or width]."""
    rows = _per_pair(_positions(call).long(), call.options.axes)
    per_element = call.options.axes is not None and call.cos.shape[-1] != call.pairs()
    return _join(rows, rows, _table_pairing(call.options)) if per_element else rows


def _look_up(call: Call, table: Tensor) -> Tensor:
    rows = _rows(call)
    if table.device.type != "cpu":  # Raising would mean waiting for the device.
        if len(table) == 0:
            table = table.new_zeros(1, table.shape[-1])
        rows = rows.clamp(0, len(table) - 1)
    if call.options.axes is None:
        values = F.embedding(rows[..., 0], table)
    else:
        values = table.gather(0, rows.reshape(-1, rows.shape[-1])).reshape(rows.shape)
    if table.device.type == "cpu":
        return values
    outside = (_positions(call) < 0) | (_positions(call) >= len(call.cos))
    return values.masked_fill((outside if call.options.axes is None else outside.any(0))[..., None], torch.nan)


def _coefficients(call: Call) -> tuple[Pair, Pair]:
    """cos, then sin, for the first and second member of each pair: [tokens..., 1, pairs]."""
    options, dtype = call.options, _arithmetic(call)
    if options.frequencies is not None:
        cos, sin = cos_sin(options.frequencies, _positions(call), options.axes, dtype)
    elif call.inv_freq is not None:
        exact = arithmetic_dtype(call.inv_freq.dtype)
        positions = _per_pair(_positions(call), options.axes).to(exact)
        angles = positions / torch.full_like(positions, options.position_divisor) * call.inv_freq.to(exact)
        cos, sin = angles.cos(), angles.sin()
    elif call.positions is not None:
        cos, sin = _look_up(call, call.cos), _look_up(call, call.sin)
    else:
        cos, sin = call.cos, call.sin
    cos, sin = cos.to(dtype).unsqueeze(-2), sin.to(dtype).unsqueeze(-2)
    if options.inverse != options.transpose:
        sin = -sin
    if cos.shape[-1] == call.pairs():
        return (cos, cos), (sin, sin)
    sin1, sin2 = _split(sin, _table_pairing(options))
    return _split(cos, _table_pairing(options)), ((sin2, sin1) if options.transpose else (sin1, sin2))


def _inverse_rms(call: Call, x: Tensor) -> Tensor:
    assert call.options.eps is not None
    squares = F.pad(x * x, (0, (1 << (int(x.shape[-1]) - 1).bit_length()) - x.shape[-1]))
    while squares.shape[-1] > 1:  # sum() adds in an order that depends on the batch
        squares = squares[..., 0::2] + squares[..., 1::2]
    return 1 / torch.sqrt(squares / x.shape[-1] + call.options.eps)


def _weighted(call: Call, x: Tensor) -> Tensor:
    if call.q_weight is None:
        return x
    return x * (call.q_weight.to(x.dtype) + call.options.weight_offset)


def _normed(call: Call) -> Tensor:
    """q as [tokens..., heads, head_dim], ready to rotate."""
    x = call.q.movedim(call.options.head_axis, -2)
    if call.options.eps is None:
        return x
    x = x.to(_arithmetic(call))
    return _weighted(call, x * _inverse_rms(call, x))


def _span(call: Call, x: Tensor) -> Tensor:
    return x.narrow(-1, call.options.q_start, 2 * call.pairs())


def _rotated(call: Call, coefficients: tuple[Pair, Pair] | None = None) -> Tensor:
    options, x = call.options, _normed(call)
    source, destination = _pairings(options)
    (cos1, cos2), (sin1, sin2) = coefficients or _coefficients(call)
    x1, x2 = _split(_span(call, x).to(cos1.dtype), source)
    y = _join(x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, destination)
    y = y.to(options.out_dtype or call.q.dtype)
    if y.shape[-1] != x.shape[-1]:
        y = torch.cat(
            [x[..., : options.q_start].to(y.dtype), y, x[..., options.q_start + y.shape[-1] :].to(y.dtype)], -1
        )
    return y.movedim(-2, options.head_axis)


def _norm_backward(call: Call) -> Pair:
    options, dtype = call.options, _arithmetic(call)
    unrotate = options._replace(eps=None, transpose=not options.transpose, out_dtype=dtype)
    grad = _rotated(call._replace(options=unrotate, q=call.q_grad)).movedim(options.head_axis, -2)
    x = call.q.movedim(options.head_axis, -2).to(dtype)
    scale = _inverse_rms(call, x)
    unit, unit_grad = x * scale, _weighted(call, grad)
    dx = scale * (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True))
    return dx.to(call.q.dtype).movedim(-2, options.head_axis), (grad * unit).sum_to_size(x.shape[-2:])


def _table_gradients(call: Call) -> Pair:
    """q's share of the gradients of each token's cos and sin, [tokens..., width]."""
    options, dtype = call.options, arithmetic_dtype(call.q.dtype, call.options.out_dtype)
    source, destination = _pairings(options)
    x1, x2 = _split(_span(call, _normed(call)).to(dtype), source)
    g1, g2 = _split(_span(call, call.q_grad.movedim(options.head_axis, -2)).to(dtype), destination)
    if options.transpose:
        (x1, x2), (g1, g2) = (g1, g2), (x1, x2)
    sign = -1 if options.inverse else 1
    dcos = (g1 * x1).sum(-2), (g2 * x2).sum(-2)
    dsin = -sign * (g1 * x2).sum(-2), sign * (g2 * x1).sum(-2)
    if call.cos.shape[-1] == call.pairs():
        return dcos[0] + dcos[1], dsin[0] + dsin[1]
    return _join(*dcos, _table_pairing(options)), _join(*dsin, _table_pairing(options))


def _to_table(call: Call, grad: Tensor) -> Tensor:
    if call.positions is None:
        return grad.sum_to_size(call.cos.shape)
    width = grad.shape[-1]
    rows = _rows(call).expand(grad.shape).reshape(-1, width)
    inside = rows.clamp(0, len(call.cos) - 1)
    grad = grad.reshape(-1, width).masked_fill(rows != inside, 0)
    return grad.new_zeros(call.cos.shape).scatter_add(0, inside, grad)


def _store(x: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    x, slots = x.reshape(-1, *x.shape[-2:]), slots.reshape(-1).long()
    if cache.dtype in FP8 and scale is not None:
        limit, dtype = torch.finfo(cache.dtype).max, arithmetic_dtype(x.dtype)
        x = (x.to(dtype) / scale.to(dtype).reshape(-1, 1)).float().clamp(-limit, limit).to(cache.dtype)
        x, cache = x.view(torch.uint8), cache.view(torch.uint8)
    if cache.dim() == 3:
        cache = cache[None]
    # A mask would wait for the device, so skipped tokens repeat a stored one, or rewrite slot 0 as it is.
    stored = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    tokens = torch.where(stored, torch.arange(len(slots), device=slots.device), stored.int().argmax())
    slots = slots[tokens] * stored.any()
    cache[slots // cache.shape[1], slots % cache.shape[1]] = torch.where(stored.any(), x[tokens], cache[0, 0])
