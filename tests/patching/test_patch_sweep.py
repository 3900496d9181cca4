"""patch on every text architecture with RoPE, on the GPU if there is one. Run with -s to see the counts."""

import warnings

import pytest
import torch

import ropekit

transformers = pytest.importorskip("transformers")

from tiny_models import text_model_types, tiny_model  # noqa: E402
from watching import kernel_calls, stated_counts  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROW = ("built", "patched", "exact", "fused", "projected")  # the columns of the table in the docs
# A complex product without a norm, and a function that builds its own tables.
LEFT_ALONE = {"deepseek_v2", "roformer"}


@pytest.fixture
def deterministic():
    """Mixtures of experts otherwise add in any order on a GPU."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def run(model):
    ids = torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), kernel_calls() as calls:
        return model(input_ids=ids.to(DEVICE), use_cache=False)[0], calls


def check(model, stock):
    """Which of ROW's later words hold. Raises if any result is wrong, or any report untrue."""
    report = ropekit.patch(model, fuse_norm=False)
    exact, calls = run(model)
    assert stock.isfinite().all() and torch.equal(exact, stock), "fuse_norm=False changed the output"
    assert bool(calls) == bool(report.patched) != bool(report.skipped), report
    assert not report.fused and "norm" not in calls
    found = {"exact"} if calls else set()

    report = ropekit.patch(model, fuse_projection=True)
    result, calls = run(model)
    assert result.dtype == stock.dtype and result.isfinite().all() and bool(calls) == bool(report.patched)
    assert bool(report.fused) == any("norm" in call for call in calls), report
    projected = sum("projected" in call for call in calls)  # A listed layer may never rotate.
    assert bool(projected) == bool(report.projected) and projected >= min(len(report.projected), len(calls)), report
    if report.fused or report.projected:
        # In bfloat16 a last bit can send a token to another expert. float32 leaves no room for a wrong norm to hide in.
        result = run(model.float())[0]
        ropekit.unpatch(model)
        torch.testing.assert_close(result, run(model)[0], rtol=2e-4, atol=2e-4)
    else:
        assert torch.equal(result, stock), "the output changed though nothing was fused"
    return found | {word for word in ("patched", "fused", "projected") if getattr(report, word)}


def test_every_architecture(deterministic):
    unbuilt, wrong, found = {}, {}, {}
    names = text_model_types()
    for name in names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", ".*(a patched model|runs apart|patch again)")
            try:
                torch.manual_seed(0)
                model = tiny_model(name).to(DEVICE, torch.bfloat16)
                stock, _ = run(model)
            except Exception as error:
                unbuilt[name] = repr(error)[:200]
                continue
            try:
                found[name] = {"built", *check(model, stock)}
            except Exception as error:
                wrong[name] = repr(error)[:400]

    counts = {word: sum(word in words for words in found.values()) for word in ROW}
    print(f"\ntransformers {transformers.__version__} on {DEVICE}: {counts} of {len(names)}; not built: {unbuilt}")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert {name for name, words in found.items() if "patched" not in words} <= LEFT_ALONE
    if stated := stated_counts("transformers.md", transformers.__version__):
        assert list(counts.values()) == stated, unbuilt
    else:  # Other releases have other architectures.
        assert counts["exact"] >= 0.9 * len(names) and counts["fused"] >= 0.25 * len(names), unbuilt
