"""What a patched transformers model can still do."""

import copy
import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch

import ropekit
from ropekit.patching import segment

transformers = pytest.importorskip("transformers")

from tiny_models import tiny_config, tiny_model  # noqa: E402
from watching import LAUNCH, compiled_graphs, entries, kernel_calls  # noqa: E402

IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))
LAYERS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def causal_lm(model_type="qwen3", **overrides):
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(tiny_config(model_type))]
    return tiny_model(model_type, cls, **overrides)


def pair(model, **options):
    """The model, and a patched copy."""
    patched = copy.deepcopy(model)
    ropekit.patch(patched, **options)
    return model, patched


def logits(model):
    with torch.no_grad(), kernel_calls() as calls:
        return model(IDS.to(model.device), use_cache=False).logits, calls


def gradients(model, autocast=False):
    """Of one step. Whatever ropekit does in it must include the norm."""
    ids = IDS.to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast), kernel_calls() as calls:
        loss = model.train()(ids, labels=ids, use_cache=False).loss
    loss.backward()
    assert set(calls) <= {"norm"}
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    "model_type, options, norm",
    [
        ("olmo2", {}, "q_norm"),  # across heads
        ("olmoe", {}, "q_norm"),
        ("minimax_m2", {}, "q_norm"),
        ("cohere", {"use_qk_norm": True}, "q_norm"),  # a LayerNorm with weights for each head
        ("chameleon", {}, "q_norm"),  # with biases too
        ("hunyuan_v1_dense", {}, "query_layernorm"),  # after the rotation
        ("llama4_text", {"intermediate_size_mlp": 32}, "qk_norm"),  # after a complex product
    ],
)
def test_each_kind_of_norm_is_fused_and_trains(model_type, options, norm):
    stock, patched = pair(tiny_model(model_type, **options))
    results, weights = [], torch.randn(*IDS.shape, 128)
    forward = type(next(module for name, module in stock.named_modules() if name.endswith(norm))).forward
    with kernel_calls() as calls, entries(forward) as norms:
        for model in (patched, stock):
            (result := model(IDS, use_cache=False)[0]).backward(weights)
            results.append([result, *[p.grad for name, p in model.named_parameters() if "attn" in name]])
    ran = {name for name, module in patched.named_modules() if module in norms}
    assert calls == ["norm"] * 2 and not [name for name in ran if name.endswith(norm)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_clamp_between_norm_and_rotation_counts_whenever_it_is_switched_on():
    stock, patched = pair(causal_lm("olmoe"))
    stock.config.clip_qkv = patched.config.clip_qkv = 0.5
    assert torch.equal(logits(patched)[0], logits(stock)[0]) and logits(patched)[1] == ["plain"] * 2
    assert "a write" in ropekit.patch(patched).unfused[LAYERS[0]]


def test_norms_that_are_not_of_q_or_k_and_layers_without_rope_are_not_reported():
    assert ropekit.patch(causal_lm("deepseek_v3")) == ropekit.PatchReport(patched=LAYERS)
    assert ropekit.patch(causal_lm("smollm3", no_rope_layers=[1, 0])) == ropekit.PatchReport(patched=LAYERS[:1])


def test_only_that_instance_changes_and_unpatch_restores_it():
    model, other = causal_lm(), causal_lm()
    before, keys, cls = logits(model)[0], list(model.state_dict()), type(model.model.layers[0].self_attn)
    assert ropekit.patch(model) == ropekit.PatchReport(patched=LAYERS, fused=LAYERS)
    assert logits(model)[1] == ["norm"] * 2 and list(model.state_dict()) == keys
    assert logits(other)[1] == logits(causal_lm())[1] == []
    attention = model.model.layers[0].self_attn
    assert type(attention) is cls
    assert type(attention.q_norm(torch.ones(1, 1, 4, 32))) is torch.Tensor

    assert ropekit.patch(model, fuse_norm=False) == ropekit.PatchReport(patched=LAYERS)
    assert logits(model)[1] == ["plain"] * 2
    for _ in range(2):
        ropekit.unpatch(model)
        after, calls = logits(model)
        assert "forward" not in vars(attention) and calls == [] and torch.equal(after, before)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_neox"])
def test_every_backend_keeps_every_bit(model_type, device):
    stock, patched = pair(causal_lm(model_type).to(device, torch.bfloat16), fuse_norm=False)
    result, calls = logits(patched)
    assert calls == ["plain"] * 2 and torch.equal(result, logits(stock)[0])


def test_every_backend_trains_with_the_fused_norm(device):
    stock, patched = pair(causal_lm().to(device))
    torch.testing.assert_close(gradients(patched), gradients(stock), **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["qwen3", "exaone4"])  # The second has a layer that norms but does not rotate.
def test_generate(model_type, cache):
    stock, patched = pair(causal_lm(model_type))
    mask = torch.ones_like(IDS).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
    options = dict(GREEDY, attention_mask=mask, cache_implementation=cache, disable_compile=True)
    with kernel_calls() as calls:
        assert torch.equal(patched.generate(IDS, **options), stock.generate(IDS, **options))
    assert len(calls) >= 8 and set(calls) == {"norm"}


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "olmo2"])
def test_autocast_keeps_every_bit_without_the_fused_norm(model_type):
    stock, patched = pair(causal_lm(model_type), fuse_norm=False)
    with torch.autocast("cpu", torch.bfloat16):
        result, calls = logits(patched)
        assert calls and torch.equal(result, logits(stock)[0])


