"""The CPU kernel's norms, tables by head and FP8 inputs: exact where they can be, and never left to the reference."""

import concurrent.futures
import itertools
import threading

import pytest
import torch

import ropekit
from ropekit.call.operands import FP8

pytest.importorskip("numba")
from ropekit.backends import cpu

pytestmark = pytest.mark.filterwarnings("error::ropekit.backends.SlowPathWarning")
FLAGS = ("subtract_mean", "across_heads", "after_rotation")
NORMS = [dict(zip(FLAGS, flags, strict=True)) for flags in itertools.product([False, True], repeat=3)]


@pytest.fixture(autouse=True)
def on_the_kernel():
    before = torch.get_num_threads()
    with ropekit.use_backend("cpu"):
        yield
    torch.set_num_threads(before)


def results_and_gradients(flags, q, k, cos, sin, parameters):
    q, k, *parameters = leaves = [x.detach().requires_grad_() for x in (q, k, *parameters)]
    norm = ropekit.QKNorm(*parameters[:2], q_bias=parameters[2], k_bias=parameters[3], **flags)
    outputs = ropekit.rotate(q, k, cos, sin, norm=norm)
    return [*outputs, *torch.autograd.grad(outputs, leaves, (k, q))]


@pytest.mark.parametrize("flags", NORMS, ids=lambda flags: "+".join(filter(flags.get, flags)))
@pytest.mark.parametrize(("dtype", "table_heads"), [(torch.float32, 11), (torch.bfloat16, 1)])
def test_bits_depend_neither_on_the_batch_nor_on_the_threads(flags, dtype, table_heads):
    by_token = [*torch.randn(2, 150, 11, 80).to(dtype), *torch.randn(2, 150, table_heads, 40)]
    parameters = torch.randn(4, 11, 80)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(results_and_gradients(flags, *by_token, parameters))
    assert all(map(torch.equal, *results))
    for token in (0, 77, 149):
        alone = results_and_gradients(flags, *[x[token, None] for x in by_token], parameters)
        assert all(torch.equal(own[0], whole[token]) for own, whole in zip(alone[:4], results[0], strict=False))


@pytest.mark.parametrize("heads", [40, 1001])
def test_a_layer_norm_across_any_number_of_heads_bears_a_large_mean(heads):
    q, rope = torch.randn(2, heads, 128) + 1000, ropekit.Rope(128)
    norm = ropekit.QKNorm(None, None, subtract_mean=True, across_heads=True)
    expected = torch.nn.functional.layer_norm(q.double(), q.shape[1:], eps=1e-6)
    torch.testing.assert_close(rope(q, None, torch.zeros(2), norm=norm)[0].double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", FP8)
def test_every_pair_of_fp8_bytes_shifts_as_in_pytorch(dtype, pairing):
    pairs = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).view(-1, 1, 32, 2)
    keys = (pairs.transpose(-1, -2) if pairing == "half" else pairs).flatten(-2).view(dtype)
    rope, expected = ropekit.Rope(64, pairing=pairing), keys.clone()
    nearest = rope(keys.float(), None, torch.full((len(keys),), 3))[0]
    nearest = nearest.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    has_no_nan = ~keys.float().isnan().any(-1)  # Which NaN it is would change a head's dither.
    with ropekit.use_backend("torch"):
        rope.shift(expected, 3)
    rope.shift(keys, 3, slots=torch.arange(len(keys)))
    torch.testing.assert_close(keys.float()[has_no_nan], expected.float()[has_no_nan], rtol=0, atol=0, equal_nan=True)
    numbers = ~nearest.float().isnan()
    assert torch.equal(~keys.float().isnan(), numbers)
    steps = [(x.view(torch.uint8) & 0x7F) * x.float().sign() for x in (keys, nearest)]
    assert (steps[0] - steps[1])[numbers].abs().max() == 1


def test_a_slot_past_the_cache_shifts_nothing():
    keys = torch.randn(5, 4, 2, 16)
    before = keys.clone()
    with pytest.raises(IndexError, match="slots holds 20"):
        ropekit.Rope(16).shift(keys, 1, slots=torch.tensor([0, 7, 20]))
    assert torch.equal(keys, before)


@pytest.mark.parametrize("after_rotation", [False, True])
def test_the_widest_heads_train_on_a_small_stack(after_rotation):
    q, k, cos, sin = torch.randn(4, 3, 2, cpu.MAX_HEAD_DIM, dtype=torch.float64)
    flags = {"subtract_mean": True, "after_rotation": after_rotation}
    given = (flags, q, k, cos[:, 0], sin[:, 0], torch.randn(4, cpu.MAX_HEAD_DIM, dtype=torch.float64))
    before = threading.stack_size(512 * 1024)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            actual = pool.submit(results_and_gradients, *given).result()
    finally:
        threading.stack_size(before)
    with ropekit.use_backend("torch"):
        torch.testing.assert_close(actual, results_and_gradients(*given))
