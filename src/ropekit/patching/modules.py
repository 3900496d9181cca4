"""`patch` and `unpatch`: give one model's attention modules a subclass whose forward rotates with ropekit."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..backends import warn_slow
from ..backends.reference.angles import exporting_onnx
from ..call.validate import shown
from . import source
from .fusion import Wishes
from .probing import Unrecognised, attempt
from .report import PatchReport
from .rewrite import Rewriter
from .targets import is_foreign_to_models

__all__ = ["PatchReport", "patch", "unpatch"]

_MARK = "_ropekit_patch"  # on the subclasses made here
_PICKLE_VERSION = 2
_BY_HAND = "You can still call ropekit.Rope or ropekit.rotate in the model's own code"


class _Patch(NamedTuple):
    stock: Any  # the class's forward
    copy: Any  # None while a delegate that does not rotate is in place
    wishes: Wishes
    delegates: frozenset[str]


def patch(model: Any, *, fuse_norm: bool = True, fuse_projection: bool = False) -> PatchReport:
    """Make one model rotate q and k with ropekit, using the model's own tables.

    Other models, the weights and the state dict do not change. Patching again replaces the earlier patch.
    Warns if nothing was patched.

    Args:
        model: A model or any part of one, on any device; or a pipeline, whose `components` are patched.
        fuse_norm: Also fuse an RMSNorm or LayerNorm of q and k, where only views and casts lie between it and the
            rotation. The two then round once and not after each step, so the last bits change.
        fuse_projection: Also hand the q, k and v `nn.Linear`s to ropekit, which runs them in the rotation's launch
            where that is faster. The last bits change. With neither option, the outputs keep every bit.
    """
    for name, flag in (("fuse_norm", fuse_norm), ("fuse_projection", fuse_projection)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {shown(flag)}")
    unpatch(model)
    report, known_norms = PatchReport(), dict[Any, Any]()
    for name, module in _modules_of(model).items():
        _patch_module(name, module, Wishes(fuse_norm, fuse_projection), report, known_norms)
    if not report.patched:
        reasons = "; ".join([*dict.fromkeys(report.skipped.values())][:3]) or "it found no rotation in its code"
        warnings.warn(f"ropekit.patch changed nothing in {type(model).__name__}: {reasons}. {_BY_HAND}", stacklevel=2)
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. A model or pipeline that is not patched stays as it is."""
    patched = {name: module for name, module in _modules_of(model).items() if hasattr(type(module), _MARK)}
    for name, module in patched.items():
        if _MARK not in vars(type(module)):
            raise RuntimeError(f"{name or 'model'} became a {type(module).__name__} after the patch; undo that first")
    for module in patched.values():
        _become(module, type(module).__bases__[0])


def _modules_of(model: Any) -> dict[str, nn.Module]:
    parts = {"": model} if isinstance(model, nn.Module) else getattr(model, "components", None)
    if not isinstance(parts, Mapping):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}, which is no pipeline either")
    seen: set[nn.Module] = set()
    roots = [(prefix, part) for prefix, part in parts.items() if isinstance(part, nn.Module)]
    return {name: module for prefix, root in roots for name, module in root.named_modules(seen, prefix)}


def _patch_module(name: str, module: nn.Module, wishes: Wishes, report: PatchReport, known_norms: Any) -> None:
    cls: Any = type(module)
    stock = getattr(cls, "forward", None)  # TorchScript has no Python to copy.
    inner = source.unwrapped(stock)
    if inner is None or is_foreign_to_models(inner) or not inner.__code__.co_argcount:
        return
    rewriter = Rewriter(wishes, known_norms)
    try:
        copy = rewriter.copy(stock, {inner.__code__.co_varnames[0]: module})
        if copy is None:
            return
        if not _reaches_class_forward(module):
            raise Unrecognised("forward was replaced on this instance; patch before whatever replaces it")
    except Unrecognised as obstacle:
        report.skipped[name] = str(obstacle)
        return
    _become(module, _subclass(cls, _Patch(stock, copy, wishes, frozenset(rewriter.delegates))))
    report.patched.append(name)
    report.fused += [name] * rewriter.fused
    report.projected += [name] * rewriter.projected
    if reason := rewriter.reason():
        report.unfused[name] = reason


