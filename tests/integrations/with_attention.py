"""The plugin on single attention modules, against vLLM's own forward. test_vllm.py runs these tests."""

import contextlib
import copy
import importlib.util
import os
import resource
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import vllm
from engines import ARGUMENTS, SIZES, counted, plugin_log
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import BaseTorchDispatchMode
from transformers import Qwen3Config
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import ropekit
from ropekit.integrations.vllm import engine, private

HIDDEN, HEADS, KV_HEADS, HEAD, TOKENS = 64, 4, 2, 32, 5
PLUGIN = "ropekit.integrations.vllm"  # Most of it can be imported only after vLLM's layers.
SLOTS = torch.tensor([17, 3, -1, 40, 41])
PLAIN = {"rope_type": "default", "rope_theta": 100.0}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from cpu_worker import Worker

    folder = tmp_path_factory.mktemp("model")
    Qwen3Config(**SIZES, architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
    compilation = {"custom_ops": ["none"]}
    arguments = vllm.EngineArgs(str(folder), enforce_eager=True, compilation_config=compilation, **ARGUMENTS)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        Worker(config, 0, 0, f"file://{folder}/ranks").init_device()
        yield config
    cleanup_dist_env_and_memory()


@pytest.fixture
def build(config, monkeypatch):
    """Makes one of vLLM's attention modules, perhaps with another forward."""
    from vllm.model_executor.models.qwen3 import Qwen3Attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))

    monkeypatch.setattr(f"{PLUGIN}.forward._warned", set())

    def make(forward=None, dtype=torch.float32, cache="auto", rope=PLAIN, **options):
        config.compilation_config.static_forward_context.clear()
        cache_config = copy.copy(config.cache_config)
        cache_config.cache_dtype = cache
        cls = type("Changed", (Qwen3Attention,), {"forward": forward}) if forward else Qwen3Attention
        with set_default_torch_dtype(dtype):
            module = cls(HIDDEN, HEADS, KV_HEADS, rope, 64, HEAD, cache_config=cache_config, prefix="it", **options)
        for parameter in module.parameters():
            parameter.data.normal_(*((1, 0.3) if parameter.dim() == 1 else (0, 0.2)))
        return module.eval()

    return make


def fuse(config, module, projects=True):
    """The plugin's log."""
    worker = types.SimpleNamespace(vllm_config=config, device=torch.device("cpu"), get_model=lambda: module)
    with plugin_log() as log:
        engine.load_and_fuse(projects, worker, lambda: None)
    return log


@torch.inference_mode()
def step(config, module, positions=None, slots=SLOTS, pages=3, tokens=TOKENS, **arguments):
    """The q that attention gets, the cache that it finds, and the module's result."""
    layer, seen, generator = module.attn, [], torch.Generator().manual_seed(0)
    is_fp8 = layer.kv_cache_dtype == "fp8"
    layer.kv_cache = torch.zeros(pages, 16, KV_HEADS, 2 * HEAD, dtype=torch.uint8 if is_fp8 else layer.dtype)
    layer.kv_cache = layer.kv_cache.transpose(1, 2)

    def attend(layer, q, k, v, cache, metadata, output, **_):
        seen.extend([q.clone(), cache.view(torch.float8_e4m3fn).clone() if is_fp8 else cache.clone()])
        output.copy_(torch.arange(output.numel()).view_as(output) % 7)

    layer.impl.forward = attend
    hidden = torch.randn(tokens, HIDDEN, generator=generator).to(layer.dtype)
    positions = torch.arange(tokens) * 9 if positions is None else positions
    with set_forward_context(None, config, slot_mapping={} if slots is None else {layer.layer_name: slots}):
        result = module(positions, hidden, **arguments)
    return *seen, result


