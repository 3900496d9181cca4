"""The operation as PyTorch sees it: registered operators, and the same thing as a cheaper eager autograd node."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import dispatch, gradients
from .call import DIFFERENTIATED, TENSORS, WRITTEN, Call, Options, Outputs, as_call
from .inductor import protect_written_views
from .validate import validate

_OPTIONS = (
    "int head_axis, int? rotary_dim, int q_start, int k_start, str pairing, str? out_pairing, int[]? axes, "
    "str? frequencies, float position_divisor, bool inverse, bool transpose, bool stepwise, float? eps, "
    "float weight_offset, bool inplace, bool keep_k, ScalarType? out_dtype"
)
_INTO = TENSORS[: TENSORS.index("q_grad")]
_BACKWARD = (*DIFFERENTIATED, "q_grad", "k_grad")


def rotate(call: Call) -> Outputs:
    q, k = torch.ops.ropekit.rotate.default(*_arguments(call, DIFFERENTIATED))
    return q, None if call.k is None else k


def rotate_into(call: Call) -> None:
    """Run a call whose outputs are spelled out."""
    if call.options.inplace:  # A tensor passed both to read and to write would be copied by the compiler.
        call = call._replace(q=None, k=call.k if call.k_out is None else None)  # type: ignore[arg-type]
    torch.ops.ropekit.rotate_into.default(*_arguments(call, _INTO))


def norm_backward(call: Call) -> tuple[Tensor, ...]:
    return torch.ops.ropekit.norm_backward.default(*_arguments(call, _BACKWARD))


class Rotation(torch.autograd.Function):
    """`ropekit::rotate` without the dispatcher's cost, for plain tensors."""

    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> Outputs:
        outputs = dispatch.run(as_call, options, tensors)
        gradients.save(ctx, Call(options, *tensors), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *gradients.backward(ctx, *grads)


def _arguments(call: Call, names: tuple[str, ...]) -> list[Any]:
    return [*[getattr(call, name) for name in names], *call.options]


def _call(arguments: tuple[Any, ...], names: tuple[str, ...]) -> Call:
    options = Options(*arguments[len(names) :])
    if options.axes is not None:
        options = options._replace(axes=tuple(options.axes))
    call = Call(options, **dict(zip(names, arguments, strict=False)))
    if options.inplace:
        return call._replace(q=call.q_out, k=call.k if call.k_out is None else call.k_out, q_out=None, k_out=None)
    return call


def _or_empty(like: Tensor, results: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Operators cannot return None."""
    return tuple([like.new_empty(0) if result is None else result for result in results])


def _rotate(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments, DIFFERENTIATED)
    return _or_empty(call.q, dispatch.run(as_call, call.options, arguments[: len(DIFFERENTIATED)], True))


def _fake_rotate(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments, DIFFERENTIATED)
    validate(call)
    call = call.with_outputs()
    return _or_empty(call.q, (call.q_out, call.k_out))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    gradients.save(ctx, _call(inputs, DIFFERENTIATED), output)


def _backward(ctx: Any, q_grad: Any, k_grad: Any) -> tuple[Any, ...]:
    return *gradients.backward(ctx, q_grad, k_grad), *[None] * len(Options._fields)


def _rotate_into(*arguments: Any) -> None:
    call = _call(arguments, _INTO)
    dispatch.run(as_call, call.options, call[1:], True)


def _fake_rotate_into(*arguments: Any) -> None:
    validate(_call(arguments, _INTO))
    protect_written_views()


def _norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments, _BACKWARD)
    return _or_empty(call.q, gradients.fused_norm_backward(call))


def _fake_norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments, _BACKWARD)
    heads = [None if x is None else torch.empty_like(x) for x in (call.q, call.k)]
    weights = [None if w is None else w.new_empty(w.shape) for w in (call.q_weight, call.k_weight)]
    return _or_empty(call.q, (*heads, *weights))


_library = torch.library.Library("ropekit", "FRAGMENT")
for _name, _tensors, _returns, _real, _fake in (
    ("rotate", DIFFERENTIATED, "(Tensor, Tensor)", _rotate, _fake_rotate),
    ("rotate_into", _INTO, "()", _rotate_into, _fake_rotate_into),
    ("norm_backward", _BACKWARD, "(Tensor, Tensor, Tensor, Tensor)", _norm_backward, _fake_norm_backward),
):
    _schema = ", ".join(f"Tensor(a{i}!)? {n}" if n in WRITTEN else f"Tensor? {n}" for i, n in enumerate(_tensors))
    _library.define(f"{_name}({_schema}, {_OPTIONS}) -> {_returns}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ropekit::{_name}", _fake, lib=_library)
torch.library.register_autograd("ropekit::rotate", _backward, setup_context=_save, lib=_library)