def assert_as_accurate_under_autocast(model):
    stock, patched = pair(model)
    exact = gradients(copy.deepcopy(stock))
    ours, theirs = (
        sum((grad - exact[name]).norm() / exact[name].norm() for name, grad in gradients(model, True).items())
        for model in (patched, stock)
    )
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_training_under_autocast_is_as_accurate_as_before(model_type):
    assert_as_accurate_under_autocast(causal_lm(model_type))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched = pair(causal_lm())
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(patched), gradients(stock), **CLOSE)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(patch_first):
    peft = pytest.importorskip("peft")
    models = list(pair(causal_lm()) if patch_first else (model := causal_lm(), copy.deepcopy(model)))
    for index, model in enumerate(models):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        models[index] = peft.get_peft_model(model, config)
    if not patch_first:
        ropekit.patch(models[1])
    torch.testing.assert_close(gradients(models[1]), gradients(models[0]), **CLOSE)
    assert logits(models[1])[1] == ["norm"] * 2


@pytest.mark.parametrize("model_type, dynamic", [("qwen3", True), ("gemma4_text", False), ("deepseek_v3", False)])
def test_compile_makes_one_graph_that_holds_the_operator(model_type, dynamic):
    stock, patched = pair(
        causal_lm(model_type, experts_implementation="batched_mm", **{"num_hidden_layers": 1} if dynamic else {})
    )
    backend, graphs = compiled_graphs()
    with torch.no_grad(), ropekit.use_backend("cpu"):
        result = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)(IDS, use_cache=False).logits
        expected, calls = logits(patched)
        torch.testing.assert_close(result, expected, **CLOSE)
        assert graphs[0].count(LAUNCH) == len(calls) > 0 and "aten.neg.default" not in graphs[0]
        if dynamic:  # The patched graph must not be taken for the stock model's.
            with kernel_calls() as calls:
                torch.compile(stock, backend="eager", fullgraph=True, dynamic=dynamic)(IDS, use_cache=False)
            assert not calls


