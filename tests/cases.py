"""Random calls over every option, shape, stride and alignment, and the check that a backend got one right."""

import copy
import math

import torch
from oracle import expected_results

import ropekit
from ropekit.call.constants import pack_frequencies
from ropekit.call.description import Call, Options
from ropekit.call.operands import FP8, WRITTEN
from ropekit.torch_ops.router import run_call

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int64, torch.int32)
TABLE_ROWS = 19
TOKEN_SHAPES = [(1,), (3,), (9,), (2, 3), (3, 1), (2, 1, 2), ()]
PAIRS = [4, 1, 3, 8, 12, 16, 20, 32, 36, 48, 64, 128]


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

    def chance(probability):
        return rng.random() < probability

    if not backward and chance(0.1):
        return _random_shift(rng, device)
    dtype = rng.choice(FLOATS)
    tokens = rng.choice(TOKEN_SHAPES)
    head_axis = rng.randint(0, len(tokens)) if rng.random() < 0.3 else len(tokens)
    pairs = rng.choice(PAIRS)
    two = not backward and rng.random() < 0.07
    normed = backward or (not two and rng.random() < 0.45)
    stored = not backward and not two and rng.random() < 0.35
    starts, rests = ([0, 0] if two else [rng.choice([0, 0, 0, 1, 6, 16])] * 2 for _ in range(2))
    if not two and rng.random() < 0.1:
        starts[1], rests[1] = rng.choice([0, 8]), rng.choice([0, 3])
    dims = [pairs if two else start + 2 * pairs + rest for start, rest in zip(starts, rests, strict=True)]
    heads, by_head = [rng.choice([2, 1, 3, 4, 7, 8, 11])] * 2, chance(0.1)
    if not two and not by_head:
        heads[1] = rng.choice([1, 2, 3])
    options = Options(
        head_axis=head_axis,
        rotary_dim=2 * pairs,
        q_start=starts[0],
        k_start=starts[1],
        pairing="two_tensors" if two else rng.choice(["half", "interleaved"]),
        out_pairing=rng.choice(["half", "interleaved"]) if not two and rng.random() < 0.15 else None,
        inverse=rng.random() < 0.3,
        transpose=not normed and rng.random() < 0.2,
        stepwise=not normed and rng.random() < 0.3,
        eps=rng.choice([1e-6, 0.1] if pairs > 1 else [0.1]) if normed else None,
        weight_offset=rng.choice([0.0, 1.0]) if normed else 0.0,
        inplace=not backward and rng.random() < 0.4,
        keep_k=not stored or rng.random() < 0.5,
        subtract_mean=normed and chance(0.3),
        across_heads=normed and chance(0.35),
        after_rotation=normed and chance(0.25),
    )

    def headed(count, dim):
        return torch.randn(*tokens[:head_axis], count, *tokens[head_axis:], dim).to(dtype)

    tensors, chunks = {}, rng.randint(1, 3)
    names = "qk" if two else rng.choice(["qk", "qk", "qk", "k"] + ["q"] * (not stored))
    for name, count, dim in zip("qk", heads, dims, strict=True):
        if name not in names:
            continue
        tensors[name] = headed(count, dim)
        shapes = [(dim,), (count, dim)] + [(count * dim,)] * options.across_heads
        for part, sums, present in (("weight", "sums", rng.random() < 0.8), ("bias", "bias_sums", chance(0.3))):
            if normed and present and not (backward and part == "bias"):
                tensors[f"{name}_{part}"] = torch.randn(rng.choice(shapes)).to(rng.choice([dtype, *FLOATS]))
            if backward and present:
                tensors[f"{name}_{sums}"] = torch.randn(chunks, count, dim).to(
                    torch.promote_types(dtype, torch.float32)
                )
        if backward:
            tensors[f"{name}_grad"] = headed(count, dim)
        if not options.inplace and (name == "q" or options.keep_k):
            tensors[f"{name}_out"] = headed(count, dim)
            if not backward and not two and chance(0.2):
                _make_fp8(rng, tensors, f"{name}_out", f"{name}_out_scale", count)
    if by_head or chance(0.1):
        sizes = [rng.choice([size, size, 1]) for size in tokens]
        _add_tables(rng, tensors, options, (*sizes[:head_axis], heads[0] if by_head else 1, *sizes[head_axis:]), dtype)
    else:
        options = _add_angles(rng, tensors, options, tokens, dtype)
    if not backward and not two and rng.random() < (0.7 if stored else 0.1):
        tensors["v"] = headed(rng.choice([1, 2]), rng.choice([dims[1], 5, 64, 512]))
        if chance(0.5):
            options = options._replace(v_eps=rng.choice([1e-6, 0.1]), v_weight_offset=rng.choice([0.0, 1.0]))
            if chance(0.7):
                tensors["v_weight"] = torch.randn(tensors["v"].shape[-1]).to(rng.choice([dtype, *FLOATS]))
        if not stored or rng.random() < 0.2:
            tensors["v_out"] = torch.randn_like(tensors["v"])
            if chance(0.3):
                _make_fp8(rng, tensors, "v_out", "v_out_scale", tensors["v"].shape[head_axis])
    if stored:
        places = _add_slots(rng, tensors, tokens)
        for name in [name for name in "kv" if name in tensors]:
            x = tensors[name]
            cache_dtype = rng.choice(FLOATS[:3]) if dtype == torch.float32 else dtype
            tensors[f"{name}_cache"] = torch.randn(*places, x.shape[head_axis], x.shape[-1]).to(cache_dtype)
            if rng.random() < 0.5:
                _make_fp8(rng, tensors, f"{name}_cache", f"{name}_scale", x.shape[head_axis])
    return Call(options, **{name: guarded(rng, values, device) for name, values in tensors.items()})


