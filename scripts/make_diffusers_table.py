"""Write src/ropekit/config/diffusers_classes.jsonl from the installed diffusers.

Run `python scripts/make_diffusers_table.py` after upgrading diffusers, then the config tests. Keys and defaults come
from each class's signature. The rest is the one candidate that gives the rotation measured in the model.
"""

import inspect
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import probe_diffusers as probe

from ropekit import Rope
from ropekit.config._arguments import read_arguments
from ropekit.config._checks import looks_positional
from ropekit.config._formats.diffusers import SPELLINGS, SPLITS, read_class
from ropekit.config._layers import split_layers
from ropekit.config._source import load
from ropekit.config._table import ALL_LAYERS, DiffusersClass

Row = dict[str, Any]

TABLE = Path(__file__).parents[1] / "src/ropekit/config/diffusers_classes.jsonl"
BASES = (10_000, 100_000)
USE_ROTATE = "; use ropekit.rotate with the model's own tables"
REFUSED = {
    "Allegro": "each third of a head pairs its own halves" + USE_ROTATE,
    "ErnieImage": "the two values of a pair turn by different angles" + USE_ROTATE,
    "LTX|SanaWMLTX": "its angles differ by head" + USE_ROTATE,
    "Mochi": "its frequencies are learned, and differ by head" + USE_ROTATE,
    "ZImageControlNet": "it borrows the RoPE of its transformer; pass that model's config",
}
# What a measurement at the default sizes cannot show.
CORRECTIONS: dict[str, Row] = {
    "ChronoEdit": {"split": "thirds"},  # The same as Wan's for a head of 128.
    "HiDream|MiniMaxH3": {"partial": True},
}
DEFAULTS = {"PRX": {"axes_dim": [32, 32]}}  # in the constructor's body
# Keys that are spelled like those that are read, but mean something else.
NOT_READ = {
    "CogView4Transformer2DModel": "rope_axes_dim",  # the grid to which positions are stretched
    "SanaWMTransformer3DModel": "num_attention_heads",  # of its cross-attention, which does not rotate
}


def make_rows() -> list[Row]:
    return [{"type": name} | class_row(name, cls) for name, cls in probe.classes().items()]


def class_row(name: str, cls: type) -> Row:
    if not re.search("(?<!p)rope|rotary", inspect.getsource(inspect.getmodule(cls)), re.IGNORECASE):
        return {}
    if reason := matching(REFUSED, name):
        return {"refused": reason}
    defaults = probe.defaults(name) | (matching(DEFAULTS, name) or {})
    spellings = set(itertools.chain(*SPELLINGS.values())) - {NOT_READ.get(name)}
    known = {
        "defaults": {key: value for key, value in defaults.items() if key in spellings},
        "inert": [key for key in defaults if key not in spellings and looks_positional(key)],
    }
    keys = probe.runnable(name)
    queries = probe.measure(name, keys)
    rows = [row | known for row in candidates(name, known["defaults"])]
    fitting = [row for row in rows if (rope := build(name, row, keys)) and probe.heads_if_agrees(name, rope, queries)]
    if len(fitting) != 1:
        raise ValueError(f"{len(fitting)} candidates give the rotation of {name}: {fitting}")
    return {key: value for key, value in fitting[0].items() if value}


def candidates(name: str, keys: Row) -> Iterator[Row]:
    corrections = matching(CORRECTIONS, name) or {}
    bases = [{}] if keys.keys() & SPELLINGS["rope_theta"] else [{"rope_theta": base} for base in BASES]
    if dims := keys.keys() & {*SPELLINGS["dims"], "rope_freq_dim"}:
        shapes: list[Row] = [{"layout": "interleaved"}] + [{"layout": "chunked"}] * all(map(keys.get, dims))
    else:
        splits = [corrections["split"]] if "split" in corrections else [split for split in SPLITS if split != "thirds"]
        shapes = [{"layout": layout, "split": split} for layout in ("chunked", "alternating") for split in splits]
        shapes += [{}] if "rotary_dim" in keys else [{}, {"fixed": {"partial_rotary_factor": 0.5}}]
    for pairing, shape, base in itertools.product(("interleaved", "half"), shapes, bases):
        yield {"pairing": pairing} | shape | corrections | {"fixed": shape.get("fixed", {}) | base}


def build(name: str, row: Row, keys: Row) -> Rope | None:
    try:
        model = read_class(name, DiffusersClass(**load(row)), load(keys), {})
        return Rope(**read_arguments(model, split_layers(model)[ALL_LAYERS][0], {})).for_length(probe.TOKENS)
    except ValueError:  # The candidate does not fit the class's sizes.
        return None


def matching(table: dict[str, Any], name: str) -> Any:
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


def render(rows: list[Row]) -> str:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()
    TABLE.write_text(render(make_rows()), "utf-8")
    print(f"Wrote {TABLE} from diffusers {diffusers.__version__}")
