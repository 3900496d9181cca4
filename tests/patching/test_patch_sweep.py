"""patch on every text architecture with RoPE, on the GPU if there is one."""

import warnings
from unittest import mock

import pytest
import torch

import ropekit
from ropekit.torch_ops import projection

transformers = pytest.importorskip("transformers")

from tiny_models import text_model_types, tiny_model  # noqa: E402
from watching import always_projecting, kernel_calls, stated_counts  # noqa: E402


def words(text):
    return {*text.split()}


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = text_model_types()
LEFT_ALONE = {"deepseek_v2"}  # a complex product without a norm
FUSED = words("""
    afmoe apertus apertus1p5_text axk2 beam chameleon cohere_asr_v2_decoder deepseek_v32 deepseek_v4
    diffusion_gemma_text doge dots1 dots3_note_text embedding_gemma2_text ergo esmc exaone4 exaone_moe flex_olmo
    flint gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm_moe_dsa hunyuan_v1_dense hunyuan_v1_moe
    hunyuan_vl_text hy_v3 hy_v4 hy_v4_vl_text kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama4_text
    mellum minimax_m2 minimax_m3_vl_text mistral_large4_text molmo2_text molmo3_text muse_glimmer_text
    muse_spark_text nanochat neomme olmo2 olmo3 olmo_hybrid olmoe param2moe persimmon qwen3 qwen3_5_moe_text
    qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text
    qwen4_moe_text qwen4_text sarvam_moe step3p5 t5gemma2_text
""")
# Latent attention, and models that scale, clamp or mix q or k before they rotate, or have no plain linear layers.
NOT_PROJECTED = words("""
    axk1 axk2 bailing_hybrid dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dory dots3_note_text esm falcon
    falcon_h1 glm4_moe_lite glm_moe_dsa hy_v4 hy_v4_vl_text jetmoe longcat_flash minicpm3 mistral4 moshi
    muse_glimmer_text muse_spark_text roformer sarvam_mla youtu zaya
""")
# The projection kernel has no norm across heads, nor heads of two widths. Only a call's shapes tell those.
LEFT_TO_MATMULS = {"esmc", "flex_olmo", "minimax_m2", "mistral_large4_text", "olmo2", "olmo3", "olmo_hybrid", "olmoe"}
HAS_STATED_COUNTS = stated_counts("transformers.md", transformers.__version__) is not None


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


@pytest.mark.parametrize("name", NAMES)
def test_results_are_right_and_the_report_is_true(name, deterministic):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*(a patched model|ropekit.patch,)")
    try:
        model = tiny_model(name).to(DEVICE, torch.bfloat16)
        stock, _ = run(model)
    except Exception as error:
        assert not HAS_STATED_COUNTS, error
        pytest.skip(f"this transformers does not take the tiny config: {error!r:.100}")

    report = ropekit.patch(model, fuse_norm=False)
    exact, calls = run(model)
    assert stock.isfinite().all() and torch.equal(exact, stock), "fuse_norm=False changed the output"
    assert bool(calls) == bool(report.patched) != bool(report.skipped), report
    assert not report.fused and "norm" not in calls

    # In bfloat16 a last bit can send a token to another expert. float32 leaves no room for a wrong norm to hide in.
    report = ropekit.patch(model, fuse_projection=True)
    result, calls = run(model)
    assert result.dtype == stock.dtype and result.isfinite().all()
    assert report.fused or report.projected or torch.equal(result, stock)
    with always_projecting():
        result, calls = run(model.float())
    with mock.patch.multiple(projection, is_for_joining=lambda _: True, _cores=lambda _: 0), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*side by side")
        ropekit.patch(model, fuse_projection=True)
        joined, _ = run(model)
    ropekit.unpatch(model)
    torch.testing.assert_close([result, joined], [run(model)[0]] * 2, rtol=2e-4, atol=2e-4)
    found = [any(word in call for call in calls) for word in ("", "norm", "projected")]
    found[2] |= name in LEFT_TO_MATMULS
    assert found == [bool(report.patched), bool(report.fused), bool(report.projected)], report
    assert found[0] == (name not in LEFT_ALONE)
    if HAS_STATED_COUNTS:  # Other releases have other code.
        assert found[1:] == [name in FUSED, name not in NOT_PROJECTED], report


@pytest.mark.skipif(not HAS_STATED_COUNTS, reason="the docs state no counts for this transformers")
def test_the_docs_state_these_counts():
    names = {*NAMES}
    counts = [len(each) for each in (names, names - LEFT_ALONE, names & FUSED, names - NOT_PROJECTED)]
    assert counts == stated_counts("transformers.md", transformers.__version__)
