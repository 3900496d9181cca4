"""Values that would give a wrong result raise: repeated slots, unusable scales, and tables that read two ways."""

from unittest import mock

import eager
import pytest
import torch
from eager import assert_same

from ropekit import QKNorm, Rope, Store, VNorm, rotate
from ropekit.call import values
from ropekit.plans import cache

pytestmark = pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
ROPE, FP8 = Rope(8), torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(cache, "_plans", {})


@pytest.fixture
def checked(device, monkeypatch):
    if device.type == "cuda":
        monkeypatch.setenv("ROPEKIT_CHECK", "1")
    return device


def store(k, k_cache, slots, **others):
    positions = torch.arange(k.shape[-3], device=k.device)
    return ROPE(None, k, positions, store=Store(k_cache=k_cache, slots=slots, **others))[1]


def tables(order, rows=6, device="cpu"):
    """A value for each element of 8 values, which is half a head of 16."""
    angles = torch.arange(rows, device=device)[:, None] * torch.tensor([1, 0.1, 0.01, 0.001], device=device)
    angles = angles.repeat(1, 2) if order == "half" else angles.repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("bad", [[0, 2, 0, 3], [-1, 1, -1, 1], [-2, 3, 3, -1]])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_repeated_slot_raises_at_an_address_that_was_fine_before(checked, bad, shape):
    k, k_cache = torch.randn(*shape, 2, 8, device=checked), torch.zeros(4, 2, 8, device=checked)
    slots = torch.tensor([-1, 2, -1, -3], device=checked).view(shape)
    for call in (lambda: store(k, k_cache, slots), lambda: ROPE.shift(k_cache, 3, slots=slots)):
        slots.view(-1).copy_(torch.tensor([-1, 2, -1, -3]))
        call()
        before = k_cache.clone()
        slots.view(-1).copy_(torch.tensor(bad))
        with pytest.raises(ValueError, match=f"slots holds {bad[1] if bad[0] else 0} more than once"):
            call()
        assert_same(k_cache, before)


@pytest.mark.parametrize("bad", [0.0, -0.0, torch.nan, torch.inf, 1e-60])
@pytest.mark.parametrize("name", ["k_scale", "v_scale", "q_out_scale"])
def test_a_scale_that_would_destroy_the_values_raises(checked, name, bad):
    x, slots = torch.randn(3, 2, 8, device=checked), torch.arange(3, device=checked)
    written = torch.zeros(3, 3, 2, 8, device=checked).to(FP8)
    scales = {each: torch.ones(2, dtype=torch.float64, device=checked) for each in ("k_scale", "v_scale", name)}
    kept = Store(k_cache=written[0], v_cache=written[1], v=x, slots=slots, keep_k=False)
    kept.k_scale, kept.v_scale = scales["k_scale"], scales["v_scale"]
    options = {"out": (written[2], None), "out_scale": (scales.get("q_out_scale", slots[1:].float()), None)}
    ROPE(x, x, slots, store=kept, **options)
    before, scales[name][1] = written.float(), bad
    with pytest.raises(ValueError, match=f"{name} holds"):
        ROPE(x.neg_(), x, slots, store=kept, **options)
    assert_same(written.float(), before)


