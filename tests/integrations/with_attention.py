"""The plugin on single attention modules, against vLLM's own forward. test_vllm.py runs these tests."""

import copy
import pkgutil
import types
import warnings

import pytest
import torch
import vllm
from engines import ARGUMENTS, SIZES, plugin_log
from torch import nn
from torch.testing import assert_close
from transformers import Qwen3Config
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.forward_context import set_forward_context

import ropekit
from ropekit.integrations.vllm import engine, private

HIDDEN, HEADS, KV_HEADS, HEAD, TOKENS = 64, 4, 2, 32, 5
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
def step(config, module, positions=None, slots=SLOTS, pages=3, **arguments):
    """The q that attention gets, the cache that it finds, and the module's result."""
    layer, seen, generator = module.attn, [], torch.Generator().manual_seed(0)
    is_fp8 = layer.kv_cache_dtype == "fp8"
    layer.kv_cache = torch.zeros(pages, 16, KV_HEADS, 2 * HEAD, dtype=torch.uint8 if is_fp8 else layer.dtype)
    layer.kv_cache = layer.kv_cache.transpose(1, 2)

    def attend(layer, q, k, v, cache, metadata, output, **_):
        seen.extend([q.clone(), cache.view(torch.float8_e4m3fn).clone() if is_fp8 else cache.clone()])
        output.copy_(torch.arange(output.numel()).view_as(output) % 7)

    layer.impl.forward = attend
    hidden = torch.randn(TOKENS, HIDDEN, generator=generator).to(layer.dtype)
    positions = torch.arange(TOKENS) * 9 if positions is None else positions
    with set_forward_context(None, config, slot_mapping={} if slots is None else {layer.layer_name: slots}):
        result = module(positions, hidden, **arguments)
    return *seen, result


def assert_fuses(config, module, tolerance=1e-5, **inputs):
    theirs = step(config, module, **inputs)
    assert fuse(config, module)[0].startswith("ropekit fused 1 of 1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ropekit.SlowPathWarning)
        ours = step(config, module, **inputs)
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert_close([x.float() for x in ours], [x.float() for x in theirs], atol=tolerance, rtol=tolerance)


def changed(before=None, after=None, result=None):
    """Qwen3's forward, with a step added to q before or after the rotation, or to attention's result."""

    def forward(self, positions, hidden_states, factor=None):
        q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
        q = before(self, q, positions) if before else q
        q, k = [norm(x.unflatten(-1, (-1, HEAD))).flatten(1) for norm, x in ((self.q_norm, q), (self.k_norm, k))]
        q, k = self.rotary_emb(positions, q, k)
        q = after(self, q, positions) if after else q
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
        assert_fuses(config, build(rope=rope), positions=torch.randint(64, (3, TOKENS + 1))[:, :TOKENS])


def test_norms_are_told_apart_by_use_and_not_by_name(config, build):
    def forward(self, positions, hidden_states):
        q, k, v = self.qkv_proj(hidden_states)[0].view(len(positions), -1, HEAD).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(self.k_norm(q), self.q_norm(k), v))[0]

    assert_fuses(config, build(forward))


@pytest.mark.parametrize("slots", [SLOTS[:3], None], ids=["padded tokens", "no slots"])
def test_tokens_without_a_slot_are_not_stored(config, build, slots):
    assert_fuses(config, build(), slots=slots)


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


