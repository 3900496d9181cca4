"""Other devices, other releases and rough use: a right result, and a warning where it is slower."""

import gc
import json
import subprocess
import sys
import textwrap
import tracemalloc
from unittest import mock

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.overrides import TorchFunctionMode

import ropekit
from ropekit import QKNorm, Rope, SlowPathWarning, Store, axes, rotate, scaling
from ropekit.backends import Broken, warn_slow
from ropekit.backends.reference import angles
from ropekit.call.description import Call, Options
from ropekit.call.operands import OPERANDS
from ropekit.plans import cache, choice, overlap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(cache, "_plans", {})
    warn_slow.cache_clear()


def in_a_new_process(source):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_the_table_lists_a_calls_tensors_in_order():
    assert tuple(OPERANDS) == Call._fields[1:]


def test_a_backend_never_ignores_what_it_does_not_declare(monkeypatch):
    pytest.importorskip("numba")
    assert choice.unavailable("cpu", torch.device("cpu")) is None
    monkeypatch.setattr(choice._loaded["cpu"], "IMPLEMENTS", choice._loaded["cpu"].IMPLEMENTS - {"inverse"})
    q, (cos, sin) = torch.randn(3, 2, 8), torch.randn(2, 3, 4)
    with pytest.warns(SlowPathWarning, match="does not implement inverse"):
        assert_same(rotate(q, None, cos, sin, inverse=True)[0], eager.rotate(q, cos, -sin))
    with ropekit.use_backend("cpu"), pytest.raises(RuntimeError, match="does not implement inverse"):
        rotate(q, None, cos, sin, inverse=True)


def test_each_private_name_may_go():
    """Each in a fork of one process, since importing torch takes most of the time."""
    output = in_a_new_process("""
        import json, os, sys, warnings, torch
        from torch.autograd import forward_ad

        def check(owner, name):
            kept = getattr(owner, name)
            delattr(owner, name)
            import ropekit
            setattr(owner, name, kept)  # PyTorch itself may need it.
            q, weight, positions = torch.randn(3, 2, 8), torch.ones(8, requires_grad=True), torch.arange(3)
            with warnings.catch_warnings(record=True) as caught:
                ropekit.Rope(8)(q, None, positions, norm=ropekit.QKNorm(weight, None))[0].sum().backward()
                there = ropekit.Rope(8)(q.clone(), None, positions, inplace=True)[0]
            with ropekit.use_backend("torch"):
                torch.testing.assert_close(ropekit.Rope(8)(there, None, -positions)[0], q)
            print(json.dumps([name, weight.grad is not None, [str(each.message) for each in caught]]), flush=True)

        for owner, name in [
            (torch._C._dynamo.guards, "TensorGuards"), (torch._C, "_increment_version"), (forward_ad, "_current_level"),
            (torch._C, "_len_torch_dispatch_stack"), (torch._C, "_DisableAutocast"), (torch, "_is_functional_tensor"),
            (torch._C._functorch, "is_legacy_batchedtensor"),
        ]:
            if not os.fork():
                check(owner, name)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """)
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 7
    for name, trains, (warning,) in rows:
        assert trains and name in warning and "plain PyTorch" in warning


def test_lazy_tensors():
    output = in_a_new_process("""
        import torch, torch._lazy.ts_backend, ropekit
        torch._lazy.ts_backend.init()
        q, positions, rope = torch.randn(3, 2, 8), torch.tensor([1, 70, 9_000_000]), ropekit.Rope(8)
        expected, lazy = rope(q, None, positions)[0], q.to("lazy")
        print(float((rope(lazy, None, positions.to("lazy"))[0].cpu() - expected).abs().max()))
        rope(lazy, None, positions.to("lazy"), inplace=True)
        print(float((lazy.cpu() - expected).abs().max()))
    """)
    assert [float(word) < 1e-5 for word in output.split()] == [True, True]


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, f"{function} made float64"
        return result


@pytest.mark.parametrize("known", [False, True], ids=["a device that raises", "a device known to lack it"])
@pytest.mark.parametrize("positions", [[0, -3, 131_071, 2**24], [0.25, -3.5, 131_071.5, 2.0**24]])
def test_angles_stay_exact_without_float64(positions, known, monkeypatch):
    rope, positions, q = Rope(64, scaling=scaling.Yarn(4.0, 64)), torch.tensor(positions), torch.ones(4, 1, 64)
    cos, sin = rope.cos_sin(positions, torch.float64)
    if known:
        monkeypatch.setattr(angles, "FLOAT64_DEVICES", ())
    with ropekit.use_backend("torch"), NoFloat64():
        tables, result = rope.cos_sin(positions), rope(q, None, positions)[0]
    torch.testing.assert_close([t.double() for t in tables], [cos, sin], rtol=0, atol=1e-6)
    torch.testing.assert_close(result.double(), eager.rotate(q.double(), cos, sin), rtol=0, atol=2e-6)


