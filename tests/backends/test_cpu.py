"""What is particular to the CPU backend: its casts and cos and sin, its threads, its caches and its machine code."""

import concurrent.futures
import ctypes
import functools
import multiprocessing
import os
import platform
import re
import struct
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

import ropekit
from ropekit.backends import SlowPathWarning, warn_slow
from ropekit.call.description import Call, Options
from ropekit.call.layout import layout_of
from ropekit.call.operands import FP8
from ropekit.plans import cache as plans
from ropekit.torch_ops.router import run_call

pytest.importorskip("numba")
from ropekit.backends import cpu
from ropekit.backends.cpu import jit, kernel, threads, variant

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
can_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")


@pytest.fixture(autouse=True)
def on_two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with ropekit.use_backend("cpu"):
        yield
    torch.set_num_threads(before)


def bits(x):
    return x.view(INTEGERS[x.itemsize])


def assert_same_bits(actual, expected):
    """But for which NaN it is, which PyTorch itself lets depend on an element's place in the tensor."""
    nan = expected.double().isnan()
    assert torch.equal(actual.double().isnan(), nan)
    assert torch.equal(bits(actual)[~nan], bits(expected)[~nan])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def awkward(shape, dtype):
    """Any bits at all, mixed with values at the edges of the dtype and ordinary ones."""
    info = torch.finfo(dtype)
    edges = torch.tensor([0, 1, torch.inf, torch.nan, info.max, info.tiny, info.tiny * info.eps], dtype=torch.float64)
    edges = torch.cat([edges, -edges]).to(dtype)[torch.randint(2 * len(edges), shape)]
    noise = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    choice = torch.rand(shape)
    return torch.where(choice < 0.2, edges, torch.where(choice < 0.5, noise, torch.randn(shape).to(dtype)))


def reference(*args, **options):
    with ropekit.use_backend("torch"):
        return ropekit.rotate(*args, **options)


def usual(tokens, dtype=torch.float32):
    q, k = torch.randn(tokens, 32, 128).to(dtype), torch.randn(tokens, 8, 128).to(dtype)
    return q, k, torch.randn(tokens, 64), torch.randn(tokens, 64), torch.randperm(tokens)


