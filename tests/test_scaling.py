import copy
import dataclasses
import math
import pickle

import pytest
import torch

from ropekit import Rope, axes
from ropekit.scaling import DynamicNTK, Linear, Llama3, LongRope, Ntk, Proportional, Yarn

LONGROPE = LongRope(4, 16, [1, 1], [1, 4])
SHORT, LONG = [1 + i / 50 for i in range(32)], [1.0 + i for i in range(32)]
ORIGINAL = {"original_max_position_embeddings": 2048}


def near(value):
    return pytest.approx(value, rel=1e-6)


def plain(width, base=10_000.0):
    return base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)


def test_linear_is_slower_positions():
    positions = torch.arange(0, 64, 4)
    assert_exact(
        *(r.cos_sin(p, torch.float64) for r, p in [(Rope(8, scaling=Linear(4)), positions), (Rope(8), positions // 4)])
    )


@pytest.mark.parametrize("width", [4, 64, 96])
def test_ntk_is_a_larger_base(width):
    assert_exact(Rope(width, scaling=Ntk(8)).inv_freq, plain(width, 10_000 * 8 ** (width / (width - 2))))
    assert_exact(Rope(width, scaling=Ntk(8, mixed_b=1)).inv_freq, plain(width, 80_000) / 8 ** (2 / width))


def test_ntk_leaves_a_single_pair_alone():
    assert Rope(2, scaling=Ntk(8)).inv_freq.tolist() == [1]


@pytest.mark.parametrize(("truncate", "expected"), [(False, 0.006794959), (True, 0.007015714)])
def test_yarn_truncates_its_ramp_only_when_asked(truncate, expected):
    scaling = Yarn(32, 4096, truncate=truncate)
    assert scaling._ramp(32, 150_000) == near((8, 18) if truncate else (8.092779, 17.398025))
    assert Rope(64, 150_000, scaling=scaling).inv_freq[12].item() == near(expected)


@pytest.mark.parametrize(
    ("options", "attention", "softmax"),
    [
        ({}, 1.368888, 1),
        ({"mscale": 1, "mscale_all_dim": 1}, 1, 1.873854),
        ({"mscale": 0.707, "mscale_all_dim": 0.707}, 1, 1.589626),
        ({"mscale": 1, "mscale_all_dim": 0.5}, 1.155722, 1.402908),
        ({"attention_factor": 1.25}, 1.25, 1),
    ],
)
def test_yarn_splits_its_gain_between_the_tables_and_the_softmax(options, attention, softmax):
    rope = Rope(64, scaling=Yarn(40, 4096, **options))
    assert (rope.attention_factor, rope.softmax_factor) == near((attention, softmax))
    torch.testing.assert_close(torch.hypot(*rope.cos_sin(torch.tensor([77]))), torch.full((1, 32), float(attention)))


@pytest.mark.parametrize("scaling", [Linear(1), Ntk(1), Yarn(1, 4096), Llama3(1), Proportional()], ids=repr)
def test_a_factor_of_one_changes_nothing(scaling):
    rope = Rope(64, scaling=scaling)
    assert_exact(rope.inv_freq, plain(64))
    assert (rope.attention_factor, rope.softmax_factor) == (1, 1)
    assert rope.for_length(10**6) is rope


def test_llama3_with_equal_limits_is_a_step():
    rope = Rope(128, 500_000, scaling=Llama3(16, 8192, low_freq_factor=1, high_freq_factor=1))
    unscaled = plain(128, 500_000)
    assert_exact(rope.inv_freq, torch.where(math.tau / unscaled > 8192, unscaled / 16, unscaled))


def test_proportional_stops_the_slow_pairs_and_keeps_the_whole_heads_frequencies():
    expected = torch.cat([plain(16)[:2] / 2, torch.zeros(6)])
    assert_exact(Rope(16, scaling=Proportional(2, 0.25)).inv_freq, expected)


@pytest.mark.parametrize("order", [(64, 32, 16, 8), (8, 16, 32, 64), (32, 8, 64, 16)])
def test_dynamic_ntk_does_not_remember_earlier_lengths(order):
    expected = {64: 0.001428571, 32: 0.003333333, 16: 0.01, 8: 0.01}
    rope = chained = Rope(4, scaling=DynamicNTK(2, 16))
    for length in order:
        chained = chained.for_length(length)
        assert rope.for_length(length).inv_freq[1].item() == near(expected[length])
        assert chained.inv_freq[1].item() == near(expected[length])


@pytest.mark.parametrize(("length", "alpha"), [(1, 1), (16, 1), (17, 3), (32, 3), (33, 7), (128, 15)])
def test_doubling_ntk_grows_in_steps(length, alpha):
    rope = Rope(8, scaling=DynamicNTK(2, 16, doubling=True))
    assert_exact(rope.for_length(length).inv_freq, Rope(8, scaling=Ntk(alpha)).inv_freq)


@pytest.mark.parametrize(("length", "expected"), [(1, 0.01), (16, 0.01), (17, 0.0025), (64, 0.0025)])
def test_longrope_switches_just_past_the_original_length(length, expected):
    rope = Rope(4, scaling=LONGROPE).for_length(length)
    assert (rope.inv_freq[1].item(), rope.attention_factor) == near((expected, 1.224745))


def test_longrope_with_a_gain_for_each_regime():
    rope = Rope(4, scaling=dataclasses.replace(LONGROPE, short_mscale=1.1, long_mscale=1.3))
    assert [rope.for_length(length).attention_factor for length in (16, 17)] == [1.1, 1.3]
    with pytest.raises(ValueError, match="for_length"):
        _ = rope.attention_factor


def test_a_short_request_beside_a_long_one_gets_what_it_gets_alone(device):
    rope = Rope(4, scaling=LONGROPE).for_length(8)
    q = torch.randn(48, 2, 4, device=device)
    positions = torch.cat([torch.arange(8), torch.arange(40)]).to(device)
    together, alone = rope(q, None, positions)[0][:8], rope(q[:8], None, positions[:8])[0]
    assert torch.equal(together, alone)
    torch.testing.assert_close(alone.cpu(), 1.224745 * Rope(4)(q[:8], None, positions[:8])[0].cpu())


@pytest.mark.parametrize("scaling", [DynamicNTK(2, 16), LONGROPE], ids=repr)
def test_a_scaling_that_needs_the_length_never_guesses_it(scaling):
    rope, positions = Rope(4, scaling=scaling), torch.arange(3)
    for use in (
        lambda: rope(torch.ones(3, 1, 4), None, positions),
        lambda: rope.cos_sin(positions),
        lambda: rope.inv_freq,
    ):
        with pytest.raises(ValueError, match="for_length"):
            use()
    for length in (0, -1, 2.5, None):
        with pytest.raises((TypeError, ValueError), match="seq_len"):
            rope.for_length(length)
    fixed = rope.for_length(40)
    for twin in (copy.deepcopy(fixed), pickle.loads(pickle.dumps(fixed))):
        assert torch.equal(twin.inv_freq, fixed.inv_freq)
        assert torch.equal(twin.for_length(8).inv_freq, rope.for_length(8).inv_freq)


def test_scalings_are_frozen_values():
    assert {LongRope(4.0, 16.0, (1, 1), (1, 4)), LONGROPE} == {LONGROPE}
    with pytest.raises(dataclasses.FrozenInstanceError):
        LONGROPE.factor = 2


@pytest.mark.parametrize(
    ("build", "error", "named"),
    [
        *((lambda v=v: Linear(v), ValueError, "factor") for v in (0, -2, math.nan, math.inf, 10**400)),
        *((lambda v=v: Ntk(v), TypeError, "factor") for v in ("2", True, None)),
        (lambda: DynamicNTK(2, 16.5), ValueError, "max_position_embeddings"),
        (lambda: Yarn(4, 64, beta_fast=1, beta_slow=32), ValueError, "beta_fast"),
        (lambda: Yarn(4, 64, truncate="false"), TypeError, "truncate"),
        (lambda: Rope(4, 1, scaling=Yarn(4, 64)), ValueError, "base"),
        (lambda: Llama3(8, low_freq_factor=4, high_freq_factor=1), ValueError, "high_freq_factor"),
        (lambda: LongRope(4, 16, [1], [1, 2]), ValueError, "long_factor"),
        (lambda: LongRope(4, 16, [1, 0], [1, 2]), ValueError, "short_factor"),
        (lambda: Rope(8, scaling=LONGROPE), ValueError, "have 2 values, expected 4"),
        (lambda: Proportional(1, 1.5), ValueError, "partial_rotary_factor"),
        (lambda: Rope(4, scaling={"type": "linear"}), TypeError, "ropekit.scaling"),
    ],
)
def test_bad_values_are_named(build, error, named):
    with pytest.raises(error, match=named):
        build()


@pytest.mark.parametrize(
    "block",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.3, "partial_rotary_factor": 0.5, **ORIGINAL},
        {"rope_type": "yarn", "factor": 512.0, "original_max_position_embeddings": 16},
        {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG, **ORIGINAL},
        {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG, "factor": 16.0, **ORIGINAL},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    ],
    ids=lambda block: block["rope_type"],
)
def test_scalings_agree_with_transformers(block):
    transformers = pytest.importorskip("transformers")
    compute = pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[block["rope_type"]]
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=8192, rope_parameters=block | {"rope_theta": 50_000.0}
    )
    for length in (2048, 2049, 20_000):
        rope = Rope.from_config(config).for_length(length)
        inv_freq, attention_factor = compute(config, seq_len=length)
        torch.testing.assert_close(rope.inv_freq, inv_freq.double(), rtol=2e-6, atol=0)
        assert (rope.attention_factor, rope.softmax_factor) == near((attention_factor, 1))


