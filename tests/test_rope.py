"""`Rope` as a module and as a stored object, and what importing the package loads."""

import copy
import pickle
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from eager import assert_same

from ropekit import Rope, scaling

# Written by the release that introduced each format. Never regenerate one: add a file for a new format.
STORED = Path(__file__).parent / "stored" / "ropes_format_1.pickle"


def ropes():
    return [
        Rope(8),
        Rope(12, 500.0, rotary_dim=8, rotary_start=2, pairing="interleaved", scaling=scaling.Linear(2.0)),
        Rope(4, axes=[0, 1], inv_freq=[0.5, 0.25]),
        Rope(8, scaling=scaling.Yarn(4.0, 64)),
        Rope(8, scaling=scaling.DynamicNTK(2.0, 16)).for_length(64),
    ]


def rotated(rope):
    positions = torch.tensor([[3], [5]] if rope.axes else [3])
    return rope(torch.arange(float(rope.head_dim)).view(1, 1, -1), None, positions)[0]


@pytest.mark.parametrize(
    "reopen", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda _: pickle.loads(STORED.read_bytes())]
)
def test_copies_pickles_and_stored_files_rotate_alike(reopen):
    for rope, reopened in zip(ropes(), reopen(ropes()), strict=True):
        assert repr(reopened) == repr(rope)
        assert_same(rotated(reopened), rotated(rope))


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="needs a newer ropekit"):
        Rope.__new__(Rope).__setstate__({**Rope(4).__getstate__(), "_format": 99})


def test_it_has_no_state_and_cannot_be_changed():
    rope = Rope(8)
    rope.inv_freq.zero_()
    assert not rope.state_dict() and rope.inv_freq[0] == 1
    with pytest.raises(AttributeError, match="read-only"):
        rope.inv_freq = torch.nn.Parameter(torch.ones(4))
    for name, value in (("base", 5e5), ("scaling", scaling.Linear(2.0))):
        with pytest.raises(AttributeError, match="read-only"):
            setattr(rope, name, value)
    assert (rope.base, rope.scaling) == (10_000.0, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"base": 0}, "base is 0"),
        ({"base": Fraction(1, 10**400)}, "base is Fraction"),
        ({"axes": [True] * 4}, "axes must hold non-negative ints"),
        ({"rotary_dim": 10}, "must select"),
        ({"scaling": {"type": "linear"}}, "scaling must be a value from ropekit.scaling"),
        ({"inv_freq": [1.0]}, "one value for each pair"),
        ({"inv_freq": torch.ones(4, requires_grad=True)}, "ropekit.rotate"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rope(8, **arguments)


@pytest.mark.filterwarnings("error")
def test_a_base_may_be_a_narrow_numpy_float():
    assert_same(Rope(8, pytest.importorskip("numpy").float32(500)).inv_freq, Rope(8, 500).inv_freq)


def test_importing_loads_no_optional_package():
    script = "import sys, torch; before = set(sys.modules); import ropekit; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ropekit" in loaded and not {"triton", "numba", "matplotlib", "transformers"} & set(loaded)


def test_for_length_inside_compiled_code_breaks_the_graph_and_says_why():
    def step(q):
        return rope.for_length(len(q))(q, None, torch.arange(len(q)))[0]

    rope, compiled = Rope(8, scaling=scaling.DynamicNTK(2.0, 4)), torch.compile(step, backend="eager")
    for tokens in (7, 9, 11):
        q = torch.randn(tokens, 1, 8)
        assert_same(compiled(q), step(q))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="call it outside compiled code"):
        torch.compile(step, backend="eager", fullgraph=True)(q)


def test_a_first_call_after_the_main_thread_has_ended():
    script = """
import threading, torch, ropekit
def work():
    threading.main_thread().join()
    print(ropekit.Rope(2).cos_sin(torch.zeros(1))[0].item())
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1.0\n"


@pytest.mark.filterwarnings("ignore:ropekit runs in plain PyTorch")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3)])
def test_a_transform_changes_no_stride(order):
    def call(q):
        return Rope(8)(q, None, torch.arange(q.shape[2]), head_axis=1)[0]

    q = torch.randn(2, 3, 5, 8).permute(order)
    assert torch.func.vjp(call, q)[0].stride() == call(q).stride()
