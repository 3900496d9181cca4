"""transformers' config.json: find the language model in it, and apply its type's defaults."""

from .._families import FAMILIES
from .._messages import warn
from .._model import SPELLINGS, Model, with_usual_names
from .._table import ModelType, model_types
from .._values import Config, Overrides, without_nulls

TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "vlm_config", "text_model")


def read(config: Config, overrides: Overrides) -> Model:
    outer_levels: list[tuple[str, Config]] = []
    name, config = _language_model(config, _type_name(config), outer_levels)
    if name == "deepseek_v2" and config.get("use_mla") is False:  # DeepSeek-VL2-tiny: plain attention
        name, config = "deepseek", config | {"qk_rope_head_dim": None}
    kind = model_types().get(name or "", ModelType())
    config = kind.defaults | with_usual_names(config)
    if name in FAMILIES:
        FAMILIES[name](config, overrides)
    if kind.pairing and "qk_rope_head_dim" not in kind.defaults and config.pop("qk_rope_head_dim", None):
        warn(f"qk_rope_head_dim is not used, as {name} has no MLA")
    return Model(name, kind, without_nulls(config), unread=outer_levels)


def _type_name(config: Config) -> str | None:
    name = config.get("model_type")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"model_type must be a string, got {name!r}")
    return name or None


def _language_model(config: Config, name: str | None, passed: list[tuple[str, Config]]) -> tuple[str | None, Config]:
    """Adds the levels around the language model to `passed`."""
    kind = model_types().get(name or "", ModelType())
    if kind.pairing and not kind.text:
        return name, config
    if kind.renamed_to:
        return kind.renamed_to, config
    for key in TEXT_KEYS:
        if isinstance(inner := config.get(key), dict):
            outer = {own: value for own, value in config.items() if own not in kind.inert}
            passed.append((f"the language model reads {key}", outer))
            inner_name = kind.text if kind.text_is_fixed else _type_name(inner) or kind.text
            found, inner = _language_model(_over_defaults(inner, kind), inner_name, passed)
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
        raise ValueError(f"this {name} config is made of parts: pass the one you want, among {', '.join(parts)}")
    return name, config


def _over_defaults(inner: Config, outer: ModelType) -> Config:
    """Some multimodal types have defaults of their own for their language model."""
    block = inner.get("rope_parameters")
    return {
        key: value for key, value in outer.defaults.items() if not (isinstance(block, dict) and key in block)
    } | inner