def assert_fuses(config, module, tolerance=1e-5, **inputs):
    theirs = step(config, module, **inputs)
    log = fuse(config, module)
    assert log[0].startswith("ropekit fused 1 of 1"), log
    with warnings.catch_warnings(), counted() as counts:
        warnings.simplefilter("error", ropekit.SlowPathWarning)
        ours = step(config, module, **inputs)
    assert counts == {"ropekit": 1}
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert_close([x.float() for x in ours], [x.float() for x in theirs], atol=tolerance, rtol=tolerance)


def changed(before=None, after=None, result=None, on_k=None, on_v=None):
    """Qwen3's forward, with a step added to q before or after the rotation, to k or v, or to attention's result."""

    def forward(self, positions, hidden_states, factor=None):
        q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
        q = before(self, q, positions) if before else q
        q, k = [norm(x.unflatten(-1, (-1, HEAD))).flatten(1) for norm, x in ((self.q_norm, q), (self.k_norm, k))]
        q, k = self.rotary_emb(positions, q, k)
        q = after(self, q, positions) if after else q
        k, v = on_k(self, k) if on_k else k, on_v(self, v) if on_v else v
        attended = self.attn(q if factor is None else q * factor, k, v)
        return self.o_proj(result(self, attended, q) if result else attended)[0]

    return forward


@pytest.mark.parametrize(
    "rope",
    [
        PLAIN | {"partial_rotary_factor": 0.5},
        PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        PLAIN | {"mrope_section": [6, 5, 5]},
        PLAIN | {"mrope_section": [8, 4, 4], "mrope_interleaved": True},
    ],
    ids=["partial", "yarn", "mrope", "interleaved mrope"],
)
def test_each_kind_of_rotation(config, build, rope):
    assert_fuses(config, build(rope=rope))
    if "mrope_section" in rope:
        module = build(rope=rope)
        assert_fuses(config, module, positions=torch.randint(64, (3, TOKENS + 1))[:, :TOKENS])
        assert all("positions" in each.settings.names for each in module.ropekit_fusion.variants)


def test_norms_are_told_apart_by_use_and_not_by_name(config, build):
    def forward(self, positions, hidden_states):
        q, k, v = self.qkv_proj(hidden_states)[0].view(len(positions), -1, HEAD).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(self.k_norm(q), self.q_norm(k), v))[0]

    assert_fuses(config, build(forward))


@pytest.mark.parametrize("slots", [SLOTS[:3], None], ids=["padded tokens", "no slots"])
def test_tokens_without_a_slot_are_not_stored(config, build, slots):
    assert_fuses(config, build(), slots=slots)


def test_a_server_may_be_allowed_more_positions_than_its_table_has(config, build, monkeypatch):
    monkeypatch.setattr(config.model_config, "max_model_len", 10**6)  # as with VLLM_ALLOW_LONG_MAX_MODEL_LEN
    assert_fuses(config, build())


def test_a_run_without_a_cache_gives_attentions_result(config, build):
    module = build()
    theirs = step(config, module, slots=None, pages=0)
    fuse(config, module)
    assert torch.equal(step(config, module, slots=None, pages=0)[-1], theirs[-1])


@pytest.mark.parametrize("scales", [[0.02], [0.02, 0.3]], ids=["one scale", "one for each head"])
def test_fp8_q_and_caches_take_the_layers_scales(config, build, scales):
    module = build(cache="fp8")
    layer, scale = module.attn, torch.tensor(scales)
    fuse(config, module)
    layer._q_scale, layer._k_scale, layer._v_scale = scale, 2 * scale, 3 * scale  # as reloading the weights does
    q, cache, _ = step(config, module)

    plain = build()
    plain.load_state_dict(dict(module.named_parameters()), strict=False)
    exact_q, exact_cache, _ = step(config, plain)
    by_head = scale.expand(KV_HEADS)
    cache_scale = by_head[:, None, None] * torch.tensor([2, 3]).repeat_interleave(HEAD)
    assert q.dtype == torch.float8_e4m3fn
    assert_close(q.float() * by_head.repeat_interleave(2)[:, None], exact_q, rtol=2**-4, atol=1e-3)
    assert_close(cache.float() * cache_scale, exact_cache, rtol=2**-4, atol=1e-3)