@pytest.mark.parametrize("rounding", ["single", "stepwise"])
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_infinity_and_subnormals_give_the_references_bits(dtype, pairing, rounding):
    q = awkward((300, 4, 84), dtype)  # 37 pairs: whole vectors and an odd rest
    cos, sin = awkward((2, 300, 37), dtype if rounding == "stepwise" else torch.float32)
    options = {"pairing": pairing, "rounding": rounding, "rotary_start": 3, "rotary_dim": 74}
    actual = ropekit.rotate(q, None, cos, sin, **options)[0]
    assert_same_bits(actual, reference(q, None, cos, sin, **options)[0])
    for passed in (slice(0, 3), slice(77, None)):
        assert torch.equal(bits(actual[..., passed]), bits(q[..., passed]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_lone_nan_has_the_references_bits(dtype):
    q, (cos, sin) = torch.randn(4, 2, 128).to(dtype), torch.randn(2, 4, 64)
    q[0, :, 5], q[1, :, 70], cos[2, 9], sin[3, 1] = torch.nan, -torch.nan, torch.nan, -torch.nan
    assert torch.equal(bits(ropekit.rotate(q, None, cos, sin)[0]), bits(reference(q, None, cos, sin)[0]))


@pytest.mark.parametrize("pairs", [32, 1])
@pytest.mark.parametrize("dtype", HALVES)
def test_results_round_to_nearest_even_at_every_tie(dtype, pairs):
    values = every_value(dtype).double()
    ties = ((values + values.roll(1)) / 2).float()
    cos = torch.cat([(bits(ties) + step).view(torch.float32) for step in (-1, 0, 1)]).view(-1, pairs)
    q = torch.ones(len(cos), 1, 2 * pairs, dtype=dtype)
    actual = ropekit.rotate(q, None, cos, torch.zeros_like(cos))[0]
    assert_same_bits(actual[:, 0, :pairs], cos.to(dtype))


@pytest.mark.parametrize("wide_vectors", [False, True])
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_a_lone_tie_or_nan_is_found_in_every_lane(monkeypatch, pairing, wide_vectors):
    monkeypatch.setattr(jit, "has_wide_vectors", lambda: wide_vectors)
    monkeypatch.setattr(cpu, "_compiled", cpu._compiled.__wrapped__)
    q, sin = torch.ones(76, 1, 76, dtype=torch.bfloat16), torch.zeros(76, 76)  # whole vectors and a rest
    for lone in (1 + 2.0**-8, 1 + 3 * 2.0**-8, torch.nan):
        cos = torch.full((76, 76), 1.3).fill_diagonal_(lone)
        with mock.patch.dict(plans._plans, clear=True):
            actual = ropekit.rotate(q, None, cos, sin, pairing=pairing)[0]
        assert torch.equal(bits(actual[:, 0]), bits(cos.bfloat16()).masked_fill(cos.isnan(), -1))


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_saturates_and_rounds_to_fp8_as_pytorch_does(dtype, fp8):
    v, scale = every_value(dtype).view(-1, 1, 64).repeat(1, 2, 1), torch.tensor([1, 0.37])
    q, table, cache = torch.zeros(len(v), 1, 2, dtype=dtype), torch.zeros(len(v), 1), torch.zeros(v.shape, dtype=fp8)
    store = ropekit.Store(k_cache=q.clone(), slots=torch.arange(len(v)), v=v, v_cache=cache, v_scale=scale)
    ropekit.rotate(q, q.clone(), table, table, store=store)
    limit = torch.finfo(fp8).max
    assert_same_bits(cache, (v.float() / scale[:, None]).clamp(-limit, limit).to(fp8))


def test_computed_cos_and_sin_have_float64_accuracy_at_any_angle():
    sizes = torch.cat(
        [2 ** (torch.rand(4000, dtype=torch.float64) * 70 - 10), torch.arange(2000).double() * torch.pi / 4]
    )
    positions = torch.cat([sizes, -sizes, torch.tensor([2.0**29, 1e300, torch.inf, torch.nan], dtype=torch.float64)])
    rope = ropekit.Rope(40)
    q = torch.cat([torch.ones(20), torch.zeros(20)]).double().expand(len(positions), 1, 40)
    angles = positions[:, None] * rope.inv_freq
    expected = torch.cat([angles.cos(), angles.sin()], -1)
    torch.testing.assert_close(rope(q, None, positions)[0][:, 0], expected, rtol=0, atol=4e-16, equal_nan=True)


@pytest.mark.parametrize("bad", ["position", "negative position", "slot"])
def test_a_bad_index_in_the_last_token_leaves_everything_unwritten(bad):
    q, k, cos, sin, positions = usual(100)
    cache, slots = torch.zeros(100, 8, 128), torch.arange(100)
    (slots if bad == "slot" else positions)[-1] = -1 if bad == "negative position" else 100
    before = [x.clone() for x in (q, k, cache)]
    with pytest.raises(IndexError):
        ropekit.rotate(q, k, cos, sin, positions, store=ropekit.Store(k_cache=cache, slots=slots), inplace=True)
    assert all(map(torch.equal, (q, k, cache), before))


def test_skipped_tokens_need_no_cache():
    q, k, *angles = usual(2)
    store = ropekit.Store(k_cache=torch.zeros(0, 8, 128), slots=torch.tensor([-1, -1]))
    assert torch.equal(ropekit.rotate(q, k, *angles, store=store)[1], reference(q, k, *angles)[1])


def test_an_in_place_call_makes_no_tensor():
    q, k, cos, sin, positions = usual(64, torch.bfloat16)
    store = ropekit.Store(k_cache=k.clone(), slots=torch.arange(64), v=k.clone(), v_cache=k.clone())
    rope, options = ropekit.Rope(128), {"norm": ropekit.QKNorm(q[0, 0].clone(), None), "store": store, "inplace": True}

    def calls():
        ropekit.rotate(q, k, cos, sin, positions, inplace=True)
        rope(q, k, positions, **options)

    calls()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        calls()
        torch.empty(3)  # so that an empty record cannot pass
    assert [event.name for event in profile.events() if event.name != "[memory]"] == ["aten::empty"]


def test_results_and_gradients_do_not_depend_on_the_number_of_threads():
    q, k, *angles = usual(203)
    learned = [x.requires_grad_() for x in (q, k, torch.randn(128), torch.randn(8, 128))]
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        outputs = ropekit.rotate(q, k, *angles, norm=ropekit.QKNorm(*learned[2:]))
        results.append([*outputs, *torch.autograd.grad(outputs, learned, (q, k))])
    assert all(map(torch.equal, *results))


@pytest.fixture
def shares(monkeypatch):
    """The thread and the range of tokens of each share that goes through PyTorch's pool."""
    work_type = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    pool_type = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, work_type, ctypes.c_void_p)
    real, seen = pool_type(threads._parallel_for.value), []

    @pool_type
    def watched(begin, end, grain, work, arguments):
        def record(start, stop, _):
            seen.append((threading.get_native_id(), range(start, stop)))
            work(start, stop, arguments)

        return real(begin, end, grain, work_type(record), None)

    monkeypatch.setattr(threads._parallel_for, "value", ctypes.cast(watched, ctypes.c_void_p).value)
    yield seen


@pytest.mark.parametrize("count", [1, 2, 3])
def test_threads_follow_torch(shares, count):
    torch.set_num_threads(count)
    ropekit.rotate(*usual(100), inplace=True)
    assert len({thread for thread, _ in shares}) == count
    assert sorted(token for _, tokens in shares for token in tokens) == list(range(100))


def test_small_inputs_stay_on_the_calling_thread(shares):
    ropekit.rotate(*usual(4), inplace=True)
    assert shares == []


def test_the_gil_is_released():
    address = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    holds_gil = jit.load("define i32 @launch(ptr %p) { %check = load ptr, ptr %p %r = call i32 %check() ret i32 %r }")
    assert ctypes.pythonapi.PyGILState_Check() == 1
    assert holds_gil(struct.pack("q", address)) == 0


def test_python_threads_compile_and_run_at_once():
    start = threading.Barrier(4)

    def task(index):
        given = usual(60)
        options = {"rotary_dim": 64, "rotary_start": 11 + index % 2}  # Two threads meet on each new variant.
        expected = reference(*given, **options)
        start.wait(60)
        with ropekit.use_backend("cpu"):
            return all(all(map(torch.equal, ropekit.rotate(*given, **options), expected)) for _ in range(10))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(task, range(4)))


