"""The examples of docs/porting.md, on their own tensors, against the libraries that they stand for."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ropekit

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
PAGE = (Path(__file__).parents[1] / "docs" / "porting.md").read_text()
EXACT = {"rtol": 0, "atol": 0}


def taken(heading, names):
    """These of the variables that the first block of code under a heading leaves."""
    setup, block = (
        re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1] for text in (PAGE, PAGE.split(f"# {heading}\n")[1])
    )
    variables = {}
    exec(setup + block, variables)
    return [variables[name] for name in names.split()]


def from_transformers(model):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def from_diffusers(module):
    pytest.importorskip("diffusers")
    return importlib.import_module(f"diffusers.models.{module}")


def test_half_a_head():
    q, cos, sin, out = taken("A table for half a head needs `rotary_dim`", "q cos sin out")
    # GLM takes a table in the order abab, and repeats its first half.
    cos, sin = (table[None, :, ::2].repeat(1, 1, 2) for table in (cos, sin))
    assert_close(out, from_transformers("glm").apply_rotary_pos_emb(q, q, cos, sin)[0], **EXACT)


def test_rotate_half():
    q, k, cos, sin, out = taken("`rotate_half`", "q k cos sin out")
    assert_close(out, from_transformers("llama").apply_rotary_pos_emb(q, k, cos, sin), **EXACT)
    negated = ropekit.rotate(q, k, cos, sin, head_axis=1, rounding="stepwise", inverse=True)
    assert_close(negated, from_transformers("nanochat").apply_rotary_pos_emb(q, k, cos, sin), **EXACT)


def test_repeated():
    q, cos, sin, out = taken("Repeated cos and sin", "q cos sin out")
    assert_close(out, from_diffusers("embeddings").apply_rotary_emb(q, (cos, sin), sequence_dim=1), **EXACT)
    cohere = from_transformers("cohere").apply_rotary_pos_emb(q, q, cos[None], sin[None], unsqueeze_dim=2)
    assert_close(out, cohere[0], **EXACT)


def test_complex():
    q, table, out = taken("Complex tables", "q table out")
    assert_close(out, from_transformers("llama4").apply_rotary_emb(q, q, table[None])[0])
    assert_close(out, from_diffusers("embeddings").apply_rotary_emb(q, table[None], use_real=False))


def test_matrices():
    q, table, out = taken("2 x 2 matrices", "q table out")
    assert_close(out, from_diffusers("transformers.transformer_hidream_image").apply_rope(q, q, table)[0], **EXACT)


def test_angles_by_head():
    q, weight, cos, sin, out = taken("Angles that differ by head", "q weight cos sin out")
    normalised = F.rms_norm(q, weight.shape, weight, 1e-5)
    ltx = from_diffusers("transformers.transformer_ltx").apply_rotary_emb(normalised, (cos, sin))
    assert_close(out.flatten(-2), ltx)


def test_a_head_in_parts():
    q, cos, sin, out = taken("A head in parts", "q cos sin out")
    cos, sin = (table.flatten(2) for table in (cos, sin))
    positions = torch.zeros(*q.shape[:2], 2)  # Only their number of axes is read.
    gemma = from_transformers("gemma4").apply_multidimensional_rope(q, cos, sin, positions)
    assert_close(out.flatten(-2), gemma, **EXACT)


def test_class_tokens(timm):
    q, prefix, table, out = taken("Class and register tokens", "q prefix table out")
    assert_close(out[:, :, prefix:], timm.layers.apply_rot_embed_cat(q[:, :, prefix:], table), **EXACT)


@pytest.mark.parametrize(
    "name, pairing, by_head",
    [
        ("eva02_tiny_patch14_224", "interleaved", False),
        ("vit_small_patch16_dinov3", "half", False),
        ("vit_small_patch16_rope_mixed_224", "interleaved", True),
    ],
)
def test_the_rows_for_timm(timm, name, pairing, by_head):
    model = timm.create_model(name, img_size=32, patch_size=8, embed_dim=48, depth=1, num_heads=3)
    table, q = model.rope.get_embed((4, 4)), torch.randn(2, 3, 16, 16)
    table = table[0] if by_head else table  # the first layer's
    assert table.shape == (3, 16, 32)[not by_head :]
    sin, cos = (table[None] if by_head else table).chunk(2, -1)
    expected = timm.layers.apply_rot_embed_cat(q, table, half=model.blocks[0].attn.rotate_half)
    assert_close(ropekit.rotate(q, None, cos, sin, pairing=pairing, head_axis=1)[0], expected, **EXACT)


@pytest.mark.parametrize("learns", [False, True])
def test_q_is_kept_only_for_learned_tables(learns):
    q, table = torch.randn(6, 4, 32, requires_grad=True), torch.randn(6, 16, requires_grad=learns)
    cos, sin, saved = table.cos(), table.sin(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        ropekit.rotate(q, None, cos, sin)
    assert (q.shape in saved) == learns


def test_the_table_links_to_headings():
    headings = {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in re.findall(r"^#+ (.*)", PAGE, re.M)}
    assert set(re.findall(r"^\[.*\]: #(.*)", PAGE, re.M)) <= headings