@pytest.mark.parametrize("transform", ["vmap", "functionalize", "jvp"])
def test_transforms_check_slots_scales_and_overlap(transform):
    def run(slots, overlapping=False, scale=None):
        def step(k, k_cache, slots):
            others = {"v": k, "v_cache": k_cache} if overlapping else {}
            return store(k, k_cache if scale is None else k_cache.to(FP8), slots, k_scale=scale, **others)

        k, k_cache, slots = torch.randn(2, 3, 2, 8), torch.zeros(2, 4, 2, 8), torch.tensor([[0, 1, 2], slots])
        if transform == "vmap":
            return torch.vmap(step)(k, k_cache, slots)
        if transform == "jvp":
            return torch.func.jvp(lambda k, cache: step(k, cache, slots[1]), *[(k[1], k_cache[1])] * 2)
        return torch.func.functionalize(step)(k[1], k_cache[1], slots[1])

    run([2, 1, -1])  # Under vmap, another member of the batch may use the same slot.
    with pytest.raises(IndexError, match="slots holds 9"):
        run([0, 9, 1])
    with pytest.raises(ValueError, match="slots holds 3 more than once"):
        run([3, 1, 3])
    with pytest.raises(ValueError, match="k_cache and v_cache overlap"):
        run([0, 1, 2], overlapping=True)
    with pytest.raises(ValueError, match="k_scale holds 0"):
        run([0, 1, 2], scale=torch.zeros(()))


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("looked_up", [False, True])
def test_tables_for_half_a_head_raise_until_rotary_dim_says_so(device, pairing, looked_up):
    q, (cos, sin) = torch.randn(6, 2, 16, device=device), tables(pairing, device=device)
    positions = torch.arange(6, device=device) if looked_up else None
    given = torch.ones_like(cos), torch.zeros_like(sin)
    for _ in range(2):  # The identity shows nothing, however often it comes.
        assert_same(rotate(q, None, *given, positions, pairing=pairing)[0], q)
    given[0].copy_(cos), given[1].copy_(sin)
    for _ in range(2):
        with pytest.raises(ValueError, match="rotary_dim"):
            rotate(q, None, *given, positions, pairing=pairing)
    assert_same(rotate(q, None, cos, sin, positions, pairing=pairing, rotary_dim=8)[0][..., 8:], q[..., 8:])
    whole = rotate(q, None, cos, sin, positions, rotary_dim=16)[0]
    assert_same(whole, eager.rotate_once(q, cos, sin))


def test_tables_for_half_a_head_raise_in_training_and_under_transforms():
    q, (cos, sin) = torch.randn(6, 2, 16, requires_grad=True), tables("half")
    signed = sin * torch.tensor([-1] * 4 + [1] * 4)
    for call in (lambda q: rotate(q, None, cos, signed)[0], torch.func.grad(lambda q: rotate(q, q, cos, sin)[0].sum())):
        with pytest.raises(ValueError, match="rotary_dim"):
            call(q)


def test_a_layouts_tables_are_looked_at_only_until_they_have_shown_their_pairs(device):
    with mock.patch.object(values, "shows_pairs", wraps=values.shows_pairs) as looked:
        for tokens in (5, 3, 7):
            rotate(torch.ones(tokens, 2, 16, device=device), None, *torch.randn(2, tokens, 8, device=device))
    assert looked.call_count == 1


@pytest.mark.parametrize("form", ["tokens", "heads first", "slots"])
def test_shift_takes_one_distance_for_each_sequence(device, form):
    k, delta = torch.randn(2, 3, 2, 8, device=device), torch.tensor([[5], [-2]], device=device)
    expected, slots = ROPE(None, k, delta.expand(2, 3))[1], torch.arange(6, device=device).view(2, 3)
    with pytest.raises(ValueError, match=r"pass delta\[:, None\]"):
        ROPE.shift(k, delta[:, 0])
    options = {"tokens": {}, "heads first": {"head_axis": 1}, "slots": {"slots": slots}}[form]
    ROPE.shift(k.transpose(1, 2) if form == "heads first" else k, delta, **options)
    torch.testing.assert_close(k, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_eps_of_none_is_that_of_a_default_rms_norm(dtype):
    x, positions = (torch.randn(3, 2, 8, dtype=torch.float64) * torch.finfo(dtype).eps ** 2).to(dtype), torch.arange(3)
    norm, caches = torch.nn.RMSNorm(8, dtype=dtype).requires_grad_(False), torch.zeros(2, 3, 2, 8, dtype=dtype)
    kept = Store(k_cache=caches[0], v=x, v_cache=caches[1], slots=positions, v_norm=VNorm(norm.weight, norm.eps))
    q, _ = ROPE(x, x, positions * 0, norm=QKNorm(norm.weight, norm.weight, eps=norm.eps), store=kept)
    torch.testing.assert_close([q, caches[1]], [norm(x)] * 2, atol=0, rtol=4 * torch.finfo(dtype).eps)


def test_the_error_for_a_cache_with_heads_first_names_the_view_and_the_slot():
    k, k_cache, positions = torch.randn(2, 3, 4, 8), torch.zeros(2, 4, 5, 8), torch.arange(3)
    slots = torch.arange(2)[:, None] * 5 + positions
    with pytest.raises(ValueError, match=r"k_cache\.transpose\(1, 2\): a slot is then b \* seq \+ position"):
        store(k, k_cache, slots)
    assert_same(store(k, k_cache.transpose(1, 2), slots), k_cache[:, :, :3].transpose(1, 2))