@can_fork
def test_a_data_loader_worker_runs_old_and_new_kernels():
    given = usual(100)
    ropekit.rotate(*given)

    def collate(starts):
        return ropekit.rotate(*given, rotary_dim=128 - 64 * starts[0], rotary_start=7 * starts[0])

    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    with ropekit.use_backend("torch"):
        expected = [collate([start]) for start in (0, 1)]
    for actual, wanted in zip(loader, expected, strict=True):
        assert all(map(torch.equal, actual, wanted))


@can_fork
def test_a_forked_child_that_keeps_its_thread_count_does_not_hang():
    given = usual(100)
    out = tuple(torch.zeros_like(x).share_memory_() for x in given[:2])
    expected = [x.clone() for x in ropekit.rotate(*given, out=out)]
    for x in out:
        x.zero_()
    child = multiprocessing.get_context("fork").Process(target=ropekit.rotate, args=given, kwargs={"out": out})
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert all(map(torch.equal, out, expected))


def test_sizes_strides_and_values_compile_nothing():
    def call(tokens, heads, padding, base, eps, inverse):
        q = torch.randn(tokens, heads, 64 + padding)[..., :64]
        ropekit.Rope(64, base)(q, None, torch.arange(tokens), norm=ropekit.QKNorm(None, None, eps=eps), inverse=inverse)

    call(1, 1, 0, 1e4, 1e-6, False)
    compiled = cpu._compiled.cache_info().misses
    call(5, 3, 1, 5e5, 1e-5, True)
    call(700, 8, 64, 1e6, 0.0, False)
    assert cpu._compiled.cache_info().misses == compiled


@pytest.fixture
def forget_kernels(monkeypatch, tmp_path):
    """Gives a function after which kernels load as in a new process, through an empty disk cache of this test's."""
    monkeypatch.setattr(jit.numba.config, "CACHE_DIR", str(tmp_path))
    new_engine = jit._engine.__wrapped__

    def forget():
        monkeypatch.setattr(jit, "_engine", functools.cache(new_engine))
        monkeypatch.setattr(jit, "_loaded", {})

    return forget


@pytest.fixture
def load_afresh(forget_kernels):
    """Loads and runs a function, and tells whether that compiled it."""

    def load():
        forget_kernels()
        with mock.patch.object(jit, "_parse", wraps=jit._parse) as parse:
            assert jit.load("define i32 @launch(ptr %arguments) { ret i32 42 }")(b"") == 42
        return parse.called

    return load


def test_a_damaged_cache_entry_is_replaced(load_afresh, tmp_path):
    assert [load_afresh(), load_afresh()] == [True, False]
    (entry,) = (tmp_path / "ropekit").iterdir()
    for damaged in (b"", entry.read_bytes()[:-9]):
        entry.write_bytes(damaged)
        assert [load_afresh(), load_afresh()] == [True, False]


def test_another_kernels_cache_entry_is_replaced(load_afresh, tmp_path):
    assert load_afresh()
    (entry,) = (tmp_path / "ropekit").iterdir()
    jit.load("define i32 @launch(ptr %arguments) { ret i32 7 }")
    (other,) = set((tmp_path / "ropekit").iterdir()) - {entry}
    other.replace(entry)
    assert [load_afresh(), load_afresh()] == [True, False]


