"""Measure the rotation that transformers' own modeling code applies for a config.

An attention layer is built on the meta device and run until it calls its rotation function. That call
is then repeated on the CPU, on unit vectors, with the tables of the model's own rotary module.
"""

import contextlib
import copy
import functools
import importlib.util
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING

APPLY = re.compile(r"_?apply_\w*(rotary|rope)\w*")
# These have a vocabulary, but rotate image patches or only hold other configs.
NOT_TEXT = {"blt", "deepseek_ocr2_encoder", "ovis2_5_vision"}
# These have no vocabulary of their own, but rotate tokens.
ALSO_TEXT = {"blt_global_transformer", "muse_glimmer_assistant"}

_BOTH = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
# What a type's defaults lack to make a model that runs and shows every layer type.
RUNNABLE: dict[str, dict[str, Any]] = {
    "cohere_compass_text": _BOTH | {"rope_parameters": {k: {"rope_theta": 5e4} for k in _BOTH["layer_types"]}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "esm": {"position_embedding_type": "rotary"},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"rope_parameters": {"partial_rotary_factor": 0.5}},
    "glm_image_text": {"rope_parameters": {"partial_rotary_factor": 0.5}},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": {"mrope_section": [64]}},
    "laguna": _BOTH,
    "mellum": _BOTH,
    "minimax": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "mixtral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p5": _BOTH | {"sliding_window": 8},
    "zamba2": {"use_mem_rope": True},
    "zaya": {"num_hidden_layers": 2, "layer_types": ["hybrid", "hybrid_sliding"], "sliding_window": 8},
}


class NoRotation(Exception):
    """The layer ran to its end without rotating anything."""


class _Intercepted(Exception):
    pass


@dataclass
class Measurement:
    scores: torch.Tensor  # [i, j]: unit query i at the position, dotted with unit key j at position 0
    softmax_scale: float | None


def text_model_types() -> list[str]:
    """Every type that takes tokens and rotates them."""
    found = []
    for model_type, config_class in CONFIG_MAPPING.items():
        fields = set(config_class.__dataclass_fields__)
        has_rope = fields & {"rope_parameters", "rotary_dim", "rotary_value", "rope_theta"}
        if (has_rope and "vocab_size" in fields and model_type not in NOT_TEXT) or model_type in ALSO_TEXT:
            found.append(model_type)
    return sorted(found)


def make_config(model_type: str, **keys: Any) -> Any:
    return CONFIG_MAPPING[model_type](**copy.deepcopy(RUNNABLE.get(model_type, {}) | keys))


def rope_blocks(config: Any) -> dict[str | None, dict[str, Any]]:
    """The config's blocks by layer type, or its one block under None."""
    blocks = getattr(config, "rope_parameters", None) or {}
    return {name: block for name, block in blocks.items() if isinstance(block, dict)} or {None: blocks}


def rotary_module(config: Any) -> Any:
    return _closest_class(type(config), "RotaryEmbedding$|SinusoidalPositionalEmbedding")


def measure(config: Any, layer_type: str | None, position: Sequence[float] = (1,), length: int = 2) -> Measurement:
    """The rotation at `position`, a value per axis, in a sequence of `length` tokens."""
    if config.model_type == "roformer":
        return _measure_roformer(config, int(position[0]))
    tables = _tables(config, layer_type, position, length)
    for layer in _layers(config, layer_type):
        with contextlib.suppress(NoRotation):
            attention = _attention(config, layer)
            origin, moved = (_rotate_unit_vectors(config, attention, table) for table in tables)
            # Some layers slice off the values that rotate first. MLA's slice counts as the whole head.
            width = getattr(attention, "head_dim", None) or getattr(attention, "head_size", 0)
            rest = 0 if hasattr(attention, "qk_nope_head_dim") else max(width - len(moved), 0)
            scores = torch.block_diag(moved @ origin.T, torch.eye(rest))
            return Measurement(scores, getattr(attention, "scaling", None))
    raise NoRotation(config.model_type)


def rotates(config: Any, layer: int) -> bool:
    """Whether this layer's attention uses the tables that it is given."""
    tables = _tables(config, None, (1,), 2)[0]
    try:
        _rotate_unit_vectors(config, _attention(config, layer), tables)
    except NoRotation:
        return False
    return True


def _measure_roformer(config: Any, position: int) -> Measurement:
    attention = _modeling(type(config)).RoFormerSelfAttention(config)
    width = attention.attention_head_size
    table = rotary_module(config)(position + 1, width).create_weight()
    query, _ = attention.apply_rotary_position_embeddings(table[position], torch.eye(width), torch.eye(width))
    return Measurement(query.double(), None)


def _modeling(config_class: type) -> ModuleType:
    name = config_class.__module__.replace("configuration_", "modeling_")
    # Some types are only a config for another type's code.
    return importlib.import_module(name if importlib.util.find_spec(name) else MODEL_MAPPING[config_class].__module__)


