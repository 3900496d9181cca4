"""Published configs with their known values. The configs belong to others, so they are not in the repository."""

import json
from pathlib import Path

import pytest
import torch

from ropekit import Rope
from ropekit.config import layer_types, read_config

PATHS = [Path(__file__).parents[3] / "shared" / name for name in ("configs.jsonl", "cases/native_configs.jsonl")]
if not all(path.exists() for path in PATHS):
    pytest.skip("the published configs are not in shared/ beside the checkout", allow_module_level=True)
ROWS = [json.loads(line) for path in PATHS for line in path.read_text("utf-8").splitlines()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_published_config(row, tmp_path):
    (tmp_path / row.get("file", "config.json")).write_text(json.dumps(row["config"]))
    layer_type = row["cases"][0]["layer_type"]
    assert read_config(tmp_path, layer_type=layer_type) == read_config(row["config"], layer_type=layer_type)
    assert set(layer_types(row["config"])) == {case["layer_type"] for case in row["cases"]} - {None}
    for case in row["cases"]:
        rope = Rope.from_config(row["config"], layer_type=case["layer_type"])
        rope = rope.for_length(case["seq_len"]) if case["seq_len"] else rope
        assert (rope.head_dim, rope.rotary_dim, rope.pairing) == (case["head_dim"], case["rotary_dim"], case["pairing"])
        assert (rope.axes and list(rope.axes)) == case["axes"]
        assert rope.attention_factor == pytest.approx(case["attention_factor"], rel=2e-6)
        assert rope.softmax_factor == pytest.approx(case["softmax_factor"], rel=2e-6)
        expected = torch.tensor(case["inv_freq"], dtype=torch.float64)
        torch.testing.assert_close(rope.inv_freq, expected, rtol=2e-6, atol=0)
