"""Time a whole model, stock and patched: `generate`, and a training step with its peak memory.

    python benchmarks/model.py [--json FILE]    # Qwen3-0.6B's shape with random weights, on a GPU
    python benchmarks/model.py --tiny           # a dry run, on any machine

One model is patched and unpatched in turn, so that drift in the host's speed reaches every variant alike.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import transformers

import ropekit

QWEN3_0_6B = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151_936}
QWEN3_0_6B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
VARIANTS = {"stock": None, "patched": True, "patched, fuse_norm=False": False}
MIN_ROUNDS = 3


def select(model, variant):
    ropekit.unpatch(model)
    if (fuse_norm := VARIANTS[variant]) is not None:
        report = ropekit.patch(model, fuse_norm=fuse_norm)
        layers = model.config.num_hidden_layers
        assert len(report.patched) == layers and len(report.fused) == layers * fuse_norm, report


def check(model, ids):
    """Without the fused norm every bit is kept. With it, the logits are about as near float32's as the stock ones."""
    logits = {}
    with torch.no_grad():
        for variant in VARIANTS:
            select(model, variant)
            logits[variant] = model(ids).logits.float()
        select(model, "stock")
        with torch.device(model.device):
            wide = type(model)(model.config).float().eval()
        wide.load_state_dict(model.state_dict())
        exact = wide(ids).logits
    errors = {variant: float((result - exact).norm() / exact.norm()) for variant, result in logits.items()}
    assert torch.equal(logits["stock"], logits["patched, fuse_norm=False"]), "fuse_norm=False changed the logits"
    assert errors["patched"] < 1.5 * errors["stock"], errors
    return errors


def race(model, step, seconds):
    """Each variant's median time in ms, median speed-up within a round, and peak memory.

    A first round warms up. Rounds then repeat for about `seconds`, so a slow host gives fewer and not a longer run.
    """
    gpu = model.device.type == "cuda"
    wait = torch.cuda.synchronize if gpu else lambda: None
    times, peaks, order = {variant: [] for variant in VARIANTS}, {}, list(VARIANTS)
    while len(times["stock"]) <= MIN_ROUNDS or sum(sum(own[1:]) for own in times.values()) < seconds * 1e3:
        for variant in order:
            select(model, variant)
            if gpu:
                torch.cuda.reset_peak_memory_stats()
            wait()
            start = time.perf_counter()
            step()
            wait()
            times[variant].append((time.perf_counter() - start) * 1e3)
            peaks[variant] = torch.cuda.max_memory_allocated() / 2**20 if gpu else None
        order = order[1:] + order[:1]
    results = {}
    for variant, own in times.items():
        ratios = [stock / ms for stock, ms in zip(times["stock"][1:], own[1:], strict=True)]
        results[variant] = {"ms": statistics.median(own[1:]), "speedup": statistics.median(ratios)}
        results[variant] |= {"speedup_range": [min(ratios), max(ratios)], "peak_mib": peaks[variant]}
    return {"rounds": len(times["stock"]) - 1, "results": results}


def measure(tiny, seconds):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    prompt, new, batch = (8, 4, (2, 16)) if tiny else (32, 16, (4, 2048))
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**TINY if tiny else QWEN3_0_6B, tie_word_embeddings=True)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids, text = torch.randint(config.vocab_size, (1, prompt)), torch.randint(config.vocab_size, batch)

    def generate():
        model.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False, pad_token_id=0)

    def train():
        model(text, labels=text, use_cache=False).loss.backward()
        model.zero_grad()

    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "model": "tiny Qwen3" if tiny else "Qwen3-0.6B's shape",
        "logit_error": check(model, ids),
        "generate": {"prompt_tokens": prompt, "new_tokens": new, **race(model, generate, seconds)},
        "train": {"batch": batch, **race(model.train(), train, seconds / 4)},
    }


def show(found):
    print(f"{found['model']}, bfloat16, on {found['device']}; {found['versions']}")
    titles = {
        "generate": "generate {new_tokens} tokens after {prompt_tokens}",
        "train": "forward and backward on {batch[0]} x {batch[1]} tokens",
    }
    for name, title in titles.items():
        print(f"{title.format(**found[name])}: median (range) of {found[name]['rounds']} rounds")
        for variant, result in found[name]["results"].items():
            low, high = result["speedup_range"]
            memory = "" if result["peak_mib"] is None else f"  peak {result['peak_mib']:.0f} MiB"
            print(f"  {variant:26}{result['ms']:8.1f} ms  {result['speedup']:.2f}x ({low:.2f} to {high:.2f}){memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--tiny", action="store_true", help="use a model of two small layers")
    parser.add_argument("--seconds", type=float, default=12, help="how long to time generate; training gets a quarter")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("the full model needs a CUDA device; try --tiny")
    found = measure(arguments.tiny, arguments.seconds)
    show(found)
    if arguments.json:
        arguments.json.write_text(json.dumps(found, indent=1) + "\n")
