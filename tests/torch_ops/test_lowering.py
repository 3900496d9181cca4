"""Inductor's code holds the GPU kernel itself. Without a GPU, that code runs on CPU tensors in Triton's interpreter."""

import importlib
import random
import re
import sys
from types import SimpleNamespace

import cases
import pytest
import torch
from torch._inductor import async_compile, codecache, graph
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.utils import run_and_get_code

import ropekit
from ropekit import QKNorm, Rope, Store, VNorm, rotate
from ropekit.call import values
from ropekit.call.description import Call, Options, from_names
from ropekit.plans.choice import asked_for
from ropekit.torch_ops import inductor, projection
from ropekit.torch_ops.router import run, run_call

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.__version__ >= inductor.FIRST_UNTRIED_TORCH, reason="keeps the operator")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROPE, MROPE = Rope(32), Rope(32, axes=ropekit.axes.chunked([4, 6, 6]))


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    torch.compiler.reset()
    if DEVICE == "cpu":
        interpret_inductors_triton(monkeypatch)
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        ropekit.use_backend("triton"),
    ):
        yield


def interpret_inductors_triton(monkeypatch):
    importlib.import_module("torch._inductor.lowering")
    from ropekit.torch_ops import lowering as ours

    def load(_, name, source, device_str):
        source = re.sub(r"triton_helpers.set_driver_to_\w+\(\)", "from types import SimpleNamespace", source)
        source = source.replace(
            "@triton_heuristics.user_autotune", "@(lambda **k: lambda f: SimpleNamespace(f=f, **k))"
        )
        module = codecache.PyCodeCache.load(f"from types import SimpleNamespace\n{source}")
        module.SPEC, entry = getattr(module.SPEC, "value", module.SPEC), getattr(module, name)
        assert entry.triton_meta["enable_fp_fusion"] is False
        return SimpleNamespace(run=lambda *arguments: entry.f[arguments[-3:]](*arguments[:-3]))

    def write_call(wrapper, name, arguments, **options):
        if not name.startswith("ropekit"):
            return write_other_call(wrapper, name, arguments, **options)
        return wrapper.writeline(f"{name}.run({', '.join(wrapper.prepare_triton_kernel_call(arguments))})")

    write_other_call = PythonWrapperCodegen._generate_kernel_call_helper
    monkeypatch.setattr(inductor, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(ours, "target_of", lambda device: None)
    monkeypatch.setattr(values, "are_checked", lambda on_cpu: False)
    monkeypatch.setattr(graph, "should_assume_input_aligned", lambda x: x.storage_offset() == 0)
    monkeypatch.setattr(async_compile.AsyncCompile, "triton", load)
    monkeypatch.setattr(TritonKernel, "inductor_meta_common", classmethod(lambda _: {}))
    monkeypatch.setattr(PythonWrapperCodegen, "_generate_kernel_call_helper", write_call)
    monkeypatch.setattr(PythonWrapperCodegen, "write_triton_header_once", lambda _: None)


def randn(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def count(tokens):
    return torch.arange(tokens, device=DEVICE)


def serve(qkv, slots, layers):
    q, k, v = qkv.split([4, 2, 2], 1)
    store = Store(k_cache=layers[1, 0], v_cache=layers[1, 1], v=v, slots=slots, v_norm=VNorm(None))
    ROPE(q, k, slots, inplace=True, store=store)


def quantise(qkv, slots, caches, scale):
    (q, k, v), (k_cache, v_cache) = qkv.split([4, 2, 2], 1), caches.transpose(2, 3)
    store = Store(k_cache=k_cache, v_cache=v_cache, v=v, slots=slots, k_scale=scale, v_scale=scale, keep_k=False)
    return ROPE(q, k, slots, store=store)[:1]


def train(q, k, cos, sin, q_weight, k_weight):
    return rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, head_axis=1, norm=QKNorm(q_weight, k_weight))


def after_a_class_token(q, table):
    return rotate(q[:, 1:], None, *table[1:].unbind(-1), pairing="interleaved", rotary_dim=32)[:1]


def stepwise(q, cos, sin):
    return rotate(q, None, cos, sin, rounding="stepwise")[:1]


def shift(k_cache, delta, slots):
    MROPE.shift(k_cache, delta, slots=slots)


def after_one_matmul(qkv, cos, sin):
    cuts = tuple(projection.Cut(2, 32, first, stride) for first, stride in ((0, 64), (32, 64), (128, 32)))
    results = [qkv.new_empty(*qkv.shape[:-1], 2, 32) for _ in cuts]
    run(
        projection._after_matmul,
        (lambda *tensors: Call(Options(rotary_dim=32), *tensors), (), cuts),
        (qkv, results[2], *results[:2], cos, sin),
    )
    return results


def learning(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


CASES = {  # The arguments for so many tokens, and the tensors that the forward pass allocates.
    serve: (lambda n: (randn(n, 8, 32), count(n), randn(3, 2, n, 16, 2, 32)), 0),
    quantise: (
        lambda n: (randn(n, 8, 32), count(n), randn(2, 3, 2, n, 32).to(torch.float8_e4m3fn), count(2)[1:] / 3),
        1,
    ),
    train: (
        lambda n: (*learning(*randn(2, 3, n, 4, 32)), *randn(2, 1, n, 32), *learning(randn(32), randn(32))),
        2,
    ),
    after_a_class_token: (lambda n: (randn(3, n, 4, 32), torch.randn(n, 16, 2, device=DEVICE)), 1),
    stepwise: (lambda n: torch.randn(3, n, 2, 32, device=DEVICE).unbind(), 1),
    after_one_matmul: (lambda n: (randn(3, n, 192), randn(n, 16), randn(n, 16)), 3),
    shift: (lambda n: (randn(2 * n, 2, 32), count(3 * n).view(3, n), count(n)), 0),
}


def outcome(function, arguments):
    own = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
    results, leaves = function(*own) or (), [x for x in own if x.requires_grad]
    grads = torch.autograd.grad(results, leaves, [x.detach() for x in results]) if leaves else ()
    return [*results, *grads[:2], *[x.float() for x in own]], grads[2:]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_the_kernel_is_in_the_graph_and_gives_the_eager_bits(function, dynamic):
    (arguments_for, allocations), compiled = CASES[function], torch.compile(function, fullgraph=True, dynamic=dynamic)
    arguments = arguments_for(7)
    (exact, sums), codes = run_and_get_code(outcome, compiled, arguments)
    torch.testing.assert_close(exact, outcome(function, arguments)[0], rtol=0, atol=0)
    torch.testing.assert_close(sums, outcome(function, arguments)[1])
    bodies = [re.sub(r"#.*", "", code[code.index("def call(") :].split("\ndef ")[0]) for code in codes]
    assert [(body.count("ropekit_"), body.count("ops.ropekit")) for body in bodies] == [(1, 0)] * len(codes)
    assert bodies[0].count("empty_strided") == allocations and bodies[0].count(".run(") == 1, bodies[0]
    if dynamic:
        arguments = arguments_for(21)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(outcome(compiled, arguments), outcome(function, arguments))


@pytest.mark.parametrize("view", [lambda x: x[1], lambda x: x[1:].flatten(0, 1)], ids=["a layer", "a slice"])
def test_a_view_of_an_input_with_an_offset_is_written_where_it_lies(view):
    def function(k, slots, layers):
        ROPE(None, k, slots, store=Store(k_cache=view(layers), slots=slots))

    k, expected = randn(5, 1, 32), (buffer := randn(6, 12, 1, 32)).clone()
    try:
        torch.compile(function, fullgraph=True)(k, count(5), buffer[2:4])
    except RuntimeError as error:
        assert torch.__version__ < "2.13" and "would write to the wrong place" in str(error), error
    else:
        function(k, count(5), expected[2:4])
    torch.testing.assert_close(buffer, expected, rtol=0, atol=0)


def test_an_untried_torch_keeps_the_operator_and_says_so(monkeypatch):
    monkeypatch.setattr(inductor, "FIRST_UNTRIED_TORCH", "2.0")
    arguments = CASES[serve][0](7)
    with pytest.warns(ropekit.SlowPathWarning, match="from Python"):
        results, (code,) = run_and_get_code(outcome, torch.compile(serve, fullgraph=True), arguments)
    assert "ops.ropekit.rotate_into" in code
    torch.testing.assert_close(results, outcome(serve, arguments), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(16 if DEVICE == "cuda" else 3))
def test_random_calls(seed, monkeypatch):
    def compiled(call):
        tensors = call.tensors()
        function = torch.compile(lambda *own: run_call(from_names(call.options, tuple(tensors), *own)), fullgraph=True)
        return function(*tensors.values())

    monkeypatch.setattr(cases, "run_call", lambda call: (run_call if asked_for() == "torch" else compiled)(call))
    cases.check_call(cases.random_call(random.Random(seed), torch.device(DEVICE)))


@pytest.mark.gpu
def test_a_compiled_step_runs_no_python_of_ropekits():
    compiled, files = torch.compile(train, fullgraph=True), set()
    outcome(compiled, arguments := CASES[train][0](7))
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            outcome(compiled, arguments)
        finally:
            sys.setprofile(None)
    assert __file__ in files and not [name for name in files if name.startswith(ropekit.__path__[0])]