def test_compiled_training():
    stock, patched = pair(causal_lm(num_hidden_layers=1))
    torch.compiler.reset()
    torch.compile(patched.train(), backend="aot_eager", fullgraph=True)(
        IDS, labels=IDS, use_cache=False
    ).loss.backward()
    ours = {name: parameter.grad for name, parameter in patched.named_parameters()}
    torch.testing.assert_close(ours, gradients(stock), **CLOSE)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    _, patched = pair(causal_lm(num_hidden_layers=1))
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    program = torch.export.export(patched, (IDS,), {"use_cache": False}, dynamic_shapes=shapes, strict=strict)
    assert "ropekit.rotate" in program.graph_module.code and "aten.neg" not in program.graph_module.code
    torch.export.save(program, saved := io.BytesIO())
    program = torch.export.load(io.BytesIO(saved.getvalue()))
    for ids in (IDS, IDS[:, :4].contiguous()):
        assert torch.equal(program.module()(ids, use_cache=False).logits, patched(ids, use_cache=False).logits)


def test_equal_layers_are_proved_once_for_all_lengths():
    _, patched = pair(causal_lm(num_hidden_layers=3))
    with torch.no_grad(), mock.patch.object(segment, "matches", wraps=segment.matches) as proofs:
        for length in range(5, 20):
            patched(IDS.repeat(1, 3)[:, :length], use_cache=False)
    assert proofs.call_count <= 2  # The second tells which sizes change.


def test_a_pipeline():
    pipe = transformers.pipeline("feature-extraction", model=causal_lm(), tokenizer=mock.Mock(), device="cpu")
    assert ropekit.patch(pipe).fused == [f"model.{name}" for name in LAYERS] and logits(pipe.model)[1] == ["norm"] * 2
    ropekit.unpatch(pipe)
    assert logits(pipe.model)[1] == []


