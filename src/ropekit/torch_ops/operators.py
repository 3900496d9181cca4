"""The registered operators, which tracers and tensor subclasses see in place of a call.

Exported programs store their arguments by name. So a schema only grows, by arguments with defaults at its end, and its
results never change. Each argument has the name of an operand or of an option, and any default is that option's.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..call.description import Call, Options, Outputs
from ..call.operands import OPERANDS, PARTS
from ..call.validate import validate
from ..plans import cache, choice, overlap
from . import gradients, inductor

_ROTATE = """rotate(
    Tensor? q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, Tensor? inv_freq,
    Tensor? q_weight, Tensor? k_weight,
    int head_axis, int? rotary_dim, int q_start, int k_start, str pairing, str? out_pairing, int[]? axes,
    str? frequencies, float position_divisor, bool inverse, bool transpose, bool stepwise, float? eps,
    float weight_offset, bool inplace, bool keep_k, ScalarType? out_dtype,
    Tensor? q_bias=None, Tensor? k_bias=None, bool subtract_mean=False, bool across_heads=False,
    bool after_rotation=False
) -> (Tensor, Tensor)"""

# A side that has an output and no input is in place.
_ROTATE_INTO = """rotate_into(
    Tensor? q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, Tensor? inv_freq,
    Tensor? q_weight, Tensor? k_weight, Tensor(a9!)? q_out, Tensor(a10!)? k_out, Tensor? v, Tensor(a12!)? v_out,
    Tensor(a13!)? k_cache, Tensor(a14!)? v_cache, Tensor? slots, Tensor? k_scale, Tensor? v_scale,
    int head_axis, int? rotary_dim, int q_start, int k_start, str pairing, str? out_pairing, int[]? axes,
    str? frequencies, float position_divisor, bool inverse, bool transpose, bool stepwise, float? eps,
    float weight_offset, bool inplace, bool keep_k, ScalarType? out_dtype,
    Tensor? q_bias=None, Tensor? k_bias=None, bool subtract_mean=False, bool across_heads=False,
    bool after_rotation=False, Tensor? q_out_scale=None, Tensor? k_out_scale=None, Tensor? v_out_scale=None,
    bool shift=False, Tensor? hidden=None, Tensor? q_matrix=None, Tensor? k_matrix=None, Tensor? v_matrix=None,
    Tensor? q_matrix_bias=None, Tensor? k_matrix_bias=None, Tensor? v_matrix_bias=None,
    Tensor? v_weight=None, float? v_eps=None, float v_weight_offset=0.0,
    Tensor? q_grad=None, Tensor? k_grad=None, Tensor(a60!)? q_sums=None, Tensor(a61!)? k_sums=None,
    Tensor(a62!)? q_bias_sums=None, Tensor(a63!)? k_bias_sums=None
) -> ()"""

# The gradients of q, k, q_weight and k_weight.
_NORM_BACKWARD = """norm_backward(
    Tensor? q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, Tensor? inv_freq,
    Tensor? q_weight, Tensor? k_weight, Tensor? q_grad, Tensor? k_grad,
    int head_axis, int? rotary_dim, int q_start, int k_start, str pairing, str? out_pairing, int[]? axes,
    str? frequencies, float position_divisor, bool inverse, bool transpose, bool stepwise, float? eps,
    float weight_offset, bool inplace, bool keep_k, ScalarType? out_dtype,
    bool subtract_mean=False, bool across_heads=False, bool after_rotation=False
) -> (Tensor, Tensor, Tensor, Tensor)"""

# Those, then the gradients of q_bias and k_bias.
_BIASED_NORM_BACKWARD = """biased_norm_backward(
    Tensor? q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, Tensor? inv_freq,
    Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, Tensor? q_grad, Tensor? k_grad,
    int head_axis, int? rotary_dim, int q_start, int k_start, str pairing, str? out_pairing, int[]? axes,
    str? frequencies, float position_divisor, bool inverse, bool transpose, float? eps, float weight_offset,
    ScalarType? out_dtype, bool subtract_mean, bool across_heads, bool after_rotation
) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"""

_GRADIENTS = ("q", "k", "q_weight", "k_weight", "q_bias", "k_bias")
LIBRARY = torch.library.Library("ropekit", "FRAGMENT")


class Schema:
    """Defines an operator, and goes between its arguments and a `Call`."""

    def __init__(self, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = LIBRARY.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ropekit::{name}", fake, lib=LIBRARY)
        self.names = tuple(re.findall(r"(\w+)(?:=[\w.]+)?(?:,|\n\))", schema.partition("->")[0]))
        self._defaults = tuple([Options._field_defaults.get(name) for name in self.names])
        self._tensor_names, self._option_names = (
            tuple([name for name in self.names if (name in OPERANDS) == is_tensor]) for is_tensor in (True, False)
        )
        self._tensors, self._options = (
            operator.itemgetter(*map(self.names.index, names)) for names in (self._tensor_names, self._option_names)
        )
        self._axes = self.names.index("axes")

    def arguments_of(self, call: Call) -> list[Any]:
        return [getattr(call if name in OPERANDS else call.options, name) for name in self.names]

    def call_of(self, *arguments: Any, **named: Any) -> Call:
        rest = zip(self.names[len(arguments) :], self._defaults[len(arguments) :], strict=True)
        settings, tensors = self._split((*arguments, *[named.get(name, default) for name, default in rest]))
        return self._describe(*settings, *tensors)

    def run(self, arguments: tuple[object, ...]) -> Outputs:
        return cache.run(self._describe, *self._split(arguments))

    def _split(self, arguments: tuple[object, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        complete: list[Any] = [
            *arguments,
            *self._defaults[len(arguments) :],
        ]  # The dispatcher leaves trailing defaults out.
        if complete[self._axes] is not None:
            complete[self._axes] = tuple(complete[self._axes])
        return self._options(complete), self._tensors(complete)

    def _describe(self, *values: Any) -> Call:
        named = dict(zip(self._option_names + self._tensor_names, values, strict=True))
        if named["pairing"] == "across":  # its name in programs that the first release exported
            named["pairing"] = "two_tensors"
        for side, parts in PARTS.items():
            if named.get(side) is None and named.get(parts["out"]) is not None:
                named[side] = named[parts["out"]]
        options = Options(**{name: named[name] for name in self._option_names})
        return Call(options, **{name: named[name] for name in self._tensor_names})


def rotate(call: Call) -> Outputs:
    q, k = torch.ops.ropekit.rotate.default(*ROTATE.arguments_of(call))
    return None if call.q is None else q, None if call.k is None else k


def rotate_into(call: Call) -> None:
    """Run a call whose outputs are spelled out."""
    torch.ops.ropekit.rotate_into.default(*arguments_into(call))


def arguments_into(call: Call) -> list[Any]:
    # A tensor passed both to read and to write would be copied by the compiler.
    in_place: dict[str, Any] = {
        side: None for side, parts in PARTS.items() if getattr(call, side) is getattr(call, parts["out"])
    }
    return ROTATE_INTO.arguments_of(call._replace(**in_place))


def norm_backward(call: Call) -> gradients.Gradients:
    if call.q_bias is None and call.k_bias is None:
        results = torch.ops.ropekit.norm_backward.default(*NORM_BACKWARD.arguments_of(call))
    else:
        results = torch.ops.ropekit.biased_norm_backward.default(*BIASED_NORM_BACKWARD.arguments_of(call))
    return {name: grad for name, grad in zip(_GRADIENTS, results, strict=False) if getattr(call, name) is not None}


def or_empty(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """Operators cannot return None."""
    return tuple([like.new_empty(0) if result is None else result for result in results])


def listed(call: Call, grads: gradients.Gradients, count: int) -> tuple[Tensor, ...]:
    return or_empty(getattr(call, call.lead()), map(grads.get, _GRADIENTS[:count]))


def _rotate(*arguments: Any) -> tuple[Tensor, ...]:
    q, k = ROTATE.run(arguments)
    return or_empty(k if q is None else q, (q, k))


def _traced(call: Call) -> Call:
    validate(call)
    inductor.key_compiled_graphs()
    if call.device().type == "cuda" or choice.asked_for() == "triton":
        list(map(int, call.compiled_sizes()))  # A symbolic one then holds for this graph alone.
    return call


def _fake_rotate(*arguments: Any) -> tuple[Tensor, ...]:
    call = _traced(ROTATE.call_of(*arguments))
    q, k = call.new_outputs(call.with_outputs())
    return or_empty(k if q is None else q, (q, k))


def _rotate_into(*arguments: Any) -> None:
    ROTATE_INTO.run(arguments)


def _fake_rotate_into(*arguments: Any) -> None:
    call = _traced(ROTATE_INTO.call_of(*arguments))
    overlap.check_storages(call)
    inductor.register_lowering(ROTATE_INTO.call_of)
    inductor.protect_written_views([x for name, x in call.tensors().items() if OPERANDS[name].written])


def _gradients(call: Call, count: int) -> tuple[Tensor, ...]:
    return listed(call, gradients.fused_norm_backward(call), count)


def _fake_gradients(call: Call, count: int) -> tuple[Tensor, ...]:
    heads = [None if x is None else torch.empty_like(x) for x in (call.q, call.k)]
    parameters = [None if x is None else x.new_empty(x.shape) for x in map(call.tensors().get, _GRADIENTS[2:count])]
    return or_empty(getattr(call, call.lead()), heads + parameters)


ROTATE = Schema(_ROTATE, _rotate, _fake_rotate)
ROTATE_INTO = Schema(_ROTATE_INTO, _rotate_into, _fake_rotate_into)
NORM_BACKWARD: Schema = Schema(
    _NORM_BACKWARD,
    lambda *arguments: _gradients(NORM_BACKWARD.call_of(*arguments), 4),
    lambda *arguments: _fake_gradients(NORM_BACKWARD.call_of(*arguments), 4),
)
BIASED_NORM_BACKWARD: Schema = Schema(
    _BIASED_NORM_BACKWARD,
    lambda *arguments: _gradients(BIASED_NORM_BACKWARD.call_of(*arguments), 6),
    lambda *arguments: _fake_gradients(BIASED_NORM_BACKWARD.call_of(*arguments), 6),
)