def shaped_like_the_projection(self, positions, hidden_states):
    q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
    zeros = torch.zeros_like(q)
    q, k = self.rotary_emb(positions, q, k)
    return self.o_proj(self.attn(q, k, v) + zeros)[0]


@pytest.mark.parametrize(("forward", "projects"), [(None, True), (None, False), (shaped_like_the_projection, True)])
def test_the_launch_takes_in_a_plain_projection(config, build, monkeypatch, forward, projects):
    module, matmuls, linear = build(forward, dtype=torch.float16, qkv_bias=True), [], F.linear
    theirs = step(config, module)
    with ropekit.use_backend("triton"):
        assert f", {int(projects)} of them with" in fuse(config, module, projects)[0]
        monkeypatch.setattr(F, "linear", lambda x, w, b: (matmuls.append(len(w)), linear(x, w, b))[1])
        assert_close(step(config, module), theirs, atol=0.01, rtol=0.01)
    assert matmuls == [256, HIDDEN][projects:]


def scaled_mm(out, a, b, scale_a, scale_b, bias):
    """What CUTLASS computes: each scale covers an equal part of its matrix."""

    def values(x, scale):
        scale = torch.atleast_2d(scale)
        return x.float() * scale.repeat_interleave(len(x) // len(scale), 0).repeat_interleave(
            x.shape[1] // scale.shape[1], 1
        )

    scale_b = scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b
    out.copy_(values(a, scale_a) @ values(b, scale_b) + (0 if bias is None else bias))


