"""vLLM's functions and layers, with no vLLM installed. test_vllm.py compares them with the real ones."""

import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close

from ropekit.compat import vllm
from ropekit.plans import cache as plans

BF16 = torch.bfloat16


def packed(device, *tokens):
    """positions, a qkv of 3 + 1 + 1 heads of 16, its q and k, and a table for half of each head."""
    qkv = randn(device, *tokens, 80)
    return torch.randint(20, tokens, device=device), qkv, qkv[..., :48], qkv[..., 48:64], randn(device, 40, 8)


def test_rotary_embedding_overwrites_only_q_and_k_at_any_length(device):
    for tokens in (5, 7, 1, 0):
        positions, qkv, q, k, table = packed(device, tokens)
        expected = qkv.clone()
        if tokens:
            expected[:, :64] = eager.rotate_flat(qkv[:, :64], 16, table[positions])
        twin = qkv.clone()
        assert vllm.rotary_embedding(positions, q, k, 16, table, True) is None
        vllm.rotary_embedding_neox(positions, twin[:, :48], twin[:, 48:64], 16, table)
        assert_same((qkv, twin), (expected, expected))


@pytest.mark.parametrize("positions_shape", [(6,), (2, 3)])
@pytest.mark.parametrize("shape", [(6, 32), (6, 2, 16), (2, 3, 32), (2, 3, 2, 16)])
def test_tokens_and_heads_may_each_be_flat(positions_shape, shape):
    positions, q, table = torch.randint(9, positions_shape), randn("cpu", *shape), randn("cpu", 9, 8)
    expected = eager.rotate_flat(q, 16, table[positions])
    vllm.rotary_embedding(positions, q, None, 16, table, True)
    assert_same(q, expected)


def test_inverse_of_a_padded_heads_last_values_from_a_float32_table(device):
    positions, table = torch.randint(9, (5,), device=device), randn(device, 9, 8, dtype=torch.float32)
    padded = randn(device, 5, 3, 24)
    cos, sin = table[positions].chunk(2, -1)
    expected = eager.rotate(padded.float(), cos, -sin, neox=False, start=8).to(BF16)
    vllm.rotary_embedding(positions, padded[..., :16], None, 16, table, False, rope_dim_offset=8, inverse=True)
    assert_same(padded, expected)


def test_batched_rotary_embedding_adds_flat_offsets(device):
    positions, qkv, q, k, table = packed(device, 2, 3)
    offsets = torch.randint(20, (6,), device=device)
    expected = eager.rotate_flat(qkv[..., :64], 16, table[positions + offsets.view(2, 3)])
    vllm.batched_rotary_embedding(positions, q, k, 16, table, True, 8, offsets)
    assert_same(qkv[..., :64], expected)


@pytest.mark.parametrize("neox", [True, False])
def test_fused_qk_norm_rope(device, neox):
    positions, qkv, _, _, table = packed(device, 5)
    weights, heads = randn(device, 2, 16), qkv.view(5, 5, 16)
    normed = torch.cat(
        [eager.rms_norm(heads[:, :3], weights[0], 0.1), eager.rms_norm(heads[:, 3:4], weights[1], 0.1)], 1
    )
    expected, v = eager.rotate_once(normed, *table[positions].chunk(2, -1), neox), heads[:, 4].clone()
    vllm.fused_qk_norm_rope(qkv, 3, 1, 1, 16, 0.1, *weights, table, neox, positions)
    assert_close(heads[:, :4], expected.to(BF16))
    assert_same(heads[:, 4], v)


@pytest.mark.parametrize(
    ("name", "dtype", "memory"),
    [
        ("auto", BF16, BF16),
        ("fp8", torch.float8_e4m3fn, torch.uint8),
        ("fp8_e5m2", torch.float8_e5m2, torch.float8_e5m2),
        ("fp8", torch.float8_e4m3fnuz, torch.float8_e4m3fnuz),
    ],
)
def test_mla_rotates_and_stores_the_tokens_that_have_a_slot(device, name, dtype, memory):
    positions, table = torch.randint(9, (5,), device=device), randn(device, 9, 8)
    q, latent, scale = randn(device, 5, 3, 24)[..., 16:], randn(device, 5, 20), torch.tensor([2.0**-8], device=device)
    kv_c, k = latent[:, :12], latent[:, 12:]
    cache = randn(device, 3, 4, 20).to(dtype)
    expected_q, expected_k, expected_cache = q.clone(), k.clone(), cache.float().view(12, 20)
    expected_q[:4], expected_k[:4] = (eager.rotate_flat(x[:4], 8, table[positions[:4]], False) for x in (q, k))
    rows = torch.cat([kv_c, expected_k], -1)[[0, 2, 3]]
    expected_cache[[9, 0, 6]] = (rows if name == "auto" else eager.to_fp8(rows / scale, dtype)).float()

    slots = torch.tensor([9, -1, 0, 6], device=device)  # The fifth token is padding.
    vllm.concat_and_cache_mla_rope_fused(positions, q, k, kv_c, table, False, slots, cache.view(memory), name, scale)
    assert_same((q, k, cache.float().view(12, 20)), (expected_q, expected_k, expected_cache))