def _random_shift(rng, device):
    tokens, pairs, start, tensors = rng.choice(TOKEN_SHAPES), rng.choice(PAIRS), rng.choice([0, 0, 6]), {}
    head = (rng.choice([1, 2, 3, 8]), start + 2 * pairs + rng.choice([0, 0, 5]))
    name, places = ("k", tokens) if rng.random() < 0.4 else ("k_cache", _add_slots(rng, tensors, tokens))
    tensors[name] = torch.randn(*places, *head).to(rng.choice([*FLOATS, *FP8]))
    tensors["positions"] = torch.randint(-(2**24), 2**24, tokens).to(rng.choice(INDICES))
    tensors["positions"] *= torch.rand(tokens) < 0.8
    options = Options(
        rotary_dim=2 * pairs,
        k_start=start,
        pairing=rng.choice(["half", "interleaved"]),
        frequencies=pack_frequencies([10_000 ** (-pair / pairs) for pair in range(pairs)], 1.0),
        inplace=True,
        shift=True,
    )
    return Call(options, **{name: guarded(rng, values, device) for name, values in tensors.items()})


def _make_fp8(rng, tensors, name, scale_name, heads):
    tensors[name] = tensors[name].to(rng.choice(FP8))
    tensors[scale_name] = (torch.rand(rng.choice([(), (1,), (heads,)])) + 0.5) * rng.choice([1, 0.003, 300])


def _add_tables(rng, tensors, options, shape, dtype):
    pairs = options.rotary_dim // 2
    width = pairs if options.pairing == "two_tensors" else rng.choice([pairs, 2 * pairs])
    table_dtype = dtype if options.stepwise else rng.choice([dtype, *FLOATS])
    tensors["cos"], tensors["sin"] = (2 * torch.rand(2, *shape, width, dtype=torch.float64) - 1).to(table_dtype)


def _add_angles(rng, tensors, options, tokens, dtype):
    pairs = options.rotary_dim // 2
    source = rng.choice(["rows", "table", "table", "frequencies", "frequencies", "inv_freq"])
    follows = tuple(size if axis == len(tokens) - 1 or rng.random() < 0.7 else 1 for axis, size in enumerate(tokens))
    if source in ("rows", "table"):
        _add_tables(rng, tensors, options, follows if source == "rows" else (TABLE_ROWS,), dtype)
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


def _add_slots(rng, tensors, tokens):
    """Returns the leading axes of a cache that has them."""
    slots = torch.randperm(12)[: math.prod(tokens)].reshape(tokens)
    tensors["slots"] = slots.masked_fill(torch.rand(tokens) < 0.2, -1).to(rng.choice(INDICES))
    return rng.choice([(12,), (3, 4), (4, 3), (12, 1)])


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).cpu()


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def check_call(call):
    """Run it on the current backend, and compare it with the reference, the oracle and the bytes around its views."""
    before, twin = copy.deepcopy(call), copy.deepcopy(call)
    run_call(call)
    with ropekit.use_backend("torch"):
        run_call(twin)
    call, before, twin = call.with_outputs(), before.with_outputs(), twin.with_outputs()
    written = [name for name in WRITTEN if getattr(call, name) is not None]

    if call.cos is not None and not call.options.has_norm():
        for name in [name for name in written if call.options.v_eps is None or not name.startswith("v")]:
            assert torch.equal(bits(getattr(call, name)), bits(getattr(twin, name))), f"{name} differs from reference"
    for name, (right, allowed) in expected_results(before).items():
        result = getattr(call, name).cpu().double()
        error = ((result.sum(0) if name.endswith("_sums") else result) - right).abs()
        assert (error <= allowed).all(), f"{name} is off by {error.max():.3g}, or {(error / allowed).max():.3g} bounds"

    for name in written:
        getattr(call, name).copy_(getattr(before, name))
    for name, tensor in call.tensors().items():
        assert torch.equal(storage_bytes(tensor), storage_bytes(getattr(before, name))), f"bytes of {name} changed"
