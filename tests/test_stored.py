"""Files that released versions wrote open, and compute what they did. Never regenerate one: add a folder."""

import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from stored import subjects

import ropekit
from ropekit import scaling
from ropekit.cli import main
from ropekit.patching import projections

FIRST = Path(__file__).parent / "stored" / "format_1"
RESULTS = torch.load(FIRST / "results.pt")

pytestmark = pytest.mark.filterwarnings("ignore:.*ladder")


def opened(name):
    return pickle.loads((FIRST / name).read_bytes())


def assert_same(actual, expected):
    """Up to another processor's sine, or another PyTorch's matmul."""
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def test_a_rope_of_every_scaling():
    ropes = opened("ropes.pickle")
    assert {type(rope._arguments["scaling"]).__name__ for rope in ropes} == {*scaling.__all__} - {"Scaling"}
    assert_same([rope.for_length(40)(*RESULTS["inputs"]) for rope in ropes], RESULTS["ropes"])


def test_the_adapters_layers():
    assert_same(subjects.layer_results(opened("layers.pickle"), *RESULTS["inputs"]), RESULTS["layers"])


def test_patched_models():
    for model, expected, norms in zip(opened("patched.pickle"), RESULTS["patched"], (0, 2), strict=True):
        assert_same(model(*RESULTS["attention inputs"]), expected)
        with torch.profiler.profile() as profile:
            model(*RESULTS["attention inputs"])
        names = [event.name for event in profile.events()]
        assert names.count("aten::rms_norm") == norms and "aten::neg" not in names


def test_a_patched_model_with_fused_projections():
    folder = FIRST.with_name("format_2")
    model, results = pickle.loads((folder / "patched.pickle").read_bytes()), torch.load(folder / "results.pt")
    with (
        mock.patch.object(projections, "token_limit", return_value=100),
        mock.patch.object(projections, "project", wraps=projections.project) as project,
        ropekit.use_backend("torch"),
    ):
        assert_same(model(*results["attention inputs"]), results["patched"])
    assert project.call_count == 1 and model.__reduce_ex__(2)[1] == (2, subjects.Attention, (True, True))


@pytest.mark.parametrize("name", ["rotate", "rotate_into", "rotate_into-two_tensors", "norm_backward", "frequencies"])
def test_an_exported_program_of_each_operator(name):
    program, (arguments, expected) = torch.export.load(FIRST / f"{name}.pt2"), RESULTS[name]
    assert f"ropekit.{name.partition('-')[0]}.default" in str(program.graph)
    assert_same(tuple(program.module()(*[x.clone() for x in arguments])), tuple(expected))


def test_an_exported_program_trains():
    (q, *others), _ = RESULTS["rotate"]
    q, program = q.clone().requires_grad_(), torch.export.load(FIRST / "rotate.pt2").module()
    (gradient,) = torch.autograd.grad(program(q, *others)[0], q, q.detach().cos())
    assert_same(gradient, RESULTS["norm_backward"][1][0])


def test_a_reader_of_the_stored_bench_report_reads_todays(capsys):
    def outline(value):
        if isinstance(value, dict):
            return {key: outline(each) for key, each in value.items()}
        return type(value)

    assert main(["bench", "--json", "--quick", "--device", "cpu", "--tokens", "1,16"]) == 0
    stored, now = json.loads((FIRST / "bench.json").read_text()), json.loads(capsys.readouterr().out)
    assert (now["format"], now["shape"], now["dtype"]) == (stored["format"], stored["shape"], stored["dtype"])
    assert stored["versions"].keys() <= now["versions"].keys() and stored.keys() <= now.keys()
    rows = {(row["tokens"], row["name"], row["kind"]): outline(row) for row in now["results"]}
    for row in stored["results"]:
        assert outline(row).items() <= rows[row["tokens"], row["name"], row["kind"]].items()
