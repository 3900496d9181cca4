"""The few wrappers of other libraries that a trace sees through. None of those libraries is imported."""

from __future__ import annotations

import functools
import weakref
from types import FunctionType
from typing import Any

import torch

from ..call import private
from ..proof.graph import Node
from ..proof.guards import Known
from ..proof.syntax import Scope
from ..proof.trace import Tracer

# By the function that reads it and its name, the last value of a global that was not Liger's.
_before_liger: weakref.WeakKeyDictionary[FunctionType, dict[str, Any]] = weakref.WeakKeyDictionary()


def is_ligers_rotation(value: object) -> bool:
    """It takes the place of a model's function, and computes the same in a GPU kernel."""
    return isinstance(value, FunctionType) and value.__module__ == "liger_kernel.transformers.rope"


class ModelTracer(Tracer):
    def read_variable(self, function: FunctionType, name: str, value: object, origin: str) -> Any:
        earlier = _before_liger.setdefault(function, {})
        value = earlier.get(name, value) if is_ligers_rotation(value) else value
        if name in function.__code__.co_freevars or not (
            isinstance(value, FunctionType) or wrapped_for_hub_kernel(value)
        ):
            return self.read(value, origin)
        earlier[name], names = value, self.guards.names
        self.guards.require(f"({origin} is {names.of(value)} or {names.of(is_ligers_rotation)}({origin}))")
        return Known(value, names.of(value))

    def call(self, callee: object, args: list[object], kwargs: dict[str, Any], scope: Scope) -> Any:
        return super().call(self.unwrapped(callee), args, kwargs, scope)

    def unwrapped(self, callee: object) -> Any:
        if not isinstance(callee, Known) or (function := wrapped_for_hub_kernel(callee.value)) is None:
            return callee
        return self.read(function, f"{self.guards.names.of(wrapped_for_hub_kernel)}({callee.source})")

    def call_module(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        """Under a `device_map`, accelerate's hook on a resident module only sends its arguments to its device."""
        if not _only_sends(module.value) or kwargs or not all(isinstance(each, Node) for each in args):
            return super().call_module(module, args, kwargs)
        self.guards.require(f"{self.guards.names.of(_only_sends)}({module.source})")
        device = self.attribute(self.attribute(module, "_hf_hook"), "execution_device")
        sent = [each if device is None else self.recorder.emit("to", "to", (each, device)) for each in args]
        return self.call_forward(module, sent, {})


def wrapped_for_hub_kernel(value: Any) -> FunctionType | None:
    """The `kernels` package wraps a function in a module, to swap in a Hub kernel that computes the same."""
    forward = type(value).forward if isinstance(value, torch.nn.Module) else None
    if not isinstance(forward, FunctionType) or not forward.__module__.startswith("kernels."):
        return None
    free = forward.__code__.co_freevars
    if "func" not in free or private.has_hooks(value):
        return None
    return forward.__closure__[free.index("func")].cell_contents  # type: ignore[index]


def _only_sends(module: torch.nn.Module) -> bool:
    own = module.__dict__
    if "_hf_hook" not in own or private.has_hooks(module):
        return False
    hook, wrapper = own["_hf_hook"], own["forward"]
    return (
        type(hook).__module__ == "accelerate.hooks"
        and type(hook).__name__ == "AlignDevicesHook"
        and not (hook.offload or hook.io_same_device or hook.no_grad)
        and isinstance(wrapper, functools.partial)
        and wrapper.func.__module__ == "accelerate.hooks"
        and getattr(own["_old_forward"], "__func__", None) is type(module).forward
    )
