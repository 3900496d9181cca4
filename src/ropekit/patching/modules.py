"""`patch` and `unpatch`: give a model's attention modules a forward of their own. No class changes."""

from __future__ import annotations

import collections
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..backends import warn_slow
from ..backends.reference.angles import exporting_onnx
from ..call import private
from ..call.validate import shown
from ..proof.trace import is_followed, name_of
from ..torch_ops import joining, projection
from .regions import Findings, Patched, patched
from .report import PatchReport, warn_unfused
from .segment import PatchOptions, prepare_compiler

MAX_PROOFS = 16  # for one module. Past that its state changes too often, and only those that it has are tried.
_MARK = "_ropekit_patch"
_PICKLE_VERSION = 2
_BY_HAND = "You can still call ropekit.Rope or ropekit.rotate in the model's own code"
# A plain copy's forward would stay bound to the original, and a move to another device parts joined weights.
_OVERRIDDEN = ("__reduce_ex__", private.REPLICATE, private.CONVERT)
_proofs: weakref.WeakSet[_Proof] = weakref.WeakSet()  # Modules keep them alive.
_searching = threading.RLock()  # Replicas search at the same time.


@dataclass(frozen=True, eq=False)
class _Proof:
    forward: Any  # the class's
    inner: FunctionType  # under its decorators
    code: CodeType
    options: PatchOptions
    patched: Patched
    # A replica lives for one call, and would take its proof with it.
    successors: collections.deque[_Proof] = field(default_factory=lambda: collections.deque(maxlen=MAX_PROOFS))

    def holds(self, module: nn.Module) -> bool:
        return type(module).forward is self.forward and bool(self.patched.holds(module))

    def __deepcopy__(self, memo: object) -> _Proof:
        return self


def patch(model: object, *, fuse_norm: bool = True, fuse_projection: bool = False) -> PatchReport:
    """Make one model rotate q and k with ropekit, using the model's own tables.

    Other models, classes, the weights' values and the state dict do not change. Patching again replaces the earlier
    patch. Warns if nothing was patched.

    Args:
        model: A model or any part of one, on any device; or a pipeline of diffusers or transformers.
        fuse_norm: Also fuse an RMSNorm or LayerNorm of q and k, where only views and casts lie between it and the
            rotation. The two then round once and not after each step, so the last bits change.
        fuse_projection: Also hand the q, k and v `nn.Linear`s to ropekit, which runs them in the rotation's launch
            on an H100 or H200. On other cards it moves their weights side by side, for one matmul. The last bits
            change. With neither option, the outputs keep every bit.
    """
    for name, flag in (("fuse_norm", fuse_norm), ("fuse_projection", fuse_projection)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {shown(flag)}")
    options, report = PatchOptions(fuse_norm, fuse_projection), PatchReport()
    modules, absorbed = _modules_of(model), set[str]()
    alive = {proof for module in modules.values() for proof in vars(module).get(_MARK, ())}
    unpatch(model)
    for name, module in modules.items():
        if name in absorbed or (proof := _proof_for(module, options)) is None:
            continue
        alive.add(proof)
        findings = proof.patched.findings
        if proof.patched.copy is not None and _copies_itself(type(module)):
            report.skipped[name] = "its class has its own way to be copied, so a copy could run the original's forward"
        elif proof.patched.copy is not None and _install(module, proof):
            absorbed |= {f"{name}.{name_of(origin)}".lstrip(".") for origin in findings.absorbed}
            _add(report, name, findings, options)
            _join_weights(module)
        elif proof.patched.copy is not None:
            report.skipped[name] = "forward was replaced on this instance; patch before whatever replaces it"
        elif findings.why_not_patched:
            report.skipped[name] = findings.why_not_patched
    if not report.patched:
        reasons = "; ".join([*dict.fromkeys(report.skipped.values())][:3]) or "it found no rotation in its code"
        warnings.warn(f"ropekit.patch changed nothing in {type(model).__name__}: {reasons}. {_BY_HAND}", stacklevel=2)
    return report


def unpatch(model: object) -> None:
    """Undo `patch`. A model or pipeline that is not patched stays as it is."""
    for module in _modules_of(model).values():
        _uninstall(module, vars(module))


def _modules_of(model: object) -> dict[str, nn.Module]:
    parts = {"": model} if isinstance(model, nn.Module) else getattr(model, "components", None)
    if parts is None and isinstance(inner := getattr(model, "model", None), nn.Module):
        parts = {"model": inner}
    if not isinstance(parts, Mapping):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}, which is no pipeline either")
    seen: set[nn.Module] = set()
    roots = [(prefix, part) for prefix, part in parts.items() if isinstance(part, nn.Module)]
    return {name: module for prefix, root in roots for name, module in root.named_modules(seen, prefix)}


