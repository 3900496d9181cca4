"""Check single values of a config."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..call.validate import MAX_HEAD_DIM, shown

Config = dict[str, Any]
Overrides = Mapping[str, Any]


def positive(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or value != value:
        raise ValueError(f"{key} must be a positive number, got {shown(value)}")
    if value < 1e-30 or not value <= 1e30:
        raise ValueError(f"{key} must be between 1e-30 and 1e30, got {shown(value)}")
    return float(value)


def whole(key: str, value: object) -> int:
    if not (number := positive(key, value)).is_integer():
        raise ValueError(f"{key} must be a whole number, got {shown(value)}")
    return int(number)


def counts(key: str, values: object) -> list[int]:
    if not isinstance(values, list):
        raise ValueError(f"{key} must be a list of whole numbers, got {shown(values)}")
    return [0 if value == 0 else whole(f"each of {key}", value) for value in values]


def names(key: str, values: object) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError(f"{key} must be a list of names, got {shown(values)}")
    return values


def flag(key: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{key} must be true or false, got {shown(value)}")
    return bool(value)


def head_size(size: int) -> int:
    if not 2 <= size <= MAX_HEAD_DIM:
        raise ValueError(f"head_dim comes to {shown(size)}, expected 2 to {MAX_HEAD_DIM}")
    return size


def without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def no_rope(reason: str) -> ValueError:
    return ValueError(f"this model does not use RoPE: {reason}")
