"""Every way out of the fast launch: compilers, tracers, transforms and tensors that are not plain memory."""

import io
import random
import re
import subprocess
import sys
from functools import partial

import cases
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import ropekit
from ropekit import QKNorm, Rope, Store, VNorm, rotate
from ropekit.call.constants import pack_frequencies
from ropekit.call.description import Call, Options, from_names
from ropekit.plans.choice import asked_for
from ropekit.torch_ops import operators
from ropekit.torch_ops.router import run_call

pytestmark = pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROPE, SLOTS = Rope(8), 12
# Some routes take the reference, whose cos and sin may be 2e-6 from a kernel's.
assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=5e-5)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # PyTorch's caches cannot tell when an operator's backward or fake implementation has changed.
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield


def randn(*shape, grad=False):
    return torch.randn(shape, device=DEVICE, requires_grad=grad)


def inputs(tokens=5, grad=False):
    return randn(tokens, 2, 8, grad=grad), randn(tokens, 1, 8, grad=grad), torch.randint(99, (tokens,), device=DEVICE)


class Normed(torch.nn.Module):
    def __init__(self, rope=ROPE):
        super().__init__()
        self.rope = rope
        self.q_weight, self.k_weight = torch.nn.Parameter(randn(8)), torch.nn.Parameter(randn(8))

    def forward(self, q, k, positions):
        return self.rope(q, k, positions, norm=QKNorm(self.q_weight, self.k_weight, eps=1e-5))


def assert_trains_alike(function, expected, arguments, parameters=()):
    learning = [x for x in (*arguments, *parameters) if x.requires_grad]
    wanted = expected(*arguments)
    grads = [torch.randn_like(out) for out in wanted]
    outputs = function(*arguments)
    assert_close(outputs, wanted)
    assert_close(torch.autograd.grad(outputs, learning, grads), torch.autograd.grad(wanted, learning, grads))


def warmed(function, *arguments):
    """The plain result. Computing it leaves a plan for these shapes, which the next call must not take."""
    function(*arguments)
    return function(*arguments)


def compiling_only(may_compile):
    return torch.compiler.set_stance("default" if may_compile else "fail_on_recompile")


