"""Every private name of PyTorch and Python that ropekit uses.

If a release drops one, it is listed in `MISSING`, and calls go to the reference with a warning. The stand-ins only have
to serve that route.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

MISSING: list[str] = []


def _find(module: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        MISSING.append(f"{module.__name__}.{path}")
        return lambda *_: False


# One C++ call that compares tensors' types, dtypes, devices, sizes, strides and requires_grad, and the active modes.
TensorGuards = _find(torch, "_C._dynamo.guards.TensorGuards")
increment_version = _find(torch, "_C._increment_version")
count_dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack")
functorch_is_active = _find(torch, "_C._are_functorch_transforms_active")
_is_key_included = _find(torch, "_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find(torch, "_C.DispatchKey.PreDispatch")
_DisableAutocast = _find(torch, "_C._DisableAutocast")
_is_functional = _find(torch, "_is_functional_tensor")
_is_wrapped = _find(torch, "_C._functorch.is_functorch_wrapped_tensor")
_is_batched = _find(torch, "_C._functorch.is_legacy_batchedtensor")
_is_zero = _find(torch, "Tensor._is_zerotensor")
_dispatch_mode = _find(torch, "_C._get_dispatch_mode")
_FAKE = _find(torch, "_C._TorchDispatchModeKey.FAKE")
_FUNCTIONAL = _find(torch, "_C._TorchDispatchModeKey.FUNCTIONAL")
_dispatch_mode_at = _find(torch, "_C._get_dispatch_stack_at")
assume = _find(torch, "_check")
assert_async = _find(torch, "_assert_async")
_is_view = _find(torch, "Tensor._is_view")
_kind_of_view = _find(torch, "_C._autograd._get_creation_meta")
_PLAIN_VIEW = _find(torch, "_C._autograd.CreationMeta.DEFAULT")
_without_modes = _find(torch, "utils._python_dispatch._disable_current_modes")
_tree_leaves = _find(torch, "utils._pytree.tree_leaves")
_is_alias = _find(torch, "_C._is_alias_of")
_count_owners = _find(torch, "_C._storage_Use_Count")
_ONE_OF_SEVERAL = _find(torch, "_C._autograd.CreationMeta.MULTI_OUTPUT_NODE")

_Module, _MODULE_CALL = torch.nn.Module, _find(torch, "nn.Module._wrapped_call_impl")

# Their public forms cost a tenth of a call or more.
_has_cuda = torch.backends.cuda.is_built()
current_cuda_device = _find(torch, "_C._cuda_getDevice") if _has_cuda else torch.cuda.current_device
current_cuda_stream = _find(torch, "_C._cuda_getCurrentRawStream") if _has_cuda else None
getenv = _find(os, "environ._data.get")  # takes `env_key(name)`
env_key = _find(os, "environ.encodekey")

MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
REPLICATE = "_replicate_for_data_parallel"
CONVERT = "_apply"  # what `to`, `cuda` and `half` call on each module
# The last two stand in for the first two while PyTorch traces.
PLAIN_TENSORS = (
    Tensor,
    torch.nn.Parameter,
    _find(torch, "_subclasses.FakeTensor"),
    _find(torch, "_subclasses.functional_tensor.FunctionalTensor"),
)
modes_off = _find(torch, "utils._python_dispatch._disable_current_modes")

LEVEL = "_current_level"  # `FORWARD_AD[LEVEL]` is -1 outside forward-mode AD.
_HAS_LEVEL = isinstance(_find(forward_ad, LEVEL), int)
FORWARD_AD = vars(forward_ad) if _HAS_LEVEL else {LEVEL: -1}


def transform_is_active() -> bool:
    """Whether torch.func or forward-mode AD is at work. torch.compile can trace this."""
    return functorch_is_active() or (_HAS_LEVEL and forward_ad._current_level >= 0)


def mode_is_active() -> bool:
    """Whether a dispatch mode watches operators, on either of PyTorch's two stacks."""
    return bool(count_dispatch_modes()) or _is_key_included(_PRE_DISPATCH)


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    native: Any = torch._C
    state = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        yield
    finally:
        native._set_tracing_state(state)


def is_faking() -> bool:
    """Whether new tensors are fake: they have shapes, but no values."""
    return not torch.compiler.is_dynamo_compiling() and bool(_dispatch_mode(_FAKE))


def unseen_by_checkpoints(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """The context for overwriting a tensor that selective checkpointing may have saved, and would overwrite again."""
    modes = [] if torch.compiler.is_compiling() else map(_dispatch_mode_at, range(count_dispatch_modes()))
    caches = [mode.storage for mode in modes if type(mode).__module__ == "torch.utils.checkpoint"]
    if not caches:
        return contextlib.nullcontext()
    with _without_modes():
        for function, results in [item for cache in caches for item in cache.items()]:
            for saved in _tree_leaves(results):
                if isinstance(getattr(saved, "val", None), Tensor) and _is_alias(saved.val, tensor):
                    if getattr(function, "is_view", False):
                        raise RuntimeError(
                            f"an in-place call cannot overwrite the view that selective checkpointing saved from "
                            f"{function}; let the policy recompute views"
                        )
                    saved.val = saved.val.clone()
                    saved.version = saved.val._version
    return _without_modes()


def version_of(tensor: Tensor | None) -> int:
    """How often it was overwritten, as far as autograd knows."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor is a view of its memory."""
    owners, if_alone = [_count_owners(each.untyped_storage()._cdata) for each in (tensor, torch.empty(0))]
    return owners > if_alone


def is_plain_view(tensor: Tensor) -> bool:
    """Whether it is a view that autograd lets be overwritten, which those from an autograd function are not."""
    return _is_view(tensor) and _kind_of_view(tensor) == _PLAIN_VIEW


def unshare_result(node: torch.autograd.graph.Node | None, result: Tensor) -> bool:
    """Give a node that saved its result a copy. False if it has saved it through hooks, as checkpointing does."""
    own = getattr(node, "_raw_saved_result", None)
    for saved in getattr(node, "_raw_saved_tensors", ()) if own is None else [own]:
        if saved.unpack_hook is None and saved.data is not None and _is_alias(saved.data, result):
            saved.register_hooks(lambda x: x.detach().clone(), Tensor.detach)
    return own is None or own.unpack_hook is Tensor.detach


def write_unseen(tensor: Tensor, values: Tensor) -> None:
    """Overwrite it without autograd's noticing."""
    with contextlib.nullcontext() if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor):
        tensor.detach().copy_(values.detach())


