"""`ropekit info MODEL`: what a config says, and the shape that `ropekit bench MODEL` takes from it."""

from __future__ import annotations

import dataclasses
import itertools
import math

from ..config import Settings, layer_types, read_config
from ..rope import Rope
from .text import table
from .workload import Shape


def read(path: str, layer_type: str | None, pairing: str | None) -> list[Settings]:
    """The settings of each layer type, or of the one that is asked for."""
    overrides = {"pairing": pairing} if pairing else {}
    names = (layer_type,) if layer_type else layer_types(path) or (None,)
    return [read_config(path, layer_type=name, **overrides) for name in names]


def report(settings: Settings) -> dict[str, object]:
    scaling = settings.arguments["scaling"]
    return {
        **{name: getattr(settings, name) for name in ("model_type", "layer_type", "heads", "kv_heads")},
        **{name: settings.arguments[name] for name in ("head_dim", "rotary_dim", "rotary_start", "pairing", "axes")},
        "base": settings.arguments["base"],
        "scaling": scaling and {"type": type(scaling).__name__, **dataclasses.asdict(scaling)},
        "trained_length": settings.trained_length,
        "frequencies": [
            {
                "seq_len": length,
                "inv_freq": rope.inv_freq.tolist(),
                "attention_factor": rope.attention_factor,
                "softmax_factor": rope.softmax_factor,
            }
            for length, rope in ropes(settings).items()
        ],
    }


def as_text(settings: Settings) -> str:
    arguments = settings.arguments
    start, rotated = arguments["rotary_start"], arguments["rotary_dim"]
    rows = [
        ("model type", settings.model_type or "not stated"),
        ("layer type", settings.layer_type),
        ("heads", settings.heads and f"{settings.heads} q + {settings.kv_heads or '?'} k"),
        ("head_dim", arguments["head_dim"]),
        ("rotary_dim", f"{rotated}, from value {start} on" if start else rotated),
        ("pairing", arguments["pairing"]),
        ("axes", arguments["axes"] and _runs(arguments["axes"])),
        ("base", f"{arguments['base']:.10g}"),
        ("scaling", _scaling(arguments["scaling"])),
        ("trained length", settings.trained_length),
    ]
    for seq_len, rope in ropes(settings).items():
        when = at_length(seq_len)
        lengths = [length for length in wavelengths(rope) if length < math.inf]
        span = f"{min(lengths):,.1f} to {max(lengths):,.1f} tokens" if lengths else "none"
        still = rotated // 2 - len(lengths)
        rows += [
            (f"wavelengths{when}", f"{span}; {still} pairs do not rotate" if still else span),
            (f"attention_factor{when}", f"{rope.attention_factor:.7g}"),
            (f"softmax_factor{when}", f"{rope.softmax_factor:.7g}" if rope.softmax_factor != 1 else None),
        ]
    return table([[name, str(value)] for name, value in rows if value is not None])


def ropes(settings: Settings) -> dict[int | None, Rope]:
    """The model's Rope under None; or, if it depends on the length, those at the trained and at the extended length."""
    rope, scaling = Rope(**settings.arguments), settings.arguments["scaling"]
    if rope.for_length(1) is rope:
        return {None: rope}
    trained = getattr(scaling, "original_max_position_embeddings", None) or scaling.max_position_embeddings
    extended = round(trained * scaling.factor) if scaling.factor > 1 else 2 * trained
    return {length: rope.for_length(length) for length in (trained, extended)}


def at_length(seq_len: int | None) -> str:
    return "" if seq_len is None else f" at {seq_len} tokens"


def wavelengths(rope: Rope) -> list[float]:
    """The tokens in which each pair goes through a full circle."""
    return (math.tau / rope.inv_freq.abs()).tolist()


def shape(layers: list[Settings]) -> Shape:
    shapes = set()
    for settings in layers:
        Rope(**settings.arguments)  # A config that gives no Rope has no shape to time.
        if settings.heads is None or settings.kv_heads is None:
            raise ValueError("the config does not give one num_attention_heads and num_key_value_heads for its layers")
        geometry = [settings.arguments[name] for name in ("head_dim", "rotary_dim", "pairing")]
        shapes.add(Shape(settings.heads, settings.kv_heads, *geometry))
    if len(shapes) > 1:
        names = ", ".join(str(settings.layer_type) for settings in layers)
        raise ValueError(f"this model's layers differ in shape: pass --layer-type, one of {names}")
    return shapes.pop()


def _runs(axes: tuple[int, ...]) -> str:
    """Each pair's axis, with a run of n pairs written as axis*n."""
    runs = [(axis, len(list(run))) for axis, run in itertools.groupby(axes)]
    return " ".join(f"{axis}*{count}" if count > 1 else str(axis) for axis, count in runs)


def _scaling(scaling: object) -> str:
    if not dataclasses.is_dataclass(scaling):
        return "none"
    fields = {field.name: getattr(scaling, field.name) for field in dataclasses.fields(scaling)}
    words = [
        f"{name}=[{value[0]:g} ... {value[-1]:g}]" if isinstance(value, tuple) and value else f"{name}={value}"
        for name, value in fields.items()
        if value is not None
    ]
    return f"{type(scaling).__name__}({', '.join(words)})"