@functools.cache
def _subclass(cls: Any, found: _Patch) -> type:
    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        if name in found.delegates and _MARK in vars(type(self)):
            failure = f"{cls.__name__} no longer rotates with ropekit after a new {name}"
            if not _patch_anew(self, cls, found.wishes, failure):  # The next one may rotate again.
                _become(self, _subclass(cls, found._replace(copy=None)))

    def reduce(self: nn.Module, protocol: int) -> Any:
        if _MARK not in vars(type(self)):  # A class put on top of the patch, such as FSDP's, would be lost.
            return object.__reduce_ex__(self, protocol)
        # The oldest format that can hold it, so that as many releases as possible can open the file.
        wishes = found.wishes
        arguments = (2, cls, tuple(wishes)) if wishes.fuse_projection else (1, cls, wishes.fuse_norm)
        return _revive, arguments, self.__getstate__()

    members = {"forward": _entry(cls, found.stock), "__reduce_ex__": reduce, _MARK: found}
    members |= {"__setattr__": set_attribute} if found.delegates else {}
    # accelerate and FSDP pick modules by the name of their class.
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__, "__doc__": cls.__doc__})


@functools.cache
def _entry(cls: Any, stock: Any) -> Any:
    """The subclass's forward. A hook may hold on to it, so it asks the module's class what to run."""

    @functools.wraps(stock)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(type(self), _MARK, None)
        if found is None or found.copy is None:
            pass
        elif cls.forward is not found.stock:
            if not is_dynamo_compiling():
                warn_slow(f"{cls.__name__}.forward was replaced after ropekit.patch; patch again")
        elif is_dynamo_compiling() or not (is_compiling() or torch.jit.is_tracing()) or not _needs_own_code():
            return found.copy(self, *args, **kwargs)
        return cls.forward(self, *args, **kwargs)

    vars(forward)[_MARK] = True
    return forward


def _needs_own_code() -> bool:
    """Neither ONNX nor TorchScript can hold a kernel, and the model's code is what they are known to take."""
    if torch.jit.is_tracing() and not exporting_onnx():
        warn_slow("jit.trace cannot see into a kernel")
    return torch.jit.is_tracing() or exporting_onnx()


def _patch_anew(module: nn.Module, cls: Any, wishes: Wishes, failure: str) -> bool:
    _become(module, cls)
    _patch_module("", module, wishes, report := PatchReport(), {})
    if not report.patched:
        warnings.warn(f"{failure}: {report.skipped.get('', 'it no longer calls a rotation function')}", stacklevel=3)
    return bool(report.patched)


def _is_bound(module: nn.Module, method: Any, patched_only: bool = False) -> bool:
    """Whether it is the class's forward, patched or not."""
    if not isinstance(method, MethodType) or method.__self__ is not module:
        return False
    return _MARK in vars(method.__func__) or (not patched_only and method.__func__ is type(module).forward)


def _reaches_class_forward(module: nn.Module) -> bool:
    """Whether a call will get to the subclass's forward. A hook that came after an earlier patch still leads there."""
    running = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    if running is None or _is_bound(module, running):
        return True
    return _is_bound(module, attempt(inspect.unwrap, running, stop=inspect.ismethod), patched_only=True)


def _become(module: nn.Module, cls: Any) -> None:
    """Change the class, and the bound copies of forward that accelerate leaves on an instance."""
    bound = [name for name in ("forward", "_old_forward") if _is_bound(module, vars(module).get(name))]
    object.__setattr__(module, "__class__", cls)
    vars(module).update({name: MethodType(cls.forward, module) for name in bound})


def _revive(version: int, cls: type, options: Any) -> nn.Module:
    """Pickles name this function, and hold nothing else of ropekit: its name and these arguments must never change.

    `options` is fuse_norm in format 1, and (fuse_norm, fuse_projection) in format 2.
    """
    if version > _PICKLE_VERSION:
        raise RuntimeError(f"this model was pickled by a later ropekit (patch format {version}); upgrade ropekit")
    return object.__new__(_awaiting_state(cls, Wishes(options, False) if version == 1 else Wishes(*options)))


_revive.__module__ = "ropekit.integrations.transformers"  # where every release has it


@functools.cache
def _awaiting_state(cls: type, wishes: Wishes) -> Any:
    """A class whose instances turn into `cls`, and are patched anew, once they have their submodules."""

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        self.__class__ = cls
        self.__setstate__(state)
        _patch_anew(self, cls, wishes, f"a patched {cls.__name__} was restored without ropekit")

    return type(cls.__name__, (cls,), {"__setstate__": set_state, "__module__": cls.__module__})
