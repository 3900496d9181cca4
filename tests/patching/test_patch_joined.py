"""`fuse_projection` on a card without the projection kernel: one matmul, on weights that lie side by side."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from watching import compiled_graphs, kernel_calls

import ropekit
from ropekit.torch_ops import joining, projection

transformers = pytest.importorskip("transformers")

from test_patch import CLOSE, GREEDY, IDS, causal_lm, gradients, logits, pair  # noqa: E402
from tiny_models import tiny_model  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
JOINED = ["joined norm"] * 2
pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")


@pytest.fixture(autouse=True)
def another_card(monkeypatch):
    monkeypatch.setattr(projection, "_cores", lambda device: 0)
    monkeypatch.setattr(projection, "is_for_joining", lambda weight: weight.device.type == DEVICE)


def models(**overrides):
    return pair(causal_lm(attention_bias=True, **overrides).to(DEVICE), fuse_projection=True)


def layers_of(model):
    attention = model.model.layers[0].self_attn
    return attention.q_proj, attention.k_proj, attention.v_proj


def matmuls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())


def assert_joined_and_right(patched, stock):
    result, calls = logits(patched)
    torch.testing.assert_close(result, logits(stock)[0], **CLOSE)
    assert calls == JOINED


def test_each_layer_runs_one_matmul_in_place_of_three():
    stock, patched = models()
    assert_joined_and_right(patched, stock)
    assert matmuls(lambda: logits(stock)) - matmuls(lambda: logits(patched)) == 2 * 2
    assert torch.equal(*[model.generate(IDS.to(DEVICE), **GREEDY) for model in (patched, stock)])


@pytest.mark.parametrize("model_type", ["llama", "glm", "hunyuan_v1_dense", "qwen3_next"])
def test_each_backend_takes_what_the_patch_hands_it(model_type, device, monkeypatch):
    """No norm; biases and partial pairs; a norm that follows; a gate."""
    monkeypatch.setattr(projection, "_triton_is_picked", lambda: False)
    monkeypatch.setattr(projection, "is_for_joining", lambda weight: True)
    layers = {"layer_types": ["full_attention"]} if model_type == "qwen3_next" else {}
    model = tiny_model(model_type, num_hidden_layers=1, **layers).to(device, torch.float16)
    stock, patched = pair(model, fuse_projection=True)
    for tokens in (1, 3):
        with torch.no_grad(), kernel_calls() as calls:
            ours, theirs = (model(IDS[:, :tokens].to(device), use_cache=False)[0] for model in (patched, stock))
        assert len(calls) == 1 and calls[0].startswith("joined")
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def test_weights_keep_their_names_values_and_objects_and_no_memory_is_added():
    model = causal_lm(attention_bias=True).to(DEVICE)
    values, parameters = copy.deepcopy(model.state_dict()), [*model.parameters()]
    before = [weakref.ref(layer.weight.untyped_storage()) for layer in layers_of(model)]
    ropekit.patch(model, fuse_projection=True)
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    weights = [layer.weight for layer in layers_of(model)]
    after = weakref.ref(memory := joining.joined(weights).untyped_storage())
    assert [each() for each in before] == [None] * 3 and memory.nbytes() == sum(each.nbytes for each in weights)
    del model, parameters, weights, memory
    gc.collect()
    assert after() is None


def test_every_way_to_save_and_copy_gives_the_same_weights(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    stock, patched = models()
    patched.save_pretrained(tmp_path)
    safetensors.save_model(patched.model, tmp_path / "base")
    torch.testing.assert_close(safetensors.load_file(tmp_path / "base", DEVICE), dict(stock.model.state_dict()))
    torch.testing.assert_close(type(stock).from_pretrained(tmp_path).to(DEVICE).state_dict(), stock.state_dict())
    assert len(pickle.dumps(layers_of(patched)[1].weight)) <= len(pickle.dumps(layers_of(stock)[1].weight)) + 16
    assert_joined_and_right(copy.deepcopy(patched), stock)
    torch.save(patched, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    ropekit.patch(loaded, fuse_projection=True)
    assert_joined_and_right(loaded, stock)


def test_loading_training_and_converting_keep_them_joined():
    stock, patched = models()
    state = {name: 0.5 * value for name, value in stock.state_dict().items()}
    for model in (stock, patched):
        model.load_state_dict(state)
        gradients(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_joined_and_right(patched.eval(), stock.eval())
    assert_joined_and_right(patched.bfloat16().float(), stock.bfloat16().float())


def test_they_move_once():
    _, patched = models()
    addresses = [each.data_ptr() for each in patched.parameters()]
    ropekit.patch(patched.to(DEVICE), fuse_projection=True)
    ropekit.unpatch(patched)
    assert addresses == [each.data_ptr() for each in patched.parameters()]


def test_a_weight_whose_memory_is_shared_stays_where_it_is():
    stock = causal_lm().to(DEVICE)
    state = (model := copy.deepcopy(stock)).state_dict()
    ropekit.patch(model, fuse_projection=True)
    for each in (state, stock.state_dict()):
        each["model.layers.0.self_attn.k_proj.weight"].mul_(-2)
    with pytest.warns(ropekit.SlowPathWarning, match="do not lie side by side"):
        assert_joined_and_right(model, stock)


CHANGES = {
    "new data": lambda q, k, v: setattr(k.weight, "data", 2 * k.weight.data),
    "a new bias": lambda q, k, v: setattr(v, "bias", nn.Parameter(torch.ones_like(v.bias))),
    "swapped": lambda q, k, v: torch.utils.swap_tensors(k.weight, v.weight),
    "tied": lambda q, k, v: setattr(v, "weight", k.weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_is_followed_with_a_warning(change):
    stock, patched = models()
    assert_joined_and_right(patched, stock)
    for model in (stock, patched):
        CHANGES[change](*layers_of(model))
    with pytest.warns(ropekit.SlowPathWarning, match="do not lie side by side"):
        assert_joined_and_right(patched, stock)


def test_many_tokens_and_a_lone_bias_take_the_plain_patch():
    _, patched = models(num_hidden_layers=1)
    with torch.no_grad(), kernel_calls() as calls:
        patched(IDS.repeat(115, 1).to(DEVICE))
        layers_of(patched)[1].bias = None
        patched(IDS.to(DEVICE))
    assert calls == ["norm"] * 2


def test_compiled_code_runs_the_one_matmul_and_follows_a_change():
    stock, patched = models(num_hidden_layers=1)
    torch.compiler.reset()
    compiled, apart, ids = *[torch.compile(each, fullgraph=True) for each in (patched, stock)], IDS.to(DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(compiled(ids, use_cache=False).logits, stock(ids).logits, **CLOSE)
        torch.testing.assert_close(*[each(ids, use_cache=False).logits for each in (compiled, apart)], **CLOSE)
        assert matmuls(lambda: apart(ids, use_cache=False)) - matmuls(lambda: compiled(ids, use_cache=False)) == 2
        for model in (stock, patched):
            CHANGES["new data"](*layers_of(model))
        with pytest.warns(ropekit.SlowPathWarning, match="do not lie side by side"):
            torch.testing.assert_close(compiled(ids, use_cache=False).logits, stock(ids).logits, **CLOSE)


def rotated(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 8)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class TwoStreams(nn.Module):
    """As in Qwen-Image, where the picture and the text have layers of their own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 16) for _ in range(6)])

    def forward(self, x, y, cos, sin):
        q, k, v, a, b, c = [layer(each) for layer, each in zip(self.layers, (x, x, x, y, y, y))]  # noqa: B905
        return rotated(q, cos, sin), rotated(k, cos, sin), v, rotated(a, cos, sin), rotated(b, cos, sin), c


def stream_inputs():
    return [torch.randn(5, *shape, device=DEVICE) for shape in ((16,), (16,), (1, 4), (1, 4))]


@torch.no_grad()
def test_the_layers_of_each_input_are_joined():
    (stock, patched), inputs = pair(TwoStreams().to(DEVICE), fuse_projection=True), stream_inputs()
    torch.testing.assert_close(patched(*inputs), stock(*inputs), **CLOSE)
    assert matmuls(lambda: patched(*inputs)) == 2


@pytest.mark.parametrize(("most", "joins"), [(64, True), (4096, False), (None, False)])
@torch.no_grad()
def test_a_compiled_length_may_have_any_range_or_no_known_value(most, joins):
    (stock, patched), inputs = pair(TwoStreams().to(DEVICE), fuse_projection=True), stream_inputs()
    for each in inputs:
        if most:
            torch._dynamo.mark_dynamic(each, 0, min=2, max=most)
        else:
            torch._dynamo.decorators.mark_unbacked(each, 0)
    backend, graphs = compiled_graphs()
    compiled = torch.compile(patched, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), stock(*inputs), **CLOSE)
    assert ("ropekit.joined_linear.default" in graphs[0]) == joins