def test_where_pointers_are_handles_only_one_storage_can_overlap():
    qkv, (cos, sin) = torch.ones(4, 6, 8), torch.ones(2, 4, 4)
    with mock.patch.object(torch.Tensor, "data_ptr", side_effect=AssertionError):
        for k in (qkv[:, 4:], torch.ones(4, 2, 8)):
            overlap.check_storages(Call(Options(inplace=True), qkv[:, :4], k, cos, sin).with_outputs())
        with pytest.raises(ValueError, match="q and k overlap"):
            overlap.check_storages(Call(Options(inplace=True), qkv[:, :4], qkv[:, 3:], cos, sin).with_outputs())


def test_a_compiler_that_fails_gives_one_warning_and_right_results(monkeypatch):
    launch = pytest.importorskip("ropekit.backends.triton.launch")
    monkeypatch.setattr(choice, "default_for", lambda _: "triton")
    monkeypatch.setattr(launch, "_failures", {})
    monkeypatch.setattr(
        launch, "build", mock.Mock(side_effect=[OSError(f"pages of PTX\nunknown target {n}") for n in "123"])
    )
    cos, sin = randn(DEVICE, 2, 3, 4)
    with pytest.warns(SlowPathWarning) as caught:
        for heads in (1, 2, 1):
            q = randn(DEVICE, 3, heads, 8)
            assert_same(rotate(q.clone(), None, cos, sin, inplace=True)[0], eager.rotate_once(q, cos, sin))
    assert [str(each.message).endswith("(OSError: unknown target 1)") for each in caught] == [True]
    with ropekit.use_backend("triton"), pytest.raises(RuntimeError, match="cannot build") as raised:
        rotate(q, None, cos, sin)
    assert isinstance(raised.value.__context__, Broken)


def test_an_older_triton_is_named():
    pytest.importorskip("triton")
    output = in_a_new_process("""
        import os, torch, triton
        os.environ["TRITON_INTERPRET"], triton.__version__ = "true", "3.5.1"
        from ropekit.plans import choice
        print(choice.unavailable("triton", torch.device("cpu")))
    """)
    assert "Triton is 3.5.1" in output and "3.6 or later" in output