LADDER_SCALINGS = [Yarn(4.0, 64), Ntk(3.0), Ntk(3.0, mixed_b=0.5), DynamicNTK(2.0, 16), Proportional(2.0, 0.5)]


@pytest.mark.parametrize("scaling", LADDER_SCALINGS, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_given_frequencies_are_scaled_as_their_own_base_would_be(scaling, dtype):
    given = Rope(32, inv_freq=Rope(32, 1e6).inv_freq.to(dtype), scaling=scaling).for_length(99)
    torch.testing.assert_close(
        given.inv_freq, Rope(32, 1e6, scaling=scaling).for_length(99).inv_freq, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("scaling", LADDER_SCALINGS, ids=repr)
def test_each_axis_of_an_axial_rope_is_scaled_on_its_own_ladder(scaling):
    which, inv_freq = axes.axial([8, 16, 16], base=100.0)
    each = [Rope(dim, 100.0, scaling=scaling).for_length(99).inv_freq for dim in (8, 16, 16)]
    whole = Rope(40, axes=which, inv_freq=inv_freq, scaling=scaling).for_length(99)
    torch.testing.assert_close(whole.inv_freq, torch.cat(each))


def test_yarn_goes_by_how_often_a_pair_turns():
    ladder = Rope(32, 1e4).inv_freq
    halved = Rope(32, inv_freq=ladder / 2, scaling=Yarn(4.0, 128))
    torch.testing.assert_close(halved.inv_freq, Rope(32, scaling=Yarn(4.0, 64)).inv_freq / 2)


@pytest.mark.parametrize("scaling", LADDER_SCALINGS, ids=repr)
@pytest.mark.parametrize("which", [None, (0, 0, 1, 1)])
def test_other_frequencies_are_refused_with_advice(scaling, which):
    with pytest.raises(ValueError, match="Scale each part yourself"):
        Rope(8, axes=which, inv_freq=[1, 0.01, 0.1, 0.001], scaling=scaling)
