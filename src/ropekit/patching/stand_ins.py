"""What a patched forward calls in place of the model's rotation, norms, projections and helpers.

Each takes `held`, what the model would have called, and its arguments. It checks that this is still what was probed,
and adds its step to the work that is put off. If it cannot, it calls the model's own code on real tensors, and warns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..backends import warn_slow
from ..call.private import is_intercepted, own_parameters
from . import steps
from .deferred import UNFIT_VIEW, Deferred, tensor_of
from .norms import INTERCEPTED, NormForm
from .recipes import Recipe
from .tables import unpacked
from .work import Work, finish_all, shield

StandIn = Callable[..., Any]
# Libraries that put a GPU kernel for the same rotation in place of a model's function. It cannot be probed.
DROP_IN_KERNELS = ("liger_kernel",)
_LINEAR_FORWARD = nn.Linear.forward if nn.Linear.forward.__globals__ is vars(nn.modules.linear) else None


class Parameters(NamedTuple):
    """Of a rotation function."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    arguments: int  # how many are tensors and tables. The rest are options.


def is_drop_in(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").split(".")[0] in DROP_IN_KERNELS


def _warn(reason: str) -> None:
    if not is_dynamo_compiling():
        warn_slow(reason)


def _as_written(held: list[Work], function: Any, args: Any, kwargs: Any, before: Any = finish_all) -> Any:
    args = [tensor_of(held, value) for value in args]
    kwargs = {key: tensor_of(held, value) for key, value in kwargs.items()}
    before(held)
    return function(*args, **kwargs)


def _next(held: list[Work], x: Any, rule: Any, *arguments: Any) -> tuple[Any, Any]:
    """The work that a step joins, and its state after the step. That is None if ropekit cannot do the step."""
    loses_norm = False
    if type(x) is Deferred:
        work = x.work
        if work.result is None and (state := work.ask(rule, x.state, *arguments)) is not None:
            return work, state
        loses_norm = work.result is None and work.tables is None and x.state.norm is not None
        x = tensor_of(held, x)
    if not isinstance(x, Tensor) or x.is_nested:
        return None, None
    held.append(work := Work(x))
    state = work.ask(rule, work.state, *arguments)
    if loses_norm and state is not None and state.turn is not None:
        _warn(f"a patched model {UNFIT_VIEW}")
    return work, state


@functools.cache
def for_rotation(name: str, original: Any, parameters: Parameters, by_options: Any, exact_only: bool) -> StandIn:
    """The function is None where it is a closure or an expression of the forward, and so cannot have changed."""
    (names, defaults, count), by_values = parameters, {key: _for_recipe(each, exact_only) for key, each in by_options}
    usual = next((each for key, each in by_values.items() if key == defaults[count:]), None)

    def rotate(held: list[Work], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is not original and function is not None and not is_drop_in(function):
            _warn(f"{name} was replaced after ropekit.patch; patch again")
            return _as_written(held, function, args, kwargs)
        chosen, values = usual, args
        if kwargs or len(args) != count:
            values = tuple([kwargs.get(key, value) for key, value in zip(names, args + defaults[len(args) :])])  # noqa: B905
            fits = len(args) <= len(names) and all([key in names[len(args) :] for key in kwargs])
            fits = fits and all([value is None or isinstance(value, (int, float, str)) for value in values[count:]])
            chosen, values = by_values.get(values[count:]) if fits else None, values[:count]
        if chosen is not None and (results := chosen(held, values)) is not None:
            return results
        _warn(f"a patched model calls {name} with shapes, dtypes or options that only its own code handles")
        return _as_written(held, original if function is None else function, args, kwargs)

    return rotate


def _for_recipe(recipe: Recipe, exact_only: bool) -> Callable[..., Any]:
    packing, tensors, without_k = recipe.formula.tables.packing, recipe.tensors, recipe.without_k
    rule = functools.partial(steps.turned, recipe)

    def rotated(held: list[Work], values: tuple[Any, ...]) -> Any:
        """None, with no step added, if the probes did not cover the call."""
        tables = unpacked(packing, values[tensors:])
        has_k = tensors == 2 and values[1] is not None
        if tables[0] is None or (tensors == 2 and not has_k and without_k is None):
            return None
        shape, dtype = tables[0].shape, tables[0].dtype
        q, q_state = _next(held, values[0], rule, shape, dtype, exact_only)
        if not has_k:
            if q_state is None:
                return None
            q.tables = tables
            return Deferred(q, q_state) if tensors == 1 or without_k is Tensor else (Deferred(q, q_state), None)
        k, k_state = _next(held, values[1], rule, shape, dtype, exact_only)
        if q_state is None or k_state is None or q.result is not None:
            return None
        if q.state.dtype != k.state.dtype and not recipe.mixes_dtypes:
            return None
        q.tables = k.tables = tables
        return Deferred(q, q_state), Deferred(k, k_state)

    return rotated


@functools.cache
def for_norm(form: NormForm, defers: bool) -> StandIn:
    """Without `defers` the norm runs where it stands, as code that is known to write nothing."""
    cls, forward, weight_name, bias_name = form[:4]
    eps_name, settings, rule = form.eps_attribute, form.settings, functools.partial(steps.normed, form)

    def normalise(held: list[Work], module: Any, x: Any, /) -> Any:
        is_as_probed = type(module) is cls and cls.forward is forward and not is_intercepted(module)
        if is_as_probed:
            own, parameters = module.__dict__, own_parameters(module)
            for name, value in settings:
                is_as_probed = is_as_probed and name in own and own[name] == value
            for name, value in parameters.items():
                is_as_probed = is_as_probed and (name in (weight_name, bias_name) or value is None)
        if not is_as_probed:
            if defers:
                _warn(f"a {cls.__name__} {INTERCEPTED}, so it runs apart from the rotation")
            return _as_written(held, module, (x,), {}, shield)
        if not defers:
            return module(x)

        weight = bias = shape = dtype = None
        if weight_name is not None:  # FSDP1 and DataParallel leave plain attributes.
            weight = parameters[weight_name] if weight_name in parameters else getattr(module, weight_name)
            shape, dtype = (None, None) if weight is None else (weight.shape, weight.dtype)
        if bias_name is not None:
            bias = parameters[bias_name] if bias_name in parameters else getattr(module, bias_name)
            dtype = dtype if bias is not None and bias.shape == shape and bias.dtype == dtype else None
        work, state = _next(held, x, rule, own.get(eps_name) if eps_name else None, shape, dtype)
        if state is None:
            _warn(f"a patched model calls a {cls.__name__} in a way that only its own code handles")
            return module(tensor_of(held, x))
        work.norm, work.weight, work.bias = module, weight, bias
        return Deferred(work, state)

    return normalise


def linear_fault(module: Any) -> str | None:
    """What keeps a projection from being `F.linear` on its own weight and bias."""
    if type(module) is not nn.Linear:
        return "is wrapped or quantised, or is not an nn.Linear"
    if is_intercepted(module) or nn.Linear.forward is not _LINEAR_FORWARD:
        return "is hooked or offloaded, or has another forward"
    own = own_parameters(module)
    bias = own.get("bias", False)
    if type(own.get("weight")) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
        return "has a sharded or quantised weight"
    return None


def for_projection(held: list[Work], module: Any, x: Any, /) -> Any:
    if (fault := linear_fault(module)) is not None:
        if not is_compiling():  # An export's weights are fake.
            warn_slow(f"a projection {fault}, so it runs apart from the rotation")
        return _as_written(held, module, (x,), {}, shield)
    own = own_parameters(module)
    weight = own["weight"]
    device = None if not isinstance(x, Tensor) or x.is_nested else "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if device is None or x.dtype != weight.dtype or torch.is_autocast_enabled(device):  # The result's dtype is open.
        return module(x)
    held.append(work := Work(x, weight.shape[0]))
    work.linear = module, weight, own["bias"]
    return Deferred(work, work.state)


def is_identity(module: Any) -> bool:
    return type(module) is nn.Identity and not is_intercepted(module)


def for_identity(held: list[Work], module: Any, x: Any, /) -> Any:
    return x if is_identity(module) else _as_written(held, module, (x,), {}, shield)


def for_submodule(held: list[Work], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any other submodule that runs while work is put off."""
    if linear_fault(module) is not None:
        shield(held)
    return module(*args, **kwargs)


@functools.cache
def for_helper(name: str, original: Any, copy: Any, kind: str) -> StandIn:
    """Runs the patched copy of a "function", a "method", or an "object"'s `__call__`."""

    def call(held: list[Work], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind == "function" and callee is original:
            return copy(*args, **kwargs)
        if kind == "method" and getattr(callee, "__func__", None) is original:
            return copy(callee.__self__, *args, **kwargs)
        if kind == "object" and type(callee).__call__ is original:
            return copy(callee, *args, **kwargs)
        _warn(f"{name} was replaced after ropekit.patch; patch again")
        return callee(*args, **kwargs)

    return call
