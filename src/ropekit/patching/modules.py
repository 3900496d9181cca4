"""`patch` and `unpatch`: give one model's attention modules a subclass whose forward rotates with ropekit."""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from . import norms, recipes, replacement, rewrite
from .probing import Unrecognised

__all__ = ["PatchReport", "patch", "unpatch"]

_ROTATION_NAME = re.compile(r"apply\w*(rotary|rope)", re.IGNORECASE)
_MARK = "_ropekit_patched"  # on the subclasses made here
_PICKLE_VERSION = 1


@dataclass
class PatchReport:
    """What `patch` did, by the names of `model.named_modules()`.

    Attributes:
        patched: The modules that now rotate with ropekit.
        skipped: The modules that rotate but stay as they were, each with the reason.
        fused: The patched modules whose q/k norm runs inside the rotation, whenever they call both.
        unfused: With `fuse_norm`, the patched modules that have norms which run apart, each with the reason.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)


def patch(model: nn.Module, *, fuse_norm: bool = True) -> PatchReport:
    """Make one transformers model rotate q and k with ropekit, using the model's own cos and sin.

    Other models, the weights and the state dict do not change. Patching again replaces the earlier patch.
    Warns if nothing was patched.

    Args:
        model: A model or any part of one, on any device.
        fuse_norm: Also fuse a per-head RMSNorm that comes directly before the rotation. The two then round once
            and not after each step, so the last bits change. If false, the outputs keep every bit.
    """
    if not isinstance(fuse_norm, bool):
        raise TypeError(f"fuse_norm must be True or False, got {fuse_norm!r}")
    unpatch(model)
    report = PatchReport()
    for name, module in model.named_modules():
        _patch_module(name, module, fuse_norm, report)
    if not report.patched:
        reasons = "; ".join(dict.fromkeys(report.skipped.values())) or "none of its modules calls a rotation function"
        warnings.warn(f"ropekit.patch changed nothing in {type(model).__name__}: {reasons}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    patched = {name: module for name, module in model.named_modules() if hasattr(type(module), _MARK)}
    for name, module in patched.items():
        if _MARK not in vars(type(module)):
            raise RuntimeError(f"{name or 'model'} became a {type(module).__name__} after the patch; undo that first")
    for module in patched.values():
        _become(module, type(module).__bases__[0])


def _patch_module(name: str, module: nn.Module, fuse_norm: bool, report: PatchReport) -> None:
    cls: Any = type(module)
    if not hasattr(cls, "forward") or cls.__module__.startswith("ropekit."):  # TorchScript has no Python to copy.
        return
    try:
        rotations = _rotations(cls)
        if not rotations:
            return
        running = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
        if running is not None and not _is_forward_of(module, running):
            raise Unrecognised("forward was replaced on this instance")
        subclass = _subclass(cls, cls.forward, rotations, fuse_norm, ())
    except Unrecognised as reason:
        report.skipped[name] = str(reason)
        return
    try:
        if fuse_norm and (forms := _norm_forms(module, _arities(rotations))):
            subclass = _subclass(cls, cls.forward, rotations, fuse_norm, forms)
            report.fused.append(name)
    except Unrecognised as reason:
        report.unfused[name] = str(reason)
    _become(module, subclass)
    report.patched.append(name)


def _rotations(cls: Any) -> tuple[tuple[str, Any], ...]:
    """The global functions that forward calls and that look, by name or parameters, as if they rotate."""
    forward = inspect.unwrap(cls.forward)
    names = rewrite.global_names(forward.__code__) if isinstance(forward, FunctionType) else ()
    found = tuple(
        (name, value)
        for name in names
        if isinstance(value := forward.__globals__.get(name), (FunctionType, functools.partial, nn.Module))
        and (_ROTATION_NAME.search(name) or _takes_tables(value))
    )
    if not found and (name := _other_rotation(cls)):
        raise Unrecognised(f"{name} is not a global function that the class's own forward calls")
    return found


@functools.cache
def _takes_tables(function: Any) -> bool:
    return {"cos", "sin"} <= {parameter.name for parameter in recipes.parameters_of(function)}


@functools.cache
def _other_rotation(cls: type) -> str | None:
    methods = [inspect.unwrap(f) for base in cls.__mro__ for f in vars(base).values() if isinstance(f, FunctionType)]
    names = [name for method in methods if isinstance(method, FunctionType) for name in method.__code__.co_names]
    return next(filter(_ROTATION_NAME.search, names), None)


def _arities(rotations: Any) -> rewrite.Rotations:
    return tuple((name, recipes.recognise(function).signature.tensors - 2) for name, function in rotations)


def _norm_forms(module: nn.Module, rotations: rewrite.Rotations) -> tuple[tuple[str, norms.NormForm], ...]:
    children = {name: child for name, child in module.named_children() if not isinstance(child, nn.Identity)}
    children = {name: child for name, child in children.items() if "norm" in (name + type(child).__name__).lower()}
    if not children:
        return ()
    feeding = rewrite.feeding_modules(inspect.unwrap(type(module).forward).__code__, rotations)
    forms = []
    for name in sorted(feeding & {*children}):
        try:
            forms.append((name, norms.recognise(children[name])))
        except Unrecognised as reason:
            raise Unrecognised(f"{name} {reason}") from None
    if not forms:
        raise Unrecognised("no norm's result goes straight into the rotation")
    kinds = {form.settings(children[name]) for name, form in forms}
    has_identity = any(isinstance(getattr(module, name, None), nn.Identity) for name in feeding)
    if (len(kinds) > 1 or has_identity) and all(tensors == 2 for _, tensors in rotations):
        raise Unrecognised("q and k are rotated together, but are not normalised alike")
    return tuple(forms)


@functools.cache
def _subclass(cls: type, forward: Any, rotations: Any, fuse_norm: bool, forms: Any) -> type:
    code, replacements = inspect.unwrap(forward).__code__, {}
    for name, function in rotations:
        try:
            replacements[name] = replacement.stand_in(name, function, recipes.recognise(function))
        except Unrecognised as reason:
            raise Unrecognised(f"{name} {reason}") from None
    if forms:
        code = rewrite.deferring(code, dict(forms), _arities(rotations))
        replacements |= {rewrite.SETTLE: norms.settle} | {rewrite.DEFER + name: form.defer for name, form in forms}

    def reduce(self: nn.Module, protocol: int) -> Any:
        if _MARK not in vars(type(self)):  # A class put on top of the patch, such as FSDP's, would be lost.
            return object.__reduce_ex__(self, protocol)
        return _revive, (_PICKLE_VERSION, cls, fuse_norm), self.__getstate__()

    members = {"forward": rewrite.rebuilt(forward, code, replacements), "__reduce_ex__": reduce, _MARK: True}
    # accelerate and FSDP pick modules by the name of their class.
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__, "__doc__": cls.__doc__})


def _is_forward_of(module: nn.Module, method: Any) -> bool:
    """Whether it is the class's forward, patched or not."""
    cls = type(module)
    forwards = [cls.forward, *[sub.forward for sub in cls.__subclasses__() if _MARK in vars(sub)]]
    return isinstance(method, MethodType) and method.__self__ is module and method.__func__ in forwards


