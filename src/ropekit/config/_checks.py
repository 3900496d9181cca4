"""Refuse a config that says something of positions which the Rope does not follow.

Where keys disagree, the readers take any of them. The other is then found here, since no layer has its value.
"""

import re
from collections.abc import Iterator

from ..call.validate import shown
from ._arguments import stated_pairing
from ._layers import BLOCKS, SHARED_KEYS, Layer, possible_layers, stated_layer_types
from ._model import SPELLINGS, WITHOUT_ROPE, Model
from ._scalings import is_idle, rope_type
from ._values import Config, Overrides, without_nulls

_READ = {"rotary_dim", "qk_rope_head_dim", "swa_qk_rope_head_dim", "original_max_position_embeddings", WITHOUT_ROPE}
_SIZES = {key: usual for usual in ("head_dim", "hidden_size", "num_attention_heads") for key in SPELLINGS[usual]}
_IN_BLOCK = {key: usual for usual in ("rope_theta", "partial_rotary_factor") for key in SPELLINGS[usual]}
_IN_BLOCK |= {"layer_rope_theta": "rope_theta", "partial_rotary_factors": "partial_rotary_factor"}
_IN_BLOCK |= {"mrope_section": "mrope_section"}
# Each is matched against a key's words, in lower case and joined by spaces.
_POSITIONAL = re.compile(
    r"(?<![pu])rope|rotary|rotate half|yarn|ntk|theta|alibi|xpos|nope|neox|mscale|(extra|inter)polat"
    r"|\b(pos|pe|position(s|al)?|axes|axis|beta (fast|slow))\b|^(base|scaling (factor|type)|attn factor)$"
    r"|(inv|base) freq|freq\w* (base|scal|factor|alloc|const)|(short|long) factor|context (exten|scal)"
)
_HARMLESS = re.compile(
    r"vision|visual|audio|index|point|(image|img|patch|frame|view|newline|token) .*\bpos"  # of another part
    r"|^(?!.*(trained|original|yarn|ntk)).*\b(max|num|n) (\w+ )?(pos|len|seq)"  # a limit on length
    r"|position ids?\b|pos (weight|skipping)|nope (head )?dim|alibi bias max"
    r"|precision|fp32|float32|dtype|fus(e|ion)|flash|cache"  # how the rotation is computed
)
_HEAD_SIZE = re.compile(r"((attn|attention) )?(head (size|dims?|width)|(d|dim|size)( per)? head|d (k|kv|qk))")
_ATTENTION = re.compile(r"(self )?(attn|attention)( (config|cfg|args|kwargs|params|parameters|settings))?")
# Flags that change nothing when true. Any other changes nothing when false.
_SWITCH = re.compile(
    r"((use|apply|enable|add|has|with) )?(rope|rotary|pos)( pos\w*)?( (emb|enc)\w*)?( enabled)?"
    r"|apply .*scal\w*|.*scaling enabled"
)
# The argument that settles a key is that of the first match. None settles whether a model rotates at all.
_SETTLED_BY = {
    rf"alibi|xpos|nope|no rope|^pos\w* emb\w* type|^({_SWITCH.pattern})$(?<!scaling)": None,
    r"mrope|xdrope|axes|axis|section|^interleaved|\dd\b": "axes",
    r"interleave|neox|style|rotate half|traditional|original rope|^model type": "pairing",
    r"theta|base|freq\w* const": "base",
    r"^(head dim|hidden size|num attention heads)$": "head_dim",
    r"(dims?|emb)$(?<!pos emb)(?<!all dim)|pct|percent|fraction|partial": "rotary_dim",
    r"scal|yarn|ntk|factor|ratio|polat|beta|alpha|type|context|compress|max .*pos": "scaling",
    r"": "inv_freq",
}


def looks_positional(key: str) -> bool:
    words = _words(key)
    return bool(_POSITIONAL.search(words)) and not _HARMLESS.search(words)


def check_keys(model: Model, layers: list[Layer], arguments: Config, overrides: Overrides) -> None:
    """`layers` are all of the model's, and `arguments` are those of the Rope that was asked for."""
    given = {name for name, value in overrides.items() if value is not None or name in ("scaling", "axes")}
    for key, problem in _problems(model, [*layers, *possible_layers(model)], arguments):
        words = _words(_SIZES.get(key, key))
        argument = next(name for pattern, name in _SETTLED_BY.items() if re.search(pattern, words))
        if argument not in given and not (argument == "base" and "inv_freq" in given):
            way_out = f"pass {argument}= to say what holds, or " if argument else ""
            raise ValueError(f"{problem}: {way_out}correct or remove the key")


