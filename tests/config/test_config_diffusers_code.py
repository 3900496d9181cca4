"""from_config against the rotation that diffusers' own models apply, for every class in the table."""

import json
import sys
from pathlib import Path

import pytest

from ropekit import Rope
from ropekit.config import read_config
from ropekit.config._formats.diffusers import SPELLINGS
from ropekit.config._table import diffusers_classes

diffusers = pytest.importorskip("diffusers")
if diffusers.__version__ != "0.43.0":
    pytest.skip("the table of classes is made from diffusers 0.43.0", allow_module_level=True)

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
import make_diffusers_table  # noqa: E402
import probe_diffusers as probe  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:ropekit")

CLASSES = {name: row for name, row in diffusers_classes().items() if row.pairing}
HEADS, HEAD_DIM = 4, 48


def other_values(name):
    """Another value for every key that is read."""
    row = CLASSES[name]
    stated = next((row.defaults[key] or "thw" for key in SPELLINGS["dims"] if key in row.defaults), "")
    dims = {2: [20, 28], 3: [12, 16, 20], 4: [6, 10, 14, 18]}.get(len(stated))
    usual = {
        "head_dim": HEAD_DIM,
        "hidden_size": HEADS * HEAD_DIM,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "rope_theta": 777,
        "dims": [12, 7, 5] if row.layout == "interleaved" else [4, 8, 12] if row.partial else dims,
        "rope_freq_dim": 6,
        "rope_scale": [1.5, 2, 3],
        "scale_factor": [1.5, 2, 3],
        "rope_temporal_scale": 0.3,
        "rotary_dim": 12,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 8,  # so that the long factors apply
    }
    keys = {key: value for kind, value in usual.items() for key in SPELLINGS[kind] if key in row.defaults}
    if name.startswith("OmniGen"):
        keys["rope_scaling"] = {"type": "su", "short_factor": [1] * 24, "long_factor": list(range(1, 25))}
    followers = {"model_channels": HEADS * HEAD_DIM, "num_attention_heads": HEADS}  # not read, but they must fit
    return keys | {key: value for key, value in followers.items() if key in probe.defaults(name)}


def test_the_table_is_what_the_script_writes():
    """The script keeps only a row that gives the class's rotation with its default sizes."""
    assert make_diffusers_table.render(make_diffusers_table.make_rows()) == make_diffusers_table.TABLE.read_text()


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_with_other_sizes(name):
    keys = probe.runnable(name) | other_values(name)
    queries = probe.measure(name, keys)
    saved = json.loads(json.dumps({"_class_name": name} | probe.defaults(name) | keys))
    settings = read_config(saved)
    assert settings == read_config({"_class_name": name} | keys)
    assert settings.arguments["head_dim"] == HEAD_DIM
    assert probe.heads_if_agrees(name, Rope(**settings.arguments).for_length(probe.TOKENS), queries) == settings.heads


def test_the_measurement_tells_a_wrong_base_and_wrong_axes():
    name = "FluxTransformer2DModel"
    config, queries = {"_class_name": name}, probe.measure(name, probe.runnable(name))
    assert probe.heads_if_agrees(name, Rope.from_config(config), queries) == 24
    assert probe.heads_if_agrees(name, Rope.from_config(config, base=10_010), queries) is None
    assert probe.heads_if_agrees(name, Rope.from_config(config | {"axes_dims_rope": [20, 54, 54]}), queries) is None


def test_a_saved_pipeline_and_a_loaded_models_config(tmp_path):
    keys = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1, "ffn_dim": 4, "text_dim": 4}
    transformer = diffusers.WanTransformer3DModel(**keys)
    diffusers.WanPipeline(None, None, None, None, transformer).save_pretrained(tmp_path)
    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "transformer")
    for source in (tmp_path, tmp_path / "model_index.json", loaded.config):
        assert Rope.from_config(source).axes == (0, 0, 1, 1, 2, 2)
    with pytest.raises(ValueError, match="no model_type or _class_name"):
        Rope.from_config(diffusers.WanTransformer3DModel(**keys).config)