def _become(module: nn.Module, cls: Any) -> None:
    """Change the class, and the bound copies of forward that accelerate leaves on an instance."""
    bound = [name for name in ("forward", "_old_forward") if _is_forward_of(module, vars(module).get(name))]
    module.__class__ = cls
    vars(module).update({name: MethodType(cls.forward, module) for name in bound})


def _revive(version: int, cls: type, fuse_norm: bool) -> nn.Module:
    """Pickles name this function, and hold nothing else of ropekit: its name and these arguments must never change."""
    if version > _PICKLE_VERSION:
        raise RuntimeError(f"this model was pickled by a later ropekit (patch format {version}); upgrade ropekit")
    return object.__new__(_awaiting_state(cls, fuse_norm))


_revive.__module__ = "ropekit.integrations.transformers"  # where every release has it


@functools.cache
def _awaiting_state(cls: type, fuse_norm: bool) -> Any:
    """A class whose instances turn into `cls`, and are patched anew, once they have their submodules."""

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        self.__class__ = cls
        self.__setstate__(state)
        _patch_module("", self, fuse_norm, report := PatchReport())
        if not report.patched:
            reason = report.skipped.get("", "it no longer calls a rotation function")
            warnings.warn(f"a patched {cls.__name__} was restored without ropekit: {reason}", stacklevel=2)

    return type(cls.__name__, (cls,), {"__setstate__": set_state, "__module__": cls.__module__})
