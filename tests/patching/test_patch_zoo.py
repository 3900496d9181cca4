"""patch on tiny instances of most of diffusers' transformers with RoPE, where their definitions are at hand."""

import runpy
import warnings
from pathlib import Path

import pytest
import torch
from watching import kernel_calls, stated_counts

import ropekit

diffusers = pytest.importorskip("diffusers")

PATH = Path(__file__).parents[3] / "shared" / "cases" / "diffusers_zoo.py"
pytestmark = pytest.mark.skipif(not PATH.exists(), reason="the tiny diffusers models are not on this machine")
ROW = ("built", "patched", "exact", "fused")  # the columns of the table in the docs
NO_AUTOCAST = {"Cosmos3OmniTransformer"}  # Its own code fails under it.
MUST_FUSE = {"Flux", "Flux2", "Chroma", "QwenImage", "ZImage", "Wan", "HunyuanVideo", "HunyuanVideo15", "LTXVideo"}


def check(model, inputs, outputs, autocast):
    def step():
        learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with kernel_calls() as calls:
            result = outputs(model(**inputs))
        grads = torch.autograd.grad(result.sin().sum(), learning, allow_unused=True) if learning else ()
        return result.detach(), outputs([result.new_zeros(1), *grads]), calls

    def narrow_step():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, autocast), kernel_calls() as calls:
            return outputs(model(**inputs)), calls

    stock, narrow = step(), narrow_step()[0]
    report = ropekit.patch(model)
    *ours, calls = step()
    assert report.patched or report.skipped
    assert (bool(calls), "norm" in calls) == (bool(report.patched), bool(report.fused)), report
    for mine, theirs in zip(ours, stock, strict=False):
        assert (mine - theirs).norm() <= 2e-3 * theirs.norm()  # One model rounds to bfloat16 in every dtype.
    assert (narrow_step()[0] - stock[0]).norm() <= 2 * (narrow - stock[0]).norm() + 1e-5 * stock[0].norm()

    found = {word for word in ("patched", "fused") if getattr(report, word)}
    report = ropekit.patch(model, fuse_norm=False)
    result, calls = narrow_step()
    assert torch.equal(result, narrow) and bool(calls) == bool(report.patched)
    return found | {"built", *["exact"] * bool(calls)}


def test_every_model():
    zoo, found, wrong = runpy.run_path(str(PATH)), {}, {}
    for name, build in zoo["ZOO"].items():
        with warnings.catch_warnings(), ropekit.use_backend("torch"):
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", ropekit.SlowPathWarning)
            try:
                found[name.split("Transformer")[0] or name] = check(*build(), zoo["outputs"], name not in NO_AUTOCAST)
            except Exception as error:
                wrong[name] = repr(error)[:400]
    counts = {word: sum(word in words for words in found.values()) for word in ROW}
    print(f"\ndiffusers {diffusers.__version__}: {counts}")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert all("fused" in found[name] for name in MUST_FUSE | {"LTX2Video"}) and "exact" in found["CogVideoX"]
    if stated := stated_counts("diffusers.md", diffusers.__version__):
        assert list(counts.values()) == stated
    else:  # Other releases have other models.
        assert (
            counts["patched"] >= 0.9 * counts["built"]
            and min(counts["exact"], counts["fused"]) >= 0.7 * counts["built"]
        )