@pytest.mark.parametrize(
    ("card", "name", "dtype"),
    [
        ("gfx942:sramecc+:xnack-", "fp8", torch.float8_e4m3fnuz),
        ("gfx942", "fp8_e5m2", torch.float8_e5m2fnuz),
        ("gfx950", "fp8_e4m3", torch.float8_e4m3fn),
    ],
)
def test_a_uint8_cache_gets_the_format_that_vllm_reads_on_the_card(monkeypatch, card, name, dtype):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    for tokens in (5, 7):
        q, k, kv_c = randn("cpu", tokens, 3, 8), randn("cpu", tokens, 8), randn("cpu", tokens, 12)
        kv_c[0, :3] = torch.tensor([-0.0, -1e-9, 1e9])
        slots, table, cache = torch.arange(tokens), randn("cpu", 9, 8), torch.zeros(1, 7, 20, dtype=torch.uint8)
        with mock.patch.dict(plans._plans, clear=True):
            vllm.concat_and_cache_mla_rope_fused(slots, q, k, kv_c, table, True, slots, cache, name, torch.ones(1))
        assert torch.equal(cache[0, :tokens], eager.to_fp8(torch.cat([kv_c, k], -1), dtype).view(torch.uint8))


def mla(qkv, table, name="auto", width=16, slot=0):
    cache, slots = torch.zeros(2, 4, width, dtype=BF16), torch.tensor([1, 2, 3, 4, slot])
    tensors = (qkv.view(5, 10, 8)[:, :3], qkv[:, 48:56], qkv[:, 64:72], table, True, slots, cache)
    vllm.concat_and_cache_mla_rope_fused(torch.arange(5), *tensors, name, torch.ones(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, x, t: vllm.rotary_embedding(p, x, None, 32, t, True), ValueError, r"query has shape \[5, 80\]"),
        (lambda p, x, t: vllm.rotary_embedding(p, x, x[:4], 16, t, True), ValueError, "key has shape"),
        (lambda p, x, t: vllm.rotary_embedding(p, x, x, 16, t, True), ValueError, "overlap"),
        (lambda p, x, t: vllm.rotary_embedding(p, x, None, 0, t, True), ValueError, "head_size is 0"),
        (lambda p, x, t: vllm.rotary_embedding(p, x, None, 4, t, True), ValueError, "rotary_dim 8"),
        (lambda p, x, t: vllm.rotary_embedding(p, x, None, 16, t[None], True), ValueError, "cos_sin_cache has shape"),
        (lambda p, x, t: vllm.rotary_embedding(None, x, None, 16, t, True), TypeError, "positions must be a tensor"),
        (lambda p, x, t: vllm.rotary_embedding(p + 40, x, None, 16, t, True), IndexError, "40 rows"),
        (lambda p, x, t: vllm.batched_rotary_embedding(p, x, None, 16, t, True, 16, p), ValueError, "rot_dim is 16"),
        (lambda p, x, t: vllm.batched_rotary_embedding(p, x, None, 16, t, True, 8, p[:1]), ValueError, "offsets"),
        (lambda p, x, t: vllm.fused_qk_norm_rope(x, 3, 1, 2, 16, 0.1, t, t, t, True, p), ValueError, "qkv has shape"),
        (lambda p, x, t: mla(x, t, "fp8_ds_mla"), ValueError, "kv_cache_dtype is 'fp8_ds_mla'"),
        (lambda p, x, t: mla(x, t, "fp8"), TypeError, "kv_cache has dtype"),
        (lambda p, x, t: mla(x, t, width=24), ValueError, "kv_cache has shape"),
        (lambda p, x, t: mla(x, t, slot=8), IndexError, "8 slots"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, error, message):
    positions, qkv, _, _, table = packed("cpu", 5)
    before = qkv.clone()
    with pytest.raises(error, match=message):
        call(positions, qkv, table)
    assert_same(qkv, before)


def test_layer_overwrites_and_forward_native_does_not(device):
    layer = vllm.RotaryEmbedding(16, 8, 40, 10_000, True, BF16)
    positions, _, q, k, _ = packed(device, 5)
    rows = eager.table(positions, eager.frequencies(8)).to(BF16)
    expected, before = [eager.rotate_flat(x, 16, rows) for x in (q, k)], q.clone()
    assert_same(layer.forward_native(positions, q, k), expected)
    assert_same(q, before)
    results = layer(positions, q, k)
    assert results[0] is q and results[1] is k
    assert_same(results, expected)
    assert layer.cos_sin_cache.device == q.device and not layer.state_dict()


def test_forward_native_is_differentiable():
    layer, positions = vllm.RotaryEmbedding(4, 2, 9, 100, False, torch.float64), torch.tensor([3, 8])
    q, k = (torch.randn(2, width, dtype=torch.float64, requires_grad=True) for width in (8, 4))
    assert torch.autograd.gradcheck(lambda q, k: layer.forward_native(positions, q, k), (q, k))
    assert layer.forward_native(positions, q)[1] is None


def test_offsets_choose_among_linear_factors():
    layer = vllm.LinearScalingRotaryEmbedding(8, 8, 10, 10_000, True, [1, 2, 4], torch.float32)
    assert layer.scaling_factor_to_offset == {1: 0, 2: 10, 4: 30}
    positions, q = torch.tensor([9, 19, 39]), torch.randn(3, 16)
    rows = eager.table(positions / torch.tensor([1, 2, 4]), eager.frequencies(8)).float()
    expected = eager.rotate_flat(q, 8, rows)
    assert_close(layer(positions, q, offsets=torch.tensor([0, 10, 30]))[0], expected)


def test_scaled_tables_hold_known_values():
    dynamic = vllm.DynamicNTKScalingRotaryEmbedding(4, 4, 64, 16, 10_000, True, 2, torch.float64).cos_sin_cache
    assert dynamic.shape == (64, 4) and dynamic[1, 3].asin() == pytest.approx(0.001428571)
    yarn = vllm.YaRNScalingRotaryEmbedding(64, 64, 4096, 150_000, True, 32, BF16, truncate=False).cos_sin_cache
    assert yarn.shape == (131072, 64)
    angle = 131071 * torch.tensor(0.006794959, dtype=torch.float64)
    assert_close(yarn[-1, [12, 44]], (1.3465736 * torch.stack([angle.cos(), angle.sin()])).to(BF16))


@pytest.mark.parametrize(("interleaved", "axis_of_pair"), [(False, [0, 0, 1, 2]), (True, [0, 1, 2, 0])])
def test_mrope_layer(device, interleaved, axis_of_pair):
    layer = vllm.MRotaryEmbedding(16, 8, 10, 100, True, BF16, [2, 1, 1], interleaved).to(device)
    _, _, q, k, _ = packed(device, 5)
    positions, table = torch.randint(40, (3, 5), device=device), layer.cos_sin_cache
    for given, rows in (
        (positions, eager.mrope_rows(table, positions, axis_of_pair)),
        (positions[0], table[positions[0]]),
    ):
        expected = [eager.rotate_flat(x, 16, rows) for x in (q, k)]
        assert_same(layer(given, q, k), expected)


def test_get_rope_shares_layers_and_takes_the_older_arguments():
    scaling = {"rope_type": "linear", "factor": 2.0}
    layer = vllm.get_rope(16, 12, False, {**scaling, "rope_theta": 500, "partial_rotary_factor": 0.5}, BF16)
    assert layer is vllm.get_rope(16, 12, False, {"partial_rotary_factor": 0.5, "rope_theta": 500, **scaling}, BF16)
    assert_same(layer.cos_sin_cache, eager.table(torch.arange(24) / 2, eager.frequencies(8, 500)).to(BF16))
    older = vllm.get_rope(16, 8, 12, 500, False, scaling, BF16)
    by_name = vllm.get_rope(
        16, rotary_dim=8, max_position=12, base=500, is_neox_style=False, rope_scaling=scaling, dtype=BF16
    )
    assert by_name is older
    for other in (older, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(other) is vllm.LinearScalingRotaryEmbedding and not other.is_neox_style
        assert_same(other.cos_sin_cache, layer.cos_sin_cache)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"rope_type": "mllama4"}, ValueError, "rope_type is 'mllama4'"),
        ({"rope_type": "yarn", "factor": 2}, ValueError, "lacks 'original_max_position_embeddings'"),
        ({"use_fope": True}, NotImplementedError, "use_fope"),
        ({"partial_rotary_factor": 2}, ValueError, "partial_rotary_factor is 2"),
        ({"mrope_section": [1, 1, 1]}, ValueError, "expected a sum of"),
        ({"full_attention": {"rope_theta": 100}}, ValueError, "a block for each of"),
    ],
)
def test_get_rope_refuses_what_it_cannot_build(parameters, error, message):
    with pytest.raises(error, match=message):
        vllm.get_rope(16, 8, rope_parameters=parameters)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), torch.inference_mode])
