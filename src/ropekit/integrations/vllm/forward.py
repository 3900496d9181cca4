"""The forward that an attention module gets: a copy of its own, fused from the first statement to attention."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ...call.private import assume_constant_result
from ...patching import rewrite
from ...proof import Refused, source
from ...proof.graph import Node, Path, as_function, with_replacements
from ...proof.guards import Guards, checking
from ...proof.samples import fits
from . import launch, private
from .arguments import forms_of
from .operators import Settings
from .tracing import ForwardTracer, Layer

_modules: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
_warned: set[str] = set()


class Variant(NamedTuple):
    """For calls of one form."""

    forms: dict[str, Any]
    settings: Settings
    steps: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Fusion:
    """Equal layers share one."""

    own: Callable[..., Any]  # the forward that it stands for
    copy: Callable[..., Any]
    holds: Callable[[nn.Module], bool | None]
    variants: tuple[Variant, ...]

    @property
    def settings(self) -> list[Settings]:
        return [each.settings for each in self.variants]

    @property
    def projects(self) -> bool:
        return any(each.most_projected for each in self.settings)


def own_forward(module: nn.Module) -> FunctionType:
    forward: Any = module.forward
    is_bound = getattr(forward, "__self__", None) is module
    if not is_bound or not isinstance(inspect.unwrap(forward.__func__), FunctionType):
        raise Refused("its module's forward is wrapped")
    return forward.__func__


def holding(module: nn.Module, guards: Guards, checks: Iterable[str]) -> Callable[[nn.Module], bool | None]:
    root = inspect.unwrap(own_forward(module)).__code__.co_varnames[0]
    return guards.names.function([f"a_{root}"], [*checking(checks), "return True"])


def fusion_for(
    module: nn.Module, layer: nn.Module, layout: private.Layout, guards: Guards, worker: Any, may_project: bool
) -> Fusion:
    function = inspect.unwrap(own := own_forward(module))
    code, names = function.__code__, guards.names
    editor = rewrite.Editor(source.parse(code, function.__globals__))
    tree, root = editor.tree, f"a_{code.co_varnames[0]}"
    guards.require(f"{names.of(function)}.__code__ is {names.of(code)} and type({root}) is {names.of(type(module))}")
    if "forward" not in vars(module):
        guards.require(f"type({root}).forward is {names.of(own)}")
    variants: list[Variant] = []
    lines, end, errors = [], None, []
    for forms in forms_of(function, module, layout.dtype, worker):
        checks = dict(guards.checks)
        tracer = ForwardTracer(function, tree, module, layer, layout, forms, guards, worker.device)
        try:
            count, outputs = tracer.run_to_attention()
            if end not in (None, (count, outputs)):
                continue
            path, settings = launch.fused(*tracer.settled(outputs), tracer.recorder, layout, len(variants), may_project)
            path, end = _for_every_call(path, tracer), (count, outputs)
        except Exception as error:
            errors.append(error)
            guards.set_aside(checks)
            continue
        sources = [*dict.fromkeys(node.target for node in path.nodes if node.op == "input")]
        tests = [f"{names.of(fits)}(a_{name}, {names.of(form)})" for name, form in tracer.read_forms.items()]
        tests += [f"{key!r} not in a_{tree.args.kwarg.arg}" for key in sorted(tracer.absent)]
        lines.append(f"if {' and '.join(tests)}: return {names.of(as_function(path, sources))}({', '.join(sources)})")
        variants.append(Variant(forms, settings, (*sources, *[node.op for node in path.nodes])))
    if end is None:
        raise errors[0] if errors else Refused("its model has no layer that gives cos and sin")
    message = f"ropekit leaves a call of {type(module).__name__} to vLLM: its arguments are not of the usual form"
    editor.replace(tree.body, tree.body[: end[0]], end[1], [*lines, f"{names.of(_warn)}({message!r})"], names)
    return Fusion(own, editor.function(own) or own, holding(module, guards, guards.checks), tuple(variants))


def _for_every_call(path: Path, tracer: ForwardTracer) -> Path:
    """With the real layers in place of their stand-ins, and a call's number of tokens in place of the symbol."""
    name, form = next(each for each in tracer.read_forms.items() if getattr(each[1], "dtype", 0) == tracer.layout.dtype)
    tokens = Node("size", "size", (Node("input", f"a_{name}"), form.sizes.index(None)))

    def real(value: object) -> Any:
        return Node("input", value.source) if isinstance(value, Layer) else tracer.recorder.sized(value, tokens)

    return with_replacements(with_replacements(path, {}, real), {})  # The second pass lists the new nodes.


def install(module: nn.Module, layer: Any, fusion: Fusion) -> None:
    layer.ropekit_settings = fusion.settings
    earlier, key = vars(module).get("forward"), str(id(module))
    _modules[key] = module
    vars(module).update(ropekit_fusion=fusion, ropekit_key=key)
    module.forward = MethodType(_entry(fusion, earlier is None), module)  # type: ignore[method-assign]


@functools.lru_cache(maxsize=64)
def _entry(fusion: Fusion, is_of_class: bool) -> Callable[..., Any]:
    own, copy = fusion.own, fusion.copy

    @functools.wraps(own)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _holds(self.ropekit_key):
            return copy(self, *args, **kwargs)
        return (type(self).forward if is_of_class else own)(self, *args, **kwargs)

    return forward


@assume_constant_result  # vLLM drops the compiler's guards, so compiled code asks once, as it is traced.
def _holds(key: str) -> bool:
    module: Any = _modules[key]
    if module.ropekit_fusion.holds(module):
        return True
    _warn(f"ropekit leaves a {type(module).__name__} to vLLM: it has been hooked or changed since it was loaded")
    return False


@assume_constant_result
def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        private.logger.warning(message)
