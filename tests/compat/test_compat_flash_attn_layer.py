"""flash-attn's layer as its tables grow, and as models assign to it and subclass it."""

import copy
import pickle
from pathlib import Path

import eager
import pytest
import torch
from eager import assert_same
from torch.testing import assert_close

from ropekit.compat.flash_attn import RotaryEmbedding

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def expected_scores(qkv, scale_base):
    """Of the last query with every key. They depend on distances alone."""
    (q, k, _), positions = qkv[0, :, :, 0].double().unbind(1), torch.arange(qkv.shape[1])
    q, k = [eager.rotate(x[:, None], *eager.table(positions, eager.frequencies(8)).chunk(2, -1))[:, 0] for x in (q, k)]
    decay = ((torch.arange(0, 8, 2).double() + 3.2) / 11.2).repeat(2)
    return (k * q[-1] * decay ** (positions.flip(0)[:, None] / scale_base)).sum(-1).float()


def scores(steps):
    rotated = torch.cat([step.float() for step in steps], 1)[0, :, :, 0]
    return rotated[:, 1] @ rotated[-1, 0]


GOING_ON = {
    "int": lambda layer, qkv, start: layer(qkv, seqlen_offset=start),
    "tensor": lambda layer, qkv, start: layer(qkv, None, torch.tensor([start]), start + qkv.shape[1]),
    "kv": lambda layer, qkv, start: (layer(qkv[:, :, 0], qkv[:, :, 1:], start), qkv)[1],
    "float64": lambda layer, qkv, start: layer(qkv.double() if start % 2 else qkv, seqlen_offset=start),
    "pickled": lambda layer, qkv, start: pickle.loads(pickle.dumps(layer))(qkv, seqlen_offset=start),
}


@pytest.mark.parametrize("way", GOING_ON)
def test_xpos_keeps_its_centre_while_a_sequence_goes_on(way):
    layer, qkv = RotaryEmbedding(8, scale_base=16), torch.randn(1, 40, 3, 1, 8)
    steps = [layer(qkv[:, :10].clone())]
    steps += [GOING_ON[way](layer, qkv[:, start : start + 3].clone(), start) for start in range(10, 40, 3)]
    assert_close(scores(steps), expected_scores(qkv, 16))


def test_a_released_xpos_layer_goes_on_about_its_old_centre():
    stored, _ = pickle.loads((Path(__file__).parents[1] / "stored" / "format_1" / "layers.pickle").read_bytes())
    qkv = torch.randn(1, 40, 3, 1, 8)
    steps = [stored(qkv[:, :3].clone()), stored(qkv[:, 3:].clone(), seqlen_offset=3)]
    assert_close(scores(steps), expected_scores(qkv, 512))


def test_a_longer_sequence_moves_the_centre_and_an_older_one_is_warned():
    layer, qkv = RotaryEmbedding(8, scale_base=16), torch.randn(1, 40, 3, 1, 8)
    layer(qkv[:, :10].clone())
    assert_same(layer(qkv.clone()), RotaryEmbedding(8, scale_base=16)(qkv.clone()))
    layer(qkv[:, :1], seqlen_offset=40)
    with pytest.warns(UserWarning, match="max_seqlen"):
        layer(qkv[:, :1], seqlen_offset=10)


@pytest.mark.parametrize(("dtype", "length"), [(torch.float16, 300), (torch.bfloat16, 2400), (torch.float32, 2400)])
def test_xpos_that_overflows_raises_and_loses_nothing(dtype, length):
    layer, qkv = RotaryEmbedding(8, scale_base=16), torch.ones(1, length, 3, 1, 8, dtype=dtype)
    first = layer(qkv[:, :10].clone())
    for arguments in ((qkv,), (qkv[:, :1], None, length)):
        with pytest.raises(ValueError, match=f"overflow {dtype}"):
            layer(*arguments)
    assert (qkv == 1).all() and torch.equal(layer(qkv[:, :10]), first)


def test_xpos_that_leaves_float16_little_room_warns():
    with pytest.warns(UserWarning, match="may overflow torch.float16"):
        result = RotaryEmbedding(8, scale_base=16)(torch.ones(1, 200, 3, 1, 8, dtype=torch.float16))
    assert result.isfinite().all()


def assert_turns_by(layer, inv_freq, length=6, call=None):
    qkv = torch.randn(1, length, 3, 2, 8)
    expected = eager.rotate_once(qkv[:, :, 1], *eager.table(torch.arange(length), inv_freq).chunk(2, -1))
    assert_close((call or layer)(qkv)[:, :, 1], expected)


class Halved(RotaryEmbedding):
    def _compute_inv_freq(self, device=None):
        return super()._compute_inv_freq(device) / 2


class Registered(Halved):
    def __init__(self, dim):
        super().__init__(dim)
        self.register_buffer("inv_freq", self._compute_inv_freq().float(), persistent=False)


class Dynamic(RotaryEmbedding):
    def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
        self.base = 100.0 * seqlen
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        super()._update_cos_sin_cache(seqlen, device, dtype)


@pytest.mark.parametrize("kind", [Halved, Registered])
def test_a_subclass_gives_its_own_frequencies(kind):
    with torch.device("meta"):
        unborn = kind(8)
    for layer in (kind(8), kind(8).bfloat16(), copy.deepcopy(kind(8)), unborn):
        assert_turns_by(layer, eager.frequencies(8) / 2)
        assert not layer.state_dict()


def test_a_subclass_may_change_them_with_the_length():
    layer = Dynamic(8)
    for length in (6, 9, 4):
        assert_turns_by(layer, eager.frequencies(8, 100 * length), length)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "inv_freq"),
    [
        ("base", 500, eager.frequencies(8, 500)),
        ("dim", 4, eager.frequencies(4)),
        ("inv_freq", torch.tensor([0.5, 2.0, 0.25, 1.0]), torch.tensor([0.5, 2.0, 0.25, 1.0])),
    ],
)
def test_an_assignment_counts_from_the_next_call_on(name, value, inv_freq, compiled):
    torch.compiler.reset()
    layer = RotaryEmbedding(8)
    call = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    assert_turns_by(call, eager.frequencies(8))
    setattr(layer, name, value)
    assert_turns_by(call, inv_freq)


def test_frequencies_may_be_scaled_in_place_before_the_first_call():
    layer = RotaryEmbedding(8)
    layer.inv_freq.div_(4)
    assert_turns_by(layer, eager.frequencies(8) / 4)


def test_xpos_is_switched_by_assignment():
    layer, qkv = RotaryEmbedding(8), torch.randn(1, 6, 3, 2, 8)
    layer(qkv.clone())
    for scale_base in (4, 9):
        layer.scale_base = scale_base
        assert_same(layer(qkv.clone()), RotaryEmbedding(8, scale_base=scale_base)(qkv.clone()))
    layer.scale = layer.scale**3
    assert_close(layer(qkv.clone()), RotaryEmbedding(8, scale_base=3)(qkv.clone()))
    layer.scale = None
    assert_turns_by(layer, eager.frequencies(8))


@pytest.mark.parametrize(("name", "value"), [("base", -1), ("dim", 7), ("scale_base", 0), ("inv_freq", [1.0] * 4)])
def test_a_bad_assignment_raises_and_changes_nothing(name, value):
    layer = RotaryEmbedding(8)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(layer, name, value)
    assert_turns_by(layer, eager.frequencies(8))
