"""The examples and forms of docs/porting.md, against the libraries that they stand for."""

import importlib

import eager
import pytest
import torch
import torch.nn.functional as F
from manual import PAGES, python_blocks
from torch.testing import assert_close

import ropekit

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
PAGE = PAGES["porting.md"].read_text()
EXACT, INTERLEAVED = {"rtol": 0, "atol": 0}, {"pairing": "interleaved"}
ANGLES = torch.arange(6)[:, None] * eager.frequencies(32).float()


def taken(heading, names):
    """These of the variables that the first block of code under a heading leaves."""
    setup, block = (python_blocks(text)[0] for text in (PAGE, PAGE.split(f"# {heading}\n")[1]))
    variables = {}
    exec(setup + block, variables)
    return [variables[name] for name in names.split()]


def in_form(form, q, options, **variables):
    """q, rotated with the arguments that the table of forms gives."""
    arguments = PAGE.split(f"\n| {form} | `")[1].partition("`")[0]
    return eval(f"ropekit.rotate(q, None, {arguments}, **options)[0]", {**variables, **locals(), "ropekit": ropekit})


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


@pytest.mark.parametrize(("model", "inverse"), [("llama", False), ("nanochat", True)])
def test_rotate_half(model, inverse):
    q, table = torch.randn(2, 4, 6, 32).bfloat16(), ANGLES.repeat(2, 1, 2)
    cos, sin = table.cos().bfloat16(), table.sin().bfloat16()
    out = in_form("`rotate_half`", q, {"rounding": "stepwise", "inverse": inverse}, cos=cos, sin=sin)
    assert_close(out, from_transformers(model).apply_rotary_pos_emb(q, q, cos, sin)[0], **EXACT)


def test_repeated():
    q, table = torch.randn(2, 6, 4, 32).bfloat16(), ANGLES.repeat_interleave(2, -1)
    cos, sin = table.cos(), table.sin()
    out = in_form("Repeated", q, INTERLEAVED, cos=cos, sin=sin)
    assert_close(out, from_diffusers("embeddings").apply_rotary_emb(q, (cos, sin), sequence_dim=1), **EXACT)
    cohere = from_transformers("cohere").apply_rotary_pos_emb(q, q, cos[None], sin[None], unsqueeze_dim=2)
    assert_close(out, cohere[0], **EXACT)


def test_complex():
    q, table = torch.randn(2, 6, 4, 32), torch.exp(1j * ANGLES)
    out = in_form("Complex", q, INTERLEAVED, table=table)
    assert_close(out, from_transformers("llama4").apply_rotary_emb(q, q, table[None])[0])
    assert_close(out, from_diffusers("embeddings").apply_rotary_emb(q, table[None], use_real=False))


def test_matrices():
    q, cos, sin = torch.randn(2, 6, 4, 32), ANGLES.cos(), ANGLES.sin()
    table = torch.stack([cos, -sin, sin, cos], -1).view(1, 6, 1, 16, 2, 2)
    out = in_form("Matrices", q, INTERLEAVED, table=table)
    assert_close(out, from_diffusers("transformers.transformer_hidream_image").apply_rope(q, q, table)[0], **EXACT)


def test_one_tensor():
    q, positions = torch.randn(2, 6, 4, 32), torch.randint(6, (2, 6))
    table = torch.stack([ANGLES.cos(), ANGLES.sin()], -1)
    out = in_form("One tensor", q, INTERLEAVED, table=table, positions=positions)
    assert_close(out, eager.rotate(q, *table[positions].unbind(-1), False), **EXACT)


def test_angles_with_the_sequence_first():
    q = torch.randn(6, 2, 4, 32)
    out = in_form("Angles", q, {}, table=ANGLES.repeat(1, 2).view(6, 1, 1, 32))
    assert_close(out, eager.rotate(q, ANGLES.cos()[:, None], ANGLES.sin()[:, None]), **EXACT)


def test_packed_sequences():
    q, cu_seqlens, out = taken("Packed sequences", "q cu_seqlens out")
    sequences = q.split(cu_seqlens.diff().tolist())
    assert_close(out, torch.cat([eager.rotate(x, ANGLES[: len(x)].cos(), ANGLES[: len(x)].sin()) for x in sequences]))


def test_learned_frequencies():
    q, learned, out = taken("Learned frequencies", "q learned out")
    table, grad = torch.arange(6)[:, None] * learned, torch.randn_like(q)
    expected = eager.rotate(q, table.cos(), table.sin())
    assert_close(out, expected, **EXACT)
    assert_close(*(torch.autograd.grad(y, (q, learned), grad) for y in (out, expected)), rtol=1e-4, atol=1e-4)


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
    assert_close(out[:, :, :prefix], q[:, :, :prefix], **EXACT)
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
