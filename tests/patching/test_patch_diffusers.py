"""patch on diffusers' models and pipelines, and what their users do next."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import randn
from watching import LAUNCH, compiled_graphs, kernel_calls

import ropekit
from ropekit.torch_ops import projection

diffusers = pytest.importorskip("diffusers")

from diffusers.models import embeddings  # noqa: E402
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
FLUX = HEADS | {"num_single_layers": 1, "joint_attention_dim": 6, "pooled_projection_dim": 6, "in_channels": 4}
FLUX |= {"axes_dims_rope": (4, 4, 8)}
VIDEO = HEADS | {"in_channels": 3, "out_channels": 3}

# By class: its configuration, the shape of a sample's latents, further inputs, and the launches of a step.
MODELS = {
    "FluxTransformer2DModel": (  # a shared global; the text joins the image between norm and rotation
        FLUX, (10, 4),
        lambda: {"img_ids": 9 * randn(10, 3), "txt_ids": 9 * randn(7, 3), "pooled_projections": randn(3, 6)},
        ["plain", "norm"],
    ),
    "QwenImageTransformer2DModel": (  # complex tables, one for each stream
        HEADS | {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 6, "axes_dims_rope": (4, 4, 8)}, (10, 4),
        lambda: {"img_shapes": [[(1, 2, 5)]] * 3},
        ["norm", "norm"],
    ),
    "WanTransformer3DModel": (  # a closure; a norm across heads
        VIDEO | {"text_dim": 6, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}, (3, 2, 4, 10), dict, ["norm"],
    ),
    "LTXVideoTransformer3DModel": (  # no axis of heads, and angles that differ by head
        VIDEO | {"cross_attention_dim": 32, "caption_channels": 6}, (20, 3),
        lambda: {"encoder_attention_mask": None, "num_frames": 2, "height": 2, "width": 5},
        ["norm"],
    ),
    "CogVideoXTransformer3DModel": (  # a local import; only a slice rotates, and is assigned back
        VIDEO | {"time_embed_dim": 6, "text_embed_dim": 6, "use_rotary_positional_embeddings": True}, (2, 3, 4, 10),
        lambda: {"image_rotary_emb": embeddings.get_3d_rotary_pos_embed(16, ((0, 0), (2, 5)), (2, 5), 2)},
        ["plain", "plain"],
    ),
    "MochiTransformer3DModel": (  # a closure on even and odd values; angles that differ by head
        VIDEO | {"pooled_projection_dim": 8, "text_embed_dim": 8, "time_embed_dim": 4, "max_sequence_length": 7},
        (3, 2, 4, 10),
        lambda: {"encoder_hidden_states": randn(3, 7, 8), "encoder_attention_mask": torch.ones(3, 7).bool()},
        ["norm"],
    ),
    "Lumina2Transformer2DModel": (  # a complex product; fewer heads of k
        {"in_channels": 3, "hidden_size": 48, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 3,
         "num_kv_heads": 1, "multiple_of": 2, "axes_dim_rope": (4, 6, 6), "axes_lens": (16, 16, 16), "cap_feat_dim": 6},
        (3, 4, 10), lambda: {"encoder_attention_mask": torch.ones(3, 7).bool()}, ["norm"] * 3,
    ),
    "HunyuanVideoTransformer3DModel": (  # only a slice rotates in the single stream, and is joined again
        VIDEO | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 6, "pooled_projection_dim": 6,
                 "rope_axes_dim": (4, 6, 6), "guidance_embeds": False},
        (3, 2, 4, 10),
        lambda: {"encoder_attention_mask": torch.ones(3, 7), "pooled_projections": randn(3, 6)}, ["norm", "plain"],
    ),
    "PRXTransformer2DModel": (  # 2 x 2 matrices
        {"in_channels": 3, "context_in_dim": 6, "hidden_size": 32, "num_heads": 2, "depth": 1, "axes_dim": [6, 10]},
        (3, 4, 10), dict, ["norm"],
    ),
}  # fmt: skip
NAMES = {name.split("Transformer")[0]: name for name in MODELS}


def built(name):
    """A model, and a function that runs a step of it, giving the result and the launches."""
    config, latents, more, _ = MODELS[NAMES[name]]
    model = getattr(diffusers, NAMES[name])(**config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(parameter.dim() == 1, parameter.shape[-1] ** -0.5)
    inputs = {"hidden_states": randn(3, *latents), "encoder_hidden_states": randn(3, 7, 6), "timestep": torch.rand(3)}
    inputs |= more()

    def step(model):
        dtype = next(model.parameters()).dtype
        given = {key: x.to(dtype) if "states" in key or "pooled" in key else x for key, x in inputs.items()}
        with kernel_calls() as calls:
            return model(**given, return_dict=False)[0], calls

    return model, step


def trained(model, step):
    result, calls = step(model)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return (result, torch.autograd.grad(result.sin().sum(), learning, allow_unused=True)), calls


def assert_alike(patched, stock, step, launches=("plain", "norm")):
    with torch.no_grad():
        result, calls = step(patched)
        torch.testing.assert_close(result, step(stock)[0], **CLOSE)
    assert calls == list(launches)


def test_a_processors_projections_are_joined_on_another_card(monkeypatch):
    monkeypatch.setattr(projection, "is_for_joining", lambda weight: True)
    stock, step = built("Flux")
    ropekit.patch(patched := copy.deepcopy(stock), fuse_projection=True)
    assert_alike(patched, stock, step, ["plain", "joined norm"])


@pytest.fixture
def flux():
    stock, step = built("Flux")
    ropekit.patch(patched := copy.deepcopy(stock))
    return patched, stock, step


@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_model(name):
    stock, step = built(name)
    report = ropekit.patch(patched := copy.deepcopy(stock))
    ours, calls = trained(patched, step)
    assert calls == MODELS[NAMES[name]][3] and bool(report.fused) == ("norm" in calls) and not report.skipped
    torch.testing.assert_close(ours, trained(stock, step)[0], **CLOSE)

    if name in ("QwenImage", "Lumina2"):
        with pytest.warns(UserWarning, match="only to a rounding"):
            assert not ropekit.patch(patched, fuse_norm=False).patched
    else:
        assert ropekit.patch(patched, fuse_norm=False).patched == report.patched
    with torch.no_grad():
        assert torch.equal(step(patched.bfloat16())[0], step(stock.bfloat16())[0])


def pipeline(steps=3):
    parts = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=built("Flux")[0], **parts)
    pipe.set_progress_bar_config(disable=True)
    given = {"prompt_embeds": randn(1, 7, 6), "pooled_prompt_embeds": randn(1, 6), "latents": randn(1, 12, 4)}
    options = {"height": 64, "width": 48, "num_inference_steps": steps, "output_type": "latent"}

    def picture():
        inputs = {key: x.bfloat16().to(pipe.transformer.dtype) for key, x in given.items()}
        with kernel_calls() as calls:
            return pipe(**inputs, **options).images, calls

    return pipe.to(torch.bfloat16), picture


def test_a_seeded_pipeline_keeps_every_bit_over_all_its_steps():
    pytest.importorskip("transformers")
    pipe, picture = pipeline()
    expected = picture()[0]
    report = ropekit.patch(pipe, fuse_norm=False)
    assert report.patched == ["transformer.transformer_blocks.0.attn", "transformer.single_transformer_blocks.0.attn"]
    result, calls = picture()
    assert torch.equal(result, expected) and calls == ["plain"] * 6
    ropekit.unpatch(pipe)
    assert picture()[1] == []


def test_a_picture_with_the_norm_fused_is_as_near_float32s_as_the_stock_one():
    pytest.importorskip("transformers")
    pipe, picture = pipeline(steps=28)
    stock = picture()[0].float()
    assert ropekit.patch(pipe).fused
    fused = picture()[0].float()
    ropekit.unpatch(pipe.to(torch.float32))
    exact = picture()[0]
    errors = [float((a - b).norm() / b.norm()) for a, b in ((stock, exact), (fused, exact), (fused, stock))]
    print("stock and fused against float32, and fused against stock:", errors)
    assert errors[2] > 0 and errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
def test_cpu_offloading(by_layer, patch_first):
    accelerate, _ = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    pipe, picture = pipeline()
    expected = picture()[0]
    offload = functools.partial(pipe.enable_model_cpu_offload, device="cpu")
    if by_layer:  # What enable_sequential_cpu_offload does, which cannot run on a CPU.
        offload = functools.partial(accelerate.cpu_offload, pipe.transformer, torch.device("cpu"))
    steps = [offload, lambda: ropekit.patch(pipe, fuse_norm=False)]
    for each in steps[:: -1 if patch_first else 1]:
        each()
    for _ in range(2):  # A pipeline takes its hooks off and puts them on again after each call.
        result, calls = picture()
        assert torch.equal(result, expected) and calls == ["plain"] * 6


@pytest.mark.parametrize("kind, launches", [("block_level", ["plain", "norm"]), ("leaf_level", ["plain", "plain"])])
def test_group_offloading(flux, kind, launches):
    patched, stock, step = flux
    patched.enable_group_offload(torch.device("cpu"), offload_type=kind, num_blocks_per_group=1)
    with contextlib.nullcontext() if "norm" in launches else pytest.warns(ropekit.SlowPathWarning, match="offloaded"):
        assert_alike(patched, stock, step, launches)
    assert bool(ropekit.patch(patched).fused) == ("norm" in launches)
    assert_alike(patched, stock, step, launches)


def test_lora_with_gradient_checkpointing(flux):
    peft = pytest.importorskip("peft")
    *models, step = flux
    for model in models:
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    models[0].enable_gradient_checkpointing()
    (ours, calls), (theirs, _) = (trained(model.train(), step) for model in models)
    torch.testing.assert_close(ours, theirs, **CLOSE)
    assert calls == ["plain", "norm"]


@pytest.mark.parametrize("name", ["Flux", "Wan", "CogVideoX"])  # The last gets new processors.
def test_fuse_qkv_projections(name):
    stock, step = built(name)
    ropekit.patch(patched := copy.deepcopy(stock))
    for change in (patched.fuse_qkv_projections, patched.unfuse_qkv_projections):
        change()
        assert_alike(patched, stock, step, MODELS[NAMES[name]][3])


class Unrotated:
    def __call__(self, attention, x, text=None, mask=None, image_rotary_emb=None):
        return x if text is None else (x, text)


def test_attention_backends_and_processors(flux):
    patched, stock, step = flux
    patched.set_attention_backend("_native_math")
    assert_alike(*flux)
    patched.set_attention_backend("native")
    patched.set_attn_processor(Unrotated())
    with pytest.warns(ropekit.SlowPathWarning, match="no rotation is found"):
        assert step(patched)[1] == []
    shared = FluxAttnProcessor()
    for model in (patched, stock):
        model.set_attn_processor(shared)
    assert_alike(*flux)
    assert type(shared) is FluxAttnProcessor and step(stock)[1] == []  # Some hooks look a processor's class up.


def test_saving_and_copying(flux, tmp_path):
    patched, stock, step = flux
    for name, model in (("patched", patched), ("stock", stock)):
        model.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1] and len(files[0]) == 2
    for clone in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_alike(clone, stock, step)


def test_repeated_blocks_compile_once_and_into_one_graph(monkeypatch):
    name = "QwenImage"
    monkeypatch.setitem(MODELS[NAMES[name]][0], "num_layers", 2)
    stock, step = built(name)
    ropekit.patch(patched := copy.deepcopy(stock))
    backend, graphs = compiled_graphs()
    patched.compile_repeated_blocks(backend=backend, fullgraph=True)
    with torch.no_grad(), ropekit.use_backend("cpu"):
        torch.testing.assert_close(step(patched)[0], step(stock)[0], **CLOSE)
    assert len(graphs) == 1 and graphs[0].count(LAUNCH) == len(MODELS[NAMES[name]][3])
