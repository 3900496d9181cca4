"""Every backend against the reference and a float64 oracle, on random calls."""

import math
import random
from unittest import mock

import pytest
import torch
from cases import check_call, random_call
from hypothesis import given, settings
from hypothesis import strategies as st

import ropekit
from ropekit.call.layout import no_launch
from ropekit.plans import cache

SEEDS = st.integers(0, 2**32)  # Drawing each choice from Hypothesis would favour the simplest calls.


@pytest.fixture(autouse=True)
def one_random_tile(monkeypatch):
    """Small inputs would otherwise only ever meet the smallest tile."""
    tiles = pytest.importorskip("ropekit.backends.triton.tiles")
    rule, rng = tiles.tiles_for, random.Random(0)
    monkeypatch.setattr(tiles, "tiles_for", lambda layout: [(math.inf, rng.choice(rule(layout))[1])])
    with mock.patch.dict(cache._plans, clear=True):
        yield


@settings(max_examples=60)
@given(seed=SEEDS)
def test_random_forward_calls(device, seed):
    check_call(random_call(random.Random(seed), device))


@settings(max_examples=20)
@given(seed=SEEDS)
def test_random_norm_backward_calls(device, seed):
    check_call(random_call(random.Random(seed), device, backward=True))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
@pytest.mark.parametrize("batch", range(80))
def test_thousands_of_random_calls_on_the_gpu(batch):
    for seed in range(25 * batch, 25 * (batch + 1)):
        try:
            with ropekit.use_backend("triton"):  # A kernel that cannot be built then raises.
                check_call(random_call(random.Random(seed), torch.device("cuda"), backward=seed % 8 == 0))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def test_the_norms_backward_without_weights_has_more_blocks_for_more_tokens(monkeypatch):
    launch, blocks = pytest.importorskip("ropekit.backends.triton.launch"), []
    if torch.cuda.is_available():
        pytest.skip("counts the interpreter's blocks")
    monkeypatch.setattr(launch, "_interpreted", lambda program, count, *_: blocks.append(count) or no_launch)
    for tokens in (16, 1600):
        q = torch.ones(tokens, 8, 128, requires_grad=True)
        with ropekit.use_backend("triton"):
            ropekit.Rope(128)(q, None, torch.arange(tokens), norm=ropekit.QKNorm(None, None))[0].backward(q.detach())
    assert blocks[3] == 100 * blocks[1]


@pytest.mark.parametrize(("switch", "expected"), [("", [False, False, True]), ("1", [True, True, True])])
def test_only_large_launches_are_dependent_unless_all_are_asked_to_be(monkeypatch, switch, expected):
    launch, dependent = pytest.importorskip("ropekit.backends.triton.launch"), []
    if torch.cuda.is_available():
        pytest.skip("watches the interpreter's launches")
    monkeypatch.setenv("ROPEKIT_PDL", switch)
    monkeypatch.setattr("ropekit.plans.cache._plans", {})
    monkeypatch.setattr(launch, "_interpreted", lambda *arguments: dependent.append(arguments[-1]) or no_launch)
    for tokens in (2, 256, 2048):
        with ropekit.use_backend("triton"):
            ropekit.Rope(128)(torch.empty(tokens, 40, 128, dtype=torch.bfloat16), None, torch.arange(tokens))
    assert dependent == expected
