"""Proves that an attention module's forward does only this: project, run a prologue, attend, and project again.

Only the forward's arguments are known by name. vLLM and transformers each use the same ones in all their models.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import reference
from ...call.description import Options
from ...call.private import is_intercepted
from ...call.validate import PAIRINGS, validate
from ...compat._shared import pairing
from ...patching.probing import Unrecognised, isolated
from . import private, rope_layers
from .prologue import Form, Operands, describe, variant
from .trial import Trial

HIDDEN, POSITIONS, TABLES = "hidden_states", "positions", "position_embeddings"
UNREAD = "position_ids"  # transformers passes it along with the tables. A trial shows that nothing reads it.


@dataclasses.dataclass(frozen=True)
class Parts:
    """The names of a module's layers, by their jobs."""

    qkv: str
    rope: str | None  # None: the forward is given cos and sin
    attention: str
    output: str
    returns_pair: bool  # the result, then None
    q_norm: str | None = None
    k_norm: str | None = None


@dataclasses.dataclass(frozen=True)
class Proof:
    forward: Callable[..., Any]
    defaults: dict[str, Any]  # for each of its named parameters, in order; None where there is none
    parts: Parts
    forms: dict[int, Form]  # by `variant`


def prove(module: nn.Module, attention: Any, table_widths: Sequence[int]) -> Proof:
    """Raises `Unrecognised`, or whatever the forward raises. `table_widths` are those that cos and sin may have."""
    forward: Any = module.forward
    if getattr(forward, "__self__", None) is not module:
        raise Unrecognised("its forward is wrapped")
    for name, layer in module.named_children():
        if is_intercepted(layer):
            raise Unrecognised(f"{name} is hooked or wrapped")
    named = [
        p for p in inspect.signature(forward).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    defaults = {p.name: None if p.default is p.empty else p.default for p in named}
    if HIDDEN not in defaults or (POSITIONS in defaults) == (TABLES in defaults):
        raise Unrecognised(f"its forward does not take {HIDDEN}, and either {POSITIONS} or {TABLES}")

    def matches(angles: tuple[int, ...], tokens: int, dtype: torch.dtype) -> list[tuple[int, Parts, Form]]:
        with isolated():
            return [*_matches(Trial(module, tokens, dtype), forward.__func__, defaults, attention, angles)]

    found: dict[int, tuple[Parts, Form]] = {}
    errors: list[Exception] = []
    for angles in [(width,) for width in table_widths] if TABLES in defaults else _position_axes(module):
        try:
            # Several tokens in float32 show the formula sharply. One in the model's dtype shows what depends on those.
            sharp, real = matches(angles, 5, torch.float32), matches(angles, 1, attention.dtype)
        except Exception as error:
            errors.append(error)
            continue
        for key, parts, form in [match for match in sharp if match in real][:1]:
            found[key] = parts, form
    if not found:
        raise errors[0] if errors else Unrecognised("attention gets something other than a norm and a rotation of qkv")
    parts = next(iter(found.values()))[0]
    return Proof(forward.__func__, defaults, parts, {key: form for key, (own, form) in found.items() if own == parts})


def _position_axes(module: nn.Module) -> list[tuple[int, ...]]:
    """The axes that positions may have before their tokens."""
    sections = [getattr(layer, "mrope_section", None) for layer in module.children()]
    return [(), *[(len(each),) for each in sections if each]]


def _matches(
    trial: Trial, forward: Callable[..., Any], defaults: dict[str, Any], attention: Any, angles: tuple[int, ...]
) -> Iterator[tuple[int, Parts, Form]]:
    """Each form under which the real call gives what the forward gave attention."""
    qkv, linear = _projection(trial.module, attention)
    given: dict[str, Any]
    if TABLES in defaults:
        first, second = trial.random(1, trial.tokens, *angles), trial.random(1, trial.tokens, *angles)
        given = {HIDDEN: trial.random(1, trial.tokens, linear.inputs), TABLES: (first, second)}
        if UNREAD in defaults or inspect.getfullargspec(forward).varkw:
            given[UNREAD] = trial.positions(1)
    else:
        first = trial.positions(*angles)
        given = {HIDDEN: trial.random(trial.tokens, linear.inputs), POSITIONS: first}
    parts = _parts(trial, qkv, attention, given, trial.run(forward, defaults | given))
    if parts.rope is not None:
        second = trial.weights[parts.rope]
    elif TABLES not in defaults:
        raise Unrecognised("it does not rotate")

    heads = attention.num_heads, attention.num_kv_heads, attention.head_size
    for (q_norm, k_norm, norm), (rotation, columns) in itertools.product(
        _norms(trial, attention.head_size), _rotations(trial, parts, first, attention.head_size)
    ):
        form = Form(*heads, Options(keep_k=False, **norm, **rotation), columns)
        ours = _computed(form, trial.results[qkv], first, second, trial.weights.get(q_norm), trial.weights.get(k_norm))
        if all(map(_is_close, ours, trial.inputs[parts.attention])):
            yield variant(first), dataclasses.replace(parts, q_norm=q_norm, k_norm=k_norm), form


def _projection(module: nn.Module, attention: Any) -> tuple[str, private.Linear]:
    width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_size
    for name, layer in module.named_children():
        if (linear := private.as_linear(layer)) is not None and linear.outputs == width:
            return name, linear
    raise Unrecognised("no one projection gives just q, k and v")


def _parts(trial: Trial, qkv: str, attention: Any, given: dict[str, Any], result: Any) -> Parts:
    """Checks all that lies outside the prologue."""
    layers = {name: getattr(trial.module, name) for name in trial.inputs}
    ropes = [name for name, layer in layers.items() if rope_layers.is_known(layer)]
    if len(ropes) > 1 or any(trial.inputs[name][0] is not given.get(POSITIONS) for name in ropes):
        raise Unrecognised("it rotates by other positions than it is given")
    if len(trial.results) != 3 or (order := [*trial.results])[0] != qkv or layers[order[1]] is not attention:
        raise Unrecognised("its forward does not project, attend and project once each")
    hidden, (_, attended, output) = given[HIDDEN], trial.results.values()
    returns_pair = type(result) is tuple and len(result) == 2 and result[1] is None
    if not _is_same(trial.inputs[qkv][0], hidden):
        raise Unrecognised(f"its forward changes {HIDDEN} before it projects them")
    if not _is_same(trial.inputs[order[2]][0], attended.view(*hidden.shape[:-1], -1)):
        raise Unrecognised("its forward changes attention's result before it projects it")
    if not _is_same(result[0] if returns_pair else result, output):
        raise Unrecognised("its forward returns something other than the last projection")
    return Parts(qkv, ropes[0] if ropes else None, order[1], order[2], returns_pair)


def _norms(trial: Trial, head_size: int) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """The names of q's and k's norms, and their options, in each way that the norms that ran may have been meant."""
    norms = {name: norm for name in trial.inputs if (norm := private.as_norm(getattr(trial.module, name)))}
    if not norms:
        yield None, None, {}
        return
    kinds = {(norm.eps, norm.weight_offset, norm.has_weight) for norm in norms.values()}
    if len(norms) != 2 or len(kinds) != 1:
        raise Unrecognised("its norms are not one for q and a like one for k")
    eps, weight_offset, _ = kinds.pop()
    across_heads = any(norm.width != head_size for norm in norms.values())
    for (q_norm, k_norm), after_rotation in itertools.product(itertools.permutations(norms), (False, True)):
        if not (across_heads and after_rotation):  # No kernel has both.
            options = {"across_heads": across_heads, "after_rotation": after_rotation}
            yield q_norm, k_norm, {"eps": eps, "weight_offset": weight_offset, **options}


def _rotations(trial: Trial, parts: Parts, first: Tensor, head_size: int) -> Iterator[tuple[dict[str, Any], Any]]:
    """The options and the columns of each rotation that may have run."""
    if parts.rope is not None:
        rope = getattr(trial.module, parts.rope)
        sections = rope_layers.sections(rope, first)
        options = {"pairing": pairing(rope.is_neox_style), "axes": sections and sections[0](sections[1])}
        yield {"rotary_dim": rope.cos_sin_cache.shape[1], **options}, None
        return
    width = first.shape[-1]
    # A value for each element; one for each pair, and then the same again; one for each pair.
    for (rotary_dim, columns), name in itertools.product(
        ((width, width), (width, width // 2), (2 * width, width)), PAIRINGS
    ):
        yield {"rotary_dim": rotary_dim, "pairing": name}, columns


def _computed(form: Form, qkv: Tensor, *angles_and_weights: Any) -> tuple[Any, ...]:
    """q, k and v by the reference, or None for each if the form does not fit."""
    tokens, size = qkv.shape[-2], form.head_size
    q, cache = qkv.new_empty(tokens, form.q_heads, size), qkv.new_empty(tokens, form.kv_heads, 1, 2 * size)
    first, second, q_weight, k_weight = angles_and_weights
    call = describe(form, *Operands(qkv, q, first, second, q_weight, k_weight, cache, torch.arange(tokens)))
    try:
        validate(call)
    except ValueError:
        return None, None, None
    reference.run(call)
    return q, call.k_cache, call.v_cache


def _is_same(theirs: Any, ours: Tensor) -> bool:
    return isinstance(theirs, Tensor) and theirs.dtype == ours.dtype and torch.equal(theirs, ours)


def _is_close(ours: Tensor | None, theirs: Tensor) -> bool:
    if ours is None or ours.numel() != theirs.numel() or len(ours) != len(theirs):
        return False
    error = (ours.flatten().double() - theirs.flatten().double()).abs().max()
    return bool(error <= max(4 * torch.finfo(ours.dtype).eps, 1e-5) * ours.abs().max())
