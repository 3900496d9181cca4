"""Read a model's RoPE settings from its config.json. Needs no transformers."""

from ._settings import Settings, layer_types, read_config

__all__ = ["Settings", "layer_types", "read_config"]
