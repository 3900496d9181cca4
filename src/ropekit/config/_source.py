"""Turn a path, a folder, a Hub id, a dict or a transformers config into plain values."""

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ._values import Config

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
_MAX_PATH = 4096
_TOO_LONG = 10**640
_TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep"
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
_PIPELINE_FILES = ("model_index.json", "modular_model_index.json")
_MODEL_FILES = ("config.json", "params.json", "transformer/config.json", *_PIPELINE_FILES, "adapter_config.json")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)
REPEATED = "repeated keys"  # Under it, a file's config lists those that one of its objects has twice.
_GGUF = (
    "is a GGUF file, which ropekit does not read: pass the config.json of the model that it was converted from. "
    "Converters reorder q and k for Llama and its relatives, whose GGUF weights then need pairing='interleaved'"
)


class _HasDict(Protocol):
    def to_dict(self) -> Config: ...


Source = str | os.PathLike[str] | Mapping[str, Any] | _HasDict


def load(source: Source) -> Config:
    """A fresh dict, in which numbers and flags that were saved as strings have their own types."""
    if isinstance(source, str | os.PathLike):
        source = _read_path(source)
    elif callable(to_dict := getattr(source, "to_dict", None)):
        source = to_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"config must be a path, a model folder, a dict or a transformers config, got {type(source).__name__}"
        )
    config = _plain(source, 1)
    if config.get("peft_type") and not config.get("model_type"):
        raise ValueError(f"this is {_adapter(config)}")
    return config


def _read_path(source: str | os.PathLike[str]) -> Config:
    if len(text := os.fspath(source)) > _MAX_PATH:
        raise ValueError(f"config is a string of {len(text)} characters, too long for a path: pass JSON as a dict")
    path = Path(os.path.expanduser(text))  # Unlike Path's, it leaves a name that is no user's as it is.
    if path.is_dir():
        return _read_folder(path)
    if not path.exists() and _HUB_ID.fullmatch(text):
        return _read_folder(_cached_folder(text))
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a config.json or a model folder on this machine")
    return _read_pipeline(path.parent) if path.name in _PIPELINE_FILES else _read_file(path)


def _cached_folder(repository: str) -> Path:
    way_out = f"run `hf download {repository} --include '*.json'`"
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:
        way_out = f"install huggingface_hub, and {way_out} if it is not in the Hub cache"
    else:
        for name in _MODEL_FILES:
            with contextlib.suppress(ValueError):  # It is no valid id.
                if isinstance(found := try_to_load_from_cache(repository, name), str):
                    return Path(found).parent
    raise FileNotFoundError(
        f"{repository} does not exist as a path, and was not found in the local Hub cache. ropekit downloads nothing: "
        f"if this is a Hub id, {way_out}"
    )


def _read_folder(folder: Path) -> Config:
    transformer = _transformer_in(folder)
    for path in (folder / "config.json", folder / "params.json"):
        if path.exists():
            config = _read_file(path)
            # Some pipelines also have a config.json that only names them.
            return _read_file(transformer) if transformer and "model_type" not in config else config
    if transformer or any((folder / name).exists() for name in _PIPELINE_FILES):
        return _read_pipeline(folder)
    if (path := folder / "adapter_config.json").exists():
        raise FileNotFoundError(f"{folder} has no config.json, only {_adapter(_read_file(path))}")
    if gguf := min(folder.glob("*.gguf"), default=None):
        raise FileNotFoundError(f"{folder} has no config.json, and {gguf.name} {_GGUF}")
    raise FileNotFoundError(f"{folder / 'config.json'} does not exist, nor a params.json or model_index.json beside it")


def _transformer_in(folder: Path) -> Path | None:
    return min(folder.glob("transformer*/config.json"), default=None)  # Wan 2.2 may have only transformer_2.


def _read_pipeline(folder: Path) -> Config:
    if transformer := _transformer_in(folder):
        return _read_file(transformer)
    raise FileNotFoundError(
        f"{folder} has a diffusers pipeline's model_index.json, but no transformer/config.json: "
        "pass the folder of the part whose RoPE you want"
    )


def _adapter(config: Config) -> str:
    base = config.get("base_model_name_or_path")
    return (
        "an adapter's adapter_config.json, which says nothing of RoPE: pass the config.json or the folder of its "
        f"base model{f', {base!r:.200}' if base else ''}"
    )


def _read_file(path: Path) -> Config:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if data.startswith(b"GGUF"):
        raise ValueError(f"{path} {_GGUF}")
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 2**20} MB, too large for a config.json")
    repeated: list[str] = []
    try:
        # Only free text, which is never read, can hold bytes of a legacy code page.
        text = data.decode(json.detect_encoding(data), "replace")
        config = json.loads(text, object_pairs_hook=lambda pairs: _object(pairs, repeated))
    except RecursionError:
        raise ValueError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config | {REPEATED: repeated}


def _object(pairs: list[tuple[str, object]], repeated: list[str]) -> Config:
    config: Config = {}
    for key, value in pairs:
        if config.get(key) is None:
            config[key] = value
        elif value is not None and _plain(value, 1) != _plain(config[key], 1):
            repeated.append(key)
    return config


def _plain(value: object, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(_printable(key)).strip(): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        word = value.strip().lower()
        if _NUMBER.fullmatch(word):
            return int(word) if word.isdigit() and len(word) < 19 else float(word)
        return _WORDS.get(word, value.strip())
    return _printable(value)


def _printable(value: object) -> object:
    """Messages quote values, and Python may refuse to print so long an int. As a string it would be infinite too."""
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        return math.inf if value > 0 else -math.inf
    return value
