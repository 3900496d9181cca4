"""Inputs that other RoPE kernels have got wrong, with values worked out in float64, on every backend."""

import math

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close

from ropekit import QKNorm, Rope, rotate

AT_1 = [-1.984111, 1.959901, 2.462378, 4.019800]  # [1, 2, 3, 4] at position 1
AT_2 = [-3.144039, 1.919605, -0.339143, 4.039197]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def counting(device, *tokens, dim=4):
    return torch.arange(1.0, dim + 1, device=device).repeat(*tokens, 1, 1)


def assert_values(result, expected):
    assert_close(result.cpu().flatten(), torch.tensor(expected).flatten(), rtol=0, atol=1e-5)


@pytest.fixture(params=["Rope", "rotate"])
def turn(request):
    """Rotates q alone at positions below 32, with either verb."""

    def turn(q, positions, rotary_dim=None, **options):
        rope = Rope(q.shape[-1], rotary_dim=rotary_dim)
        if request.param == "Rope":
            return rope(q, None, positions, **options)[0]
        tables = rope.cos_sin(torch.arange(32, device=q.device))
        return rotate(q, None, *tables, positions, rotary_dim=rotary_dim, **options)[0]

    return turn


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_of_either_width(device, turn, dtype):
    assert_values(turn(counting(device, 2), torch.tensor([1, 2], dtype=dtype, device=device)), [AT_1, AT_2])


def test_head_sizes_that_are_no_power_of_two(device, turn):
    x, one = counting(device, 1, dim=6), torch.tensor([1], device=device)
    assert_values(turn(x, one), [-2.825582, 1.765850, 2.987066, 3.002680, 5.087413, 6.006449])
    assert_values(turn(x, one, rotary_dim=4), [*AT_1, 5, 6])


@pytest.mark.parametrize("dim", [72, 80, 96, 192])
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_stepwise_rounding_has_eager_pytorchs_bits(device, dim, pairing):
    q, k, (cos, sin) = randn(device, 3, 5, dim), randn(device, 3, 1, dim), randn(device, 2, 3, dim // 2)
    results = rotate(q, k, cos, sin, pairing=pairing, rounding="stepwise")
    assert_same(results, [eager.rotate(x, cos, sin, pairing == "half") for x in (q, k)])


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_single_rounding_computes_in_float32(device, dtype):
    q, (cos, sin) = randn(device, 3, 5, 64, dtype=dtype), randn(device, 2, 3, 32, dtype=torch.float32)
    assert_same(rotate(q, None, cos, sin)[0], eager.rotate_once(q, cos, sin))


def test_q_at_the_end_of_wide_heads_and_a_dense_k(device):
    wide, k, positions = randn(device, 3, 4, 256), randn(device, 3, 2, 64), torch.arange(1, 4, device=device)
    before, expected = wide.clone(), Rope(64)(wide[..., 192:].contiguous(), k, positions)
    assert_same(Rope(64)(wide[..., 192:], k, positions, inplace=True), expected)
    assert_same((wide[..., :192], wide[..., 192:], k), (before[..., :192], *expected))


def test_a_batch_shares_one_table_or_has_one_for_each_row(device):
    x, (cos, sin) = counting(device, 2, 1), Rope(4).cos_sin(torch.tensor([[1], [2]], device=device))
    assert_values(rotate(x, None, cos[:1], sin[:1])[0], [AT_1, AT_1])
    assert_values(rotate(x, None, cos, sin)[0], [AT_1, AT_2])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("seq", [1, 3])
def test_a_row_has_the_same_bits_alone_as_in_a_batch(device, turn, seq, normed):
    q, positions = randn(device, 4, 8, seq, 64, dtype=torch.float32), torch.randint(32, (4, seq), device=device)
    options = {"head_axis": 1, "norm": QKNorm(randn(device, 64), None) if normed else None}
    alone = [turn(q[row : row + 1], positions[row : row + 1], **options) for row in range(4)]
    assert_same(turn(q, positions, **options), torch.cat(alone))


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 2, 8), (3, 0, 8)])
def test_empty_inputs(device, turn, shape):
    q = randn(device, *shape)
    result = turn(q, torch.zeros(shape[:-2], dtype=torch.int64, device=device))
    assert (result.shape, result.dtype) == (q.shape, q.dtype)


def test_k_is_rotated_when_q_has_no_heads(device):
    q, k = torch.empty(1, 0, 4, device=device), counting(device, 1)
    assert_values(Rope(4)(q, k, torch.tensor([1], device=device))[1], AT_1)


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        (257, [2.539377, -3.845970, 1.884559, -2.282217]),
        (2049, [-1.113513, -4.129485, 2.959745, 1.716785]),
        (4095, [2.927488, -1.551754, -1.195749, -4.194289]),
        (131071, [0.907742, 0.898186, -3.029192, -4.381011]),
    ],
)
def test_casts_autocast_and_tf32_leave_the_angles_alone(device, position, expected):
    rope, x, positions = Rope(4).to(torch.bfloat16), counting(device, 1), torch.tensor([position], device=device)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            results = rope(x, None, positions)[0], rotate(x, None, *rope.cos_sin(positions))[0]
    finally:
        torch.set_float32_matmul_precision(precision)
    assert_values(torch.stack(results), [expected, expected])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
def test_cos_and_sin_are_within_2e_6_up_to_position_2_to_the_24(device, dtype):
    count = 100_000 if device.type == "cuda" else 200
    positions = torch.cat([torch.randint(-(2**24), 2**24, (count,)), torch.tensor([0, 1, 2**24])]).to(device, dtype)
    unit = torch.tensor([1.0] * 64 + [0.0] * 64, device=device).expand(len(positions), 1, 128)
    result = Rope(128, 500_000)(unit, None, positions)[0]
    assert (result[:, 0] - eager.table(positions, eager.frequencies(128, 500_000))).abs().max() < 2e-6


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inplace", [False, True])
def test_values_that_do_not_rotate_keep_their_bits(device, dtype, inplace):
    q = torch.randint(256, (3, 2, 24 * dtype.itemsize), dtype=torch.uint8, device=device).view(dtype)
    q[..., 0], q[..., 1], q[..., 20] = math.nan, -0.0, math.inf
    before, rope = q.clone(), Rope(24, rotary_dim=8, rotary_start=6)
    result = rope(q, None, torch.arange(3, device=device), inplace=inplace)[0]
    for rest in (slice(6), slice(14, None)):
        assert torch.equal(result[..., rest].view(torch.uint8), before[..., rest].view(torch.uint8))


def test_inverse_undoes_the_rotation(device, turn):
    q, positions = randn(device, 5, 2, 16, dtype=torch.float32), torch.arange(5, device=device)
    assert_close(turn(turn(q, positions), positions, inverse=True), q)


def test_new_outputs_are_dense_and_keep_the_order_of_axes(device):
    q = randn(device, 2, 5, 9, 16)[:, :, :4].transpose(1, 2)
    result = Rope(16)(q, None, torch.arange(5, device=device), head_axis=1)[0]
    assert result.shape == q.shape and result.transpose(1, 2).is_contiguous()
