"""No adapter's answer depends on earlier calls, or on the mode that those ran in. Absurd arguments fail at once."""

import contextlib
import functools
import inspect
import warnings
from unittest import mock

import eager
import pytest
import torch
from eager import assert_same
from test_compat import NAMES, calls, outcome
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ropekit
from ropekit.compat import ascend, flash_attn, vllm
from ropekit.compat.flash_attn import _frequencies, _growth
from ropekit.plans import cache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32 = torch.float32


@pytest.fixture(autouse=True)
def no_shared_layers(monkeypatch):
    monkeypatch.setattr(vllm._factory, "_built", {})
    torch.compiler.reset()


def flash_attn_layer(scale_base=None):
    layer = flash_attn.RotaryEmbedding(8, scale_base=scale_base)
    return lambda x: layer(x.unsqueeze(2).expand(-1, -1, 3, -1, -1) * 1)[:, :, 1]


def vllm_layer(get=None):
    get = get or functools.cache(lambda: vllm.RotaryEmbedding(8, 8, 9, 100, True, F32))
    return lambda x: get().forward_native(torch.arange(5, device=x.device), x[0])[0]


def built_vllm_layer():
    layer = vllm.RotaryEmbedding(8, 8, 9, 100, True, F32)
    return vllm_layer(lambda: layer)


LAYERS = {
    "flash-attn": flash_attn_layer,
    "xpos": lambda: flash_attn_layer(4),
    "vllm": built_vllm_layer,
    "vllm, built in the call": vllm_layer,
    "get_rope": lambda: vllm_layer(lambda: vllm.get_rope(8, 9)),
}


def within(context):
    def call(function, x):
        with context():
            return function(torch.ones(x.shape, device=x.device))

    return call


def compiled(function, x):
    return torch.compile(function, backend="aot_eager")(x)


def checkpointed(function, x):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
    )
    x = x.clone().requires_grad_()
    checkpoint(lambda x: function(x).square(), x, use_reentrant=False, context_fn=contexts).sum().backward()


MODES = {
    "inference": within(torch.inference_mode),
    "fake": within(FakeTensorMode),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "make_fx": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "meta": lambda function, x: function(x.to("meta")),
    "checkpointed": checkpointed,
    "compiled inference": lambda function, x: within(torch.inference_mode)(lambda x: compiled(function, x), x),
}
if not hasattr(torch.jit, "trace"):
    del MODES["jit.trace"]


def result_and_gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(result.square().sum(), x)


