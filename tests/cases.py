"""Random calls over every option, shape, stride and alignment, and the check that a backend got one right."""

import copy
import math

import torch
from oracle import expected_results

import ropekit
from ropekit.core import dispatch
from ropekit.core.call import FP8, WRITTEN, Call, Options, as_call, pack_frequencies

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int64, torch.int32)
TABLE_ROWS = 19


def guarded(rng, values, device):
    """The same values as a view, oddly placed, of a larger buffer of random bytes."""
    shape = list(values.shape)
    style = rng.choice(["dense", "dense", "aligned slices", "odd slices", "permuted", "stepped"])
    order = list(range(len(shape)))
    if style == "permuted":
        rng.shuffle(order)
    strides, extent = [0] * len(shape), 2 if style == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = extent
        extent *= shape[axis] + {"aligned slices": 8, "odd slices": rng.randint(0, 3)}.get(style, 0)
    start = 16 + (rng.randint(0, 7) if style == "odd slices" else 0)
    buffer = torch.randint(256, ((extent + 48) * values.itemsize,), dtype=torch.uint8).to(device)
    return buffer.view(values.dtype).as_strided(shape, strides, start).copy_(values)


def random_call(rng, device, backward=False):
    torch.manual_seed(rng.randint(0, 999))
    dtype = rng.choice(FLOATS)
    tokens = rng.choice([(1,), (3,), (9,), (2, 3), (3, 1), (2, 1, 2), ()])
    head_axis = rng.randint(0, len(tokens)) if rng.random() < 0.3 else len(tokens)
    pairs = rng.choice([4, 1, 3, 8, 12, 16, 20, 32, 36, 48, 64, 128])
    across = not backward and rng.random() < 0.07
    normed = backward or (not across and rng.random() < 0.35)
    stored = not backward and not across and rng.random() < 0.35
    starts, rests = ([0, 0] if across else [rng.choice([0, 0, 0, 1, 6, 16])] * 2 for _ in range(2))
    if not across and rng.random() < 0.1:
        starts[1], rests[1] = rng.choice([0, 8]), rng.choice([0, 3])
    dims = [pairs if across else start + 2 * pairs + rest for start, rest in zip(starts, rests, strict=True)]
    heads = [rng.choice([2, 1, 3, 4, 7, 8])] * 2
    if not across:
        heads[1] = rng.choice([1, 2, 3])
    pairing = "across" if across else rng.choice(["half", "interleaved"])
    options = Options(
        head_axis=head_axis,
        rotary_dim=2 * pairs,
        q_start=starts[0],
        k_start=starts[1],
        pairing=pairing,
        out_pairing=rng.choice(["half", "interleaved"]) if not across and rng.random() < 0.15 else None,
        inverse=rng.random() < 0.3,
        transpose=not normed and rng.random() < 0.2,
        stepwise=not normed and rng.random() < 0.3,
        eps=rng.choice([1e-6, 0.1]) if normed else None,
        weight_offset=rng.choice([0.0, 1.0]) if normed else 0.0,
        inplace=not backward and rng.random() < 0.4,
        keep_k=not stored or rng.random() < 0.5,
    )

    def headed(count, dim):
        return torch.randn(*tokens[:head_axis], count, *tokens[head_axis:], dim).to(dtype)

    tensors = {}
    for name, count, dim in list(zip("qk", heads, dims, strict=True))[
        : 2 if across or stored else rng.choice([2, 2, 1])
    ]:
        tensors[name] = headed(count, dim)
        if normed and rng.random() < 0.8:
            tensors[f"{name}_weight"] = torch.randn(rng.choice([(dim,), (count, dim)])).to(rng.choice([dtype, *FLOATS]))
        if backward:
            tensors[f"{name}_grad"] = headed(count, dim)
        if not options.inplace and (name == "q" or options.keep_k):
            tensors[f"{name}_out"] = headed(count, dim)
    if backward:
        chunks, exact = rng.randint(1, 3), torch.promote_types(dtype, torch.float32)
        for name, count, dim in zip("qk", heads, dims, strict=True):
            if f"{name}_weight" in tensors:
                tensors[f"{name}_sums"] = torch.randn(chunks, count, dim, dtype=exact)
    options = _add_angles(rng, tensors, options, tokens, dtype)
    if stored:
        if rng.random() < 0.7:
            tensors["v"] = headed(rng.choice([1, 2]), rng.choice([dims[1], 5, 64]))
            if rng.random() < 0.2:
                tensors["v_out"] = torch.randn_like(tensors["v"])
        _add_caches(rng, tensors, head_axis, tokens)
    return Call(options, **{name: guarded(rng, values, device) for name, values in tensors.items()})