def with_fp8_weights(linear, by, monkeypatch, factor=1, method="Fp8LinearMethod"):
    from vllm.model_executor.kernels.linear.fp8 import base, cutlass
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    outputs, hidden = shape = linear.weight.shape
    cls, weight_key, x_key, scales = {
        "tensor": (cutlass.CutlassFp8LinearKernel, keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym, ()),
        "channel": (cutlass.CutlassFp8LinearKernel, keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym, (outputs, 1)),
        "block": (
            cutlass.CutlassFp8BlockLinearKernel,
            keys.kFp8Static128BlockSym,
            keys.kFp8Dynamic128Sym,
            (outputs // 128, hidden // 128),
        ),
    }[by]
    monkeypatch.setattr(cls, "is_supported", lambda *_: (True, None))
    matmul = mock.Mock(side_effect=scaled_mm)
    matmul.default = matmul
    monkeypatch.setattr(torch.ops._C, "cutlass_scaled_mm", matmul, raising=False)
    settings = base.Fp8LinearLayerConfig(weight_key, x_key, tuple(shape), *[linear.weight.dtype] * 2)
    kernel = cls(settings, *[("weight", "weight_scale", "input_scale", "input_scale_ub")] * (by != "block"))
    del linear.weight
    stored = torch.randn(shape).to(torch.float8_e4m3fn)
    linear.weight, linear.weight_scale = stored if by == "block" else stored.T, 0.05 + 0.1 * torch.rand(scales)
    linear.input_scale = torch.tensor(0.02) if by == "tensor" else None
    apply = staticmethod(lambda *args, **kwargs: factor * kernel.apply_weights(*args, **kwargs))
    linear.quant_method = type(
        method, (), {"kernel" if "ModelOpt" in method else "fp8_linear": kernel, "apply": apply}
    )()
    return matmul


@pytest.mark.parametrize(("by", "method"), [("tensor", "ModelOpt"), ("channel", "Fp8PtpcOnline"), ("block", "Fp8")])
def test_the_launch_takes_in_fp8_weights(config, build, monkeypatch, by, method):
    monkeypatch.setitem(globals(), "HEAD", 128)
    monkeypatch.setitem(globals(), "HIDDEN", 256)
    monkeypatch.setattr(config.model_config, "get_hidden_size", lambda: HIDDEN)
    module = build(dtype=torch.float16, qkv_bias=True)
    matmul = with_fp8_weights(module.qkv_proj, by, monkeypatch, method=f"{method}LinearMethod")
    calls = [{}, {"tokens": 33, "slots": torch.arange(33), "positions": torch.arange(33)}]
    theirs = [step(config, module, **call) for call in calls]
    with ropekit.use_backend("triton"):
        assert fuse(config, module) == ["ropekit fused 1 of 1 attention layers, 1 of them with their qkv projection"]
        matmul.reset_mock()
        torch.compiler.reset()
        module.compile(fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close([step(config, module, **call) for call in calls], theirs, atol=0.01, rtol=0.01)
    assert [len(call.args[1]) for call in matmul.call_args_list] == [33]


@pytest.mark.parametrize(
    ("by", "factor", "method"),
    [
        ("channel", torch.tensor([1, 1, 1, -1], dtype=torch.float16).repeat_interleave(64), "Fp8LinearMethod"),
        ("channel", 1, "CompressedTensorsLinearTransformMethod"),
        ("block", 1, "Fp8LinearMethod"),
    ],
    ids=["a step on v beside a large k", "a method with steps of its own", "narrow heads"],
)
def test_fp8_weights_that_the_launch_would_misread_stay_with_vllm(config, build, monkeypatch, by, factor, method):
    monkeypatch.setitem(globals(), "HIDDEN", 128)
    monkeypatch.setattr(config.model_config, "get_hidden_size", lambda: HIDDEN)
    module = build(dtype=torch.float16)
    with_fp8_weights(module.qkv_proj, by, monkeypatch, factor, method)
    module.k_norm.weight.data[0] = 8000
    theirs = step(config, module)[1][..., HEAD:]
    with ropekit.use_backend("triton"):
        *warned, count = fuse(config, module)
        assert_close(step(config, module)[1][..., HEAD:], theirs, atol=0.01, rtol=0.01)
    assert count.endswith("1 of 1 attention layers, 0 of them with their qkv projection")
    assert ["leaves the projection" in line for line in warned] == [True] * torch.is_tensor(factor)


def test_fp8_weights_stay_with_vllm_if_it_does_more_than_call_the_bare_operator(config, build, monkeypatch):
    module = build(dtype=torch.float16)
    matmul = with_fp8_weights(module.qkv_proj, "channel", monkeypatch)
    matmul.default = lambda out, *args: (scaled_mm(out, *args), out.neg_())
    with ropekit.use_backend("triton"):
        warned, count = fuse(config, module)
    assert "leaves the projection" in warned and "differs from vLLM's" in warned
    assert count.endswith("1 of 1 attention layers, 0 of them with their qkv projection")


def test_the_dispatcher_is_skipped_only_while_nothing_watches(config, build):
    module = build()
    fuse(config, module)
    for watched in (False, True):
        with (
            torch.profiler.profile() as profile,
            BaseTorchDispatchMode() if watched else contextlib.nullcontext(),
        ):
            step(config, module)
        assert any(event.name == "ropekit::vllm_prologue" for event in profile.events()) == watched


def test_a_weight_that_is_later_stored_by_columns_is_not_misread(config, build):
    module = build(dtype=torch.float16)
    with ropekit.use_backend("triton"):
        fuse(config, module)
        weight = module.qkv_proj.weight
        weight.data = weight.data.T.contiguous().T
        with pytest.raises(ValueError, match="ROPEKIT_VLLM_PROJECTION=0"):
            step(config, module)


def test_a_projection_of_another_kind_runs_as_it_is(config, build):
    module = build(dtype=torch.float16)
    method = module.qkv_proj.quant_method
    module.qkv_proj.quant_method = types.SimpleNamespace(apply=lambda *args, **kw: 2 * method.apply(*args, **kw))
    with ropekit.use_backend("triton"):
        assert_fuses(config, module, tolerance=0.01)
    assert not module.ropekit_fusion.projects


def keep(self, q, _):
    self.kept = q
    return q


def by_head(norm, x):
    return norm(x.unflatten(-1, (-1, HEAD))).flatten(1)


def count(self, attended, _):
    self.calls = getattr(self, "calls", 0) + 1
    return attended


STEPS_AROUND = {
    "clamp": changed(before=lambda self, q, _: q.clamp(-1, 1)),
    "scale": changed(after=lambda self, q, _: q * 1.01),
    "scale by position": changed(after=lambda self, q, positions: q * torch.log1p(positions[:, None] / 4)),
    "last value negated": changed(after=lambda self, q, _: torch.cat([q[:, :-1], -q[:, -1:]], 1)),
    "q's heads moved": changed(after=lambda self, q, _: q.view(len(q), 2, 2, HEAD).transpose(1, 2).flatten(1)),
    "q rotated twice": changed(after=lambda self, q, positions: self.rotary_emb(positions, q, q)[0]),
    "gate": changed(result=lambda self, attended, q: attended * q.sigmoid()),
    "branch after attention": changed(result=lambda self, attended, q: attended if len(q) > 4 else -attended),
    "norm of v": changed(on_v=lambda self, v: by_head(self.q_norm, v)),
    "v clamped after its norm": changed(on_v=lambda self, v: by_head(self.q_norm, v).clamp(-1, 1)),
}


@pytest.mark.parametrize("forward", STEPS_AROUND.values(), ids=STEPS_AROUND)
def test_the_models_own_steps_stay_around_the_launch(config, build, forward):
    module = build(forward)
    assert_fuses(config, module)
    options = module.ropekit_fusion.variants[0].settings.options
    assert (options.v_eps is not None) == (forward is STEPS_AROUND["norm of v"])


@pytest.mark.parametrize("name", ["norm of v", "v clamped after its norm"])
def test_the_projection_joins_only_if_nothing_else_reads_it(config, build, name):
    module = build(STEPS_AROUND[name], dtype=torch.float16)
    with ropekit.use_backend("triton"):
        assert_fuses(config, module, tolerance=0.02)
    assert module.ropekit_fusion.projects == (name == "norm of v")


def test_q_becomes_fp8_after_its_last_step(config, build):
    module = build(STEPS_AROUND["scale"], cache="fp8")
    theirs = step(config, module)[0]
    assert fuse(config, module)[0].startswith("ropekit fused 1 of 1")
    ours = step(config, module)[0]
    assert ours.dtype == torch.float8_e4m3fn
    assert_close(ours.float(), theirs.float(), rtol=2**-3, atol=2**-9)


def test_what_follows_attention_runs_once_for_each_call_and_never_at_start_up(config, build):
    module = build(changed(result=count))
    assert_fuses(config, module)
    assert module.calls == 2


def test_unlike_norms_run_before_the_launch(config, build):
    module = build()
    module.k_norm.variance_epsilon = 0.1
    assert_fuses(config, module)
    (variant,) = module.ropekit_fusion.variants
    assert variant.settings.options.eps is None and variant.steps.count("kernel") == 2 and "rsqrt" not in variant.steps


def test_a_layer_that_reads_anothers_cache_writes_none(config, build):
    module = build()
    module.attn.kv_sharing_target_layer_name = "first"
    assert_fuses(config, module)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (changed(after=lambda self, q, positions: q if positions[-1] < 1e6 else -q), "a tensor's values"),
        (changed(after=lambda self, q, _: -q if q.shape[0] == 1 else q), "number of tokens"),
        (changed(before=lambda self, q, _: -q if len(q) > 768 else q), "number of tokens"),
        (changed(before=lambda self, q, _: q * max(len(q), 768)), "number of tokens"),
        (changed(after=lambda self, q, _: torch.rand_like(q)), "calls _VariableFunctionsClass.rand_like"),
        (changed(after=keep), "stores to `self.kept`"),
        (changed(on_k=lambda self, k: k * 1.001), "between k's rotation and the cache"),
        (changed(on_k=lambda self, k: k.to(torch.bfloat16).float()), "between k's rotation and the cache"),
        (changed(on_k=lambda self, k: k.view(-1, 2, HEAD).transpose(0, 1).reshape(k.shape)), "between k's rotation"),
    ],
)
def test_what_cannot_be_proved_is_left_alone(config, build, forward, reason):
    module = build(forward)
    log = fuse(config, module)
    assert log[0].startswith("ropekit fused 0 of 1") and log[1].startswith("ropekit left it.attn") and reason in log[1]
    assert "forward" not in vars(module) and not hasattr(module, "kept")


