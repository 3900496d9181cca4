"""`fuse_projection`: which projections go to ropekit, and that all others run as they are."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from watching import always_projecting, compiled_graphs, entries, kernel_calls

import ropekit

pytest.importorskip("transformers")

from test_patch import CLOSE, GREEDY, IDS, LAYERS, causal_lm, gradients, logits, pair
from tiny_models import tiny_model

projected_pair = functools.partial(pair, fuse_projection=True)


def projecting_logits(model):
    with always_projecting():
        return logits(model)


def test_it_changes_no_weight_and_is_off_by_default():
    model = causal_lm()
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert ropekit.patch(model).projected == []
    assert ropekit.patch(model, fuse_projection=True) == ropekit.PatchReport(LAYERS, fused=LAYERS, projected=LAYERS)
    with entries(nn.Linear.forward) as linears, always_projecting():
        assert logits(model)[1] == ["projected norm"] * 2
    attention = model.model.layers[0].self_attn
    assert [child for child in attention.children() if child in linears] == [attention.o_proj]
    assert before == {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with always_projecting():
            assert logits(clone)[1] == ["projected norm"] * 2


@pytest.mark.parametrize("model_type", ["qwen3", "glm", "hunyuan_v1_dense", "phi3", "gpt_neox", "qwen3_next"])
def test_the_kernel_takes_what_the_patch_hands_it(model_type):
    """A norm; biases and partial pairs; a norm that follows; one layer cut by slices, or by head; a gate."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = {"layer_types": ["full_attention"]} if model_type == "qwen3_next" else {}
    stock, patched = projected_pair(tiny_model(model_type, num_hidden_layers=1, **layers).to(device, torch.float16))
    with torch.no_grad(), ropekit.use_backend("triton"), kernel_calls() as calls:
        ours, theirs = (model(IDS[:, :3].to(device), use_cache=False)[0] for model in (patched, stock))
    assert len(calls) == 1 and calls[0].startswith("projected")
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def test_without_fuse_norm_modules_that_have_a_norm_are_left_out():
    assert ropekit.patch(causal_lm("llama"), fuse_norm=False, fuse_projection=True).projected == LAYERS
    stock, patched = projected_pair(model := causal_lm().bfloat16(), fuse_norm=False)
    assert torch.equal(logits(patched)[0], logits(stock)[0]) and logits(patched)[1] == ["plain"] * 2
    report = ropekit.patch(model, fuse_norm=False, fuse_projection=True)
    assert not report.projected and report.unfused[LAYERS[0]].startswith("not projected")


def test_a_layer_whose_k_is_also_its_v_is_not_reported_as_projected():
    model = tiny_model("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1)
    report = ropekit.patch(model, fuse_projection=True)
    with torch.no_grad(), always_projecting(), kernel_calls() as calls:
        model(IDS, use_cache=False)
    assert calls == ["projected norm", "norm"]
    assert report.projected == ["layers.0.self_attn"] and "not three results" in report.unfused["layers.1.self_attn"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x).relu()


class Doubled(torch.Tensor):
    """As a quantised or sharded weight does, it gives F.linear a meaning of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is nn.functional.linear else result


CHANGES = {
    "another class": lambda linear: setattr(linear, "__class__", Doubling),
    "hooked": lambda linear: linear.register_forward_hook(lambda module, given, result: 2 * result),
    "another forward": lambda linear: setattr(linear, "forward", lambda x: 2 * nn.Linear.forward(linear, x)),
    "quantised": lambda linear: setattr(linear, "weight", nn.Parameter(linear.weight.detach().as_subclass(Doubled))),
    "is not an nn.Linear": lambda linear: nn.utils.parametrize.register_parametrization(linear, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_projection_that_is_not_plain_runs_as_it_is(change, name):
    stock, patched = projected_pair(causal_lm())
    for model in (stock, patched):
        CHANGES[change](getattr(model.model.layers[0].self_attn, name))
    expected = logits(stock)[0]
    with pytest.warns(ropekit.SlowPathWarning, match="still rotates with ropekit, but projects apart"):
        after = projecting_logits(patched)
    report = ropekit.patch(patched, fuse_projection=True)
    assert (report.fused, report.projected) == (LAYERS, LAYERS[1:])
    assert name in report.unfused[LAYERS[0]]
    for result, calls in (after, projecting_logits(patched)):
        torch.testing.assert_close(result, expected, **CLOSE)
        assert calls == ["norm", "projected norm"]


def test_a_hook_that_overwrites_the_input_comes_too_late_for_the_projections_before_it():
    stock, patched = projected_pair(causal_lm("llama"))
    for model in (stock, patched):
        model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(lambda module, given: given[0].mul_(3))
    with pytest.warns(ropekit.SlowPathWarning, match="hooked"):
        torch.testing.assert_close(logits(patched)[0], logits(stock)[0], **CLOSE)


@pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
def test_generating_training_and_autocast():
    stock, patched = projected_pair(causal_lm(attention_bias=True))
    assert torch.equal(patched.generate(IDS, **GREEDY), stock.generate(IDS, **GREEDY))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(logits(patched)[0], logits(stock)[0], rtol=0.1, atol=0.1)
    patched.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    torch.testing.assert_close({name: p.grad for name, p in patched.named_parameters()}, gradients(stock), **CLOSE)


def test_it_compiles_into_one_graph_for_every_length():
    stock, patched = projected_pair(causal_lm(num_hidden_layers=1))
    backend, graphs = compiled_graphs()
    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad(), always_projecting():
        for ids in (IDS, IDS[:, :5].contiguous()):
            torch.testing.assert_close(compiled(ids, use_cache=False).logits, stock(ids).logits, **CLOSE)
    assert len(graphs) == 1 and graphs[0].count("aten.mm.default") == 5  # o_proj, the MLP and the head
