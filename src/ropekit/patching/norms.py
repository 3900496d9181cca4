"""Find out what a norm computes, by calling a copy of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..call import private
from ..call.operands import FLOATS
from .probing import Unrecognised, attempt, is_close, isolated, noise

INTERCEPTED = "is hooked, offloaded or replaced by another kernel (as use_kernels does)"
FLOAT32_EPS = torch.finfo(torch.float32).eps


class NormForm(NamedTuple):
    """Such modules compute `x * rsqrt(mean(x²) + eps) * (weight + weight_offset) + bias` over the last axis."""

    cls: Any
    forward: Any
    weight: str | None  # the parameters' names
    bias: str | None
    weight_offset: float
    subtract_mean: bool  # from x, first
    eps_attribute: str | None
    default_eps: float | None  # where there is no such attribute, or it is None
    settings: tuple[tuple[str, Any], ...] = ()  # the other attributes, as they were probed
    dtypes: tuple[tuple[Any, torch.dtype], ...] = ()  # of the result, by those of x and of the parameters
    by_head: bool = False  # whether each head has its own parameters
    contiguous: bool = False  # whether the result is, and not in x's order of axes


def normalised(form: NormForm, x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """The formula, in float32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x - x.mean(-1, keepdim=True) if form.subtract_mean else x
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * (weight.to(x.dtype) + form.weight_offset)
    return x if bias is None else x + bias


def recognise(norm: nn.Module, known: dict[Any, NormForm | None]) -> NormForm:
    """The copy has parameters of its own, so the norm may be on any device. `known` spares a probe for each layer."""
    if private.is_intercepted(norm):
        raise Unrecognised(INTERCEPTED)
    shapes = {name: tuple(t.shape) for name, t in itertools.chain(norm.named_parameters(), norm.named_buffers())}
    if (
        len(shapes) > 2
        or len({*shapes.values()}) > 1
        or any(len(s) not in (1, 2) or "." in n for n, s in shapes.items())
    ):
        raise Unrecognised("has other parameters than a weight and a bias for each value")
    attributes = {name: value for name, value in vars(norm).items() if name[0] != "_" and name != "training"}
    values = [(name, value if _is_plain(value) else id(value)) for name, value in attributes.items()]
    key = type(norm), repr(values), repr(shapes)
    if key not in known:
        with isolated():
            known[key] = _probe(norm, shapes, attributes)
    if (form := known[key]) is None:
        raise Unrecognised("is not an RMSNorm or a LayerNorm over the last axis")
    return form


def _probe(norm: nn.Module, shapes: dict[str, tuple[int, ...]], attributes: dict[str, Any]) -> NormForm | None:
    def result(x: Tensor, dtype: torch.dtype = torch.float32, /, **changes: Any) -> Any:
        twin = private.with_tensors(norm, {name: value.to(dtype, copy=True) for name, value in parameters.items()})
        vars(twin).update(changes)
        found = attempt(twin.forward, given := x.clone())
        is_like_x = isinstance(found, Tensor) and found.shape == x.shape and found.dtype in FLOATS
        return found if is_like_x and torch.equal(given, x) else None

    def agrees(form: NormForm, x: Tensor, eps: Any, dtype: torch.dtype = torch.float32, /, **changes: Any) -> Any:
        """The result, if it is the form's."""
        theirs = result(x, dtype, **changes)
        if theirs is None or not isinstance(eps, (int, float)):
            return None
        weight, bias = (parameters[name].to(dtype) if name else None for name in (form.weight, form.bias))
        return theirs if is_close(normalised(form, x, weight, bias, eps), theirs, x.dtype, dtype) else None

    parameters = {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    inputs = (noise(2, 3, *(5, *shape)[-2:], seed=2) + 1 for shape in [*shapes.values()] or _widths(attributes))
    x = next((x for x in inputs if result(x) is not None), None)
    if x is None:
        return None
    for form in _forms(norm, [*shapes], attributes):
        name = form.eps_attribute
        own = None if name is None else attributes[name]
        eps = form.default_eps if own is None else own
        if name is not None and agrees(form, x, 0.375, **{name: 0.375}) is None:
            continue
        # Small values show eps, and other ranks a norm over a fixed axis.
        if any(agrees(form, each, eps, training=each is x) is None for each in (x * 2**-12, x, x[0], x[0, 0])):
            continue
        dtypes = [
            ((a, b if shapes else None), found.dtype)
            for a, b in itertools.product(FLOATS, FLOATS if shapes else FLOATS[2:3])
            if (found := agrees(form, (x * 2**-12 if own is None else x).to(a), eps, b)) is not None
        ]
        settings = [(key, value) for key, value in attributes.items() if _is_plain(value) and key != name]
        contiguous = result(x.transpose(0, 1).contiguous().transpose(0, 1)).is_contiguous()
        by_head = any(len(shape) == 2 for shape in shapes.values())
        return form._replace(settings=tuple(settings), dtypes=tuple(dtypes), by_head=by_head, contiguous=contiguous)
    return None


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple)
        else value is None or isinstance(value, (int, float, str))
    )


def _widths(attributes: dict[str, Any]) -> list[tuple[int]]:
    """A norm without parameters may still insist on its width."""
    values = [value[-1] if isinstance(value, tuple) and value else value for value in attributes.values()]
    return [(width,) for width in (768, *values) if type(width) is int and 1 < width <= 2**16]


def _forms(norm: nn.Module, names: list[str], attributes: dict[str, Any]) -> Iterator[NormForm]:
    sources: list[Any] = [(name, None) for name, value in attributes.items() if isinstance(value, float)]
    sources += [(name, FLOAT32_EPS) for name, value in attributes.items() if value is None]
    sources += [(None, eps) for eps in (1e-5, 1e-6, 1e-8, FLOAT32_EPS)]
    roles = [(*order, None, None)[:2] for order in itertools.permutations(names)]
    for source, role, offset, subtract_mean in itertools.product(sources, roles, (0.0, 1.0), (False, True)):
        yield NormForm(type(norm), type(norm).forward, role[0], role[1], offset, subtract_mean, *source)