def test_a_layer_keeps_its_table_however_its_model_was_built(context, monkeypatch):
    monkeypatch.setattr(vllm._factory, "_built", {})
    with context():
        layer = vllm.get_rope(16, 9)
    expected = vllm.RotaryEmbedding(16, 16, 9, 10_000, True, torch.float32).cos_sin_cache
    assert vllm.get_rope(16, 9) is layer
    layer.forward_native(torch.arange(5), torch.ones(5, 32, requires_grad=True))[0].sum().backward()
    assert torch.equal(layer.to("meta").to_empty(device="cpu").cos_sin_cache, expected)
    assert torch.equal(layer.half().cos_sin_cache, expected.half())


def test_a_subclass_gives_its_own_frequencies_or_table():
    def halved(self, base):
        return eager.frequencies(self.rotary_dim, base) / 2

    def doubled(self):
        return 2 * vllm.RotaryEmbedding._compute_cos_sin_cache(self)

    plain = type("Own", (vllm.RotaryEmbedding,), {"_compute_inv_freq": halved})(8, 8, 9, 100, True, torch.float64)
    assert_close(plain.cos_sin_cache, eager.table(torch.arange(9) / 2, eager.frequencies(8, 100)))
    yarn, arguments = vllm.YaRNScalingRotaryEmbedding, (8, 8, 9, 100, True, 4, BF16)
    own = type("Own", (yarn,), {"_compute_cos_sin_cache": doubled})(*arguments)
    assert_same(own.cos_sin_cache, 2 * yarn(*arguments).cos_sin_cache)
    with pytest.raises(NotImplementedError, match="overrides _compute_inv_freq"):
        type("Own", (yarn,), {"_compute_inv_freq": halved})(*arguments)


