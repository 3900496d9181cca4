"""Name the keys that look as if they bear on positions, and were not used."""

import re
from collections.abc import Iterator
from typing import Any

from ._layers import LISTS, Layer
from ._messages import warn
from ._model import SPELLINGS, WITHOUT_ROPE, Model
from ._scalings import rope_type
from ._values import Config, Overrides, without_nulls

_MAX_WARNINGS = 8
_BLOCKS = ("rope_parameters", "rope_scaling")
_READ = {
    *SPELLINGS["rope_theta"],
    *SPELLINGS["partial_rotary_factor"],
    *_BLOCKS,
    *("rotary_dim", "qk_rope_head_dim", "swa_qk_rope_head_dim", "original_max_position_embeddings"),
    *("layer_theta", WITHOUT_ROPE),
}
# Each is matched against a key's words, in lower case and joined by spaces.
_POSITIONAL = re.compile(
    r"(?<![pu])rope|rotary|rotate half|yarn|ntk|theta|alibi|xpos|nope|neox|mscale|(extra|inter)polat"
    r"|\b(pos|pe|position(s|al)?|axes|axis|beta (fast|slow))\b|^(base|scaling (factor|type))$"
    r"|(inv|base) freq|freq\w* (base|scal|factor|alloc|const)|(short|long) factor|context (exten|scal)"
)
_HARMLESS = re.compile(
    r"vision|visual|audio|index|(image|img|patch|frame) .*\bpos"  # of another part
    r"|^(?!.*(trained|original|yarn|ntk)).*\b(max|num|n) (\w+ )?(pos|len|seq)"  # a limit on length
    r"|position ids?\b|pos weight|nope head dim|alibi bias max"
    r"|precision|fp32|float32|dtype|fus(e|ion)|flash|cache"  # how the rotation is computed
)
# Flags that change nothing when true. Any other changes nothing when false.
_SWITCH = re.compile(
    r"((use|apply|enable) )?(rope|rotary|pos)( pos\w*)?( (emb|enc)\w*)?( enabled)?|apply .*scal\w*|.*scaling enabled"
)
# The value with which each key says that neighbours pair.
_PAIRING_KEYS = dict.fromkeys(("rope_interleave", "rope_interleaved", "rope_traditional"), True)
_PAIRING_KEYS |= dict.fromkeys(("rotary_emb_interleaved", "rotary_interleaved"), True)
_PAIRING_KEYS |= dict.fromkeys(("is_neox_style", "rope_is_neox_style"), False)


def looks_positional(key: str) -> bool:
    words = _words(key)
    return bool(_POSITIONAL.search(words)) and not _HARMLESS.search(words)


def name_unused_keys(model: Model, layers: list[Layer], arguments: Config, overrides: Overrides) -> None:
    """`layers` are all of the model's, and `arguments` are those of the Rope that was asked for."""
    messages = list(dict.fromkeys(_messages(model, layers, arguments, overrides)))
    for message in messages[:_MAX_WARNINGS]:
        warn(message)
    if rest := messages[_MAX_WARNINGS:]:
        warn(f"{len(rest)} more keys are not used: {'; '.join(rest)}")


def _messages(model: Model, layers: list[Layer], arguments: Config, overrides: Overrides) -> Iterator[str]:
    def matters(key: str, value: Any) -> bool:
        if key in _PAIRING_KEYS:
            agrees = value == (_PAIRING_KEYS[key] == (arguments["pairing"] == "interleaved"))
            return not agrees and not (model.is_known and "pairing" in overrides)
        return looks_positional(key) and not _changes_nothing(key, value, arguments)

    read = _READ | {rule.theta_key for rule in model.kind.layers.values()}
    read |= {key for key in LISTS if isinstance(model.config.get(key), list)}
    # per_layer_config's entries, and the settings that some families keep in an object of their own.
    levels = [model.config, *(layer.change for layer in layers)]
    for key, value in (item for level in levels for item in without_nulls(level).items()):
        if key not in read and value != model.kind.defaults.get(key) and matters(key, value):
            if key in _PAIRING_KEYS:
                yield f"{model.name} does not read {key}: the pairing is {arguments['pairing']!r}, which pairing= sets"
            else:
                yield f"the key {key!r} is not used, as its meaning for model_type {model.name!r} is unknown"

    objects = {key: model.config.get(key) for key in ("attn_config", "attention_config")}
    inner = [(f"the key {{!r}} of {key} is not used", keys) for key, keys in objects.items() if isinstance(keys, dict)]
    outer = [(f"the top-level {{}} is not used: {reason}", keys) for reason, keys in model.unread]
    for template, keys in inner + outer:
        for key, value in without_nulls(keys).items():
            if matters(key, value) and not _is_copy(key, value, model, layers):
                yield template.format(key)


def _words(key: str) -> str:
    # No real key is this long, and the patterns take quadratic time.
    return re.sub(r"[\W_]+|(?<=[a-z]{3})(?=[A-Z][a-z])", " ", key[:100]).lower().strip()


def _changes_nothing(key: str, value: Any, arguments: Config) -> bool:
    """Whether the value is off, or only repeats what the rotation already is."""
    words = _words(key)
    if _SWITCH.fullmatch(words):
        return value == 1
    if isinstance(value, str):
        return not value or bool(words.endswith("type") and re.fullmatch(r"default|ro(pe|tary)(_gptj|_emb\w*)?", value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value in (False, [], {})
    usual = {"theta|base": arguments["base"], "(dim|emb)$": arguments["rotary_dim"], "scal|factor|ratio|pct|percent": 1}
    return value == 0 or any(re.search(pattern, words) and value == same for pattern, same in usual.items())


def _is_copy(key: str, value: Any, model: Model, layers: list[Layer]) -> bool:
    """Whether a key that is not read says what the keys that are read say."""
    if value == model.config.get(key):
        return True
    if key not in _BLOCKS or not isinstance(value, dict):
        return any(value == layer.block.get(key) for layer in layers)
    stated = {name: item for name, item in without_nulls(value).items() if name not in ("rope_type", "type")}
    return any(
        rope_type(without_nulls(value)) in ("default", rope_type(layer.block))
        and all(item == ({"rope_theta": 10_000} | layer.block).get(name) for name, item in stated.items())
        for layer in layers
    )
