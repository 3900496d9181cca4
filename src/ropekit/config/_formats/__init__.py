"""A reader for each kind of config. Each but the last returns None for a config of another kind."""

from .._model import Model
from .._source import REPEATED, Source, load
from .._values import Overrides
from . import diffusers, params, transformers


def find_model(source: Source, overrides: Overrides) -> Model:
    config = load(source)
    repeated = config.pop(REPEATED, [])
    model = diffusers.read(config, overrides) or params.read(config, overrides) or transformers.read(config, overrides)
    model.repeated.extend(map(str, repeated))
    return model