def test_assigned_attributes_count_where_they_do_in_vllm():
    layer = vllm.MRotaryEmbedding(16, 8, 9, 100, True, BF16, [2, 1, 1], scaling_factor=2)
    other = vllm.MRotaryEmbedding(8, 8, 10, 500, False, BF16, [1, 2, 1], True, scaling_factor=2, beta_fast=4)
    positions, q = torch.randint(72, (3, 5)), randn("cpu", 5, 32)
    layer(positions, q.clone())
    names = "head_size max_position_embeddings base is_neox_style mrope_section mrope_interleaved beta_fast"
    for name in names.split():
        setattr(layer, name, getattr(other, name))
    layer.cos_sin_cache = layer._compute_cos_sin_cache()
    assert_same(layer(positions, q.clone())[0], other(positions, q.clone())[0])


def test_yarn_layers_tell_their_mscale():
    assert vllm.YaRNScalingRotaryEmbedding(16, 16, 9, 100, True, 4, torch.float32).mscale == pytest.approx(1.138629)


def test_token_axes_that_cannot_be_merged_are_named():
    with pytest.raises(ValueError, match=r"query has shape \[2, 5, 32\].*give positions those axes"):
        vllm.rotary_embedding(
            torch.arange(10), torch.ones(5, 2, 32).transpose(0, 1), None, 16, torch.ones(10, 16), True
        )


@pytest.mark.parametrize(("length", "error"), [(64.0, TypeError), (0, ValueError)])
def test_a_bad_length_is_named(length, error):
    with pytest.raises(error, match="max_position_embeddings"):
        vllm.RotaryEmbedding(16, 16, length, 100, True, torch.float32)