@pytest.mark.parametrize("case", ["rope", "tables", "norm", "inplace", "store", "norm_backward"])
def test_opcheck(case):
    q, k, positions = inputs(grad=case in ("rope", "tables", "norm"))
    call = Call(Options(frequencies=pack_frequencies([1, 0.1, 0.01, 0.001], 1)), q, k, positions=positions)
    normed = call._replace(options=call.options._replace(eps=1e-6), q_weight=randn(8, grad=q.requires_grad))
    in_place = call._replace(options=call.options._replace(inplace=True), q=None, k=None, q_out=q, k_out=k)
    stored = call._replace(q_out=randn(5, 2, 8), k_out=randn(5, 1, 8), k_cache=randn(99, 1, 8))
    name, call = {
        "rope": ("rotate", call),
        "tables": ("rotate", Call(Options(), q, None, randn(5, 8, grad=True), randn(5, 8))),
        "norm": ("rotate", normed),
        "inplace": ("rotate_into", in_place),
        "store": ("rotate_into", stored._replace(slots=torch.arange(5, device=DEVICE))),
        "norm_backward": ("norm_backward", normed._replace(q_grad=q + 1, k_grad=k + 1)),
    }[case]
    arguments = getattr(operators, name.upper()).arguments_of(call)
    results = torch.library.opcheck(getattr(torch.ops.ropekit, name).default, tuple(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_the_operators_keep_the_arguments_that_exported_programs_name():
    tensors = "q k cos sin positions offsets inv_freq q_weight k_weight"
    written = "q_out k_out v v_out k_cache v_cache slots k_scale v_scale"
    options = "head_axis rotary_dim q_start k_start pairing out_pairing axes frequencies position_divisor inverse"
    options += " transpose stepwise eps weight_offset inplace keep_k out_dtype"
    for name, own in (("rotate", ""), ("rotate_into", written), ("norm_backward", "q_grad k_grad")):
        arguments = getattr(torch.ops.ropekit, name).default._schema.arguments
        assert [each.name for each in arguments if not each.has_default_value()] == f"{tensors} {own} {options}".split()


def test_fullgraph_gives_the_known_result():
    x, position = torch.tensor([[[1.0, 2, 3, 4]]], device=DEVICE), torch.tensor([1], device=DEVICE)
    out, k = torch.compile(Rope(4), fullgraph=True)(x, None, position)
    assert out.flatten().tolist() == pytest.approx([-1.984111, 1.959901, 2.462378, 4.019800], abs=1e-5)
    assert k is None


def test_inductor_trains_every_length_and_every_equal_rope_with_one_graph():
    compiled = torch.compile(lambda layer, *arguments: layer(*arguments), fullgraph=True, dynamic=True)
    for tokens in (5, 6, 33):
        layer = Normed(Rope(8))
        with compiling_only(tokens == 5):
            assert_trains_alike(partial(compiled, layer), layer, inputs(tokens, grad=True), layer.parameters())


def test_a_different_rope_is_not_served_by_the_same_graph():
    compiled = torch.compile(lambda rope, *arguments: rope(*arguments), fullgraph=True, backend="aot_eager")
    arguments = inputs()
    for rope in (ROPE, Rope(8, 500.0), Rope(8, rotary_dim=4), Rope(8, rotary_dim=6), Rope(8, pairing="interleaved")):
        assert_close(compiled(rope, *arguments), rope(*arguments))


def test_learned_tables_axes_and_transposed_heads_compile_with_dynamic_shapes():
    def function(q, k, cos, sin, positions):
        return rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, positions, axes=[0, 1, 2, 1], head_axis=1)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        learning = [randn(*shape, grad=True) for shape in ((4, tokens, 2, 8), (4, tokens, 1, 8), (9, 8), (9, 8))]
        with compiling_only(tokens == 5):
            assert_trains_alike(compiled, function, (*learning, torch.randint(9, (3, 4, tokens), device=DEVICE)))


def serve(qkv, positions, caches, slots, keep_k):
    q, k, v = qkv.view(len(qkv), 4, 8).split([2, 1, 1], 1)
    store = caches and Store(k_cache=caches[0], v=v, v_cache=caches[1], slots=slots, keep_k=keep_k, v_norm=VNorm(None))
    ROPE(q, k, positions, inplace=True, store=store)


@pytest.mark.parametrize(("store", "dynamic"), [("two caches", True), ("one cache, no k", False)])
def test_writes_compile_without_a_copy(store, dynamic):
    def function(qkv, positions, slots, *caches):
        serve(qkv, positions, caches[0].unbind() if len(caches) == 1 else caches, slots, len(caches) != 1)

    caches = [randn(3, 4, 1, 8), randn(3, 4, 1, 8)] if store == "two caches" else [randn(2, SLOTS, 1, 8)]
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for tokens in (5, 7) if dynamic else (5,):
        arguments = [randn(tokens, 32), inputs(tokens)[2], torch.randperm(12, device=DEVICE)[:tokens], *caches]
        expected = [x.clone() for x in arguments]
        function(*expected)
        if tokens == 5:
            _, (code,) = run_and_get_code(compiled, *arguments)
            assert_only_calls_ropekit(code, allocations=0)
        else:
            with compiling_only(False):
                compiled(*arguments)
        assert_close(arguments, expected)


@pytest.mark.gpu
def test_a_projection_is_rotated_where_it_lies():
    def function(x, weight, positions, slots, *caches):
        qkv = x @ weight
        serve(qkv, positions, caches, slots, True)
        return qkv

    arguments = [randn(5, 6), randn(6, 32), inputs()[2], torch.arange(5, device=DEVICE), randn(9, 1, 8), randn(9, 1, 8)]
    expected = [x.clone() for x in arguments]
    qkv, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
    assert_only_calls_ropekit(code, allocations=1)
    assert_close([qkv, *arguments], [function(*expected), *expected])


@pytest.mark.parametrize("case", ["dynamic offset", "offset input"])
def test_a_compiled_store_writes_the_layer_that_was_asked_for(case):
    def function(q, k, positions, layers):
        ROPE(q, k, positions, store=Store(k_cache=layers[1], slots=positions))

    arguments = *inputs()[:2], torch.arange(5, device=DEVICE)
    buffer, first = randn(6, 12, 1, 8), 2 if case == "offset input" else 0
    expected = buffer.clone()
    try:
        torch.compile(function, fullgraph=True, dynamic=case == "dynamic offset")(*arguments, buffer[first:])
    except RuntimeError as error:
        assert first and torch.__version__ < "2.13" and "would write to the wrong place" in str(error), error
    else:
        function(*arguments, expected[first:])
    assert_close(buffer, expected, rtol=0, atol=0)


def assert_only_calls_ropekit(code, allocations):
    """On a CPU, plain operators take the kernel's place, and need room for the tokens, but never for a cache."""
    body = re.sub(r"#.*", "", code[code.index("def call(") :].split("\ndef ")[0])
    assert "ops.ropekit" not in body and not re.search(rf"empty_strided\w*\(\([^)]*\b({SLOTS}|s\d+, s\d+)\b", body), (
        body
    )
    if DEVICE == "cuda":
        assert body.count(".run(") == body.count("ropekit_rotate_kernel") == 1, body
        assert not re.search(r"\.copy_\(|clone", body) and body.count("empty_strided") == allocations, body


def test_out_compiles():
    q, k, positions = inputs()
    out = torch.empty_like(q), torch.empty_like(k)
    torch.compile(ROPE, fullgraph=True, backend="aot_eager")(q, k, positions, out=out)
    assert_close(out, ROPE(q, k, positions), rtol=0, atol=0)


def test_compiled_calls_name_bad_input():
    q, k, positions = inputs()
    with pytest.raises((ValueError, RuntimeError), match="positions has token axes"):
        torch.compile(ROPE, backend="aot_eager")(q, k, positions[:3])
    with pytest.raises(RuntimeError, match="q requires grad"):
        torch.compile(ROPE, backend="aot_eager")(q.requires_grad_(), k, positions, inplace=True)


def test_autocast_and_checkpointing_compile():
    layer = Normed()

    def function(*arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(layer, *arguments, use_reentrant=False)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_trains_alike(compiled, layer, inputs(grad=True), layer.parameters())


@pytest.mark.gpu
def test_inductor_trains_a_projection_under_autocast():
    rope, weights = Rope(128), [randn(128, grad=True) for _ in range(2)]

    def function(x, projection):
        with torch.autocast(DEVICE, torch.bfloat16):
            q, k, _ = (x @ projection).unflatten(-1, (8, 128)).split([4, 2, 2], 2)
            return rope(q, k, torch.arange(x.shape[1], device=DEVICE), norm=QKNorm(*weights))

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for tokens in (65, 131):
        arguments = randn(3, tokens, 32, grad=True), randn(32, 8 * 128, grad=True)
        with compiling_only(tokens == 65):
            ours, theirs = compiled(*arguments), function(*arguments)
        grads = [torch.randn_like(out) for out in theirs]
        ours, theirs = ([*outs, *torch.autograd.grad(outs, (*arguments, *weights), grads)] for outs in (ours, theirs))
        for result, expected in zip(ours, theirs, strict=True):
            assert result.dtype == expected.dtype and (result - expected).norm() < 0.01 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_decode_step_copies_neither_qkv_nor_the_cache(mode):
    rope, norm = Rope(128), QKNorm(randn(128), randn(128))

    def step(x, projection, positions, slots, k_cache, v_cache):
        q, k, v = (x @ projection).view(len(x), 8, 128).split([4, 2, 2], 1)
        store = Store(k_cache=k_cache, v=v, v_cache=v_cache, slots=slots, keep_k=False)
        return rope(q, k, positions, norm=norm, store=store, inplace=True)[0]

    caches, expected = ([torch.zeros(4, 16, 2, 128, dtype=torch.bfloat16, device=DEVICE) for _ in "kv"] for _ in "ab")
    for cache in caches:
        torch._dynamo.mark_static_address(cache)  # A CUDA graph may only write to inputs that never move.
    compiled = torch.compile(step, fullgraph=True, mode=mode)
    torch._dynamo.utils.counters.clear()
    for index in range(4):
        arguments = (
            randn(8, 32).bfloat16(),  # Inductor may pad a matmul with fewer rows.
            randn(32, 8 * 128).bfloat16(),
            inputs(8)[2],
            torch.randperm(64)[:8].to(DEVICE),
        )
        if index == 0 and mode == "default":  # CUDA graphs split the code into several functions.
            q, (code,) = run_and_get_code(compiled, *arguments, *caches)
            assert_only_calls_ropekit(code, allocations=1)
        else:
            q = compiled(*arguments, *caches)
        assert_close([q, *caches], [step(*arguments, *expected), *expected], rtol=2**-7, atol=0.02)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_values():
    layer = Normed(Rope(8, base=12_345.0))  # New frequencies, so their upload falls inside the graph's warm-up.
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        q, k, positions = inputs(grad=True)
        grads, results = (torch.randn_like(q), torch.randn_like(k)), []
        for function in (compiled, layer):
            outputs = function(q, k, positions)
            values = [out.clone() for out in outputs]
            results.append([*values, *torch.autograd.grad(outputs, (q, k, *layer.parameters()), grads)])
        assert_close(*results)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained_at_a_new_length(strict):
    layer, file, tokens = Normed(), io.BytesIO(), {0: torch.export.Dim("tokens")}
    warmed(layer, *inputs())
    torch.export.save(torch.export.export(layer, inputs(), dynamic_shapes=[tokens] * 3, strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert "ropekit.rotate" in str(program.graph)
    assert_trains_alike(program.module(), layer, inputs(11, grad=True))


def test_an_exported_program_writes():
    class Serve(torch.nn.Module):
        def forward(self, qkv, positions, k_cache, v_cache, slots):
            serve(qkv, positions, (k_cache, v_cache), slots, True)
            return qkv + 0

    arguments = randn(5, 32), inputs()[2], randn(9, 1, 8), randn(9, 1, 8), torch.arange(5, device=DEVICE)
    program, file = torch.export.export(Serve(), tuple(x.clone() for x in arguments)), io.BytesIO()
    torch.export.save(program, file)
    for exported in (torch.export.load(io.BytesIO(file.getvalue())), program.run_decompositions()):
        expected = [x.clone() for x in arguments]
        assert_close([exported.module()(*arguments), *arguments], [Serve()(*expected), *expected])
    assert "ops.ropekit" not in str(exported.graph)


LOAD_PACKAGE = """
import sys, torch, torch._inductor.codecache  # torch 2.10 forgets to import it
sys.modules["ropekit"] = None
package, (arguments, expected) = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
torch.testing.assert_close([*package(*arguments), *arguments], expected, rtol=1e-4, atol=1e-4)
"""


def test_an_aotinductor_package_runs_without_ropekit(tmp_path):
    from tiny_models import tiny_model

    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model("qwen3", num_hidden_layers=1).to(DEVICE).eval()
            self.model.set_attn_implementation("eager")  # On a GPU, the other depends on the length's alignment.
            assert ropekit.patch(self.model).patched

        def forward(self, ids, q, k, positions, k_cache):
            rotated = ROPE(q, k, positions, store=Store(k_cache=k_cache, slots=positions))
            return self.model(ids, use_cache=False)[0], *rotated, *ROPE.cos_sin(positions)

    def given(tokens):
        positions = torch.randperm(SLOTS, device=DEVICE)[:tokens]
        return positions[None].clone(), *inputs(tokens)[:2], positions, randn(SLOTS, 1, 8)

    module, tokens, paths = Both(), torch.export.Dim.DYNAMIC, [f"{tmp_path}/a.pt2", f"{tmp_path}/a.pt"]
    with torch.no_grad():
        program = torch.export.export(module, given(5), dynamic_shapes=[{1: tokens}, *[{0: tokens}] * 3, None])
        assert str(program.graph).count("ops.ropekit.rotate") > 1
        torch._inductor.aoti_compile_and_package(program, package_path=paths[0])
        arguments = given(9)
        written = [x.clone() for x in arguments]
        torch.save((arguments, [*module(*written), *written]), paths[1])
    subprocess.run([sys.executable, "-c", LOAD_PACKAGE, *paths], check=True)


@pytest.mark.parametrize("dynamic", [False, None, True])
@pytest.mark.parametrize("written", ["caches", "q alone"])
def test_writes_to_interleaved_views_land_in_those_views(written, dynamic):
    def function(k, first, second, slots):
        if written == "caches":
            return ROPE(None, k, slots, store=Store(k_cache=first, v=k, v_cache=second, slots=slots))[1]
        ROPE(first[:3], None, slots, inplace=True)
        return second + 1

    expected = (buffer := randn(6, 3, 2, 2, 8)).clone()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for layer in (0, 2, 1, 2):
        k, slots = randn(3, 2, 8), torch.randperm(6, device=DEVICE)[:3]
        assert_close(compiled(k, *buffer[:, layer].unbind(1), slots), function(k, *expected[:, layer].unbind(1), slots))
        assert_close(buffer, expected)


def test_a_graph_from_disk_is_not_taken_for_views_at_other_offsets():
    def function(q, k, positions):
        ROPE(q, k, positions, inplace=True)

    expected, positions = (buffer := randn(5, 6, 8)).clone(), inputs()[2]
    with torch._functorch.config.patch(enable_autograd_cache=True), torch._inductor.config.patch(fx_graph_cache=True):
        for first in (0, 4):
            torch.compiler.reset()
            torch.compile(function, fullgraph=True)(*buffer[:, first : first + 2].chunk(2, 1), positions)
            function(*expected[:, first : first + 2].chunk(2, 1), positions)
    assert_close(buffer, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_code_rounds_as_an_eager_call_does(dtype):
    def function(q, cos, sin, out, scale):
        rotate(q, None, cos, sin, out=(out, None), out_scale=(scale, None))
        return rotate(q, None, cos, sin, rounding="stepwise")[0], out.float()

    arguments = *randn(3, 99, 4, 64).to(dtype), randn(99, 4, 64).to(torch.float8_e4m3fn), randn(4).abs()
    assert_close(torch.compile(function, fullgraph=True)(*arguments), function(*arguments), rtol=0, atol=0)


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion would end the process's use of the GPU")
def test_compiled_code_on_a_cpu_checks_values():
    def function(k, cos, sin, positions, k_cache, slots):
        return rotate(None, k, cos, sin, positions, store=Store(k_cache=k_cache, slots=slots))[1]

    compiled, (cos, sin), k_cache = torch.compile(function, fullgraph=True), randn(2, 9, 4), torch.zeros(4, 1, 8)
    good = dict(k=randn(3, 1, 8), cos=cos, sin=sin, positions=torch.arange(3), k_cache=k_cache, slots=torch.arange(3))
    for slots in ([0, 1, 4], [2, 1, 2]):
        with pytest.raises(RuntimeError, match="slots holds"):
            compiled(**good | {"slots": torch.tensor(slots)})
    with pytest.raises(RuntimeError, match="pass rotary_dim"):
        compiled(**good | {"cos": cos[:, :2].repeat(1, 2), "sin": sin[:, :2].repeat(1, 2)})
    assert not k_cache.any()
    assert compiled(**good | {"positions": torch.tensor([-1, 8, 9])}).isnan().all(-1).flatten().tolist() == [1, 0, 1]
    with pytest.raises(RuntimeError, match="k and k_cache overlap"):
        torch.compile(function, backend="aot_eager")(**good | {"k": k_cache[1:]})


@pytest.mark.parametrize("seed", range(12))
def test_random_calls_decompose(seed, monkeypatch):
    def decomposed(call):
        tensors = call.tensors()
        function = lambda *own: run_call(from_names(call.options, tuple(tensors), *own))  # noqa: E731
        return torch.compile(function, fullgraph=True, backend="aot_eager")(*tensors.values())

    monkeypatch.setattr(cases, "run_call", lambda call: (run_call if asked_for() else decomposed)(call))
    cases.check_call(cases.random_call(random.Random(seed), torch.device(DEVICE)))


@pytest.mark.parametrize("layer", [lambda: ROPE, Normed], ids=["plain", "norm"])
class TestAfterAPlainCall:
    def test_vmap(self, layer):
        layer, rows = layer(), [inputs() for _ in range(3)]
        expected = [torch.stack(parts) for parts in zip(*[warmed(layer, *row) for row in rows], strict=True)]
        stacked = [torch.stack(parts) for parts in zip(*rows, strict=True)]
        assert_close(torch.vmap(layer)(*stacked), expected)
        assert_close(torch.compile(torch.vmap(layer), fullgraph=True, backend="aot_eager")(*stacked), expected)

    def test_func_grad(self, layer):
        layer, (q, k, positions) = layer(), inputs(grad=True)
        (expected,) = torch.autograd.grad(warmed(layer, q, k, positions)[0].sum(), q)
        assert_close(torch.func.grad(lambda q: layer(q, k, positions)[0].sum())(q), expected)

    def test_forward_ad(self, layer):
        layer, (q, k, positions), tangent = layer(), inputs(), randn(5, 2, 8)
        warmed(layer, q, k, positions)
        _, expected = torch.autograd.functional.jvp(lambda q: layer(q, k, positions)[0], q, tangent)
        with forward_ad.dual_level():
            out, _ = layer(forward_ad.make_dual(q, tangent), k, positions)
            assert_close(forward_ad.unpack_dual(out).tangent, expected)
        assert_close(torch.func.jvp(lambda q: layer(q, k, positions)[0], (q,), (tangent,))[1], expected)

    @pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
    def test_jit_trace(self, layer):
        layer, new = layer(), inputs(7)
        warmed(layer, *inputs())
        assert_close(torch.jit.trace(layer, inputs(), check_trace=False)(*new), layer(*new))

    @pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
    def test_make_fx(self, layer, options):
        layer, new = layer(), inputs()
        warmed(layer, *inputs())
        graph = make_fx(layer, _allow_non_fake_inputs=True, **options)(*inputs())
        assert_close(graph(*new), layer(*new))

    def test_functionalize(self, layer):
        layer, arguments = layer(), inputs()
        expected = warmed(layer, *arguments)
        with torch.no_grad():
            torch.func.functionalize(lambda *given: layer(*given) and ROPE(*given, inplace=True))(*inputs())
            assert_close(torch.func.functionalize(layer)(*arguments), expected)

    @pytest.mark.parametrize("hidden_from_guards", [False, True])
    def test_dispatch_modes_see_operators_in_both_passes(self, layer, hidden_from_guards):
        class Recorder(TorchDispatchMode):
            @classmethod
            def ignore_compile_internals(cls):
                return hidden_from_guards

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(function.name())
                return function(*args, **kwargs or {})

        layer, arguments, seen = layer(), inputs(grad=True), []
        assert_trains_alike(layer, layer, arguments)
        with Recorder():
            assert_trains_alike(layer, layer, arguments)
        assert seen.count("ropekit::rotate") + seen.count("ropekit::norm_backward") == 4

    def test_tensor_subclasses(self, layer):
        layer, (q, k, positions), (q2, k2, _) = layer(), inputs(), inputs()
        expected = warmed(layer, q, k, positions), layer(q2, k2, positions)
        outputs = layer(TwoTensor(q, q2), TwoTensor(k, k2), positions)
        assert_close(([out.a for out in outputs], [out.b for out in outputs]), expected)

    def test_fake_and_meta_tensors_get_the_real_strides(self, layer):
        layer, (_, k, positions) = layer(), inputs()
        arguments = randn(2, 5, 16).transpose(0, 1)[..., :8].requires_grad_(), k, positions

        def strides(layer, q, *others):
            outputs = layer(q, *others)
            return [(x.shape, x.stride()) for x in (*outputs, *torch.autograd.grad(outputs[0].sum(), q))]

        expected = warmed(strides, layer, *arguments)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            assert strides(layer, *map(mode.from_tensor, arguments)) == expected
        assert strides(layer.to("meta"), *[x.to("meta") for x in arguments]) == expected

    def test_negative_bit_views(self, layer):
        layer, (q, k, positions), grad = layer(), inputs(grad=True), randn(5, 2, 8)
        out, _ = warmed(layer, q, k, positions)
        assert_close(layer(torch._neg_view(-q), k, positions)[0], out)
        plain, negated = (torch.autograd.grad(out, q, g, retain_graph=True) for g in (grad, torch._neg_view(-grad)))
        assert_close(negated, plain)


def test_a_fake_mode_writes_nothing_to_real_tensors():
    arguments = inputs()
    warmed(lambda: ROPE(*arguments, inplace=True))
    before = [x.clone() for x in arguments]
    with FakeTensorMode(allow_non_fake_inputs=True):
        ROPE(*arguments, inplace=True)
    assert_close(arguments, before, rtol=0, atol=0)


def test_in_place_under_vmap_and_on_negative_bit_views():
    q, k, positions = inputs()
    expected = ROPE(q, k, positions)
    warmed(lambda: ROPE(*inputs(), inplace=True))
    batched, negated = (q[None].clone(), k[None].clone()), (torch._neg_view(-q), torch._neg_view(-k))
    torch.vmap(lambda q, k: ROPE(q, k, positions, inplace=True))(*batched)
    ROPE(*negated, positions, inplace=True)
    assert_close([x[0] for x in batched], expected)
    assert_close([x.resolve_neg() for x in negated], expected)


def test_transforms_say_that_they_are_slower():
    ropekit.backends.warn_slow.cache_clear()
    with pytest.warns(ropekit.SlowPathWarning, match="vmap"):
        torch.vmap(ROPE)(*[x[None] for x in inputs()])
