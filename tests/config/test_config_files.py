"""config.json as people save it, and files that must be refused."""

import json
import sys
import types

import pytest

from ropekit.config import read_config
from ropekit.scaling import Yarn

pytestmark = pytest.mark.filterwarnings("error")

BLOCK = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "truncate": False}
CONFIG = {"_name_or_path": "modèle", "model_type": "qwen2", "hidden_size": 512, "num_attention_heads": 8}
CONFIG |= {"rope_theta": 1000000, "rope_scaling": BLOCK}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


def test_a_file_its_folder_and_any_mapping_read_the_same(path):
    path.write_text(TEXT, "utf-8")
    expected = read_config(CONFIG)
    assert (expected.arguments["base"], expected.arguments["scaling"]) == (1e6, Yarn(4, 2048, truncate=False))
    with_to_dict = types.SimpleNamespace(to_dict=lambda: CONFIG)
    for source in (path, str(path), path.parent, types.MappingProxyType(CONFIG), with_to_dict):
        assert read_config(source) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(path, encoding, newline):
    path.write_bytes((TEXT + "\n").replace("\n", newline).encode(encoding))
    assert read_config(path) == read_config(CONFIG)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("1000000", new) for new in ("1e6", "1.0E+6", "1000000.0", '"1000000"', '"1e6"', '" 1000000.0 "')),
        ("4.0", "4"),
        ("4.0", '"4"'),
        ("2048", "2048.0"),
        ("512", '"512"'),
        ("false", '"False"'),
        ("false", "0"),
        ('"yarn"', '"YaRN"'),
        ('"type"', '"attention_factor": null, "rope_type": null, "type"'),
        ('"model_type"', '"rope_parameters": null, "text_config": null, "head_dim": null, "model_type"'),
    ],
)
def test_other_ways_to_write_a_value(path, old, new):
    assert old in TEXT
    path.write_text(TEXT.replace(old, new), "utf-8")
    assert read_config(path) == read_config(CONFIG)


@pytest.mark.parametrize(
    ("again", "way_out"), [('"rope_theta": 10', {"base": 1e6}), ('"hidden_size": 64', {"head_dim": 64})]
)
def test_a_key_that_is_repeated_with_another_value_is_refused(path, again, way_out):
    path.write_text(TEXT.replace('"model_type"', f'{again}, "model_type"'), "utf-8")
    with pytest.raises(ValueError, match=f"appears twice.*{next(iter(way_out))}="):
        read_config(path)
    assert read_config(path, **way_out) == read_config(CONFIG)


@pytest.mark.parametrize("again", ['"rope_theta": "1e6"', '"rope_scaling": null', '"dtype": 1, "dtype": 2'])
def test_a_repeated_key_that_leaves_no_doubt(path, again):
    for text in (f"{{{again},{TEXT[1:]}", f"{TEXT[:-1]},{again}}}"):
        path.write_text(text, "utf-8")
        assert read_config(path) == read_config(CONFIG)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a file into a Hub cache of the test's own."""
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_CACHE", str(tmp_path))

    def put(repository, name, config):
        folder, commit = tmp_path / f"models--{repository.replace('/', '--')}", "a" * 40
        for file, text in ((folder / "refs/main", commit), (folder / "snapshots" / commit / name, json.dumps(config))):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)

    return put


@pytest.mark.parametrize(
    ("repository", "name", "config"),
    [
        ("publisher/Model-0.5B", "config.json", CONFIG),
        ("model", "params.json", {"dim": 64, "n_heads": 4}),
        ("publisher/painter", "transformer/config.json", {"_class_name": "FluxTransformer2DModel"}),
    ],
)
def test_a_hub_id_is_read_from_the_cache(cached, repository, name, config):
    with pytest.raises(FileNotFoundError, match=f"downloads nothing.*hf download {repository} "):
        read_config(repository)
    cached(repository, name, config)
    assert read_config(repository) == read_config(config)


def test_a_folder_wins_over_the_hub_id_of_its_name(cached, tmp_path, monkeypatch):
    cached("model", "config.json", {"model_type": "gptj"})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(TEXT, "utf-8")
    assert read_config("model") == read_config(CONFIG)


def test_a_hub_id_without_huggingface_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="install huggingface_hub"):
        read_config("publisher/model")


REFUSED = {
    "empty": ("", "not valid JSON"),
    "cut-off": (TEXT[:-20], r"not valid JSON.*line \d+"),
    "list": ("[1]", "must hold a JSON object"),
    "thousands": (TEXT.replace("1000000", '"1,000,000"'), "rope_theta must be a positive number"),
    "nan": (TEXT.replace("1000000", "NaN"), "rope_theta must be a positive number"),
    "deep": ('{"text_config":' * 40 + "{}" + "}" * 40, "nested more than"),
    "deeper-than-the-stack": ("[" * 1_000_000, "nested more than"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_broken_files(path, name):
    text, message = REFUSED[name]
    path.write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        read_config(path)


def test_the_size_limit(path):
    path.write_bytes(TEXT.encode().ljust(16 * 2**20))
    assert read_config(path) == read_config(CONFIG)
    path.write_bytes(TEXT.encode().ljust(16 * 2**20 + 1))
    with pytest.raises(ValueError, match="over 16 MB"):
        read_config(path)


def test_a_dict_that_holds_itself():
    config = {"model_type": "llava"}
    config["text_config"] = config
    with pytest.raises(ValueError, match="nested more than"):
        read_config(config)


def test_sources_that_are_not_configs(tmp_path):
    for missing in (tmp_path, "publisher/model", "a--b/c..d", "config.json"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            read_config(missing)
    with pytest.raises(TypeError, match="got int"):
        read_config(5)
