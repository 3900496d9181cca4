"""Time every tile on the shapes that the tile rule is fitted to: python benchmarks/tiles.py --json FILE"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import compile_in_parallel, save
from limit import limit_us
from workloads import FITTED, JOBS, USUAL, Inputs, Shape, ours

from ropekit.backends.triton import tiles
from ropekit.backends.triton.tiles import Tile
from ropekit.plans import cache

SIZES = [(4, 16, 1), (8, 16, 1), (4, 32, 1), (4, 32, 2), (4, 32, 4), (8, 32, 1), (4, 64, 2), (4, 64, 4)]
TILES = [Tile(*size, positions_first) for size in SIZES for positions_first in (False, True)]
TOKENS = (1, 8, 32, 128, 256, 1024, 2048, 16384)
Item = tuple[str, Shape, Sequence[Tile]]


@contextlib.contextmanager
def using(tile: Tile) -> Iterator[None]:
    with (
        mock.patch.object(tiles, "tiles_for", lambda _: [(math.inf, tile)]),
        mock.patch.dict(cache._plans, {}, True),
    ):
        yield


def warm_up(item: tuple[str, Shape, Tile]) -> None:
    job, shape, tile = item
    with using(tile):
        for call in ours(job, Inputs(shape, 2)).values():
            call(0)


def sweep(items: Sequence[Item], path: Path, lengths: Sequence[int] = TOKENS) -> None:
    compile_in_parallel(warm_up, [(job, shape, tile) for job, shape, candidates in items for tile in candidates])
    rows: list[dict[str, Any]] = []
    for job, shape, candidates in items:
        for tokens in lengths:
            x = Inputs(shape, tokens)
            limit = limit_us(x)
            for verb, call in ours(job, x).items():
                times = {}
                for tile in candidates:
                    with using(tile):
                        times[str(tuple(tile))] = round(x.time(call, 3), 3)
                rows.append(
                    {"job": job, "shape": str(shape), "tokens": tokens, "verb": verb, "limit": limit, "us": times}
                )
        save(path, rows)
        print(job, shape, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    by_head = [tile._replace(by_head=True) for tile in TILES]
    items = [("rope", shape, TILES + by_head * (shape.layout == "BHSD")) for shape in FITTED]
    sweep(items + [(job, USUAL, TILES) for job in JOBS[1:]], parser.parse_args().json)
