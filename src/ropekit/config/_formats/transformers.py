"""transformers' config.json: find the language model in it, and apply its type's defaults."""

from .. import _families
from .._model import SPELLINGS, Model, head_dim, with_usual_names
from .._table import ModelType, model_type
from .._values import Config, Overrides, no_rope, without_nulls

TEXT_KEYS = ["text_config", "llm_config", "language_config", "thinker_config", "vlm_config", "text_model", "lfm"]
TEXT_KEYS += ["transformer_layer_config"]  # of draft models
# In the models' code, these mean something else as null than when they are missing.
_TELLING_NULLS = ("sliding_window", "attention_chunk_size", "local_rope_theta", "rope_theta", "num_key_value_heads")


def read(config: Config, overrides: Overrides) -> Model:
    outer_levels: list[tuple[str, Config]] = []
    name, config = _language_model(config, _type_name(config), outer_levels)
    if name in ("deepseek_v2", "unlimited_ocr_text") and 0 in (config.get("use_mla"), config.get("qk_rope_head_dim")):
        name, config = "deepseek", config | {"qk_rope_head_dim": None}  # plain attention
    kind = model_type(name, _architecture(config))
    config = with_usual_names(config)
    for key, argument in (("head_dim", "head_dim"), ("rotary_dim", "rotary_dim"), ("rope_interleave", "pairing")):
        if config.get(key, 0) is None and key in kind.defaults and argument not in overrides:
            _check_null(key, argument, kind.defaults | without_nulls(config))
    config = {key: value for key, value in config.items() if value is not None or key in _TELLING_NULLS}
    config = kind.defaults | {usual: config[own] for usual, own in kind.copies.items() if own in config} | config
    for key, wanted in kind.needs.items():
        if (stated := config.pop(key, None)) != wanted:
            raise no_rope(f"{key} is {stated!r}, not {wanted!r}")
    if kind.family:
        getattr(_families, kind.family)(config, overrides)
    is_plain = kind.pairing and "qk_rope_head_dim" not in kind.defaults
    if is_plain and config.pop("qk_rope_head_dim", None) and "head_dim" not in overrides:
        raise ValueError(f"the config has qk_rope_head_dim, but {name} has no MLA: pass head_dim=")
    return Model(name, kind, without_nulls(config), unread=outer_levels)


def _check_null(key: str, argument: str, config: Config) -> None:
    """Some models' code takes a null for the type's default, and some for "derive it" or "off"."""
    if key != "head_dim" or head_dim(config) != head_dim(without_nulls(config | {key: None})):
        raise ValueError(f"{key} is null, which may or may not mean this type's {config[key]}: pass {argument}=")


def _architecture(config: Config) -> str | None:
    listed = config.get("architectures")
    return str(listed[0] if isinstance(listed, list) else listed) if listed else None


def _type_name(config: Config) -> str | None:
    name = config.get("model_type")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"model_type must be a string, got {name!r}")
    return name or None


def _language_model(config: Config, name: str | None, passed: list[tuple[str, Config]]) -> tuple[str | None, Config]:
    """Adds the levels around the language model to `passed`."""
    kind = model_type(name, _architecture(config))
    if kind.pairing and not kind.text:
        return name, config
    if kind.renamed_to:
        return _language_model(config, kind.renamed_to, passed)
    for key in TEXT_KEYS:
        if isinstance(inner := config.get(key), dict):
            outer = {own: value for own, value in config.items() if own not in kind.inert}
            passed.append((f" beside {key}", outer))
            inner_name = kind.text if kind.text_is_fixed else _type_name(inner) or kind.text
            found, inner = _language_model(_over_defaults(inner, outer, kind), inner_name, passed)
            return found or name, inner
    if kind.pairing:
        return name, config
    has_heads = not config.keys().isdisjoint([*SPELLINGS["num_attention_heads"], *SPELLINGS["head_dim"]])
    if kind.text:
        # Older multimodal configs keep the language model's keys at the top.
        if not has_heads:
            raise ValueError(f"this {name} config has no text_config, and no num_attention_heads of its own")
        return _language_model(config, kind.text, passed)
    parts = [key for key, inner in config.items() if isinstance(inner, dict) and "model_type" in inner]
    if parts and not has_heads and "qk_rope_head_dim" not in config:
        raise ValueError(f"this config is made of parts: pass the one you want, among {', '.join(parts)}")
    return name, config


def _over_defaults(inner: Config, outer: Config, kind: ModelType) -> Config:
    """Some multimodal types have defaults of their own for their language model, or keep its sections."""
    block = inner.get("rope_parameters")
    defaults = kind.defaults | without_nulls({"mrope_section": outer.get("mrope_section")})
    missing = [key for key in defaults if inner.get(key) is None and not (isinstance(block, dict) and key in block)]
    return inner | {key: defaults[key] for key in missing}
