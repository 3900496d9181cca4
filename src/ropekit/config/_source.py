"""Turn a path, a folder, a dict or a transformers config into plain values."""

import inspect
import json
import os
import re
import warnings
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

Config = dict[str, Any]

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
_TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep"
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}


def load(source: Any) -> Config:
    """A fresh dict, in which numbers and flags that were saved as strings have their own types."""
    if isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    elif callable(getattr(source, "to_dict", None)):
        source = source.to_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"config must be a path, a model folder, a dict or a transformers config, got {type(source).__name__}"
        )
    return _plain(source, 1)


def warn(message: str) -> None:
    """Warn at the caller's line, so that Python's once-per-line filter does not hide a second model's warning."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ropekit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"ropekit: {message}", stacklevel=level)


def positive(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or value != value:
        raise ValueError(f"{key} must be a positive number, got {value!r}")
    if value < 1e-30 or not value <= 1e30:
        raise ValueError(f"{key} must be between 1e-30 and 1e30, got {value!r}")
    return float(value)


def whole(key: str, value: Any) -> int:
    if not positive(key, value).is_integer():
        raise ValueError(f"{key} must be a whole number, got {value!r}")
    return int(value)


def flag(key: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return bool(value)


def _read_file(path: Path) -> Config:
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a config.json or a model folder on this machine")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 2**20} MB, too large for a config.json")
    try:
        # Only free text, which is never read, can hold bytes of a legacy code page.
        config = json.loads(data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_object)
    except RecursionError:
        raise ValueError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def _object(pairs: list[tuple[str, Any]]) -> Config:
    config: Config = {}
    for key, value in pairs:
        if config.get(key, value) is not value and config[key] != value:
            warn(f"the key {key!r} appears twice with different values; the last one is used")
        config[key] = value
    return config


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key).strip(): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        word = value.strip().lower()
        if _NUMBER.fullmatch(word):
            return int(word) if word.isdigit() and len(word) < 19 else float(word)
        return _WORDS.get(word, value.strip())
    return value


def without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}