@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, mode) for name in LAYERS for mode in MODES if "compiled" not in mode or name in ("xpos", "vllm")],
)
def test_a_layer_first_called_in_another_mode(name, mode):
    x = torch.randn(1, 5, 2, 8, device=DEVICE)
    expected = result_and_gradient(LAYERS[name](), x)
    vllm._factory._built.clear()
    function = LAYERS[name]()
    MODES[mode](function, x)
    if "compiled" in mode:
        assert_close(result_and_gradient(lambda x: compiled(function, x), x), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(result_and_gradient(function, x), expected)
    MODES[mode](function, x)  # now with real tables
    assert_same(result_and_gradient(function, x), expected)


@pytest.mark.gpu
def test_tables_that_were_made_in_a_cuda_graph_serve_no_later_call():
    x, function = torch.randn(1, 5, 2, 8, device="cuda"), flash_attn_layer(4)
    expected = flash_attn_layer(4)(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(x)
    assert_same(function(x), expected)
    graph.replay()
    assert_same(result, expected)


def test_in_place_calls_train_with_tables_from_inference_mode():
    with torch.inference_mode():
        cos, sin = torch.randn(2, 5, 4)
    x = torch.randn(1, 5, 2, 8)
    assert_same(
        result_and_gradient(lambda x: flash_attn.apply_rotary_emb(x * 1, cos, sin, inplace=True), x),
        result_and_gradient(lambda x: eager.rotate(x, cos.clone(), sin.clone()), x),
    )


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(result)):
            raise TypeError(f"{function} needs float64")
        return result


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_runs_every_adapter_without_float64(name):
    results = []
    for mode in (contextlib.nullcontext(), WithoutFloat64()):
        function, *arguments = calls("cpu")[name]
        with (
            mode,
            mock.patch("ropekit.torch_ops.modes.can_have_plan", return_value=False),
            ropekit.use_backend("torch"),
        ):
            results.append(outcome(function(*arguments), arguments))
    assert_close(*results, atol=2**-6, rtol=2**-7)  # Angles without a table may round the other way.


@pytest.mark.parametrize("scale_base", [None, 64])
def test_flash_attns_layer_asks_no_float64_of_a_device_that_may_lack_it(monkeypatch, scale_base):
    class OnlyOnTheCpu(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not any(x.is_meta and x.dtype == torch.float64 for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    for module in (_frequencies, _growth):
        monkeypatch.setattr(module, "FLOAT64_DEVICES", ("cpu",))
    monkeypatch.setattr(_growth, "outside_modes", lambda make, device: make())
    layer = flash_attn.RotaryEmbedding(8, scale_base=scale_base)
    with OnlyOnTheCpu():
        layer(torch.ones(1, 5, 3, 2, 8, device="meta"))
        assert layer._cos_cached.is_meta and layer._compute_inv_freq("meta").dtype == F32


@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
def test_ascend_overwrites_on_a_device_without_a_kernel_or_float64():
    (q, k), (cos, sin) = torch.randn(2, 5, 3, 16).half(), torch.randn(2, 5, 4).half()
    expected = [eager.rotate_once(x, cos, sin) for x in (q, k)]
    with WithoutFloat64(), mock.patch("ropekit.torch_ops.modes.can_have_plan", return_value=False):
        ascend.rope_forward_triton(q, k, cos, sin, rope_dim=8)
    assert_same((q, k), expected)


def table_of(make):
    return functools.wraps(make, updated=())(lambda *arguments, **named: make(*arguments, **named).cos_sin_cache)


def more_calls():
    def from_block(rope_theta=100, factor=2, original_max_position_embeddings=8, rope_dim=8, rope_type="yarn"):
        return vllm.get_rope(16, 9, rope_parameters=locals()).cos_sin_cache

    def flash_attn_first_call(dim=8, base=100.0, scale_base=64):
        return flash_attn.RotaryEmbedding(dim, base, scale_base=scale_base)(torch.ones(1, 5, 3, 2, 8))

    return {
        "get_rope": (table_of(vllm.get_rope), 16, 9),
        "get_rope's block": (from_block,),
        "linear": (table_of(vllm.LinearScalingRotaryEmbedding), 16, 8, 9, 100, True, 2, F32),
        "mrope": (table_of(vllm.MRotaryEmbedding), 16, 8, 9, 100, True, F32, [2, 1, 1]),
        "flash-attn layer": (flash_attn_first_call,),
        "flash-attn forward": (flash_attn.RotaryEmbedding(8).forward, torch.ones(1, 5, 6, 8), None, 1, 8, 2),
    }


@pytest.mark.parametrize("name", [*[name for name in NAMES if name not in ("vllm layer", "vllm mrope")], *more_calls()])
def test_an_odd_option_gets_one_short_answer_whatever_ran_before(name):
    def bound():
        function, *arguments = (calls("cpu") if name in NAMES else more_calls())[name]
        given = inspect.signature(function).bind(*arguments)
        given.apply_defaults()
        return function, given

    def answer(parameter, value, warm):
        cache._plans.clear()
        vllm._factory._built.clear()
        function, given = bound()
        if warm:
            function(*bound()[1].args)
        given.arguments[parameter] = value
        try:
            function(*given.args, **given.kwargs)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            assert len(str(error)) < 500, parameter
            return str(error)

    usual = {key: value for key, value in bound()[1].arguments.items() if not isinstance(value, torch.Tensor)}
    with ropekit.use_backend("torch"), mock.patch.dict(cache._plans):
        for parameter, value in usual.items():
            for absurd in (10**12, "x" * 10**5, range(10**9)):
                answer(parameter, absurd, False)
            for odd in (float(value), -1, 1) if type(value) is int else ():
                assert answer(parameter, odd, False) == answer(parameter, odd, True), (parameter, odd)


@pytest.mark.parametrize(
    "call",
    [
        lambda: vllm.RotaryEmbedding(8, 8, 10**9, 100, True, F32),
        lambda: vllm.RotaryEmbedding(4096, 4096, 10**7, 100, True, F32),
        lambda: vllm.get_rope(128, 4096, rope_parameters={"rope_type": "linear", "factor": 1e6}),
        lambda: flash_attn.RotaryEmbedding(8)(torch.ones(1, 1, 3, 1, 8), max_seqlen=10**9),
        lambda: flash_attn.RotaryEmbedding(8)(torch.ones(1, 1, 3, 1, 8), seqlen_offset=10**9),
    ],
)
def test_a_table_past_the_limits_is_refused(call):
    with pytest.raises(ValueError, match="above the limits"):
        call()
