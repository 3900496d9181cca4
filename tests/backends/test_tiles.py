"""Which tiles a layout compiles."""

import math

import pytest
import torch

from ropekit.call.description import Call, Options
from ropekit.call.layout import layout_of
from ropekit.torch_ops.projection import projecting

tiles = pytest.importorskip("ropekit.backends.triton.tiles")
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("cores", "head_dim", "packed", "expected"),
    [
        (132, 128, False, [(16, 16), (32, 32), (192, 64), (math.inf, 128)]),
        (114, 128, False, [(16, 16), (32, 32), (128, 64), (math.inf, 128)]),
        (132, 128, True, [(16, 16), (math.inf, 32)]),
        (132, 256, True, [(math.inf, 16)]),
    ],
)
def test_the_projections_tiles_follow_the_card_and_end_where_it_stops_winning(
    monkeypatch, cores, head_dim, packed, expected
):
    monkeypatch.setattr(tiles, "hopper_cores", lambda device: cores)
    q, k, v = torch.empty(2, 40, head_dim).split([32, 4, 4], 1)
    call = Call(Options(inplace=True), q, k, *torch.empty(2, 2, head_dim // 2), v=v, v_out=v)
    matrices = torch.empty(40 * head_dim, 64).split([32 * head_dim, 4 * head_dim, 4 * head_dim])
    layout = layout_of(projecting(call, torch.empty(2, 64), matrices, [None] * 3, packed).with_outputs(), GPU)
    assert [(most, tile.matmul.tokens) for most, tile in tiles.tiles_for(layout)] == expected


def test_a_tile_for_less_than_a_token_is_not_compiled():
    q = torch.empty(2, 4096, 2048, device="meta")
    call = Call(Options(), q, None, *torch.empty(2, 2, 1024, device="meta")).with_outputs()
    assert [most for most, _ in tiles.tiles_for(layout_of(call, GPU))] == [math.inf]
