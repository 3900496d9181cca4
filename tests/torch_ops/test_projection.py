"""The three projections and their rotation in one launch, against float64."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from eager import assert_same, randn

import ropekit
from ropekit.backends import reference
from ropekit.call.constants import pack_frequencies
from ropekit.call.description import Call, Options
from ropekit.plans import cache
from ropekit.torch_ops import projection
from ropekit.torch_ops.router import run_call

tiles = pytest.importorskip("ropekit.backends.triton.tiles")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = {
    "plain": {},
    "stepwise": {"options": {"stepwise": True}},
    "float16, biases": {"dtype": torch.float16, "biased": True},
    "interleaved, inverse": {"options": {"pairing": "interleaved", "inverse": True}},
    "interleaved in, halves out": {"options": {"pairing": "interleaved", "out_pairing": "half"}},
    "norm": {"options": {"eps": 1e-6, "weight_offset": 1.0}, "head_dim": 128, "hidden": 1024},
    "layer norm": {"options": {"eps": 1e-5, "subtract_mean": True}, "biased": True, "head_dim": 96},
    "norm after": {"options": {"eps": 1e-6, "after_rotation": True}},
    "partial": {"options": {"rotary_dim": 24, "eps": 1e-6}, "head_dim": 80, "biased": True},
    "the end rotates": {"options": {"rotary_dim": 16, "q_start": 48, "k_start": 48}},
    "wide heads": {"head_dim": 256},
    "tiny heads": {"head_dim": 8},
    "any hidden size": {"hidden": 203},
    "a hidden size of few steps": {"hidden": 40},
}


@pytest.fixture(autouse=True)
def kernel():
    with ropekit.use_backend("triton"):
        yield


def describe(options, q, k, cos, sin, q_weight, k_weight):
    return Call(options, q, k, cos, sin, q_weight=q_weight, k_weight=k_weight)


def arguments(tokens, dtype=torch.bfloat16, hidden=320, head_dim=64, biased=False, options=None):
    options = Options(**options or {})
    sizes = [heads * head_dim for heads in (3, 1, 2)]
    weights = tuple(randn(DEVICE, size, hidden, dtype=dtype) / math.sqrt(hidden) for size in sizes)
    biases = tuple(randn(DEVICE, size, dtype=dtype) if biased else None for size in sizes)
    angles = torch.randn(tokens[-1], (options.rotary_dim or head_dim) // 2, device=DEVICE)
    norm = [randn(DEVICE, head_dim, dtype=dtype) if options.has_norm() else None for _ in "qk"]
    tensors = (angles.cos().to(dtype), angles.sin().to(dtype), *norm)
    return randn(DEVICE, *tokens, hidden, dtype=dtype), weights, biases, head_dim, describe, (options,), tensors


def exact(x, weights, biases, head_dim, describe, settings, tensors):
    def wide(each):
        return [None if t is None else t.double() for t in each]

    q, k, v = (
        F.linear(x.double(), *both).unflatten(-1, (-1, head_dim))
        for both in zip(wide(weights), wide(biases), strict=True)
    )
    return *reference.forward(describe(*settings, q, k, *wide(tensors))), v


def assert_right(results, given):
    for result, right in zip(results, exact(*given), strict=True):
        assert result.shape == right.shape and result.is_contiguous()
        assert (result - right).abs().max() < 2.5 * torch.finfo(result.dtype).eps * right.abs().max()


def project(x, weights, biases, head_dim, *rotation):
    cuts = tuple([projection.Cut(len(weight) // head_dim, head_dim, 0, head_dim) for weight in weights])
    return projection.project(x, weights, biases, cuts, *rotation)


def in_one_launch(given):
    with mock.patch.object(F, "linear", side_effect=AssertionError("PyTorch's matmul ran")):
        return project(*given)


@pytest.mark.parametrize("case", CASES)
def test_one_launch_gives_the_right_values(case):
    most = projection.most_tokens(projection.MIN_CORES, 6, CASES[case].get("head_dim", 64))
    for tokens in [(1,), (2, 3), (19,)] + [(16,), (3, 11), (most,)] * (DEVICE == "cuda"):
        given = arguments(tokens, **CASES[case])
        assert_right(in_one_launch(given), given)


def test_heads_may_alternate_in_one_weight():
    given = x, weights, biases, head_dim, *rotation = arguments((3,), biased=True)
    given = x, *[tuple(each[:head_dim] for each in part) for part in (weights, biases)], head_dim, *rotation
    weight, bias = [torch.cat(part).repeat(2, *[1] * (part[0].dim() - 1)) for part in given[1:3]]
    cuts = tuple([projection.Cut(2, head_dim, side * head_dim, 3 * head_dim) for side in range(3)])
    results = projection.project(x, [weight] * 3, [bias] * 3, cuts, *rotation)
    for head in range(2):
        assert_right([each[:, head : head + 1].contiguous() for each in results], given)


@pytest.mark.parametrize("why", [None, "float32", "many tokens", "the CPU kernel"])
def test_it_is_chosen_only_where_it_wins(why):
    given = arguments((3000,) if why == "many tokens" else (2,), torch.float32 if why == "float32" else torch.bfloat16)
    if why == "the CPU kernel" and DEVICE == "cuda":
        pytest.skip("needs CPU tensors")
    with ropekit.use_backend("cpu" if why == "the CPU kernel" else "triton"):
        assert (len(given[0]) <= projection.token_limit(given[0].dtype, *given[1:4], packed=False)) == (why is None)


@pytest.mark.parametrize(("fp8", "v_norm"), [(False, False), (True, False), (False, True)])
def test_it_writes_a_cache_and_fp8_queries_as_the_rotation_kernel_does(fp8, v_norm):
    """The matrices pick values of x, so every matmul gives the same bits."""
    x, picked = randn(DEVICE, 5, 256), torch.eye(256, dtype=torch.bfloat16, device=DEVICE)[torch.randperm(256)]
    q, k, v = F.linear(x, picked).view(5, 4, 64).split([2, 1, 1], 1)
    slots, scale = torch.tensor([3, -1, 0, 9, 4], device=DEVICE), torch.full((1,), 0.1, device=DEVICE) if fp8 else None
    options = Options(frequencies=pack_frequencies([0.9**i for i in range(32)], 1.0), eps=1e-6, keep_k=False)
    options = options._replace(v_eps=1e-5 if v_norm else None)
    results = []
    for projected in (False, True):
        out, caches = (
            torch.zeros(size, dtype=torch.float8_e4m3fn if fp8 else x.dtype, device=DEVICE)
            for size in (q.shape, (2, 3, 4, 1, 64))
        )
        call = Call(options, q, k, positions=slots + 7, v=v, q_out=out, q_out_scale=scale, slots=slots)
        call = call._replace(k_cache=caches[0], v_cache=caches[1], k_scale=scale, v_scale=scale)
        call = call._replace(v_weight=x[0, :64] if v_norm else None)
        run_call(projection.projecting(call, x, picked.split([128, 64, 64]), [None] * 3) if projected else call)
        results.append((out.float(), caches.float()))
    assert_same(*results)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("by", "hidden"), [("tensor", 384), ("row", 1000), ("group", 1024), ("group", 320)])
def test_fp8_factors_take_their_scales(backend, by, hidden):
    groups = -(-hidden // 128) if by == "group" else 1

    def in_fp8(x):
        """The bytes, their scales, and the values that those stand for."""
        scale = torch.rand(*x.shape[:-1], groups, device=DEVICE) + 0.1
        scale = (scale.flatten()[0].expand_as(scale) if by == "tensor" else scale) * x.float().std()
        stored = torch.randn_like(x).to(torch.float8_e4m3fn)
        return stored, scale, stored.double() * scale.repeat_interleave(128 if groups > 1 else hidden, -1)[:, :hidden]

    for tokens in [1, 19] + [16, 32] * (DEVICE == "cuda"):
        x, weights, biases, head_dim, _, (options,), tensors = arguments((tokens,), hidden=hidden, biased=True)
        stored, scales, values = zip(*map(in_fp8, (x, *weights)), strict=True)
        q, k, v = results = [x.new_empty(tokens, len(each) // head_dim, head_dim) for each in weights]
        call = describe(options._replace(inplace=True), q, k, *tensors)._replace(v=v, v_out=v)
        call = projection.projecting(call, stored[0], stored[1:], biases, packed=True)
        names = [f"{side}_matrix_scale" for side in "qkv"]
        call = call._replace(**{n: s.unflatten(0, (-1, head_dim)) for n, s in zip(names, scales[1:], strict=True)})
        with ropekit.use_backend(backend):
            run_call(call._replace(hidden_scale=scales[0].T.contiguous().T[:, None]))
        assert_right(results, (values[0], values[1:], biases, head_dim, describe, (options,), tensors))
    with pytest.raises(ValueError, match="every matrix need a scale"):
        run_call(call._replace(hidden_scale=scales[0][:, None], k_matrix_scale=None))


def test_it_compiles_into_one_graph():
    given = arguments((1, 2), options={"eps": 1e-6})
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._inductor.compile(graph, inputs)

    assert_same(torch.compile(project, fullgraph=True, backend=backend)(*given), in_one_launch(given))
    assert len(graphs) == 1 and "linear" not in graphs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("split_k", [1, 2, 4])
def test_streams_and_graphs_give_the_same_bits_every_time(split_k, monkeypatch):
    tile = tiles.Tile(4, 16, by_head=True, stages=3, matmul=tiles.Matmul(16, 64, split_k))
    monkeypatch.setattr(tiles, "tiles_for", lambda _: [(math.inf, tile)])
    monkeypatch.setattr(cache, "_plans", {})
    jobs = [arguments((tokens,), **CASES["norm"]) for tokens in (1, 5, 16, 40)]
    expected, graph = [in_one_launch(given) for given in jobs], torch.cuda.CUDAGraph()
    for results, given in zip(expected, jobs, strict=True):
        assert_right(results, given)
    with torch.cuda.graph(graph):
        replayed = [project(*given) for given in jobs * 20]
    graph.replay()
    assert_same(replayed, expected * 20)

    def repeat(given):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [x.cpu() for results in [project(*given) for _ in range(200)] for x in results]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(repeat, jobs)), [[x.cpu() for x in results] * 200 for results in expected])


@pytest.mark.parametrize(("head_dim", "most"), [(128, 32), (256, 16)])
def test_packed_weights_take_the_kernel_for_fewer_tokens(head_dim, most):
    x, *given = arguments((1,), head_dim=head_dim)[:4]
    assert projection.token_limit(x.dtype, *given, packed=True) == most < projection.token_limit(x.dtype, *given, False)