def is_piece(tensor: Tensor) -> bool:
    """Whether it is, or is a view of, one of the views that `split`, `chunk` or `unbind` gave autograd."""
    return _is_view(tensor) and _kind_of_view(tensor) == _ONE_OF_SEVERAL


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has no memory of its own, though its type is Tensor. Such a tensor can outlive its transform."""
    return _is_functional(tensor) or _is_wrapped(tensor)


def is_virtual_gradient(tensor: Tensor) -> bool:
    """Whether it is one of autograd's batched or all-zero gradients."""
    return _is_batched(tensor) or _is_zero(tensor)


def autocast_off(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not MISSING and not torch.compiler.is_dynamo_compiling():
        return _DisableAutocast()
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext()


def has_hooks(module: torch.nn.Module) -> bool:
    """torch.compile can trace this."""
    return bool(_hooks_of(module.__dict__))


def _hooks_of(own: dict[str, Any]) -> object:
    return (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether calling the module runs anything but its class's forward."""
    return "forward" in module.__dict__ or has_hooks(module)


def needs_module_call(own: dict[str, Any]) -> object:
    """By a module's `__dict__`: whether `nn.Module.__call__`, which tracers replace, does more than call forward."""
    return "forward" in own or "_compiled_call_impl" in own or _Module.__call__ is not _MODULE_CALL or _hooks_of(own)


def fake_mode(shapes: Any) -> FakeTensorMode:
    """Under it, new tensors have shapes but no values."""
    return FakeTensorMode(shape_env=shapes)


def assume_constant_result(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def graph_break(reason: str) -> None:
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=reason)


def native_library() -> str:
    """A file through which PyTorch's C interface can be reached."""
    return str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def inductor_lowering() -> Any:
    """Inductor's module of lowerings, or None if Inductor is not in use. Only `torch_ops` looks into it."""
    return sys.modules.get("torch._inductor.lowering")


def is_decomposing() -> bool:
    """Whether a compiler or an exporter is taking operators apart."""
    return not torch.compiler.is_dynamo_compiling() and bool(_dispatch_mode(_FUNCTIONAL))


def functional_base(tensor: Tensor) -> Tensor | None:
    """What a tensor is a view of, while operators are taken apart."""
    return getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base


def is_decomposing_export() -> bool:
    """Whether the graph that is being traced is for an exported program, and not for AOTInductor."""
    return torch.compiler.is_exporting() and not (inductor_lowering() and inductor_lowering().V.aot_compilation is True)


def register_decomposition(name: str, function: Callable[..., Any], library: torch.library.Library) -> None:
    """Under functionalization, `function(keep, *arguments)` stands for an operator. `keep` records it after all."""

    def rule(mode: Any, op: Any, types: Any, arguments: Any, _: object) -> Any:
        def keep(*others: Any) -> Any:
            with torch.utils._python_dispatch._pop_mode_temporarily(mode._mode_key):
                return mode.__torch_dispatch__(op, types, others, {})

        if not all(each is Tensor or issubclass(each, (FakeTensor, FunctionalTensor)) for each in types):
            return NotImplemented
        with mode:
            return function(keep, *arguments)

    torch.library.register_torch_dispatch(name, FunctionalTensorMode, rule, lib=library)


def skip_dispatcher(overload: Any, function: Callable[..., Any]) -> None:
    """An operator that has just been defined then calls its function directly, unless something traces or watches."""
    dispatch = getattr(overload, "_op", None)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_real = args and type(args[0]) is Tensor and not args[0].is_meta and not mode_is_active()
        return (function if is_real else dispatch)(*args, **kwargs)  # type: ignore[misc]

    overload._op = call


def size_hint(shape_env: Any, size: Any) -> int:
    """A symbolic size as it was when it was traced, with no guard. One that depends on values counts as large."""
    known = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return int(size.xreplace({symbol: known.get(symbol, 8192) for symbol in size.free_symbols}))


def dynamo_output() -> Any:
    """The graph that torch.compile is building on this thread, or None."""
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(tracer and tracer.tls, "current_tx", None), "output", None)


def add_to_cache_keys(name: str, value: str) -> None:
    """Compiled graphs are kept on disk by what was traced, and by this."""
    config = torch._inductor.config
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {name: value}


def merged_inputs(inputs: list[Tensor]) -> set[int]:
    """Those of a graph's inputs on one storage that it will take as one tensor, and cut out of it again."""
    with inputs[0].fake_mode.shape_env.suppress_guards():  # type: ignore[attr-defined]
        return torch._C._dynamo.guards.compute_overlapping_tensors(inputs, symbolic=True)


def guard_storage_offset(placeholder: torch.fx.Node) -> None:
    source, guards = torch._dynamo.source, torch._dynamo.guards
    offset = source.TensorPropertySource(placeholder.meta["grapharg"].source, source.TensorProperty.STORAGE_OFFSET)
    guards.install_guard(offset.make_guard(guards.GuardBuilder.EQUALS_MATCH))