def test_a_cache_folder_that_cannot_be_made_is_no_error(load_afresh, tmp_path):
    (tmp_path / "ropekit").touch()
    assert [load_afresh(), load_afresh()] == [True, True]


def test_a_read_only_cache_folder_is_no_error(load_afresh, tmp_path):
    (tmp_path / "ropekit").mkdir(0o555)
    if os.access(tmp_path / "ropekit", os.W_OK):
        pytest.skip("this user can write to a read-only folder")
    assert [load_afresh(), load_afresh()] == [True, True]


LATER_PROCESS = """
import torch, ropekit
from ropekit.backends.cpu import jit
jit._parse = None  # Compiling would now fail.
with ropekit.use_backend("cpu"):
    print(*ropekit.Rope(4)(torch.tensor([[[1.0, 2, 3, 4]]]), None, torch.tensor([1]))[0].flatten().tolist())
"""


def test_a_later_process_compiles_nothing(forget_kernels, tmp_path):
    forget_kernels()
    call = Call(Options(frequencies=ropekit.Rope(4)._frequencies()), torch.ones(1, 1, 4), positions=torch.tensor([1]))
    jit.load(source_of(call))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", LATER_PROCESS], env=environment)
    assert list(map(float, output.split())) == pytest.approx([-1.984111, 1.959901, 2.462378, 4.019800], abs=1e-6)


def source_of(call):
    return kernel.source(variant.split(layout_of(call.with_outputs(), call.q.device), 0, 1)[0])


@on_x86
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("processor", "register"), [("haswell", "ymm"), ("skylake-avx512", "zmm")])
def test_arithmetic_uses_the_widest_vectors_and_is_not_fused(monkeypatch, processor, register, dtype):
    monkeypatch.setattr(jit, "target", lambda: ("x86_64-unknown-linux-gnu", processor, ""))
    monkeypatch.setattr(jit, "_machine", jit._new_machine)
    monkeypatch.setattr(jit, "has_wide_vectors", lambda: register == "zmm")
    q, k, cos, sin, positions = usual(2, dtype)
    for pairing in ("half", "interleaved"):
        code = jit.assembly(source_of(Call(Options(pairing=pairing), q, k, cos, sin, positions)))
        arithmetic = re.findall(r"\bv(?:mul|add|sub|fn?m\w+)([ps])[sd]\s.*%([xyz]mm)", code)
        assert set(arithmetic) == {("p", register)}
        assert "vfm" not in code and "vfnm" not in code


@on_x86
def test_cos_and_sin_are_computed_in_vectors_once_a_token(monkeypatch):
    monkeypatch.setattr(jit, "target", lambda: ("x86_64-unknown-linux-gnu", "haswell", ""))
    monkeypatch.setattr(jit, "_machine", jit._new_machine)
    q, k, _, _, positions = usual(2)
    source = source_of(Call(Options(frequencies=ropekit.Rope(128)._frequencies()), q, k, positions=positions))
    code = jit.assembly(source)
    assert set(re.findall(r"\bvfn?m\w+([ps])d\s.*%([xyz]mm)", code)) == {("p", "ymm")}
    assert source.rindex("@llvm.fmuladd") < source.index("call void @llvm.prefetch")  # which opens the loop over heads


def test_what_is_left_to_the_reference_warns_and_is_right():
    warn_slow.cache_clear()
    q, (cos, sin) = torch.randn(2, 1, cpu.MAX_HEAD_DIM + 2), torch.randn(2, 2, cpu.MAX_HEAD_DIM // 2 + 1)
    with pytest.warns(SlowPathWarning, match="heads of at most"):
        assert torch.equal(ropekit.rotate(q, None, cos, sin)[0], reference(q, None, cos, sin)[0])
    with pytest.warns(SlowPathWarning, match="span two tensors"):
        run_call(
            Call(Options(pairing="two_tensors", out_pairing="half"), q[..., :4], q[..., 4:8], cos[:, :4], sin[:, :4])
        )


@pytest.mark.filterwarnings("error::ropekit.backends.SlowPathWarning")
def test_the_widest_head_fits_a_small_stack():
    q, k = torch.randn(2, 3, 2, cpu.MAX_HEAD_DIM, dtype=torch.float64)
    cos, sin = torch.randn(2, 3, cpu.MAX_HEAD_DIM)
    before = threading.stack_size(512 * 1024)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            actual = pool.submit(ropekit.rotate, q, k, cos, sin).result()
    finally:
        threading.stack_size(before)
    assert all(map(torch.equal, actual, reference(q, k, cos, sin)))