def _add_angles(rng, tensors, options, tokens, dtype):
    pairs = options.rotary_dim // 2
    source = rng.choice(["rows", "table", "table", "frequencies", "frequencies", "inv_freq"])
    follows = tuple(size if axis == len(tokens) - 1 or rng.random() < 0.7 else 1 for axis, size in enumerate(tokens))
    if source in ("rows", "table"):
        width = pairs if options.pairing == "across" else rng.choice([pairs, 2 * pairs])
        shape = (*follows, width) if source == "rows" else (TABLE_ROWS, width)
        table_dtype = dtype if options.stepwise else rng.choice([dtype, *FLOATS])
        tensors["cos"], tensors["sin"] = (2 * torch.rand(2, *shape, dtype=torch.float64) - 1).to(table_dtype)
    if source == "rows":
        return options
    if rng.random() < 0.3:
        count = rng.randint(1, 4)
        options = options._replace(axes=tuple(torch.randint(count, (pairs,)).tolist()))
        follows = (count, *follows)
    low, high = {"table": (0, TABLE_ROWS - 3), "inv_freq": (-50, 50)}.get(source, (-(2**24), 2**24))
    tensors["positions"] = torch.randint(low, high, follows).to(rng.choice(INDICES))
    if source != "table" and rng.random() < 0.25:
        tensors["positions"] = (tensors["positions"] / 7).to(rng.choice(FLOATS[2:]))
    elif rng.random() < 0.2:
        tensors["offsets"] = torch.randint(3, tokens).to(rng.choice(INDICES))
    inv_freq = [10_000 ** (-pair / pairs) for pair in range(pairs)]
    if source == "inv_freq":
        tensors["inv_freq"] = torch.tensor(inv_freq, dtype=rng.choice(FLOATS))
        return options._replace(position_divisor=rng.choice([1.0, 3.0]))
    if source == "frequencies":
        return options._replace(frequencies=pack_frequencies(inv_freq, rng.choice([1.0, 1.25])))
    return options


def _add_caches(rng, tensors, head_axis, tokens):
    places = rng.choice([(12,), (3, 4), (4, 3), (12, 1)])
    slots = torch.randperm(12)[: math.prod(tokens)].reshape(tokens)
    tensors["slots"] = slots.masked_fill(torch.rand(tokens) < 0.2, -1).to(rng.choice(INDICES))
    for name in [name for name in "kv" if name in tensors]:
        x = tensors[name]
        dtype = rng.choice([x.dtype, x.dtype, *FP8])
        tensors[f"{name}_cache"] = torch.randn(*places, x.shape[head_axis], x.shape[-1]).to(dtype)
        if dtype in FP8:
            scales = torch.rand(rng.choice([(), (1,), (x.shape[head_axis],)])) + 0.5
            tensors[f"{name}_scale"] = scales * rng.choice([1, 0.003, 300])


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).cpu()


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def check_call(call):
    """Run it on the current backend, and compare it with the reference, the oracle and the bytes around its views."""
    before, twin = copy.deepcopy(call), copy.deepcopy(call)
    dispatch.run(as_call, call.options, call[1:])
    with ropekit.use_backend("torch"):
        dispatch.run(as_call, twin.options, twin[1:])
    call, before, twin = call.with_outputs(), before.with_outputs(), twin.with_outputs()
    written = [name for name in WRITTEN if getattr(call, name) is not None]

    if call.cos is not None and call.options.eps is None:
        for name in written:
            assert torch.equal(bits(getattr(call, name)), bits(getattr(twin, name))), f"{name} differs from reference"
    for name, (right, allowed) in expected_results(before).items():
        result = getattr(call, name).cpu().double()
        error = ((result.sum(0) if name.endswith("_sums") else result) - right).abs()
        assert (error <= allowed).all(), f"{name} is off by {error.max():.3g}, or {(error / allowed).max():.3g} bounds"

    for name in written:
        getattr(call, name).copy_(getattr(before, name))
    for name, tensor in call.tensors().items():
        assert torch.equal(storage_bytes(tensor), storage_bytes(getattr(before, name))), f"bytes of {name} changed"
