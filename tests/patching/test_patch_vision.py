"""Vision models, where class, register and pointer tokens do not rotate, or the heads have angles of their own."""

import copy
import importlib
import importlib.util

import pytest
import torch
from watching import kernel_calls

import ropekit

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
SMALL = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3}
SMALL |= {"image_size": 16, "patch_size": 4}


def check(model, forward, layers, fused=False):
    """Every bit in bfloat16, a launch or two in each layer, and gradients."""
    stock, patched = model.eval(), copy.deepcopy(model)
    report = ropekit.patch(patched)
    attention = [name for name in report.patched if name != "rope"]  # timm's tables have a forward that is not used.
    assert (len(attention), len(report.fused), report.skipped) == (layers, layers * fused, {})
    results = []
    for each in (patched, stock):
        torch.manual_seed(0)
        result = forward(each, torch.float32)
        results.append((result, torch.autograd.grad(result.sin().sum(), [*each.parameters()], allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

    ropekit.patch(patched, fuse_norm=False)
    results = []
    with torch.no_grad(), kernel_calls() as calls:
        for each in (patched, stock):
            torch.manual_seed(0)
            results.append(forward(each.bfloat16(), torch.bfloat16))
    assert torch.equal(*results) and layers <= len(calls) <= 2 * layers


def on_pixels(model, dtype):
    return model(torch.randn(2, 3, 16, 16, dtype=dtype))[0]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_dinov3(transformers):
    check(transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**SMALL, num_register_tokens=4)), on_pixels, 2)


def test_sam3(transformers):
    config = transformers.Sam3ViTConfig(**SMALL, pretrain_image_size=16, window_size=2, global_attn_indexes=[1])
    check(transformers.Sam3ViTModel(config), on_pixels, 2)


@pytest.mark.parametrize("frames, pointers", [(2, 4), (1, 0)])
def test_sam2s_memory(transformers, frames, pointers):
    def forward(model, dtype):
        features, memory = (torch.randn(2, n, 1, w, dtype=dtype) for n, w in ((16, 32), (16 * frames + pointers, 64)))
        return model(features[0], memory[0], features[1], memory[1], num_object_pointer_tokens=pointers)

    sizes = {"hidden_size": 32, "num_layers": 1, "feed_forward_hidden_size": 32, "rope_feat_sizes": [4, 4]}
    config = transformers.Sam2VideoConfig(**{f"memory_attention_{key}": value for key, value in sizes.items()})
    check(transformers.models.sam2_video.modeling_sam2_video.Sam2VideoMemoryAttention(config), forward, 2)


@pytest.mark.parametrize(
    "family, name, fused",
    [("qwen2_vl", "Qwen2VisionTransformerPretrainedModel", False), ("glm_ocr", "GlmOcrVisionModel", True)],
)
def test_the_tower_of_a_language_model(transformers, family, name, fused):
    sizes = {"embed_dim": 32} if family == "qwen2_vl" else {"intermediate_size": 32, "out_hidden_size": 32}
    config = transformers.CONFIG_MAPPING[f"{family}_vision"](depth=1, hidden_size=32, num_heads=2, **sizes)
    tower = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    grid = torch.tensor([[1, 4, 4]])
    check(tower, lambda model, dtype: model(torch.randn(16, 3 * 2 * 14 * 14, dtype=dtype), grid)[0], 1, fused)


@pytest.mark.parametrize(
    "name", ["eva02_tiny_patch14_224", "vit_small_patch16_dinov3", "vit_small_patch16_rope_mixed_224"]
)
def test_timm(timm, name):
    model = timm.create_model(name, img_size=32, patch_size=8, embed_dim=48, depth=2, num_heads=3)
    try:
        copy.deepcopy(model).bfloat16().forward_features(torch.randn(2, 3, 32, 32, dtype=torch.bfloat16))
    except RuntimeError as error:
        pytest.skip(f"timm {timm.__version__} cannot run this model in bfloat16 by itself: {error}")
    check(model, lambda model, dtype: model.forward_features(torch.randn(2, 3, 32, 32, dtype=dtype)), 2)