def _problems(model: Model, layers: list[Layer], arguments: Config) -> Iterator[tuple[str, str]]:
    """Each is a key that tells what is in doubt, and a message."""
    config, kind = model.config, model.kind
    for key in model.repeated:
        if looks_positional(key) or key in (*_SIZES, "model_type", "type", "factor", *layers[0].block):
            yield key, f"the key {key!r} appears twice with different values"
    for key, usual in _SIZES.items():
        sets_size = usual == "head_dim" or "head_dim" not in config
        if sets_size and key in config and key not in kind.inert and config[key] != config.get(usual):
            yield key, f"{key} is {shown(config[key])}, but {usual} is {shown(config.get(usual))}"

    used: dict[str, list[object]] = {"rope_type": ["default"]}
    bases: dict[str | None, list[object]] = {}  # A key for some layers' base must agree with those layers.
    for layer in layers:
        block = {"rope_theta": 10_000, "partial_rotary_factor": 1} | layer.block | {"rope_type": rope_type(layer.block)}
        for key, value in block.items():
            used.setdefault(key, []).append(value)
        bases.setdefault(layer.rule.theta_key, []).append(block["rope_theta"])
    in_block = _IN_BLOCK | {rule.theta_key: "rope_theta" for rule in kind.layers.values() if rule.theta_key}
    for place, keys, is_read in _levels(model):
        for key, value in without_nulls(keys).items():
            if key in kind.inert or value == kind.defaults.get(key) or (not is_read and value == config.get(key)):
                continue
            if key in BLOCKS or key in in_block:
                for own, item in _block_items(model, key if key in BLOCKS else in_block[key], value):
                    may_be_idle = own not in used and own not in ("attention_factor", "apply_yarn_scaling")
                    found = bases.get(key) or used.get(own, [])
                    if item not in found and not (may_be_idle and is_idle(own, item, {})):
                        stated = f"{own} of {key}" if key in BLOCKS else key
                        other = f"the rest of the config gives {shown(found[-1])}" if found else "no layer reads it"
                        topic = own if own in SHARED_KEYS else "scaling"
                        yield topic, f"{stated} is {shown(item)}{place}, but {other}"
            elif not model.is_known and not (is_read and key in _SIZES) and (size := _size_said(key, value, config)):
                if size != arguments["head_dim"]:
                    yield "head_dim", f"{key} is {shown(value)}{place}, but a head comes to {arguments['head_dim']}"
            elif pairing := looks_positional(key) and _pairing_said(key, value):
                if pairing != stated_pairing(model):
                    yield "style", f"{key} is {shown(value)}{place}, which is not how {model.name} pairs values"
            elif (
                not (is_read and key in _READ) and looks_positional(key) and not _changes_nothing(key, value, arguments)
            ):
                yield key, f"{key} is {shown(value)}{place}, which ropekit cannot apply to {model.name or 'this model'}"


def _levels(model: Model) -> Iterator[tuple[str, Config, bool]]:
    """Each object of the config, with words for its place and whether the usual keys are read there."""
    yield "", model.config, True
    yield from ((" in per_layer_config", keys, True) for keys in model.config.get("per_layer_config", {}).values())
    for name, keys in model.config.items():
        if isinstance(keys, dict) and _ATTENTION.fullmatch(_words(name)):
            yield f" in {name}", keys, False
    yield from ((place, keys, False) for place, keys in model.unread)


def _block_items(model: Model, key: str, value: object) -> Iterator[tuple[str, object]]:
    """What a key says, as keys of a layer's block."""
    if isinstance(value, dict) and value:
        for own, item in without_nulls(value).items():
            yield from _block_items(model, own, item)
    elif key in ("rope_type", "type"):
        yield "rope_type", rope_type({key: value})
    elif isinstance(value, list) and key in ("rope_theta", "partial_rotary_factor"):  # For each layer; 0 is no RoPE.
        yield from ((key, item) for item in value[: len(stated_layer_types(model.config)) or None] if item)
    elif value != {} and (value or key not in BLOCKS):
        yield key, value


def _words(key: str) -> str:
    # No real key is this long, and the patterns take quadratic time.
    return re.sub(r"[\W_]+|(?<=[a-z]{3})(?=[A-Z][a-z])", " ", key[:100]).lower().strip()


def _size_said(key: str, value: object, config: Config) -> object:
    """The size of a head, if this key were read."""
    if _SIZES.get(key) == "head_dim" or _HEAD_SIZE.fullmatch(_words(key)):
        return value
    is_divisor = _SIZES.get(key) == "num_attention_heads" and config.keys().isdisjoint(["head_dim", "qk_rope_head_dim"])
    if is_divisor and isinstance(value, int) and value and isinstance(hidden := config.get("hidden_size"), int):
        return hidden // value
    return None


def _pairing_said(key: str, value: object) -> str | None:
    """A flag for one pairing states the other when it is off. M-RoPE's flags are about axes."""
    word = re.match(r"(?!.*mrope).*(?:(neox|rotate half)|interleave|gptj|traditional|original rope)", _words(key))
    if word and value in (True, False):
        return "half" if value == bool(word[1]) else "interleaved"
    return "interleaved" if value in ("rope_gptj", "rotary_gptj") else None


def _changes_nothing(key: str, value: object, arguments: Config) -> bool:
    """Whether the value is off, or only repeats what the rotation already is."""
    words = _words(key)
    if _SWITCH.fullmatch(words):
        return value == 1
    if isinstance(value, str):
        return not value or bool(words.endswith("type") and re.fullmatch(r"default|ro(pe|tary)(_emb\w*)?", value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value in (False, [], {})
    usual = {"theta|base|const": arguments["base"], "(dim|emb)$": arguments["rotary_dim"]}
    usual["scal|factor|ratio|pct|percent"] = 1
    is_off = value == 0 and not re.match("(rope|rotary)( emb)? (dim|pct|percent|fraction)", words)  # Then none rotates.
    return is_off or any(re.search(pattern, words) and value == same for pattern, same in usual.items())
