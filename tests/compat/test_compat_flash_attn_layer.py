"""flash-attn's layer as its tables grow, and as models assign to it and subclass it."""

import copy
import pickle
import weakref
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


BETWEEN = {
    "a longer prompt": lambda layer: layer(torch.randn(1, 90, 3, 1, 8)),
    "a larger max_seqlen": lambda layer: layer(torch.randn(1, 2, 3, 1, 8), max_seqlen=200),
    "another dtype": lambda layer: layer(torch.randn(1, 2, 3, 1, 8).bfloat16()),
    "another device": lambda layer: layer(torch.randn(1, 30, 3, 1, 8, device="meta")),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_xpos_keeps_its_centre_whatever_other_sequences_do(between):
    layer, qkv = RotaryEmbedding(8, scale_base=16), torch.randn(1, 12, 3, 1, 8)
    prompt = layer(qkv[:, :10].clone())
    BETWEEN[between](layer)
    assert_close(scores([prompt, layer(qkv[:, 10:].clone(), seqlen_offset=10)]), expected_scores(qkv, 16))


@pytest.mark.parametrize(("dtype", "length"), [(torch.float16, 300), (torch.bfloat16, 2400), (torch.float32, 2400)])
def test_xpos_that_overflows_raises_and_loses_nothing(dtype, length):
    layer, qkv = RotaryEmbedding(8, scale_base=16), torch.ones(1, length, 3, 1, 8, dtype=dtype)
    first = layer(qkv[:, :10].clone())
    for arguments in ((qkv,), (qkv[:, :1], None, length)):
        with pytest.raises(ValueError, match=f"overflow {dtype}"):
            layer(*arguments)
    assert (qkv == 1).all() and torch.equal(layer(qkv[:, :10]), first)


@pytest.mark.parametrize("with_kv", [False, True])
@pytest.mark.parametrize(
    ("dtype", "length", "value"), [(torch.float16, 200, 50), (torch.float16, 120, 900), (torch.bfloat16, 1500, 1e15)]
)
def test_values_that_xpos_would_make_infinite_raise(dtype, length, value, with_kv):
    qkv = torch.ones(1, length, 3, 1, 8, dtype=dtype)
    qkv[:, :, 1] = value
    before = qkv.clone()
    with pytest.raises(ValueError, match=f"overflow {dtype}"):
        RotaryEmbedding(8, scale_base=16)(*((qkv[:, :, 0], qkv[:, :, 1:]) if with_kv else (qkv,)))
    assert_same(qkv, before)


def test_xpos_passes_on_an_overflow_that_came_before_it():
    qkv = torch.full((1, 4, 3, 1, 8), torch.inf).half()
    assert not RotaryEmbedding(8, scale_base=16)(qkv).isfinite().any()


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("earlier", ["bfloat16", "float16", "meta", "a short call in between"])
def test_a_tensor_of_offsets_gets_tables_of_its_own_dtype_and_device(earlier, scale_base):
    (layer, fresh), qkv = [RotaryEmbedding(8, scale_base=scale_base) for _ in range(2)], torch.randn(2, 1, 3, 1, 8)
    layer(torch.randn(1, 8, 3, 1, 8).to(getattr(torch, earlier, "meta" if earlier == "meta" else "cpu")))
    if earlier == "a short call in between":
        layer(qkv.half())
    offsets = torch.tensor([7, 2])
    assert_same(layer(qkv.clone(), None, offsets), fresh(qkv.clone(), None, offsets, 8))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_tables_that_the_layer_outgrows():
    layer, qkv = RotaryEmbedding(8), torch.randn(1, 6, 3, 2, 8, device="cuda")
    expected = layer(qkv.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(qkv.clone())
    outgrown = weakref.ref(layer._cos_cached)
    layer(qkv.clone(), max_seqlen=1000)
    graph.replay()
    assert outgrown() is not None
    assert_same(result, expected)


def assert_rotates_by(layer, inv_freq, length=6, call=None):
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
        assert_rotates_by(layer, eager.frequencies(8) / 2)
        assert not layer.state_dict()


def test_a_subclass_may_change_them_with_the_length():
    layer = Dynamic(8)
    for length in (6, 9, 4):
        assert_rotates_by(layer, eager.frequencies(8, 100 * length), length)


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
    assert_rotates_by(call, eager.frequencies(8))
    setattr(layer, name, value)
    assert_rotates_by(call, inv_freq)


def test_frequencies_may_be_scaled_in_place():
    layer = RotaryEmbedding(8)
    for divisor in (4, 16):
        layer.inv_freq.div_(4)
        assert_rotates_by(layer, eager.frequencies(8) / divisor)


def test_a_models_own_frequencies_survive_a_cast():
    layer, inv_freq = RotaryEmbedding(8), torch.tensor([0.5, 2.0, 0.25, 1.0])
    layer.register_buffer("inv_freq", inv_freq)
    assert_rotates_by(layer.bfloat16(), inv_freq)


def test_xpos_is_switched_by_assignment():
    layer, qkv = RotaryEmbedding(8), torch.randn(1, 6, 3, 2, 8)
    layer(qkv.clone())
    for scale_base in (4, 9):
        layer.scale_base = scale_base
        assert_same(layer(qkv.clone()), RotaryEmbedding(8, scale_base=scale_base)(qkv.clone()))
    layer.scale = layer.scale**3
    assert_close(layer(qkv.clone()), RotaryEmbedding(8, scale_base=3)(qkv.clone()))
    layer.scale = None
    assert_rotates_by(layer, eager.frequencies(8))


@pytest.mark.parametrize(("name", "value"), [("base", -1), ("dim", 7), ("scale_base", 0), ("inv_freq", [1.0] * 4)])
def test_a_bad_assignment_raises_and_changes_nothing(name, value):
    layer = RotaryEmbedding(8)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(layer, name, value)
    assert_rotates_by(layer, eager.frequencies(8))


@pytest.mark.parametrize("kv_length", [3, 5])
def test_kv_never_gets_the_tables_of_another_dtype(kv_length):
    q, kv = torch.ones(1, 5, 2, 8, dtype=torch.bfloat16), torch.ones(1, kv_length, 2, 2, 8)
    with pytest.raises(TypeError, match=r"has dtype torch\.float32, expected torch\.bfloat16"):
        RotaryEmbedding(8)(q, kv)
    assert (q == 1).all() and (kv == 1).all()