def test_ctrl_c_during_the_first_calls_imports_does_no_harm():
    pytest.importorskip("numba")
    output = in_a_new_process("""
        import os, signal, sys, time, warnings, torch, ropekit

        class CtrlC:
            def find_spec(self, name, path=None, target=None):
                if name == "numba.core.typing":
                    sys.meta_path.remove(self)
                    signal.pthread_kill(main, signal.SIGINT)
                    time.sleep(0.2)

        main = __import__("threading").get_ident()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, CtrlC())
        warnings.simplefilter("error", ropekit.SlowPathWarning)
        for _ in range(2):
            try:
                print(ropekit.Rope(8)(torch.ones(2, 1, 8), None, torch.zeros(2))[0].sum().item())
            except KeyboardInterrupt:
                print("interrupted")
        print("sympy" in sys.modules)
    """)
    assert output.split() == ["interrupted", "16.0", "False"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_first_call_inside_a_graph_capture(backend):
    output = in_a_new_process(f"""
        import torch, ropekit
        q, positions, graph = torch.randn(4, 2, 128).cuda(), torch.arange(4).cuda(), torch.cuda.CUDAGraph()
        with ropekit.use_backend({backend!r}):
            with torch.cuda.graph(graph):
                result = ropekit.Rope(128)(q, None, positions)[0]
            graph.replay()
            print(torch.equal(result, ropekit.Rope(128)(q, None, positions)[0]))
    """)
    assert output.split() == ["True"]


@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
@pytest.mark.parametrize("mode", ["grad", "vmap", "inference", "compiled inference"])
def test_a_table_that_was_built_under_another_mode_trains(mode):
    q, positions, tables = torch.randn(4, 2, 8, device=DEVICE), torch.arange(4, device=DEVICE), []

    def loss(q):
        tables[:] = tables or Rope(8).cos_sin(positions)
        return rotate(q, None, *tables)[0].sin().sum()

    if "inference" in mode:
        with torch.inference_mode():
            (torch.compile(loss, backend="aot_eager") if "compiled" in mode else loss)(q)
    else:
        torch.func.grad(loss)(q) if mode == "grad" else torch.vmap(loss)(q[None])
    expected = Rope(8)(q.requires_grad_(), None, positions)[0].sin().sum()
    torch.testing.assert_close(*[torch.autograd.grad(each, q) for each in (loss(q), expected)])


def test_an_inference_tensor_is_written_on_every_backend(device):
    with torch.inference_mode():
        q, k = randn(device, 3, 2, 8), randn(device, 3, 1, 8)
    expected = Rope(8)(q, k, torch.arange(3, device=device))
    assert_same(Rope(8)(q, k, torch.arange(3, device=device), inplace=True), expected)


def test_the_norms_backward_checks_its_gradient(device):
    q, weight = randn(device, 4, 2, 8), randn(device, 8).requires_grad_()
    out = Rope(8)(q, None, torch.arange(4, device=device), norm=QKNorm(weight, None))[0]
    q.data = randn(device, 4, 3, 8)
    with pytest.raises(ValueError, match=r"q_grad has shape \[4, 2, 8\]"):
        out.backward(torch.ones_like(out))


def test_new_lengths_keep_memory_flat(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 8)
    rope, q, used = Rope(128, scaling=scaling.DynamicNTK(2.0, 16)), torch.ones(2, 1, 128), []
    tracemalloc.start()
    for lengths in (range(17, 57), range(57, 157)):
        for length in lengths:
            rope.for_length(length).cos_sin(torch.arange(2))
            rope.for_length(length)(q, None, torch.arange(2))
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4096 names that were looked up.
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 100 * 300


@pytest.mark.parametrize(
    "build",
    [
        lambda: Rope(10**9),
        lambda: Rope(10**5000),
        lambda: Rope(8, axes=range(10**9)),
        lambda: Rope(8, inv_freq=range(10**9)),
        lambda: Rope(8, pairing="x" * 10**6),
        lambda: Rope(8, [0] * 10**6),
        lambda: Rope(8, 10**400),
        lambda: Rope(128, 1e-320),
        lambda: Rope(8).for_length(10**400),
        lambda: axes.chunked([10**9] * 3),
        lambda: axes.axial(range(10**9)),
        lambda: axes.axial([2], 10**5000),
        lambda: scaling.LongRope(2.0, 16, range(1, 10**9), [1]),
        lambda: scaling.Linear(10**5000),
    ],
)
def test_absurd_input_is_refused_in_a_few_words(build):
    with pytest.raises(ValueError) as caught:
        build()
    assert len(str(caught.value)) < 300 and "integer string conversion" not in str(caught.value)


HUGE = 10**5000  # more digits than Python prints
LLAMA = {"model_type": "llama", "head_dim": 8}
TAKERS = {
    "base": lambda value: Rope(8, value),
    "scaling": lambda value: Rope(8, scaling=value),
    "factor": scaling.Linear,
    "sections": axes.chunked,
    "axes": lambda value: Rope(2, axes=[value]).cos_sin(torch.ones(1, 1)),
    "head_axis": lambda value: Rope(8).shift(torch.ones(2, 1, 8), 1, slots=torch.arange(1), head_axis=value),
    "fuse_norm": lambda value: ropekit.patch(torch.nn.Identity(), fuse_norm=value),
    "head_dim": lambda value: Rope.from_config(LLAMA, head_dim=value),
    "rotary_dim": lambda value: Rope.from_config(LLAMA, rotary_dim=value),
    "layer_type": lambda value: Rope.from_config(LLAMA, layer_type=value),
    "rope_theta": lambda value: Rope.from_config(LLAMA | {"rope_theta": value}),
    "model_type": lambda value: Rope.from_config(LLAMA | {"model_type": value}),
}


@pytest.mark.parametrize("value", [HUGE, [HUGE], (1, [-HUGE]), {HUGE: HUGE}], ids=["int", "list", "nested", "dict"])
@pytest.mark.parametrize("name", TAKERS)
def test_an_int_too_long_to_print_still_gets_its_own_message(name, value):
    with pytest.raises((TypeError, ValueError), match=name) as caught:
        TAKERS[name](value)
    assert len(str(caught.value)) < 300


def test_many_tokens_of_no_heads_take_no_time():
    q, positions = torch.empty(10**12, 0, 8), torch.zeros(1).expand(10**12)
    assert Rope(8)(q, None, positions)[0].shape == q.shape


def test_an_empty_store_is_fine():
    k, slots = torch.empty(0, 2, 8), torch.arange(0)
    assert Rope(8)(None, k, slots, store=Store(k_cache=torch.ones(4, 2, 8), slots=slots))[1].shape == k.shape
