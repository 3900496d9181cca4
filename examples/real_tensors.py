"""Check ropekit against the tensors inside a real model, bit for bit.

python examples/real_tensors.py capture smollm.pt    # on the CPU; needs transformers and downloads the model
python examples/real_tensors.py check smollm.pt      # on the GPU if there is one; needs only the file
"""

import argparse
import sys
from unittest import mock

import torch

import ropekit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The opening of Darwin's On the Origin of Species (1859).
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the distribution of the "
    "inhabitants of South America, and in the geological relations of the present to the past inhabitants of that "
    "continent. These facts seemed to me to throw some light on the origin of species, that mystery of mysteries, "
    "as it has been called by one of our greatest philosophers."
)
MAX_TOKENS = 80  # With 30 layers, this keeps the file under 8 MB.


def capture(path):
    """Save what goes into and comes out of each layer's own rotation."""
    from transformers import AutoModel, AutoTokenizer
    from transformers.models.llama import modeling_llama

    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :MAX_TOKENS]
    own_rotation, layers = modeling_llama.apply_rotary_pos_emb, []

    def record(q, k, cos, sin):
        rotated = own_rotation(q, k, cos, sin)
        layers.append({"q": q, "k": k, "cos": cos, "sin": sin, "rotated": rotated})
        return rotated

    with torch.no_grad(), mock.patch.object(modeling_llama, "apply_rotary_pos_emb", record):
        model(ids, use_cache=False)
    torch.save(layers, path)
    print(f"Saved {len(layers)} layers of {ids.shape[1]} tokens from {MODEL} to {path}")


def check(path):
    """Rotate each layer's q and k with ropekit, and exit with an error if any bit differs from the model's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.load(path, map_location=device, weights_only=True)
    different = total = 0
    for layer in layers:
        ours = ropekit.rotate(layer["q"], layer["k"], layer["cos"], layer["sin"], head_axis=1, rounding="stepwise")
        for result, expected in zip(ours, layer["rotated"], strict=True):
            different += int((result.view(torch.int16) != expected.view(torch.int16)).sum())
            total += expected.numel()
    print(f"{different} of {total} values differ, in {len(layers)} layers on {device}")
    if different or not total:
        sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["capture", "check"])
    parser.add_argument("file")
    arguments = parser.parse_args()
    {"capture": capture, "check": check}[arguments.action](arguments.file)
