"""Train a small Qwen3-style model twice, with ropekit's fused q/k norm + RoPE and with plain PyTorch.

    python examples/train.py [--steps N]    # on the GPU if there is one; needs only torch

The model learns to predict the bytes of this file. Both runs see the same batches, so their losses must agree.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ropekit

WIDTH, LAYERS, Q_HEADS, KV_HEADS, HEAD_DIM = 64, 2, 4, 2, 32
BASE, EPS = 1e6, 1e-6
BATCH, LENGTH = 8, 64
TOLERANCE = 1e-3


class FusedNormRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(HEAD_DIM)), nn.Parameter(torch.ones(HEAD_DIM))
        self.rope = ropekit.Rope(HEAD_DIM, BASE)

    def forward(self, q, k, positions):
        return self.rope(q, k, positions, norm=ropekit.QKNorm(self.q_weight, self.k_weight, eps=EPS))


class PlainNormRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_DIM, EPS), nn.RMSNorm(HEAD_DIM, EPS)

    def forward(self, q, k, positions):
        angles = positions[:, None, None] * BASE ** -(torch.arange(0, HEAD_DIM, 2, device=q.device) / HEAD_DIM)
        cos, sin = angles.cos(), angles.sin()
        halves = self.q_norm(q).chunk(2, -1), self.k_norm(k).chunk(2, -1)
        return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves]


class Layer(nn.Module):
    def __init__(self, norm_rope):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, EPS), nn.RMSNorm(WIDTH, EPS)
        self.qkv = nn.Linear(WIDTH, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.norm_rope = norm_rope()
        self.out = nn.Linear(Q_HEADS * HEAD_DIM, WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 6 * WIDTH, bias=False), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_DIM))
        q, k, v = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], dim=2)
        q, k = self.norm_rope(q, k, torch.arange(x.shape[1], device=x.device))
        heads_first = [each.transpose(1, 2) for each in (q, k, v)]
        attended = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def train(norm_rope, steps, device):
    """Each step's loss."""
    torch.manual_seed(0)
    layers = [Layer(norm_rope) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.RMSNorm(WIDTH, EPS), nn.Linear(WIDTH, 256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main(steps):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fused, plain = train(FusedNormRope, steps, device), train(PlainNormRope, steps, device)
    print("step   ropekit   PyTorch")
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{step + 1:4}  {fused[step]:8.5f}  {plain[step]:8.5f}")
    difference = (fused - plain).abs().max()
    print(f"The losses differ by at most {difference:.1e}, on {device}")
    if not difference <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    main(arguments.steps)
