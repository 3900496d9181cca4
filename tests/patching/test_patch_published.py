"""patch on published weights. They are downloaded once; the tests skip where that is not possible."""

import pytest
import torch
from published import require_model

import ropekit

transformers = pytest.importorskip("transformers")

from watching import kernel_calls  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "name, task",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("EleutherAI/pythia-70m", "CausalLM"),
        ("answerdotai/ModernBERT-base", "MaskedLM"),
    ],
)
def test_same_logits_and_text(name, task):
    require_model(name)
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The three longest rivers in the world are the", return_tensors="pt").input_ids.to(DEVICE)

    def outputs():
        with torch.no_grad():
            logits = model(ids).logits
        if task == "MaskedLM":
            return logits, None
        return logits, tokenizer.decode(model.generate(ids, max_new_tokens=8, min_new_tokens=8, do_sample=False)[0])

    for dtype in (torch.float32, torch.bfloat16):
        ropekit.unpatch(model.to(dtype))
        expected_logits, expected_text = outputs()
        report = ropekit.patch(model)
        with kernel_calls() as calls:
            logits, text = outputs()
        assert len(calls) >= len(report.patched) == model.config.num_hidden_layers and not report.skipped
        assert torch.equal(logits, expected_logits) and text == expected_text
