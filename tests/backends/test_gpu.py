"""What only a real GPU can show: launches, graphs, streams, huge tensors and long runs."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from eager import assert_same, randn, to_fp8
from torch.profiler import ProfilerActivity, profile

import ropekit
from ropekit import QKNorm, Rope, Store, rotate
from ropekit.call.operands import FP8

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning:ropekit")]
SLOTS = 8192


class Layer:
    """One attention layer's step from a packed qkv to the cache."""

    def __init__(self, tokens, fp8=False):
        self.rope, self.qkv = Rope(128, 500_000), randn("cuda", tokens, 48, 128)
        self.q, self.k, self.v = self.qkv.split([32, 8, 8], 1)
        self.positions, self.slots = torch.randint(10**6, (tokens,)).cuda(), torch.randperm(SLOTS)[:tokens].cuda()
        self.norm = QKNorm(randn("cuda", 128), randn("cuda", 128))
        dtype, scale = (torch.float8_e4m3fn, torch.ones(1).cuda()) if fp8 else (torch.bfloat16, None)
        self.cache = torch.zeros(2, SLOTS // 16, 16, 8, 128, dtype=dtype, device="cuda")
        k_cache, v_cache = self.cache
        self.store = Store(k_cache=k_cache, v_cache=v_cache, v=self.v, slots=self.slots, k_scale=scale, v_scale=scale)

    def plain(self):
        self.rope(self.q, self.k, self.positions, inplace=True)

    def fused(self):
        self.rope(self.q, self.k, self.positions, norm=self.norm, store=self.store, inplace=True)


@pytest.mark.parametrize(("step", "fp8"), [(Layer.plain, False), (Layer.fused, False), (Layer.fused, True)])
def test_a_call_is_one_launch_and_allocates_nothing(step, fp8):
    layer = Layer(33, fp8)
    step(layer)
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        step(layer)
        torch.cuda.synchronize()
    assert [event.name for event in recorded.events() if event.device_type.name == "CUDA"] == ["rotate_kernel"]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.parametrize("tokens", [1, 7, 4000])
def test_a_graph_replays_with_new_positions_and_slots(tokens):
    Layer(2).fused()  # One warm-up serves every length.
    layer, graph = Layer(tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.fused()
    ropekit.plans.cache._plans.clear()
    gc.collect()
    for _ in range(3):
        fresh = Layer(tokens)
        fresh.norm = layer.norm
        for name in ("qkv", "positions", "slots", "cache"):
            getattr(layer, name).copy_(getattr(fresh, name))
        graph.replay()
        fresh.fused()
        assert_same((layer.qkv, layer.cache), (fresh.qkv, fresh.cache))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("dim", "rotary_dim", "pairing"), [(128, 128, "half"), (80, 32, "half"), (256, 256, "interleaved")]
)
def test_a_normed_token_has_the_same_bits_at_every_tile_size(dtype, dim, rotary_dim, pairing):
    q, k = randn("cuda", 20_000, 9, dim, dtype=dtype).split([7, 2], 1)
    rope, positions = Rope(dim, rotary_dim=rotary_dim, pairing=pairing), torch.randint(10**6, (20_000,)).cuda()
    norm = QKNorm(randn("cuda", dim), randn("cuda", dim))
    whole = rope(q, k, positions, norm=norm)
    for count in (1, 2, 3, 17, 64, 200, 1000, 5000):
        part = slice(11, 11 + count)
        assert_same(rope(q[part], k[part], positions[part], norm=norm), [x[part] for x in whole])


@pytest.mark.xdist_group("large")  # Side by side, these would not fit the card.
@pytest.mark.parametrize("job", ["table", "Rope", "mrope", "norm and store", "backward"])
def test_offsets_past_two_to_the_31(job):
    tokens, axes = 524_289, [0] * 16 + [1] * 48 if job == "mrope" else None
    q, rope = randn("cuda", tokens, 32, 128), Rope(128, axes=axes)
    positions = torch.arange(tokens, device="cuda")
    positions = torch.stack([positions, positions // 3]) if axes else positions
    tables, weight = Rope(128).cos_sin(torch.arange(tokens, device="cuda")), randn("cuda", 128)

    def last_token(x, positions):
        if job == "table":
            return rotate(x, None, *tables, positions)[0][-1]
        if job == "norm and store":
            store = Store(k_cache=torch.empty_like(x), slots=torch.arange(len(x)).cuda(), keep_k=False)
            rope(x[:, :1], x, positions, norm=QKNorm(weight, weight), store=store)
            return store.k_cache[-1]
        if job == "backward":
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(rope(leaf, None, positions, norm=QKNorm(weight, None))[0], leaf, x)[0][-1]
        return rope(x, None, positions)[0][-1]

    assert_same(last_token(q, positions), last_token(q[-1:].clone(), positions[..., -1:].clone()))


@pytest.mark.xdist_group("large")
def test_a_packed_qkv_past_two_to_the_31():
    qkv, positions = randn("cuda", 7200, 90, 3, 16, 72), torch.arange(90).cuda()
    last = qkv[-1:].clone()
    for x in (qkv, last):
        Rope(72)(x[:, :, 0], x[:, :, 1], positions, inplace=True)
    assert_same(qkv[-1:], last)


@pytest.mark.parametrize("tokens", [(70_000, 1), (1, 600_000)])
def test_more_tokens_than_a_grid_axis_holds(tokens):
    q, (cos, sin) = randn("cuda", tokens[0], 2, tokens[1], 64), randn("cuda", 2, *tokens, 32)
    with ropekit.use_backend("torch"):
        expected = rotate(q, q, cos, sin, head_axis=1)
    assert_same(rotate(q, q, cos, sin, head_axis=1), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    q, positions = randn("cuda:0", 5, 2, 64), torch.arange(5).cuda()
    there = Rope(64)(q.to("cuda:1"), None, positions.to("cuda:1"))[0]
    assert there.device.index == 1 and torch.cuda.current_device() == 0
    assert_same(there.cpu(), Rope(64)(q, None, positions)[0].cpu())


def test_cpu_tensors_beside_a_gpu():
    q, (cos, sin) = randn("cpu", 5, 2, 64), randn("cpu", 2, 5, 32)
    assert_same(rotate(q, None, cos, sin)[0], rotate(q.cuda(), None, cos.cuda(), sin.cuda())[0].cpu())


def chain(q, positions, cos, sin, links):
    """Each link reads what the one before it wrote: values, positions and tables."""
    for link in range(links):
        rotate(q, None, cos, sin, positions, inplace=True)
        if link % 3 == 0:
            positions.add_(1).remainder_(len(cos))
        if link % 5 == 0:  # A quarter turn of the table itself, by a kernel that lets the next one start early.
            quarter = cos.new_zeros(len(cos), 32), cos.new_ones(len(cos), 32)
            rotate(cos[:, None], sin[:, None], *quarter, rotary_dim=64, inplace=True)


def chain_inputs(tokens, seed):
    generator = torch.Generator().manual_seed(seed)
    angles, q = torch.rand(50, 64, generator=generator), torch.randn(tokens, 8, 128, generator=generator)
    return [t.cuda() for t in (q, torch.arange(tokens) % 50, angles.cos(), angles.sin())]


@pytest.fixture(params=["", "1"])
def dependent_launch(request, monkeypatch):
    monkeypatch.setenv("ROPEKIT_PDL", request.param)
    monkeypatch.setattr("ropekit.plans.cache._plans", {})


@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_long_chains_of_dependent_launches(tokens, dependent_launch):
    ours, expected, graph = chain_inputs(tokens, 0), chain_inputs(tokens, 0), torch.cuda.CUDAGraph()
    chain(*ours, 150)
    with torch.cuda.graph(graph):  # A replay leaves no gap between kernels.
        chain(*ours, 150)
    for _ in range(4):
        graph.replay()
    with ropekit.use_backend("torch"):
        for _ in range(5):
            chain(*expected, 150)
    assert_same(ours, expected)


def test_norm_weights_written_by_the_previous_launch_are_seen(dependent_launch):
    rope, positions = Rope(128), torch.arange(1, 9).cuda()

    def run(q, weight, pause):
        for _ in range(100):
            rope(weight[None, None], None, positions[:1], inplace=True)
            pause()
            rope(q, None, positions, norm=QKNorm(weight, None), inplace=True)
            pause()

    expected = randn("cuda", 8, 4, 128), 1 + randn("cuda", 128) / 9
    ours, graph = [t.clone() for t in expected], torch.cuda.CUDAGraph()
    run(*expected, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        run(*ours, int)
    graph.replay()
    assert_same(ours, expected)


def test_threads_each_on_their_own_stream():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = chain_inputs(10 + 300 * seed, seed)
            torch.cuda._sleep(10**7)  # A launch on any other stream would overtake the next line.
            tensors[0].mul_(2)
            chain(*tensors, 100)
            return [t.cpu() for t in tensors]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(6)))
    with ropekit.use_backend("torch"):
        assert_same(results, [work(seed) for seed in range(6)])


def test_a_thread_that_has_never_used_the_gpu():
    layer = Layer(5)
    expected = layer.rope(layer.q, layer.k, layer.positions)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(layer.plain).result()
    assert_same((layer.q, layer.k), expected)


def test_tritons_own_launcher_gives_the_same_bits(monkeypatch):
    layer = Layer(9)
    expected = layer.rope(layer.q, layer.k, layer.positions, norm=layer.norm)
    monkeypatch.setattr("ropekit.backends.triton.driver.unsupported", lambda *_: "a test says so")
    monkeypatch.setattr("ropekit.plans.cache._plans", {})
    with pytest.warns(UserWarning, match="slower launcher"):
        assert_same(layer.rope(layer.q, layer.k, layer.positions, norm=layer.norm), expected)


def test_a_million_calls_of_changing_length_keep_memory_flat():
    rope, qkv, positions = Rope(64), randn("cuda", 6000, 3, 64), torch.arange(6000).cuda()
    calls = [(qkv[:n, :2], qkv[:n, 2:], positions[:n]) for n in range(1, 6001)]

    def memory_after(count):
        for call in range(count):
            rope(*calls[call * 7 % 6000], inplace=True)
        torch.cuda.synchronize()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * resource.getpagesize(), torch.cuda.memory_allocated()

    (host, device), (later_host, later_device) = memory_after(30_000), memory_after(1_000_000)
    assert later_device == device and later_host - host < 4 << 20


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_reaches_an_fp8_cache_as_true_division_rounds_it(dtype, fp8):
    special = torch.tensor([1, 3, -7, 0.1, 1 / 448, 2 - 2**-23, 1e-30, 1e-40, 1e30, 3e38, 0, torch.inf])
    scale = torch.cat([special, torch.randn(116).mul(4).exp()]).cuda()
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).cuda().view(512, 1, 128).expand(-1, 128, -1)
    k, cache, slots = randn("cuda", 512, 1, 128, dtype=dtype), v.to(fp8).contiguous(), torch.arange(512).cuda()
    Rope(128)(k, k, slots, store=Store(k_cache=torch.empty_like(k), slots=slots, v=v, v_cache=cache, v_scale=scale))
    expected, result = to_fp8(v.float() / scale[:, None], fp8).float(), cache.float()
    assert torch.equal(result.isnan(), expected.isnan())
    assert torch.equal(result.nan_to_num().view(torch.int32), expected.nan_to_num().view(torch.int32))