def negated(cls):
    return type("Negated", (cls,), {"forward": lambda self, *args: -cls.forward(self, *args)})


LATER_CHANGES = {
    "hook on a norm": lambda m, _: m.q_norm.register_forward_hook(lambda _, args, q: -q),
    "hook on the projection": lambda m, _: m.qkv_proj.register_forward_pre_hook(lambda _, args: -args[0]),
    "hook on attention": lambda m, _: m.attn.register_forward_pre_hook(lambda _, args: (args[0], args[2], args[1])),
    "class of a norm": lambda m, patch: patch(m.k_norm, "__class__", negated(type(m.k_norm))),
    "class of the module": lambda m, patch: patch(m, "__class__", negated(type(m))),
    "forward of the class": lambda m, patch: patch(type(m), "forward", STEPS_AROUND["scale"]),
    "eps": lambda m, patch: patch(m.q_norm, "variance_epsilon", 1.0),
    "pairing": lambda m, patch: patch(m.rotary_emb, "is_neox_style", False),
    "kernel of a norm": lambda m, patch: patch(m.q_norm, "_forward_method", torch.neg),
}


@pytest.mark.parametrize("change", LATER_CHANGES.values(), ids=LATER_CHANGES)
def test_a_change_after_loading_runs_as_without_the_plugin(config, build, monkeypatch, change):
    module = build()
    before = step(config, module)
    fuse(config, module)
    change(module, monkeypatch.setattr)
    with plugin_log() as log:
        ours = step(config, module)
    del module.forward
    assert_close(ours, step(config, module), atol=0, rtol=0)
    assert not all(map(torch.equal, ours, before)) and "hooked or changed" in log[0]