def test_save_pretrained_writes_a_stock_model(tmp_path):
    stock, patched = pair(causal_lm())
    stock.save_pretrained(tmp_path / "stock")
    patched.save_pretrained(tmp_path / "patched")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1] and "model.safetensors" in files[0]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("fuse_norm", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_patched_and_independent(clone, fuse_norm):
    _, patched = pair(causal_lm(), fuse_norm=fuse_norm)
    expected, calls = logits(patched)
    twin = clone(patched)
    assert torch.equal(logits(twin)[0], expected) and logits(twin)[1] == calls
    twin.model.layers[0].self_attn.q_norm.weight.data.mul_(2)
    assert not torch.equal(logits(twin)[0], expected)
    ropekit.unpatch(twin)
    assert logits(twin)[1] == [] and logits(patched)[1] == calls


def test_a_new_process_opens_a_pickled_model_without_importing_ropekit_first(tmp_path):
    _, patched = pair(causal_lm().bfloat16())  # The fused norm then shows in the last bits.
    torch.save((patched, IDS, logits(patched)[0]), tmp_path / "model.pt")
    script = """
import sys, torch
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
import ropekit
assert torch.equal(model(ids, use_cache=False).logits, expected)
ropekit.unpatch(model)
assert not torch.equal(model(ids, use_cache=False).logits, expected)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_kernelized_model_keeps_its_norm_kernels_and_the_patch():
    kernels = pytest.importorskip("kernels")
    if not transformers.utils.is_kernels_available():
        pytest.skip("this transformers does not accept the installed version of kernels")
    used = []

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            used.append(self)
            return type(self).forward(self, hidden_states)

    class Repository:
        layer_name = "Norm"

        def load(self):
            return Norm

    def kernelize(model):
        mapping = {"RMSNorm": {"cpu": Repository()}}
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")

    model = causal_lm()
    expected = logits(model)[0]
    kernelize(model)
    report = ropekit.patch(model)
    assert report.patched == list(report.unfused) == LAYERS and "use_kernels" in report.unfused[LAYERS[0]]
    kernelize(model)  # as train() and eval() do
    result, calls = logits(model)
    assert calls == ["plain"] * 2 and torch.equal(result, expected) and model.model.layers[0].self_attn.q_norm in used


@pytest.mark.parametrize("patch_first", [False, True])
def test_device_map_with_offloaded_layers(tmp_path, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model = causal_lm()
    expected = logits(model)[0]
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    if patch_first:
        ropekit.patch(model)
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
        with pytest.warns(ropekit.SlowPathWarning, match="offloaded"):
            logits(model)
    else:
        model.save_pretrained(tmp_path / "model")
        model = type(model).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
        report = ropekit.patch(model)
        assert report.patched == LAYERS and "offloaded" in report.unfused[LAYERS[1]]
    result, calls = logits(model)
    torch.testing.assert_close(result, expected, **CLOSE)
    assert len(calls) == 2 and calls[1] == "plain"
    ropekit.unpatch(model)
    result, calls = logits(model)
    assert calls == [] and torch.equal(result, expected)


@pytest.mark.parametrize("removed", [False, True])
def test_the_forward_that_accelerate_leaves_on_a_module(removed):
    hooks = pytest.importorskip("accelerate.hooks")
    model = causal_lm()
    for layer in model.model.layers:
        hooks.add_hook_to_module(layer.self_attn, hooks.ModelHook())
    if removed:
        hooks.remove_hook_from_module(model, recurse=True)
    ropekit.patch(model)
    for each in (copy.deepcopy(model), model):
        assert logits(each)[1] == ["norm"] * 2
        ropekit.unpatch(each)
        assert logits(each)[1] == []


def test_a_hook_on_a_norm_still_sees_and_changes_its_result():
    stock, patched = pair(causal_lm())
    for model in (stock, patched):
        model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda module, inputs, result: result * 3)
    with pytest.warns(ropekit.SlowPathWarning, match="k_norm, which is hooked"):
        result, calls = logits(patched)
    assert calls == ["plain", "norm"]
    torch.testing.assert_close(result, logits(stock)[0], **CLOSE)


def test_attention_outputs_are_still_captured():
    stock, patched = pair(causal_lm(attn_implementation="eager"), fuse_norm=False)
    ours, theirs = (model(IDS, output_attentions=True).attentions for model in (patched, stock))
    assert len(ours) == 2 and all(map(torch.equal, ours, theirs))


def test_a_model_on_the_meta_device_can_be_patched_before_it_has_weights():
    stock = causal_lm()
    with torch.device("meta"):
        model = type(stock)(stock.config).eval()
        assert ropekit.patch(model).fused == LAYERS
    model.load_state_dict(stock.state_dict(), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb
    torch.testing.assert_close(logits(model)[0], logits(stock)[0], **CLOSE)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
class TestOnAGpu:
    @pytest.mark.parametrize(
        "model_type, dtype, fuse_norm",
        [("llama", torch.float16, True), ("qwen3", torch.bfloat16, False), ("qwen3", torch.float32, True)],
    )
    def test_generate(self, model_type, dtype, fuse_norm):
        stock, patched = pair(causal_lm(model_type, head_dim=128).to("cuda", dtype), fuse_norm=fuse_norm)
        options = dict(GREEDY, output_logits=True, return_dict_in_generate=True)
        with kernel_calls() as calls:
            ours, theirs = (model.generate(IDS.to("cuda"), **options) for model in (patched, stock))
        fused = dtype == torch.float32
        assert calls == ["norm" if fused else "plain"] * 16 and torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, **CLOSE if fused else {"rtol": 0, "atol": 0})

    def test_generate_with_a_static_cache_which_transformers_compiles(self):
        stock, patched = pair(causal_lm(num_hidden_layers=1).to("cuda"))
        torch.compiler.reset()
        ours = patched.generate(IDS.to("cuda"), **GREEDY, cache_implementation="static")
        assert torch.equal(ours, stock.generate(IDS.to("cuda"), **GREEDY))

    def test_training_under_autocast(self):
        assert_as_accurate_under_autocast(causal_lm(head_dim=128).to("cuda"))