@pytest.mark.parametrize("projects", [True, False])
def test_the_launch_takes_in_a_plain_projection(config, build, monkeypatch, projects):
    module, matmuls, linear = build(dtype=torch.float16, qkv_bias=True), [], torch.nn.functional.linear
    theirs = step(config, module)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w, b: (matmuls.append(len(w)), linear(x, w, b))[1])
    with ropekit.use_backend("triton"):
        assert f", {int(projects)} of them with" in fuse(config, module, projects)[0]
        assert_close(step(config, module), theirs, atol=0.01, rtol=0.01)
    assert matmuls == [256, HIDDEN][projects:]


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


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (changed(before=lambda self, q, _: q.clamp(-1e4, 1e4)), "calls clamp"),
        (changed(after=lambda self, q, _: q * 1.000001), "calls mul with a number"),
        (changed(after=lambda self, q, _: q * torch.ones(1)), "calls ones"),
        (changed(after=lambda self, q, positions: q if positions[-1] < 1e6 else -q), "calls lt"),
        (changed(after=lambda self, q, positions: q + positions[:, None]), "a tensor of its own"),
        (changed(after=lambda self, q, _: -q if len(q.shape) == 2 and q.shape[0] == 1 else q), "other than a norm"),
        (changed(after=lambda self, q, _: torch.cat([q[:, :-1], -q[:, -1:]], 1)), "other than a norm"),
        (changed(after=lambda self, q, _: q.to(torch.bfloat16).float()), "other than a norm"),
        (changed(after=lambda self, q, positions: self.rotary_emb(positions, q, q)[0]), "rotary_emb twice"),
        (changed(after=keep), "keeps something for later"),
        (changed(result=lambda self, attended, q: attended * q), "changes attention's result"),
    ],
)
def test_a_forward_that_does_more_is_left_alone(config, build, forward, reason):
    module = build(forward)
    log = fuse(config, module)
    assert log[0].startswith("ropekit fused 0 of 1") and log[1].startswith("ropekit left it.attn") and reason in log[1]
    assert "forward" not in vars(module) and not hasattr(module, "kept")


def test_a_call_that_the_proof_does_not_cover_is_left_alone(config, build):
    module = build(changed())
    theirs = step(config, module, factor=3.0)
    assert_fuses(config, module, factor=None)
    with plugin_log() as log:
        for _ in range(2):
            assert_close(step(config, module, factor=3.0), theirs, atol=0, rtol=0)
    assert log == ["ropekit leaves a call of Changed to vLLM: its proof does not cover factor"]


def subclass(instance):
    return type("Other", (type(instance),), {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m, _: (m.attn.impl, "__class__", subclass(m.attn.impl)), "not FlashAttention or Triton"),
        (lambda m, _: (m.attn, "__class__", subclass(m.attn)), "it is a Other"),
        (lambda m, _: (m.attn, "kv_cache_dtype", "fp8_per_token_head"), "format is fp8_per_token_head"),
        (lambda m, _: (m.attn, "kv_cache_dtype", "fp8_e5m2"), "format is fp8_e5m2"),
        (lambda m, _: (m.attn, "kv_sharing_target_layer_name", "first"), "shares another layer's cache"),
        (lambda m, _: (m.attn, "attn_type", "encoder_decoder"), "in the usual way"),
        (lambda _, c: (c.parallel_config, "decode_context_parallel_size", 2), "context parallelism"),
        (lambda _, c: (c.parallel_config, "prefill_context_parallel_size", 2), "context parallelism"),
        (lambda m, _: (m.rotary_emb, "__class__", subclass(m.rotary_emb)), "calls rotary_emb, a Other"),
        (lambda m, _: (m.k_norm, "variance_epsilon", 0.1), "a like one for k"),
        (lambda m, _: (m.k_norm, "variance_size_override", 8), "calls k_norm"),
        (lambda m, _: (m.q_norm, "_forward_hooks", {0: print}), "q_norm is hooked"),
        (lambda m, _: (m, "qkv_proj", nn.Linear(HIDDEN, 256)), "no one projection"),
        (lambda m, _: (m.attn, "impl", None), "not FlashAttention or Triton"),
        (lambda m, _: (m.attn, "attn_backend", None), "raised AttributeError"),
        (lambda *_: (vllm, "__version__", "0.36.0"), "this is vLLM 0.36.0"),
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


def test_the_classes_that_the_plugin_knows_by_name_exist():
    for path in (*private._BACKENDS, *private._WEIGHT_OFFSETS):
        cls = pkgutil.resolve_name(path)
        assert f"{cls.__module__}.{cls.__name__}" == path
