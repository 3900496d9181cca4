"""Each way of rotating, against float64, on a GPU: python benchmarks/accuracy.py --json FILE"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from harness import save

import ropekit

ROPE, TABLE_ROWS = ropekit.Rope(128, 500_000.0), 131_072


def worst_angle_error() -> float:
    """Over every position up to 2^24. Rotating (1, 0) gives cos and sin."""
    worst = 0.0
    for positions in torch.arange(2**24 + 1, device="cuda").split(2**20):
        unit = torch.tensor([1.0] * 64 + [0.0] * 64, device="cuda").expand(len(positions), 1, 128)
        exact = torch.cat(ROPE.cos_sin(positions, torch.float64), -1)
        worst = max(worst, float((ROPE(unit, None, positions)[0][:, 0] - exact).abs().max()))
    return worst


def relative_errors() -> dict[str, float]:
    positions = torch.arange(TABLE_ROWS, device="cuda")
    q = torch.randn(TABLE_ROWS, 2, 128, device="cuda").bfloat16()
    exact, wide, narrow = (ROPE.cos_sin(positions, dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16))
    with ropekit.use_backend("torch"):
        right = ropekit.rotate(q.double(), None, *exact)[0]
    results = {
        "The float64 result, cast": right.bfloat16(),
        "`Rope`": ROPE(q, None, positions)[0],
        "`rotate`, float32 table": ropekit.rotate(q, None, *wide)[0],
        "`rotate`, bfloat16 table": ropekit.rotate(q, None, *narrow)[0],
        "`rotate`, stepwise, as eager PyTorch": ropekit.rotate(q, None, *narrow, rounding="stepwise")[0],
    }
    return {name: float((result - right).norm() / right.norm()) for name, result in results.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    path, row = parser.parse_args().json, {"angle": worst_angle_error(), "relative": relative_errors()}
    print(row)
    save(path, [row])
