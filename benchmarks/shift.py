"""What moving a cache again and again costs a real model: python benchmarks/shift.py

Each of SmolLM2's keys enters at the end of a window of 1024 tokens, and is moved back to its place in equal steps. The
figure is the perplexity of the next 128 tokens, of a chapter of Python's manual. It runs on the CPU.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import ropekit

MODEL, WINDOW, SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 128


def to_nearest(rope, keys, delta):
    """For comparison: the same move, with the usual rounding."""
    wide = keys.float()
    rope.shift(wide, delta)
    keys.copy_(wide)


def moved(rope, exact, dtype, step, shift):
    """The keys, `[tokens, heads, head_dim]`, after each has come from the window's end."""
    keys = exact.clone()
    rope.shift(keys, (WINDOW - 1 - torch.arange(WINDOW)) // step * step)
    keys = keys.to(dtype)
    for end in range(WINDOW - step, 0, -step):
        shift(rope, keys[:end], -step)
    return keys.float()


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = " ".join(topics["execmodel"].split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, : WINDOW + SCORED + 1]
    rope, layers = ropekit.Rope.from_config(model.config), model(ids[:, :WINDOW]).past_key_values.layers
    exact = [layer.keys[0].transpose(0, 1) for layer in layers]

    def perplexity(keys):
        cache = DynamicCache()
        for index, (own, layer) in enumerate(zip(keys, layers, strict=True)):
            cache.update(own.float().transpose(0, 1)[None], layer.values, index)
        logits = model(ids[:, WINDOW:-1], past_key_values=cache).logits[0]
        return f"{torch.nn.functional.cross_entropy(logits, ids[0, WINDOW + 1 :]).exp():.1f}"

    print("exact keys:", perplexity(exact))
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        print(f"{dtype}, never moved:", perplexity([keys.to(dtype) for keys in exact]))
        for name, shift in (("shift", ropekit.Rope.shift), ("to nearest", to_nearest)):
            for step in (1, 16, 256):
                figure = perplexity([moved(rope, keys, dtype, step, shift) for keys in exact])
                print(f"{dtype}, {name}, in steps of {step}:", figure, flush=True)


if __name__ == "__main__":
    main()