@functools.cache
def _closest_class(config_class: type, kind: str) -> type:
    """The class of this kind that was written for this config."""

    def takes_config(cls: type) -> bool:
        wanted = inspect.signature(_init(cls)).parameters.get("config")
        return wanted is not None and config_class.__name__ in str(wanted.annotation)

    def closeness(cls: type) -> tuple[bool, bool, bool, int, int]:
        stem = config_class.__name__.removesuffix("Config")
        shared = max(size for size in range(len(stem) + 1) if cls.__name__.startswith(stem[:size]))
        is_text = not re.search("Vision|Audio|Cross|DiT", cls.__name__[shared:])
        return is_text, cls.__name__ in built, takes_config(cls), shared, -len(cls.__name__)

    module = _modeling(config_class)
    members = [cls for cls in vars(module).values() if inspect.isclass(cls) and cls.__module__ == module.__name__]
    members = [cls for cls in members if issubclass(cls, torch.nn.Module)]
    built = {name for cls in members if takes_config(cls) for name in _init(cls).__code__.co_names}
    classes = [cls for cls in members if re.search(kind, cls.__name__)]
    return max((cls for cls in classes if "Embedding" in kind or _rotates(cls)), key=closeness)


def _rotates(cls: type) -> bool:
    forward = getattr(cls, "forward", None)
    return forward is not None and any(map(APPLY.fullmatch, inspect.unwrap(forward).__code__.co_names))


@functools.cache
def _init(cls: Any) -> Any:
    """`__init__` without the wrapper that hides its signature."""
    cells = dict(zip(cls.__init__.__code__.co_freevars, cls.__init__.__closure__ or (), strict=True))
    return cells["orig_init"].cell_contents if "orig_init" in cells else cls.__init__


def _tables(config: Any, layer_type: str | None, position: Sequence[float], length: int) -> list[Any]:
    """What the model hands its attention layers at position 0 and at `position`."""
    ids = torch.tensor([[[0, value, length - 1]] for value in position]).squeeze(0)
    tables = rotary_module(config)(config)(torch.zeros(1), ids, *([layer_type] if layer_type else []))
    if isinstance(tables, torch.Tensor):
        return [tables[:, :1], tables[:, 1:2]]
    return [tuple(table[:, token : token + 1] for table in tables) for token in (0, 1)]


def _layers(config: Any, layer_type: str | None) -> list[int]:
    kinds = getattr(config, "layer_types", None) or []
    if layer_type in kinds:
        return [kinds.index(layer_type)]
    return list(dict.fromkeys([*(kinds.index(kind) for kind in kinds if "linear" not in kind), 0, 1]))


def _attention(config: Any, layer: int) -> torch.nn.Module:
    cls = _closest_class(type(config), "Attention|MLA")
    own = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
    known = {"config": config if "per_layer_config" in _init(cls).__code__.co_names else own, "layer_idx": layer}
    known |= {"num_fwd_mem_blocks": 1, "block_id": 0}
    required = {"hidden_size": config.hidden_size, "is_causal": True}
    required |= dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], own.num_attention_heads)
    with torch.device("meta"):
        attention = cls(**_arguments(functools.partial(_init(cls), None), known, required))
    if config.model_type == "jetmoe":  # Its queries come from a router, which needs real data.
        query = torch.empty(1, 1, attention.num_heads * attention.head_dim, device="meta")
        attention.experts.map = lambda hidden_states: (query, None, None)
    return attention


def _arguments(function: Any, known: dict[str, Any], required: dict[str, Any]) -> dict[str, Any]:
    """The known arguments that `function` takes. Others that it needs come from `required`, or are None."""
    return {
        name: known.get(name, required.get(name))
        for name, parameter in inspect.signature(function).parameters.items()
        if name in known or (parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
    }


def _rotate_unit_vectors(config: Any, attention: Any, tables: Any) -> torch.Tensor:
    def intercept(function: Any, *args: Any, **kwargs: Any) -> None:
        raise _Intercepted(function, args, kwargs)

    def unit_vectors(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_meta and value.is_complex():
            return tables  # The layer moved them to its own device.
        if isinstance(value, torch.Tensor) and value.is_meta:
            return torch.eye(value.shape[-1]).view(-1, *[1] * (value.ndim - 2), value.shape[-1])
        return value

    handed = {attention.rope_layer_type: tables} if hasattr(attention, "rope_layer_type") else tables
    if hasattr(attention, "rotary_emb"):
        attention.rotary_emb.forward = lambda *args, **kwargs: tables
    width = getattr(attention, "attention_hidden_size", config.hidden_size)
    known = {
        "hidden_states": torch.empty(1, 1, width, device="meta"),
        "position_embeddings": handed,
        "context_hidden_states": torch.empty(1, 1, width, device="meta"),
        "layer_idx": 0,
    }
    module = _modeling(type(config))
    traps = {name: functools.partial(intercept, value) for name, value in vars(module).items() if APPLY.fullmatch(name)}
    try:
        with torch.no_grad(), mock.patch.multiple(module, **traps):
            attention(**_arguments(attention.forward, known, {}))
    except _Intercepted as call:
        function, args, kwargs = call.args
        result = function(*map(unit_vectors, args), **{name: unit_vectors(value) for name, value in kwargs.items()})
        query = result if isinstance(result, torch.Tensor) else result[0]
        return query.flatten(0, -2).double()
    raise NoRotation(type(attention).__name__)
