import itertools
import math

import eager
import pytest
import torch
from eager import assert_same, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ropekit.compat import flashinfer

F32 = torch.float32


def llama31(inv_freq, factor=8, low=1, high=4, length=8192):
    kept = ((length * inv_freq / math.tau - low) / (high - low)).clamp(0, 1)
    return inv_freq * kept + inv_freq / factor * (1 - kept)


def assert_all_four_forms(device, name, inv_freq, **options):
    q, k = randn(device, 5, 3, 16, dtype=F32), randn(device, 5, 1, 16, dtype=F32)
    pos_ids, indptr, offsets = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([7, 8, 9000, 9001, 9002], [0, 2, 5], [7, 9000])
    )
    tables = eager.table(pos_ids, inv_freq).chunk(2, -1)
    expected = [eager.rotate_once(x, *tables, not options.get("interleave")) for x in (q, k)]
    for form, where in ((name, (indptr, offsets)), (f"{name}_pos_ids", (pos_ids,))):
        assert_close(getattr(flashinfer, form)(q, k, *where, **options), expected)
        copies = q.clone(), k.clone()
        assert getattr(flashinfer, f"{form}_inplace")(*copies, *where, **options) is None
        assert_close(copies, expected)


def test_defaults(device):
    assert_all_four_forms(device, "apply_rope", eager.frequencies(16))
    assert_all_four_forms(device, "apply_llama31_rope", llama31(eager.frequencies(16, 5e5)))


def test_options():
    options = {"rotary_dim": 12, "interleave": True, "rope_scale": 3, "rope_theta": 500.0}
    assert_all_four_forms("cpu", "apply_rope", eager.frequencies(12, 500) / 3, **options)
    bands = {"low_freq_factor": 2, "high_freq_factor": 9, "old_context_len": 200}
    assert_all_four_forms(
        "cpu", "apply_llama31_rope", llama31(eager.frequencies(12, 500), 3, 2, 9, 200), **options, **bands
    )


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 999)), max_size=5), st.integers(0, 2), st.integers(0, 2))
def test_any_segments_with_padding_around_them(segments, before, after):
    indptr = torch.tensor(list(itertools.accumulate([length for length, _ in segments], initial=before)))
    offsets = torch.tensor([offset for _, offset in segments], dtype=torch.int64)
    inside = [offset + i for length, offset in segments for i in range(length)]
    pos_ids = torch.tensor([0] * before + inside + [0] * after, dtype=torch.int64)
    q, k = torch.randn(2, len(pos_ids), 2, 8)
    results = flashinfer.apply_rope(q, k, indptr, offsets)
    assert_same(results, flashinfer.apply_rope_pos_ids(q, k, pos_ids))
    assert_same(results[0][pos_ids == 0], q[pos_ids == 0])


def test_cos_sin_cache(device):
    qk, table, positions = randn(device, 5, 64), randn(device, 9, 8, dtype=F32), torch.randint(9, (5,), device=device)
    expected = eager.rotate_flat(qk.float(), 16, table[positions], False).bfloat16()
    arguments = (positions, qk[:, :48], qk[:, 48:], 16, table, False)
    assert_same(torch.cat(flashinfer.apply_rope_with_cos_sin_cache(*arguments), 1), expected)
    assert flashinfer.apply_rope_with_cos_sin_cache_inplace(*arguments) is None
    assert_same(qk, expected)


def test_fp8_for_mla_into_slices_of_given_outputs(device):
    q, k, table = randn(device, 5, 3, 24), randn(device, 5, 24), randn(device, 9, 8, dtype=F32)
    positions, dtype = torch.randint(9, (5,), device=device), torch.float8_e4m3fn
    q_out, k_out = torch.empty_like(q, dtype=dtype), torch.empty_like(k, dtype=dtype)
    outs = q_out[..., :8], k_out[:, :8], q_out[..., 8:], k_out[:, 8:]
    inputs = q[..., :8], k[:, :8], q[..., 8:], k[:, 8:]
    results = flashinfer.mla_rope_quantize_fp8(*inputs, table, positions, False, None, 256.0, 0.5, *outs)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    for out, x, scale in ((q_out, q, 256), (k_out, k, 0.5)):  # 256 saturates some values
        rotated = eager.rotate_flat(x.float(), 24, table[positions], False).bfloat16()
        assert_same(out.float(), eager.to_fp8(rotated * scale, dtype).float())


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_fp8_without_nope_parts(dtype):
    q, k, table, positions = randn("cpu", 5, 4, 8), randn("cpu", 5, 2, 8), torch.randn(9, 8), torch.randint(9, (5,))
    results = flashinfer.rope_quantize_fp8(q, k, None, None, table, positions, quantize_dtype=dtype)
    assert [(x.shape, x.dtype) for x in results[2:]] == [((5, 4, 0), dtype), ((5, 2, 0), dtype)]
    for result, x in zip(results, (q, k), strict=False):
        rotated = eager.rotate_once(x, *table[positions].chunk(2, -1))
        assert_same(result.float(), eager.to_fp8(rotated, dtype).float())


def as_fp8(x):
    return x.view(torch.float8_e4m3fn)[..., :8]


def quantize(q, k, table, **options):
    out = as_fp8(q)  # so that an early write would show in q
    flashinfer.rope_quantize_fp8(q.clone(), k, None, None, table, torch.arange(5), q_rope_out=out, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda q, k, t: flashinfer.apply_rope_inplace(q, k, torch.tensor([0, 5]), torch.arange(2)),
            ValueError,
            "offsets",
        ),
        (lambda q, k, t: flashinfer.apply_rope_inplace(q, k, t[0], torch.arange(7)), TypeError, "indptr has dtype"),
        (
            lambda q, k, t: flashinfer.apply_rope_pos_ids_inplace(q, k, torch.arange(5), 7),
            ValueError,
            "rotary_dim is 7",
        ),
        (
            lambda q, k, t: flashinfer.apply_rope_with_cos_sin_cache_inplace(torch.arange(5), q, k, 8, t.half()),
            ValueError,
            "float32",
        ),
        (lambda q, k, t: quantize(q, k[:4], t), ValueError, "token axes"),
        (lambda q, k, t: quantize(q, q, t), ValueError, "k_rope and q_rope_out overlap"),
        (lambda q, k, t: quantize(q, k, t, k_rope_out=as_fp8(q)), ValueError, "q_rope_out and k_rope_out overlap"),
        (lambda q, k, t: quantize(q, k, t, k_rope_out=as_fp8(k)), ValueError, "k_rope and k_rope_out overlap"),
        (lambda q, k, t: quantize(q, k.clone().requires_grad_(), t), RuntimeError, "requires grad"),
        (lambda q, k, t: quantize(q, k, t, k_nope_out=1.0), TypeError, "k_nope_out must be a tensor"),
        (lambda q, k, t: quantize(q, k, t, quant_scale_kv=1e-50), ValueError, "quant_scale_kv is 1e-50"),
        (lambda q, k, t: quantize(q, k, t, quant_scale_kv=0), ValueError, "quant_scale_kv is 0"),
        (lambda q, k, t: quantize(q, k, t, quantize_dtype=torch.float8_e5m2), TypeError, "quantize_dtype"),
        (lambda q, k, t: quantize(q, k, t, backend="tpu"), ValueError, "backend is 'tpu'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, error, message):
    both = randn("cpu", 2, 5, 3, 8)
    before = both.clone()
    with pytest.raises(error, match=message):
        call(*both, torch.randn(9, 8))
    assert_same(both, before)
