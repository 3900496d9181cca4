"""hub/rotary, loaded by the real `kernels` package."""

from pathlib import Path

import eager
import pytest
import torch
from eager import assert_same, randn

kernels = pytest.importorskip("kernels")
FOLDER = Path(__file__).parents[2] / "hub" / "rotary"


def test_loads_as_the_rotary_kernel():
    rotary = kernels.get_local_kernel(FOLDER)
    x, (cos, sin) = randn("cpu", 5, 3, 16), randn("cpu", 2, 5, 1, 8)
    expected, (x1, x2) = eager.rotate(x, cos[:, 0], sin[:, 0]), x.chunk(2, -1)
    rotary.apply_rotary(x1, x2, cos, sin, x1, x2, False)
    assert_same(x, expected)


def test_its_layer_serves_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    if not transformers.utils.is_kernels_available():
        pytest.skip("this transformers does not accept the installed version of kernels")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(20, (2, 5))

    def logits_and_gradient():
        logits = model(ids).logits
        return logits, torch.autograd.grad(logits.sum(), model.model.embed_tokens.weight)

    expected = logits_and_gradient()
    layer = kernels.LocalLayerRepository(FOLDER, layer_name="apply_rotary_transformers")
    with kernels.use_kernel_mapping({"rotary_pos_emb": {"cpu": layer}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    with torch.profiler.profile(acc_events=True) as run:
        assert_same(logits_and_gradient(), expected)
    assert "Rotation" in {event.name for event in run.events()}
