"""The adapters for LMDeploy, vllm-ascend, the kernel hub's `rotary` and Liger."""

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close

from ropekit.compat import ascend, hf_rotary, liger, lmdeploy


def test_the_hubs_call_does_not_read_half_a_heads_table_as_pairs():
    q, angles = torch.randn(1, 2, 5, 24), torch.randn(1, 5, 6).repeat(1, 1, 2)
    with pytest.raises(ValueError, match="each angle twice"):
        hf_rotary.apply_rotary_transformers(q, q, angles.cos(), angles.sin())


def test_lmdeploy_fused_rotary_emb_needs_no_table(device):
    q, k = randn(device, 2, 3, 4, 16, dtype=torch.float16), randn(device, 2, 3, 2, 16, dtype=torch.float16)
    positions, inv_freq = torch.randint(4000, (2, 3), device=device), eager.frequencies(16).float().to(device)
    angles = (positions / 4)[..., None] * inv_freq
    expected = [eager.rotate(x, angles.cos().half(), angles.sin().half()) for x in (q, k)]
    new = lmdeploy.fused_rotary_emb(q, k, positions, inv_freq, 4.0)
    assert_close(new, expected, atol=4e-3, rtol=0)  # A last bit of cos or sin may round the other way.
    out_k = torch.empty_like(k)
    assert lmdeploy.fused_rotary_emb(q, k, positions, inv_freq, 4.0, out_k=out_k)[1] is out_k
    assert lmdeploy.fused_rotary_emb(q, k, positions, inv_freq, 4.0, q, k)[0] is q
    assert_same((q, k, out_k), (*new, new[1]))


def test_lmdeploy_tables_may_have_different_halves(device):
    q, k, (cos, sin) = randn(device, 5, 3, 16), randn(device, 5, 1, 16), randn(device, 2, 5, 8)
    expected = [x.clone() for x in (q, k)]
    for x in expected:
        x[..., :8] = x[..., :8] * cos[:, None] + torch.cat([-x[..., 4:8], x[..., :4]], -1) * sin[:, None]
    assert_same(lmdeploy.apply_rotary_pos_emb(q, k, cos[None], sin[None]), expected)
    assert lmdeploy.apply_rotary_pos_emb(q, k, cos, sin, q, k)[1] is k
    assert_same((q, k), expected)


@pytest.mark.parametrize("tokens", [(6,), (1, 6), (2, 3)])
@pytest.mark.parametrize("rows", [(6,), (6, 1), (1, 6), (1, 6, 1), (2, 3), (3, 2, 1)])
@pytest.mark.parametrize("complex_mode", [False, True])
def test_lmdeploy_reads_a_table_as_a_list_of_rows(tokens, rows, complex_mode):
    q, k, tables = randn("cpu", 6, 6, 16), randn("cpu", 6, 1, 16), randn("cpu", 2, 6, 8)
    expected = [x.unflatten(0, tokens) for x in lmdeploy.apply_rotary_pos_emb(q, k, *tables, None, None, complex_mode)]
    q, k, tables = q.unflatten(0, tokens), k.unflatten(0, tokens), tables.unflatten(1, rows)
    strided = tables.transpose(1, 2).contiguous().transpose(1, 2)
    assert_same(lmdeploy.apply_rotary_pos_emb(q, k, *tables, complex_mode=complex_mode), expected)
    assert_same(lmdeploy.apply_rotary_pos_emb(q, k, *strided, q, k, complex_mode), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_lmdeploy_moves_tables_to_qs_device(compiled):
    device, function = "cuda" if torch.cuda.is_available() else "meta", lmdeploy.apply_rotary_pos_emb
    (q, k), (cos, sin) = randn(device, 2, 5, 3, 16), randn("cpu", 2, 5, 16)
    expected = function(q, k, cos.to(device), sin.to(device))
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    assert_same(function(q, k, cos, sin), expected)


def test_lmdeploy_complex_mode(device):
    q, k, (cos, sin) = randn(device, 5, 3, 16), randn(device, 5, 1, 16), randn(device, 2, 5, 8)
    expected = [eager.rotate(x, cos, sin, neox=False) for x in (q, k)]
    assert_same(lmdeploy.apply_rotary_pos_emb(q, k, cos, sin, complex_mode=True), expected)


def test_ascend_takes_both_signatures(device):
    q, k, table = randn(device, 5, 3, 16), randn(device, 5, 1, 16), randn(device, 9, 12)  # 12 is no power of two
    positions = torch.randint(9, (5,), device=device)
    cos, sin = table[positions].chunk(2, -1)
    expected = [eager.rotate_once(x, cos, sin, neox=False) for x in (q, k)]
    assert ascend.init_device_properties_triton() is None
    for arguments, named in [
        ((cos, sin, 12, False), {}),
        ((cos, sin, 12), {"is_neox_style": False}),
        ((cos[:, None, None], sin[:, None, None]), {"is_neox_style": False}),
        ((None, None, table, positions, 12, False), {}),
    ]:
        given = q.clone(), k.clone()
        results = ascend.rope_forward_triton(*given, *arguments, **named)
        assert results[0] is given[0] and results[1] is given[1]
        assert_same(results, expected)


def test_ascend_overwrites_only_what_is_contiguous(device):
    q, k, (cos, sin) = randn(device, 5, 4, 16)[:, :3], randn(device, 5, 1, 16), randn(device, 2, 5, 8)
    expected, before = [eager.rotate_once(x, cos, sin) for x in (q, k)], q.clone()
    new_q, new_k = ascend.rope_forward_triton(q, k, cos, sin)
    assert new_q.is_contiguous() and new_k is k
    assert_same((new_q, k, q), (*expected, before))


@pytest.mark.parametrize("conj", [False, True])
def test_hub_apply_rotary_on_halves_of_one_tensor(device, conj):
    x, (cos, sin) = randn(device, 2, 5, 3, 16), randn(device, 2, 5, 1, 6)
    expected = eager.rotate(x, cos[:, 0], -sin[:, 0] if conj else sin[:, 0])
    x1, x2 = x[..., :6], x[..., 6:12]
    assert hf_rotary.apply_rotary(x1, x2, cos, sin, x1, x2, conj) is None
    assert_same(x, expected)


@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ((2, 3, 5, 4), (5, 4)),
        ((2, 3, 5, 4), (2, 1, 5, 4)),
        ((2, 3, 5, 4), (2, 1, 1, 4)),
        ((3, 5, 4), (3, 5, 4)),
        ((3, 4), (3, 1)),
        ((4,), (4,)),
        ((0, 4), (4,)),
    ],
)
def test_hub_apply_rotary_broadcasts(shape, table):
    (x1, x2, out1, out2), (cos, sin) = randn("cpu", 4, *shape), randn("cpu", 2, *table)
    hf_rotary.apply_rotary(x1, x2, cos, sin, out1, out2, False)
    assert_same((out1, out2), (x1 * cos - x2 * sin, x1 * sin + x2 * cos))


