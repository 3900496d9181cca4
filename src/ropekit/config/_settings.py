"""The two entry points: a config's layer types, and the settings of one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..call.validate import shown
from ._arguments import NAMES, check_overrides, read_arguments
from ._checks import check_keys
from ._formats import find_model
from ._layers import NOT_ATTENTION, Layer, split_layers, stated_layer_types, types_without_rope
from ._model import Model
from ._source import Source
from ._table import ALL_LAYERS
from ._values import Config, Overrides, whole

# Of head_dim, summed over the kinds of layer: reading takes time in proportion to it.
_MAX_VALUES = 2**18
_MAX_MESSAGE = 800


@dataclass(frozen=True)
class Settings:
    """What a config says about one layer type's RoPE. ``Rope(**settings.arguments)`` builds it.

    `model_type` is the language model's, or a diffusers class's name. `trained_length` is the length before scaling.
    `kv_heads` counts the heads of k that rotate, so it is 1 for MLA. Fields are None where the config does not tell.
    """

    arguments: Config
    model_type: str | None
    layer_type: str | None
    heads: int | None
    kv_heads: int | None
    trained_length: int | None


def read_config(config: Source, *, layer_type: str | None = None, **overrides: object) -> Settings:
    """Read a config.json or params.json, given as a path, a folder, a cached Hub id, a dict or a transformers config.

    `overrides` are arguments of ``Rope``, and replace what the config says. `layer_type` is required
    when ``layer_types(config)`` is not empty. What cannot be told raises ValueError, and so does a key that
    bears on positions and cannot be followed, unless an override settles it.
    """
    with _short_errors():
        check_overrides(overrides)
        if not isinstance(layer_type, str | None):
            raise TypeError(f"layer_type must be a name or None, got {shown(layer_type)}")
        model = find_model(config, overrides)
        if reasons := [reason for argument, reason in model.kind.asks.items() if argument not in overrides]:
            raise ValueError(reasons[0])
        by_type = split_layers(model)
        layers = _choose(model, by_type, layer_type)
        arguments, *others = _read_each(model, layers, overrides)
        read = [name for name in NAMES if overrides.get(name) is None]
        if differing := [name for name in read if any(other[name] != arguments[name] for other in others)]:
            if layer_type is None and len(by_type) > 1:
                choices = ", ".join(sorted(by_type))
                raise ValueError(f"this model's layers differ in RoPE: pass layer_type, one of {choices}")
            raise ValueError(f"{' and '.join(differing)} differs between layers of one type: pass {differing[0]}=")
        check_keys(model, _choose(model, by_type, None), arguments, overrides)

    heads = _common(layers, "num_attention_heads")
    kv_heads = _common(layers, "num_key_value_heads") if "num_key_value_heads" in layers[0].config else heads
    length = getattr(arguments["scaling"], "original_max_position_embeddings", None)
    return Settings(
        arguments,
        model.name,
        layer_type,
        heads,
        1 if "qk_rope_head_dim" in layers[0].config else kv_heads,
        length or _common(layers, "max_position_embeddings"),
    )


def layer_types(config: Source) -> tuple[str, ...]:
    """The layer types that have RoPE settings of their own, sorted; empty if all layers that rotate are alike."""
    # Overrides keep refusals for read_config. Most would make the layers alike, so only the format's reader gets them.
    with _short_errors():
        model = find_model(config, dict.fromkeys(NAMES))
        by_type = split_layers(model)
        if len(by_type) == 1:
            return ()
        moot: Overrides = {"inv_freq": None} if model.is_known else {"inv_freq": None, "pairing": "half"}
        first, *others = _read_each(model, _choose(model, by_type, None), moot)
    return tuple(sorted(by_type)) if any(other != first for other in others) else ()


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if len(message := str(error)) > _MAX_MESSAGE:  # The start names the key, and the end says what to do.
            error.args = (f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}",)
        raise


def _read_each(model: Model, layers: list[Layer], overrides: Overrides) -> Iterator[Config]:
    values = 0
    for layer in layers:
        arguments = read_arguments(model, layer, overrides)
        if (values := values + arguments["head_dim"]) > _MAX_VALUES:
            raise ValueError(f"head_dim adds up to more than {_MAX_VALUES} over the config's kinds of layer")
        yield arguments


def _choose(model: Model, by_type: dict[str, list[Layer]], layer_type: str | None) -> list[Layer]:
    if layer_type is None:
        return [layer for layers in by_type.values() for layer in layers]
    if layer_type not in by_type:
        layer_type = model.kind.aliases.get(layer_type, layer_type)
    usual = ["full_attention", "sliding_attention"] + ["chunked_attention"] * ("attention_chunk_size" in model.config)
    stated = stated_layer_types(model.config) or usual
    choices, without_rope = set(by_type), set(types_without_rope(model.config))
    if ALL_LAYERS in by_type:
        choices = {name for name in stated if not NOT_ATTENTION.search(name)}
    if choices <= set(stated):  # Some models name their blocks after something else.
        without_rope |= set(stated) - choices
    if layer_type in choices - without_rope:
        return by_type.get(layer_type) or by_type[ALL_LAYERS]
    others = ", ".join(sorted(choices - without_rope))
    message = f"this model has no RoPE for layer_type {layer_type!r}{f', only for {others}' if others else ''}"
    if layer_type in without_rope:
        message += f": its {layer_type} layers do not rotate q and k"
    raise ValueError(message)


def _common(layers: list[Layer], key: str) -> int | None:
    """A count that only informs, so None if it is absent, odd or varies."""
    try:
        values = {whole(key, layer.config.get(key)) for layer in layers}
    except ValueError:
        return None
    return values.pop() if len(values) == 1 else None
