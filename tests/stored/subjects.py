"""What the stored files hold. Pickles name these classes, so their names and attributes never change.

A release that introduces a format writes its files once: python tests/stored/subjects.py FOLDER [FORMAT]
"""

import contextlib
import pickle
import sys
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ropekit
from ropekit import QKNorm, Rope, Store, scaling
from ropekit.cli import main
from ropekit.compat import flash_attn, hf_rotary, vllm


def apply_rotary_pos_emb(q, k, cos, sin):
    half, cos, sin = q.shape[-1] // 2, cos[:, None], sin[:, None]
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(16, 8)
        self.q_norm, self.k_norm = nn.RMSNorm(8, eps=1e-6), nn.RMSNorm(8, eps=1e-6)

    def forward(self, x, cos, sin):
        shape = (*x.shape[:-1], -1, 8)
        q = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k_proj(x).view(shape)).transpose(1, 2)
        v = self.v_proj(x).view(shape).transpose(1, 2)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def ropes():
    long = scaling.LongRope(4.0, 16, [1, 1.5, 2, 2.5], [2, 3, 5, 7])
    scalings = [
        scaling.Linear(2.0),
        scaling.Ntk(3.0),
        scaling.Ntk(3.0, mixed_b=0.5),
        scaling.DynamicNTK(2.0, 16, doubling=True),
        scaling.Yarn(4.0, 64, mscale_all_dim=0.7),
        long,
        scaling.Llama3(8.0, 64),
        scaling.Proportional(2.0, 0.5),
    ]
    found = [Rope(8, scaling=each) for each in scalings]
    return [*found, Rope(8, scaling=long).for_length(8), Rope(8, inv_freq=[1, 0.7, 0.3, 0.2], scaling=scalings[1])]


def programs(q, k, positions, weight, cos, sin):
    """By the operator that each exports to: a function, and its arguments."""
    rope = Rope(8, scaling=scaling.Yarn(4.0, 64))

    def normed(q, k, positions, weight):
        return rope(q, k, positions, norm=QKNorm(weight, weight, weight_offset=1.0))

    def stored(q, k, positions, cos, sin, cache):
        store = Store(k_cache=cache[0], v_cache=cache[1], v=k, slots=positions, keep_k=False)
        return ropekit.rotate(q, k, cos, sin, pairing="interleaved", store=store)[0], cache.clone()

    def two_tensors(q, cos, sin):
        first, second = (half.clone() for half in q.chunk(2, -1))
        hf_rotary.apply_rotary(first, second, cos[:, None, :4], sin[:, None, :4], first, second, False)
        return first, second

    def gradients(q, k, positions, weight):
        leaves = [x.detach().requires_grad_() for x in (q, k, weight)]
        return torch.autograd.grad(normed(*leaves[:2], positions, leaves[2]), leaves, (q.cos(), k.cos()))

    return {
        "rotate": (normed, (q, k, positions, weight)),
        "rotate_into": (stored, (q, k, positions, cos, sin, torch.zeros(2, 40, 1, 8))),
        "rotate_into-two_tensors": (two_tensors, (q, cos, sin)),
        "norm_backward": (make_fx(gradients)(q, k, positions, weight), (q, k, positions, weight)),
        "frequencies": (rope.cos_sin, (positions,)),
    }


def layer_results(layers, q, k, positions):
    qkv = torch.stack([q, q, q], 1)[None]
    return [layers[0](qkv), *layers[1].forward_native(positions, q, k)]


def write(folder):
    torch.manual_seed(0)
    q, k, positions = torch.randn(3, 2, 8), torch.randn(3, 1, 8), torch.tensor([1, 7, 33])
    x, (cos, sin) = torch.randn(1, 3, 16), torch.randn(2, 3, 8)
    results = {"inputs": (q, k, positions), "attention inputs": (x, cos[None], sin[None])}

    (folder / "ropes.pickle").write_bytes(pickle.dumps(ropes()))
    results["ropes"] = [rope.for_length(40)(q, k, positions) for rope in ropes()]

    layers = [flash_attn.RotaryEmbedding(8, scale_base=512), vllm.RotaryEmbedding(8, 8, 40, 100.0, True, torch.float32)]
    results["layers"] = layer_results(layers, q, k, positions)
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers))

    models = [Attention().requires_grad_(False) for _ in range(2)]
    for model, fuse_norm in zip(models, (True, False), strict=True):
        assert bool(ropekit.patch(model, fuse_norm=fuse_norm).fused) == fuse_norm
    (folder / "patched.pickle").write_bytes(pickle.dumps(models))
    results["patched"] = [model(*results["attention inputs"]) for model in models]

    for name, (function, arguments) in programs(q, k, positions, torch.randn(8), cos, sin).items():
        program = torch.export.export(Program(function), arguments)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        results[name] = [t.clone() for t in arguments], function(*arguments)
    torch.save(results, folder / "results.pt")

    with open(folder / "bench.json", "w") as file, contextlib.redirect_stdout(file):
        main(["bench", "--json", "--quick", "--device", "cpu", "--tokens", "1,16"])


def write_format_2(folder):
    """Only pickles of patched models have a second format."""
    torch.manual_seed(0)
    model, inputs = Attention().requires_grad_(False), (torch.randn(1, 3, 16), *torch.randn(2, 1, 3, 8))
    assert ropekit.patch(model, fuse_projection=True).projected
    (folder / "patched.pickle").write_bytes(pickle.dumps(model))
    torch.save({"attention inputs": inputs, "patched": model(*inputs)}, folder / "results.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))
    subjects = __import__("stored.subjects").subjects  # under the name that tests import it by
    (subjects.write_format_2 if sys.argv[2:] == ["2"] else subjects.write)(Path(sys.argv[1]))