def assert_trains_as_eager(function, q, k, cos, sin):
    """q and k are [batch, heads, seq, dim]. The tables are what eager code would use: [batch, seq, pairs]."""
    before, inputs = q.clone(), (q.requires_grad_(), k.requires_grad_())
    expected = [eager.rotate(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in inputs]
    results, grads = function(q, k), [torch.randn_like(x) for x in inputs]
    assert_same(results, expected)
    assert_same(torch.autograd.grad(results, inputs, grads), torch.autograd.grad(expected, inputs, grads))
    assert_same(q, before)


def attention_heads(device):
    return randn(device, 2, 5, 3, 16).transpose(1, 2), randn(device, 2, 5, 1, 16).transpose(1, 2)


def test_the_hub_layer_reads_tables_whose_halves_differ(device):
    (q, k), (cos, sin) = attention_heads(device), randn(device, 2, 2, 5, 16)
    inputs, grads = (q.requires_grad_(), k.requires_grad_()), (torch.randn_like(q), torch.randn_like(k))
    expected = [x * cos[:, None] + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin[:, None] for x in inputs]
    results = hf_rotary.apply_rotary_transformers(q, k, cos, sin)
    assert_same(results, expected)
    assert_same(torch.autograd.grad(results, inputs, grads), torch.autograd.grad(expected, inputs, grads))


def test_liger_reads_the_first_half_of_its_tables(device):
    function, (cos, sin) = liger.liger_rotary_pos_emb, randn(device, 2, 1, 5, 16)
    assert_trains_as_eager(lambda q, k: function(q, k, cos, sin), *attention_heads(device), cos[..., :8], sin[..., :8])


@pytest.mark.parametrize(
    ("function", "pairs"),
    [
        (liger.liger_rotary_pos_emb, 4),
        (lambda q, k, cos, sin: liger.liger_rotary_pos_emb(q, k, cos[:, None], sin[:, None]), 4),
        (lambda *tensors: liger.liger_rotary_pos_emb(*tensors, rotary_dim=12), 6),
        (liger.liger_rotary_pos_emb_gpt_oss, 8),
        (hf_rotary.apply_rotary_transformers, 8),
    ],
)
def test_how_much_a_narrow_table_rotates(function, pairs):
    cos, sin = randn("cpu", 2, 2, 5, 8)
    tables = cos[..., :pairs], sin[..., :pairs]
    assert_trains_as_eager(lambda q, k: function(q, k, cos, sin), *attention_heads("cpu"), *tables)


@pytest.mark.parametrize("function", [hf_rotary.apply_rotary_transformers, liger.liger_rotary_pos_emb])
def test_unsqueeze_dim_is_the_head_axis(function):
    (q, k), (cos, sin) = randn("cpu", 2, 2, 3, 3, 16), randn("cpu", 2, 2, 3, 8).repeat(1, 1, 1, 2)
    expected = [eager.rotate(x, cos[..., :8], sin[..., :8]) for x in (q, k)]
    assert_same(function(q, k, cos, sin, unsqueeze_dim=2), expected)


def test_liger_vision_rounds_once():
    (q, k), (cos, sin) = randn("cpu", 2, 5, 3, 16), randn("cpu", 2, 5, 16)
    expected = [eager.rotate_once(x, cos[:, :8], sin[:, :8]) for x in (q, k)]
    assert_same(liger.liger_rotary_pos_emb_vision(q, k, cos, sin), expected)


def test_liger_mrope(device):
    cos, sin = randn(device, 2, 3, 1, 5, 16).expand(2, 3, 2, 5, 16)
    tables = [torch.cat([t[0, ..., :2], t[1, ..., 2:5], t[2, ..., 5:8]], -1) for t in (cos, sin)]
    assert_trains_as_eager(
        lambda q, k: liger.liger_multimodal_rotary_pos_emb(q, k, cos, sin, [2, 3, 3]), *attention_heads(device), *tables
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, t: lmdeploy.fused_rotary_emb(q, k, torch.arange(5), t[0], 0.0, q, k), "scaling_factor is 0.0"),
        (lambda q, k, t: lmdeploy.fused_rotary_emb(q, k, torch.arange(5), t[0, :4], 1.0, q, k), "inv_freq has shape"),
        (lambda q, k, t: lmdeploy.apply_rotary_pos_emb(q, k, t[:4], t[:4], q, k), "cos has token axes"),
        (lambda q, k, t: lmdeploy.apply_rotary_pos_emb(q, k, q.clone(), q.clone(), q, k), "a row for each token"),
        (lambda q, k, t: hf_rotary.apply_rotary_transformers(q, k, q, q), "fewer axes than q"),
        (lambda q, k, t: ascend.rope_forward_triton(q, k), "either cos and sin"),
        (lambda q, k, t: ascend.rope_forward_triton(q, k, t, t, 32), "rope_dim is 32"),
        (lambda q, k, t: ascend.rope_forward_triton(q, k, None, None, t, torch.arange(5), 16), "rope_dim is 16"),
        (lambda q, k, t: hf_rotary.apply_rotary(q, k, t, t, q, k, False), "does not broadcast"),
        (lambda q, k, t: hf_rotary.apply_rotary(q, k[1:], t, t, q, k, False), "x2 has shape"),
        (lambda q, k, t: hf_rotary.apply_rotary_transformers(q, k, t[:, :4], t[:, :4]), "a width of 8 or 16"),
        (lambda q, k, t: liger.liger_rotary_pos_emb_gpt_oss(q, k, t[:, :4], t[:, :4]), "cos is 4 wide"),
        (
            lambda q, k, t: liger.liger_multimodal_rotary_pos_emb(
                q[None], k[None], *t.expand(2, 3, 1, 5, 8), [1, 1, 1]
            ),
            "a sum",
        ),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, message):
    both = randn("cpu", 2, 5, 3, 16)
    before = both.clone()
    with pytest.raises(ValueError, match=message):
        call(*both, randn("cpu", 5, 8))
    assert_same(both, before)


@pytest.mark.parametrize("shape", [(5, 1, 1, 8), (1, 5, 1, 8), (1, 5, 8)])
def test_ascend_takes_tables_with_axes_of_size_one(shape):
    q, k, cos, sin = torch.randn(5, 3, 16), torch.randn(5, 1, 16), torch.randn(5, 8), torch.randn(5, 8)
    expected = ascend.rope_forward_triton(q.clone(), k.clone(), cos, sin)
    assert all(map(torch.equal, ascend.rope_forward_triton(q, k, cos.view(shape), sin.view(shape)), expected))


@pytest.mark.parametrize("function", [hf_rotary.apply_rotary_transformers, liger.liger_rotary_pos_emb])
def test_an_unsqueeze_dim_that_is_no_int_is_named(function):
    x, table = torch.ones(1, 2, 5, 16), torch.ones(1, 5, 16)
    with pytest.raises(TypeError, match="unsqueeze_dim must be an int"):
        function(x, x, table, table, unsqueeze_dim=None)