def _add(report: PatchReport, name: str, findings: Findings, options: PatchOptions) -> None:
    report.patched.append(name)
    report.fused += [name] * findings.fused
    report.projected += [name] * findings.projected
    reasons = [findings.why_not_fused] * (options.fuse_norm and not findings.fused)
    if options.fuse_projection and not findings.projected:
        reasons.append(f"not projected: {findings.why_not_projected or _NOT_PROJECTED}")
    if reason := "; ".join(filter(None, reasons)):
        report.unfused[name] = reason


_NOT_PROJECTED = "q, k and v are not three results of `nn.Linear`s on one input, with only views and a fused norm after"


def _proof_for(module: nn.Module, options: PatchOptions, may_search: bool = True) -> _Proof | None:
    """An equal layer's, or a new one."""
    forward = inspect.getattr_static(type(module), "forward", None)  # TorchScript has no Python to read.
    inner = inspect.unwrap(forward) if isinstance(forward, FunctionType) else None
    if not isinstance(inner, FunctionType) or not inner.__code__.co_argcount or not is_followed(inner):
        return None
    if inner.__globals__.get("__name__", "").startswith("torch."):
        return None
    with _searching:
        others = [each for each in _proofs if each.options == options and each.forward is forward]
        found = next((each for each in others if each.patched.is_alike(module)), None)
        if found is None and may_search:
            result = patched(forward, {inner.__code__.co_varnames[0]: module}, options)
            _proofs.add(found := _Proof(forward, inner, inner.__code__, options, result))
    return found


def _copies_itself(cls: type) -> bool:
    return any(
        getattr(cls, n, None) is not getattr(object, n, None) for n in ("__copy__", "__reduce__", "__reduce_ex__")
    )


def _install(module: nn.Module, proof: _Proof) -> bool:
    """False if a call would never get to it."""
    own = vars(module)
    slot = "_old_forward" if "_hf_hook" in own else "forward"  # accelerate's hook calls the former
    running = own.get(slot)
    if running is None or getattr(running, "__func__", None) is proof.forward:
        own[slot] = MethodType(_entry(proof.forward), module)
    elif not _is_entry(inspect.unwrap(running, stop=inspect.ismethod)):  # A hook from after an earlier patch.
        return False
    own[_MARK] = (proof,)
    own.update(zip(_OVERRIDDEN, [MethodType(each, module) for each in (_reduce, _replicate, _convert)], strict=True))
    prepare_compiler()
    return True


def _uninstall(module: nn.Module, own: dict[str, Any]) -> None:
    for name in (_MARK, *_OVERRIDDEN):
        own.pop(name, None)
    if _is_entry(own.get("forward")):
        del own["forward"]
    if _is_entry(own.get("_old_forward")):
        own["_old_forward"] = MethodType(type(module).forward, module)


def _is_entry(method: object) -> bool:
    return isinstance(method, MethodType) and _MARK in vars(method.__func__)


@functools.lru_cache(maxsize=256)
def _entry(stock: Any) -> Callable[..., Any]:
    """A hook may hold on to it, so it asks the module what to run."""

    @functools.wraps(stock)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _runnable(self)(self, *args, **kwargs)

    vars(forward)[_MARK] = True
    return forward


