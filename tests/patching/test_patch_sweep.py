"""patch on every text architecture with RoPE, on the GPU if there is one. Run with -s to see the counts."""

import warnings

import pytest
import torch

import ropekit

transformers = pytest.importorskip("transformers")

from tiny_models import kernel_calls, text_model_types, tiny_model  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A complex product may fuse multiply-adds, so no kernel keeps its bits. RoFormer rotates in a static method.
LEFT_ALONE = {"deepseek_v2", "llama4_text", "roformer"}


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
    """Whether ropekit rotated, and whether it also normalised. Raises if any result is wrong."""
    report = ropekit.patch(model, fuse_norm=False)
    exact, calls = run(model)
    assert stock.isfinite().all() and torch.equal(exact, stock), "fuse_norm=False changed the output"
    assert bool(calls) == bool(report.patched) != bool(report.skipped), report
    assert not report.fused and "norm" not in calls

    report = ropekit.patch(model)
    fused, calls = run(model)
    assert bool(report.fused) == ("norm" in calls), report
    if not report.fused:
        assert torch.equal(fused, stock), "the default changed the output without fusing a norm"
        return bool(calls), False
    assert fused.dtype == stock.dtype and fused.isfinite().all()
    # In bfloat16 a last bit can send a token to another expert. float32 leaves no room for a wrong norm to hide in.
    fused, calls = run(model.float())
    ropekit.unpatch(model)
    torch.testing.assert_close(fused, run(model)[0], rtol=2e-4, atol=2e-4)
    return True, "norm" in calls


def test_every_architecture(deterministic):
    unbuilt, wrong, patched, fused = {}, {}, set(), set()
    names = text_model_types()
    for name in names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", ".*a patched model calls")
            try:
                torch.manual_seed(0)
                model = tiny_model(name).to(DEVICE, torch.bfloat16)
                stock, _ = run(model)
            except Exception as error:
                unbuilt[name] = repr(error)[:200]
                continue
            try:
                rotated, normed = check(model, stock)
            except Exception as error:
                wrong[name] = repr(error)[:400]
                continue
        patched |= {name} if rotated else set()
        fused |= {name} if normed else set()

    built = set(names) - unbuilt.keys()
    print(f"\ntransformers {transformers.__version__} on {DEVICE}: {len(built)} of {len(names)} built, ", end="")
    print(f"{len(patched)} patched and bit-identical, {len(wrong)} wrong, {len(fused)} with the norm fused")
    print(f"not built: {unbuilt}")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert built - patched <= LEFT_ALONE
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):
        assert len(patched) >= 155 and len(fused) >= 35, unbuilt
    else:  # Older releases have fewer architectures.
        assert len(patched) >= 0.9 * len(names) and len(fused) >= 0.18 * len(names), unbuilt
