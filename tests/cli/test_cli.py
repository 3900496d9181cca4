"""The `ropekit` command."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

from ropekit import Rope, scaling
from ropekit.cli import bench, machine, main, rivals, workload

LLAMA = {"model_type": "llama", "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
YARN = {**LLAMA, "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}}
DYNAMIC = {**LLAMA, "max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 2}}
GPTJ = {"model_type": "gptj", "n_embd": 96, "n_head": 3, "rotary_dim": 16}
GEMMA = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "num_attention_heads": 4}
MLA = {"model_type": "deepseek_v3", "num_attention_heads": 4, "num_key_value_heads": 4, "qk_rope_head_dim": 16}
QWEN2_VL = {**LLAMA, "model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [1, 7, 8]}}
SMALL = ("--quick", "--device", "cpu", "--tokens", "3")
ON_EACH_DEVICE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command, with a dict standing for a model folder, and gives its status, stdout and stderr."""
    monkeypatch.setattr(workload, "CPU_ROUND_US", 100)
    monkeypatch.setattr(rivals, "RIVALS", [])
    monkeypatch.delenv("ROPEKIT_BACKEND", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        for word in words:
            if isinstance(word, dict):
                (tmp_path / "config.json").write_text(json.dumps(word))
        try:
            status = main([str(tmp_path) if isinstance(word, dict) else word for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def results(out):
    return {row["name"]: row for row in json.loads(out)["results"]}


def test_info_says_why_a_backend_is_unavailable(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setenv("ROPEKIT_BACKEND", "torch")
    status, out, _ = cli("info")
    assert status == 0
    assert {f"torch {torch.__version__}", "torch available on cpu", "ROPEKIT_BACKEND=torch"} <= set(lines(out))
    assert "triton unavailable: PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES" in lines(out)


def test_info_json_describes_the_machine(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("ROPEKIT_BACKEND", "torch")
    status, out, _ = cli("info", "--json")
    report = json.loads(out)
    assert (status, report["format"], report["versions"]["torch"]) == (0, 1, torch.__version__)
    assert report["devices"]["cpu"]["backend"] == report["environment"]["ROPEKIT_BACKEND"] == "torch"
    assert report["backends"]["torch"] == {"devices": ["cpu"], "reason": None}
    assert report["backends"]["triton"]["devices"] == [] and "PyTorch" in report["backends"]["triton"]["reason"]


@pytest.mark.parametrize("config", [YARN, DYNAMIC, GEMMA, GPTJ])
def test_info_json_is_enough_to_build_each_rope(cli, config):
    for layer in json.loads(cli("info", config, "--json")[1])["layers"]:
        expected, fields = Rope.from_config(config, layer_type=layer["layer_type"]), layer["scaling"]
        built = Rope(
            **{key: layer[key] for key in ("head_dim", "base", "rotary_dim", "rotary_start", "pairing", "axes")},
            scaling=fields and getattr(scaling, fields.pop("type"))(**fields),
        )
        assert repr(built) == repr(expected)
        assert [each["seq_len"] for each in layer["frequencies"]] == ([64, 128] if config is DYNAMIC else [None])
        for each in layer["frequencies"]:
            rope = expected.for_length(each["seq_len"] or 1)
            assert (each["inv_freq"], each["attention_factor"]) == (rope.inv_freq.tolist(), rope.attention_factor)


def test_a_missing_matplotlib_is_named_before_anything_is_read_or_printed(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for model in (LLAMA, "missing"):
        status, out, err = cli("info", model, "--plot", "a.png")
        assert (status, out) == (2, "") and "pip install matplotlib" in err


@pytest.mark.gpu
def test_info_lists_the_gpu(cli):
    assert f"cuda:0 triton {torch.cuda.get_device_name(0)}" in lines(cli("info")[1])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (YARN, ["heads 4 q + 2 k", "head_dim 32", "trained length 2048", "attention_factor 1.138629"]),
        (GPTJ, ["rotary_dim 16", "pairing interleaved", "scaling none", "wavelengths 6.3 to 19,869.2 tokens"]),
        (DYNAMIC, ["wavelengths at 128 tokens 6.3 to 105,998.8 tokens"]),
        (GEMMA, ["layer type full_attention", "head_dim 32", "layer type sliding_attention", "head_dim 16"]),
        (MLA, ["heads 4 q + 1 k", "head_dim 16"]),
        (QWEN2_VL, ["axes 0 1*7 2*8"]),
    ],
)
def test_info_prints_what_was_read(cli, config, expected):
    status, out, err = cli("info", config)
    assert (status, err) == (0, "")
    assert set(expected) <= set(lines(out))


def test_an_unknown_model_needs_a_pairing_and_advice_fits_the_command(cli):
    config = {**LLAMA, "model_type": "odd", "rope_theta": 500}
    status, _, err = cli("info", config)
    assert status == 2 and "--pairing half" in err and "from_config" not in err
    status, out, _ = cli("info", config, "--pairing", "interleaved")
    assert status == 0 and "pairing interleaved" in lines(out)
    status, _, err = cli("info", config | {"rope_twist": 2}, "--pairing", "half")
    assert status == 2 and "rope_twist" in err and "edit a copy of the config" in err


@pytest.mark.filterwarnings("default")
def test_a_warning_takes_one_line(cli, monkeypatch):
    monkeypatch.setattr(machine, "device_name", lambda device: warnings.warn("ropekit: slow", stacklevel=1) or "name")
    assert cli("info")[::2] == (0, "ropekit: warning: slow\n")


def test_the_plot_shows_wavelengths_before_and_after_scaling(cli, tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    drawn, save = [], figure.Figure.savefig
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *a, **k: (drawn.append(self), save(self, *a, **k)))
    assert cli("info", YARN, "--plot", "yarn.png")[0] == 0
    assert (tmp_path / "yarn.png").read_bytes().startswith(b"\x89PNG")
    before, after, trained = (line.get_ydata() for line in drawn[0].axes[0].lines)
    assert (before[0], after[0], after[-1] / before[-1]) == pytest.approx((2 * torch.pi, 2 * torch.pi, 4))
    assert trained[0] == 2048
    assert cli("info", GEMMA, "--plot", "gemma.svg")[0] == 0
    assert len(drawn[1].axes) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["info", "missing"], "missing does not exist"),
        (["info", "--plot", "a.png"], "--plot needs a MODEL"),
        (["info", LLAMA, "--plot", "config.json"], "ends in one of .png"),
        (["info", {**LLAMA, "rope_scaling": {"type": "odd"}}], "unknown rope type 'odd'"),
        (["info", GEMMA, "--layer-type", "other"], "only for full_attention, sliding_attention"),
        (["bench", GEMMA], "pass --layer-type"),
        (["bench", {"model_type": "odd", "head_dim": 8, "rope_theta": 9}, "--pairing", "half"], "num_attention_heads"),
        (["bench", "--tokens", "16,000"], "positive whole numbers"),
        (["bench", "--device", "gpu"], "expected cpu, cuda or cuda:N"),
        (["bench", "--device", "cuda:99"], "--device is cuda:99, but"),
        ([], "required"),
    ],
)
def test_bad_input_is_named(cli, words, cause):
    status, _, err = cli(*words)
    assert status == 2 and cause in err


@ON_EACH_DEVICE
def test_bench_json_keeps_format_1(cli, where):
    status, out, _ = cli("bench", GPTJ, "--json", "--quick", "--device", where, "--tokens", "1,300", "--dtype=float16")
    report = json.loads(out)
    assert (status, report["format"], report["dtype"], report["quick"]) == (0, 1, "float16", True)
    assert report.keys() >= {"versions", "device", "device_name", "threads", "backend"}
    assert report["shape"] == {"q_heads": 3, "k_heads": 3, "head_dim": 32, "rotary_dim": 16, "pairing": "interleaved"}
    kinds = {"Rope": "ropekit", "rotate": "ropekit", "eager": "eager", "limit": "limit"}
    assert [(r["tokens"], r["name"], r["kind"]) for r in report["results"] if "," not in r["name"]] == [
        (tokens, name, kinds[name]) for tokens in (1, 300) for name in ("Rope", "rotate", "limit", "eager")
    ]
    rows = results(out)
    for row in rows.values():
        assert (row["status"], row["reason"], row["vs_rival"]) == ("ok", None, None)
        assert row["gb_per_s"] * row["us"] * 1e3 == pytest.approx(2 * 300 * 6 * 16 * 2)
        assert row["vs_eager"] * row["us"] == pytest.approx(rows["eager"]["us"])
        assert row["vs_limit"] * row["us"] == pytest.approx(rows["limit"]["us"])


@ON_EACH_DEVICE
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_each_call_writes_as_its_row_says(where, pairing):
    x = workload.Workload(workload.Shape(3, 2, 16, 8, pairing), torch.float32, 5, torch.device(where))
    for contender in [each for each in bench.OWN if each.build]:
        before, call = x.qkv[0].clone(), contender.build(x)
        assert x.fault(call, 1e-5) is None
        q, k = call(0)
        assert (q is x.q[0], k is x.k[0], not torch.equal(x.qkv[0], before)) == (contender.inplace,) * 3


def test_bench_compares_only_calls_that_write_alike(cli, monkeypatch):
    times = {"Rope": 2, "eager, in place": 6, "limit": 1, "Rope, new tensors": 10, "eager": 40}
    monkeypatch.setattr(bench, "medians", lambda clocks, _: {name: times.get(name, 5) for name in clocks})
    rows = results(cli("bench", LLAMA, *SMALL, "--json")[1])
    assert [rows[name]["vs_matching_eager"] for name in ("Rope", "Rope, new tensors")] == [3, 4]
    assert rows["Rope"]["vs_eager"] == 20  # Format 1 fixed its meaning.
    out = cli("bench", LLAMA, *SMALL)[1]
    assert {"3 in place Rope ok 2.00 2.3 3.00x 50%", "new tensors Rope ok 10.00 0.5 4.00x"} <= set(lines(out))
    assert "20.00x" not in out and "compared only with those that write as it does" in out


def test_a_wrong_result_of_ropekit_is_not_timed_and_fails_the_command(cli, monkeypatch):
    monkeypatch.setattr(workload, "rotate", lambda q, k, *_, **__: (q, k))
    status, out, _ = cli("bench", LLAMA, *SMALL)
    assert status == 1 and "rotate wrong" in lines(out) and "rotate wrong: off by" in out


REAL_RIVALS = {rival.name: rival for rival in rivals.RIVALS}
STAND_INS = {
    "vLLM": "vllm",
    "FlashInfer": "flashinfer",
    "flash-attn": "flash_attn",
    "LMDeploy": "lmdeploy",
    "Liger": "liger",
}


def apply_rope_inplace(q, k, cos_sin_cache, positions, *, is_neox):
    """SGLang's call, which ropekit.compat lacks."""
    assert cos_sin_cache.dtype == torch.float32 and q.shape[-1] == cos_sin_cache.shape[-1]
    pairing = "half" if is_neox else "interleaved"
    workload.rotate(q, k, *cos_sin_cache.chunk(2, -1), positions, pairing=pairing, inplace=True)


@ON_EACH_DEVICE
@pytest.mark.parametrize("config", [LLAMA, GPTJ], ids=["half", "partial and interleaved"])
def test_each_rival_is_called_as_its_adapter_expects(cli, where, config):
    for name, rival in REAL_RIVALS.items():
        module = f"ropekit.compat.{STAND_INS[name]}" if name in STAND_INS else __name__
        rivals.RIVALS.append(rival._replace(module=module, devices=(where,)))
    status, out, _ = cli("bench", config, *SMALL, "--device", where, "--dtype=bfloat16", "--json")
    rows = results(out)
    faults = {name: rows[name]["reason"] for name in REAL_RIVALS if rows[name]["status"] != "ok"}
    assert faults == ({"Liger": "NotImplementedError: it rotates half pairs only"} if config is GPTJ else {})
    fastest = min(rows[name]["us"] for name in REAL_RIVALS if name not in faults)
    assert status == 0 and rows["Rope"]["vs_rival"] * rows["Rope"]["us"] == pytest.approx(fastest)


def test_rivals_that_fail_or_are_wrong_are_reported(cli, tmp_path, monkeypatch):
    sources = {
        "broken": "print('a log line')\nraise OSError('no libcudart')",
        "idle": "def rotary_embedding(*_): pass",
        "nans": "def rotary_embedding(positions, q, *_): q.fill_(float('nan'))",
    }
    for name, source in sources.items():
        (tmp_path / f"rival_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    rivals.RIVALS += [REAL_RIVALS["vLLM"]._replace(name=name, module=f"rival_{name}") for name in [*sources, "absent"]]
    status, out, _ = cli("bench", LLAMA, *SMALL, "--json")
    rows = results(out)
    found = {name: (row["status"], row["us"]) for name, row in rows.items() if row["kind"] == "rival"}
    assert found == {"broken": ("failed", None), "idle": ("wrong", None), "nans": ("wrong", None)}
    assert (status, rows["broken"]["reason"], rows["Rope"]["vs_rival"]) == (0, "OSError: no libcudart", None)


def test_the_progress_bar_shows_on_a_terminal_only(cli, monkeypatch):
    assert "1/2" not in cli("bench", LLAMA, *SMALL, "--tokens", "2,3")[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = cli("bench", LLAMA, *SMALL, "--tokens", "2,3")
    assert "] 1/2  3 tokens" in err and "#" not in out


def test_it_runs_as_a_module_with_torch_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(YARN))
    hidden = ["rich", "matplotlib", "numba", "llvmlite", "triton", "transformers", "numpy", "vllm"]
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({hidden}))
for words in ["info"], ["info", "."], ["bench", ".", *{SMALL}], ["info", ".", "--plot", "a.png"]:
    sys.argv[1:] = words
    try:
        runpy.run_module("ropekit", run_name="__main__")
    except SystemExit as stop:
        print("status", stop.code)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    statuses = [line for line in lines(run.stdout) if line.startswith("status")]
    assert statuses == ["status 0"] * 3 + ["status 2"], run.stderr
    assert "cpu unavailable: the cpu backend cannot be loaded" in " ".join(lines(run.stdout))
    assert "torch backend" in run.stdout and "--plot needs matplotlib" in run.stderr
