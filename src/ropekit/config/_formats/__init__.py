"""A reader for each kind of config. Each but the last returns None for a config of another kind."""

from .._model import Model
from .._values import Config, Overrides
from . import diffusers, params, transformers


def find_model(config: Config, overrides: Overrides) -> Model:
    return diffusers.read(config, overrides) or params.read(config, overrides) or transformers.read(config, overrides)
