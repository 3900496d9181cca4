"""The forward that an attention module gets: a copy of its own, fused from the first statement to attention."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...call.private import assume_constant_result
from ...patching import liveness, rewrite
from ...proof import Refused, source
from ...proof.graph import Node, Path, as_function, mapped, with_replacements
from ...proof.guards import Guards, checking
from ...proof.samples import Like, fits
from . import launch, private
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
    def projects(self) -> bool:
        return any(each.settings.most_projected for each in self.variants)


def own_forward(module: nn.Module) -> FunctionType:
    forward = module.forward
    if getattr(forward, "__self__", None) is not module or not isinstance(
        inspect.unwrap(forward.__func__), FunctionType
    ):  # type: ignore[attr-defined]
        raise Refused("its module's forward is wrapped")
    return forward.__func__  # type: ignore[attr-defined]


def fusion_for(
    module: nn.Module, layer: Any, layout: private.Layout, hidden: int, tables: Sequence[Any], device: torch.device,
    may_project: bool,
) -> Fusion:  # fmt: skip
    """`tables` are the forms that transformers' `position_embeddings` may have."""
    function = inspect.unwrap(own := own_forward(module))
    code, guards = function.__code__, Guards()
    editor, names = rewrite.Editor(source.parse(code, function.__globals__)), guards.names
    tree, root = editor.tree, f"a_{code.co_varnames[0]}"
    guards.require(f"{names.of(function)}.__code__ is {names.of(code)}")
    guards.require(f"type({root}) is {names.of(type(module))}")
    if "forward" not in vars(module):
        guards.require(f"type({root}).forward is {names.of(own)}")
    variants: list[Variant] = []
    lines, ends, errors = [], set(), []
    for forms in _forms(function, module, Like(layout.dtype, (None, hidden)), tables):
        tracer, checks = (
            ForwardTracer(function, tree, module, layer, layout, forms, guards, device),
            dict(guards.checks),
        )
        try:
            count = tracer.run_to_attention()
            outputs = [name for name in liveness.stored(tree.body[:count]) if name in tracer.scope.values]
            outputs = [
                name for name in outputs if liveness.is_read(name, tree.body[count:]) or name in code.co_cellvars
            ]
            if ends - {(count, *outputs)}:
                raise Refused("attends in another place")
            path, settings = launch.fused(*tracer.settled(outputs), tracer.recorder, layout, len(variants), may_project)
            path = _for_every_call(path, tracer)
        except Exception as error:
            errors.append(error)
            guards.set_aside(checks)
            continue
        ends.add((count, *outputs))
        sources = [*dict.fromkeys(node.target for node in path.nodes if node.op == "input")]
        tests = [f"{names.of(fits)}(a_{name}, {names.of(form)})" for name, form in tracer.read_forms.items()]
        tests += [f"{key!r} not in a_{tree.args.kwarg.arg}" for key in sorted(tracer.absent)]
        lines.append(f"if {' and '.join(tests)}: return {names.of(as_function(path, sources))}({', '.join(sources)})")
        variants.append(Variant(forms, settings, (*sources, *[node.op for node in path.nodes])))
    if not variants:
        raise errors[0] if errors else Refused("its model has no layer that gives cos and sin")
    message = f"ropekit leaves a call of {type(module).__name__} to vLLM: its arguments are not of the usual form"
    ((count, *outputs),) = ends
    editor.replace(tree.body, tree.body[:count], outputs, [*lines, f"{names.of(_warn)}({message!r})"], names)
    holds = names.function([root], [*checking(guards.checks), "return True"])
    return Fusion(own, editor.function(own), holds, tuple(variants))  # type: ignore[arg-type]


def _forms(function: FunctionType, module: nn.Module, hidden: Like, tables: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """The arguments that the forward may get. Only their names tell; a call of another form runs as it was written."""
    _, *parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    defaults = {each.name: None if each.default is each.empty else each.default for each in named}
    angles = [name for name in ("positions", "position_ids", "position_embeddings") if name in defaults]
    x = next(name for name in defaults if name not in angles)
    if "position_embeddings" in angles:
        given = {x: hidden._replace(sizes=(1, *hidden.sizes))} | dict.fromkeys(angles, Like(torch.int64, (1, None)))
        yield from (defaults | given | {"position_embeddings": each} for each in tables)
        return
    sections = [getattr(each, "mrope_section", None) for each in module.children()]
    for axes in [(), *{(len(each),) for each in sections if each}]:
        yield defaults | {x: hidden} | dict.fromkeys(angles, Like(torch.int64, (*axes, None)))


def table_forms(model: nn.Module, dtype: torch.dtype, device: torch.device) -> list[Any]:
    """Of what the model's layers with an `inv_freq` give as transformers' `position_embeddings`."""
    x, positions, found = torch.zeros(1, 5, 1, dtype=dtype, device=device), torch.arange(5, device=device)[None], []
    for path, name in [each.rpartition(".")[::2] for each, _ in model.named_buffers() if each.endswith("inv_freq")]:
        layer_type = name.removesuffix("inv_freq").removesuffix("original_").rstrip("_")
        for given in (positions, positions.expand(3, 1, 5)):
            with contextlib.suppress(Exception):
                tables = model.get_submodule(path).forward(x, given, *[layer_type] * bool(layer_type))
                found.append(mapped(tables, lambda t: Like(t.dtype, tuple([None if n == 5 else n for n in t.shape]))))
    return [*dict.fromkeys(found)]


def _for_every_call(path: Path, tracer: ForwardTracer) -> Path:
    """With the real layers in place of their stand-ins, and a call's number of tokens in place of the symbol."""
    name, form = next(
        (name, form) for name, form in tracer.read_forms.items() if getattr(form, "dtype", 0) == tracer.layout.dtype
    )
    tokens = Node("size", "size", (Node("input", f"a_{name}"), form.sizes.index(None)))

    def real(value: Any) -> Any:
        return Node("input", value.source) if isinstance(value, Layer) else tracer.recorder.sized(value, tokens)

    return with_replacements(with_replacements(path, {}, real), {})  # The second pass lists the new nodes.


def install(module: nn.Module, fusion: Fusion) -> None:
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