def _runnable(module: nn.Module) -> Callable[..., Any]:
    own, proofs = type(module).forward, module.__dict__.get(_MARK)
    if proofs is None:
        return own
    proof = proofs[0]
    if is_dynamo_compiling():  # Each region checks for itself what it rests on.
        is_same = own is proof.forward and proof.inner.__code__ is proof.code
        return proof.patched.copy if is_same and proof.patched.copy is not None else own
    if (is_compiling() or torch.jit.is_tracing()) and _needs_own_code():
        return own
    if not proof.holds(module):
        earlier = next((each for each in proofs[1:] if each.holds(module)), None)
        if (new := earlier or _proof_for(module, proof.options, len(proofs) < MAX_PROOFS)) is None:
            warn_slow(f"{type(module).__name__} has changed too often since ropekit.patch, or its forward was replaced")
            return own
        _warn_of_loss(type(module).__name__, proof.patched, new.patched)
        if new not in proof.successors:
            proof.successors.append(new)
        vars(module)[_MARK], proof = (new, *[each for each in proofs if each is not new]), new
    return proof.patched.copy or own


def _warn_of_loss(name: str, old: Patched, new: Patched) -> None:
    found = new.findings
    if old.copy and not new.copy:
        warn_slow(
            f"{name} has changed since ropekit.patch, and {found.why_not_patched or 'no rotation is found in it'}"
        )
    elif old.findings.fused and not found.fused:
        warn_unfused(f"{name} still rotates with ropekit, but {found.why_not_fused or 'its norm has changed'}")
    elif old.findings.projected and not found.projected:
        warn_unfused(
            f"{name} still rotates with ropekit, but projects apart: {found.why_not_projected or _NOT_PROJECTED}"
        )


def _needs_own_code() -> bool:
    """Neither ONNX nor TorchScript can hold a kernel, and the model's code is what they are known to take."""
    if torch.jit.is_tracing() and not exporting_onnx():
        warn_slow("jit.trace cannot see into a kernel")
    return torch.jit.is_tracing() or exporting_onnx()


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), private.REPLICATE)(module)
    _uninstall(replica, vars(replica))
    _install(replica, vars(module)[_MARK][0])
    return replica


def _convert(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    def kinds() -> list[Any]:
        return [(each.device, each.dtype) for each in module.parameters()]

    before, result = kinds(), getattr(type(module), private.CONVERT)(module, *args, **kwargs)
    if kinds() != before:
        _join_weights(module)
    return result


def _join_weights(module: nn.Module) -> None:
    """Only where weights have just moved, or the user asks: a captured CUDA graph knows their addresses."""
    proof, *_ = vars(module).get(_MARK, [None])
    if proof is not None and proof.patched.findings.projected and proof.holds(module):
        for parameters in proof.patched.to_join(module):
            if isinstance(parameters[0], nn.Parameter) and projection.is_for_joining(parameters[0]):
                joining.join(parameters)


def _reduce(module: nn.Module, protocol: int) -> Any:
    stock: nn.Module = object.__new__(type(module))
    vars(stock).update(vars(module))
    _uninstall(module, vars(stock))
    return _revive, (_PICKLE_VERSION, type(module), tuple(vars(module)[_MARK][0].options)), stock.__getstate__()


def _revive(version: int, cls: type, options: Any) -> nn.Module:
    """Pickles name this function, and hold nothing else of ropekit: its name and these arguments must never change.

    `options` is fuse_norm in format 1, and (fuse_norm, fuse_projection) in format 2.
    """
    if version > _PICKLE_VERSION:
        raise RuntimeError(f"this model was pickled by a later ropekit (patch format {version}); upgrade ropekit")
    module: nn.Module = object.__new__(cls)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        proof = _proof_for(module, PatchOptions(options, False) if version == 1 else PatchOptions(*options))
        if proof is None or proof.patched.copy is None or not _install(module, proof):
            reason = (proof and proof.patched.findings.why_not_patched) or "no rotation is found in it"
            warnings.warn(f"a patched {cls.__name__} was restored without ropekit: {reason}", stacklevel=2)
        _join_weights(module)

    vars(module)["__setstate__"] = set_state  # It is patched once it has its submodules.
    return module


_revive.__module__ = "ropekit.integrations.transformers"  # where every release has it
