"""`ropekit info` on each kind of file, and where it cannot write."""

import json
import os
import subprocess
import sys

import pytest

from ropekit.cli import main

PARAMS = {"dim": 2048, "n_heads": 32, "n_kv_heads": 8, "rope_theta": 5e5, "use_scaled_rope": True}
FLUX = {"_class_name": "FluxTransformer2DModel"}
needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture
def info(tmp_path, monkeypatch, capsys):
    """Saves a file in the current folder, runs the command, and gives its status, stdout's lines and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(name, config, *words):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(config if isinstance(config, str) else json.dumps(config))
        status = main(["info", *words])
        out, err = capsys.readouterr()
        return status, {" ".join(line.split()) for line in out.splitlines()}, err

    return run


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("params.json", PARAMS, {"heads 32 q + 8 k", "head_dim 64", "pairing interleaved", "trained length 8192"}),
        ("transformer/config.json", FLUX, {"model type FluxTransformer2DModel", "axes 0*8 1*28 2*28", "base 10000"}),
        ("config.json", {"model_type": "openelm", "head_dim": 64, "num_query_heads": [12, 16]}, {"pairing half"}),
    ],
)
def test_each_kind_of_folder(info, name, config, expected):
    status, lines, err = info(name, config, ".")
    assert (status, err) == (0, "") and expected <= lines


def test_a_plot_of_several_axes(info, tmp_path):
    pytest.importorskip("matplotlib")
    assert info("config.json", FLUX, ".", "--plot", "flux.svg")[0] == 0
    assert "FluxTransformer2DModel" in (tmp_path / "flux.svg").read_text()


@pytest.mark.parametrize(
    ("name", "config", "words", "cause"),
    [
        ("adapter_config.json", {"base_model_name_or_path": "some/base"}, ["."], "'some/base'"),
        ("model.gguf", "GGUF", ["model.gguf"], "is a GGUF file"),
        ("config.json", {"model_type": "cohere2"}, [".", "--layer-type", "full_attention"], "do not rotate"),
        ("config.json", PARAMS, ["~nobody-here/config.json"], "~nobody-here/config.json does not exist"),
    ],
)
def test_refusals(info, name, config, words, cause):
    status, lines, err = info(name, config, *words)
    assert (status, lines) == (2, set()) and cause in err


def test_a_tilde_is_a_home_folder_or_just_a_name(info, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "head_dim 64" in info("home/params.json", PARAMS, "~/params.json")[1]
    assert "head_dim 128" in info("~nobody-here/config.json", FLUX, "~nobody-here/config.json")[1]


@needs_a_full_disk
@pytest.mark.parametrize("words", [["info", "."], ["--version"]])
@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_a_full_disk_gives_status_2(info, tmp_path, monkeypatch, words, streams):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    with open("/dev/full", "w") as out, open("/dev/full", "w") as err, monkeypatch.context() as patch:
        for name, stream in zip(streams, (out, err), strict=False):
            patch.setattr(sys, name, stream)
        assert main(words) == 2


@needs_a_full_disk
def test_a_full_disk_leaves_nothing_for_python_to_report(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    command, env = [sys.executable, "-m", "ropekit", "info", tmp_path], os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        run = subprocess.run(command, env=env, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr) == (2, "ropekit: error: [Errno 28] No space left on device\n")