def test_a_call_that_the_proof_does_not_cover_is_left_alone(config, build):
    module = build(changed())
    theirs = step(config, module, factor=3.0)
    assert_fuses(config, module, factor=None)
    with plugin_log() as log:
        for _ in range(2):
            assert_close(step(config, module, factor=3.0), theirs, atol=0, rtol=0)
    assert log == ["ropekit leaves a call of Changed to vLLM: its arguments are not of the usual form"]


def write_k_for_v(impl, layer, k, v, *others, write=TritonAttentionImpl.do_kv_cache_update):
    write(impl, layer, k, k, *others)


def subclass(instance):
    return type("Other", (type(instance),), {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m, _: (m.attn.impl, "__class__", subclass(m.attn.impl)), "not FlashAttention, FlashInfer or Triton"),
        (lambda m, _: (m.attn, "kv_cache_dtype", "fp8_per_token_head"), "format is fp8_per_token_head"),
        (lambda m, _: (m.attn, "kv_cache_dtype", "fp8_e5m2"), "format is fp8_e5m2"),
        (lambda m, _: (m.attn, "attn_type", "encoder_decoder"), "in the usual way"),
        (lambda _, c: (c.parallel_config, "decode_context_parallel_size", 2), "context parallelism"),
        (lambda _, c: (c.parallel_config, "prefill_context_parallel_size", 2), "context parallelism"),
        (lambda m, _: (m.q_norm, "_forward_hooks", {0: print}), "calls q_norm, which is hooked"),
        (lambda m, _: (m.attn, "attn_backend", None), "raised AttributeError"),
        # Only the start-up check can see these.
        (lambda m, _: (type(m.attn.impl), "do_kv_cache_update", write_k_for_v), "rest of the cache differs"),
        (lambda m, _: (m.q_norm, "_forward_method", torch.neg), "check, q differs"),
        (lambda *_: (f"{PLUGIN}.operators.run", lambda *args: None), "in the start-up check"),
    ],
)
def test_a_layer_or_engine_of_another_kind_is_left_alone(config, build, monkeypatch, change, reason):
    module = build()
    monkeypatch.setattr(*change(module, config))
    assert reason in fuse(config, module)[-1] and "forward" not in vars(module)


