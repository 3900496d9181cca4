"""Each script in examples/, run from its command line."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from published import require_model

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns what a script printed. In this process, since importing torch takes longer than most examples."""
    if not torch.cuda.is_available():
        pytest.importorskip("numba")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_real_tensors(run, tmp_path, capsys):
    require_model(MODEL)
    file = tmp_path / "smollm.pt"
    assert "Saved 30 layers" in run("real_tensors.py", "capture", file)
    assert run("real_tensors.py", "check", file).startswith("0 of 1843200 values differ")

    layers = torch.load(file)
    layers[-1]["rotated"][1].view(torch.int16)[0, -1, -1, -1] ^= 1
    torch.save(layers, file)
    with pytest.raises(SystemExit, match="1"):
        run("real_tensors.py", "check", file)
    assert capsys.readouterr().out.startswith("1 of 1843200 values differ")


def test_paged_decoder(run):
    require_model(MODEL)
    output = run("paged_decoder.py", "--tokens", 18)  # Both answers run on into a new page.
    assert "The sky is blue because" in output and "All 36 tokens equal transformers'" in output


def test_train(run):
    rows = [[float(number) for number in line.split()] for line in run("train.py").splitlines()[1:-1]]
    _, fused, plain = zip(*rows, strict=True)
    assert fused == pytest.approx(plain, abs=1e-3) and fused[-1] < fused[0] / 2