def test_a_vllm_whose_names_have_moved_is_left_alone(config, build, monkeypatch):
    module = build()
    monkeypatch.delattr("vllm.model_executor.layers.attention.attention.get_attention_context")
    (line,) = fuse(config, module)
    assert line.startswith("ropekit fused no attention layer: this vLLM has no") and "forward" not in vars(module)


def test_without_a_kernel_nothing_is_fused(config, build, monkeypatch):
    monkeypatch.setattr("ropekit.plans.choice._loaded", {"cpu": "Numba is missing"})
    assert fuse(config, build()) == ["ropekit fused no attention layer: Numba is missing"]


def test_the_compile_cache_tells_outcomes_apart(config, build):
    factors = []
    for forward in (None, changed(after=keep), None):
        fuse(config, build(forward))
        factors.append(envs.compile_factors())
    assert factors[0] == factors[2] != factors[1]


def test_equal_layers_are_proved_once_and_every_class_of_layer_is_counted(config, build, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    modules = nn.ModuleList([build(), build(), build()])
    modules[2].q_norm.variance_epsilon = modules[2].k_norm.variance_epsilon = 0.5
    methods = dict.fromkeys(AttentionLayerBase.__abstractmethods__)
    layers = config.compilation_config.static_forward_context = {f"{i}": each.attn for i, each in enumerate(modules)}
    for name, layer in layers.items():
        layer.layer_name = name
    layers["other"] = type("Novel", (nn.Module, AttentionLayerBase), methods)()
    log = fuse(config, modules)
    assert log[0].startswith("ropekit fused 3 of 4") and log[1] == "ropekit left other to vLLM: it is a Novel"
    assert modules[0].ropekit_fusion is modules[1].ropekit_fusion is not modules[2].ropekit_fusion


@pytest.mark.parametrize("partner", ["Triton", "FlashInfer", "Other"])
def test_each_half_of_a_composite_backend_counts(config, build, monkeypatch, partner):
    monkeypatch.setenv("ROPEKIT_PDL", "")
    module, (home, _, name) = build(), private.FLASHINFER.rpartition(".")
    impl = module.attn.impl
    halves = {"Triton": impl, "FlashInfer": type(name, (), {"__module__": home})(), "Other": object()}
    impl.get_impl_variants = lambda: (impl, halves[partner])
    assert fuse(config, module)[0].startswith(f"ropekit fused {int(partner != 'Other')} of 1")
    assert os.environ["ROPEKIT_PDL"] == ("0" if partner == "FlashInfer" else "")


def test_the_backends_that_the_plugin_knows_by_name_exist():
    for home, _, name in [path.rpartition(".") for path in private.KNOWN_BACKENDS]:  # Importing needs their kernels.
        assert f"\nclass {name}(" in Path(importlib.util.find_spec(home).origin).read_text()


def test_a_models_calls_map_no_memory_however_deep_they_are(config, build):
    def layer(x=0):  # Its frame is larger than a step in depth, so at some depth it passes a piece's end.
        return [x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x]

    def page_faults(depth):
        if depth:
            return page_faults(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(500):
            layer()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    model = nn.ModuleList([build()])
    model.forward = page_faults
    fuse(config, model)
    assert max(model(depth=depth) for depth in range(300)) < 100
