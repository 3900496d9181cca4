"""Tracing an attention module's forward up to its attention, through vLLM's wrappers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from inspect import ismethod
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...patching import liveness
from ...patching.libraries import ModelTracer
from ...proof import Refused, source
from ...proof.graph import Node, Path, mapped
from ...proof.guards import MISSING, Guards, Known
from ...proof.norms import casts_of
from ...proof.recorder import Raises
from ...proof.samples import Like, Sampler
from ...proof.syntax import Closure, Return, Scope
from ...proof.trace import Bound, name_of
from . import private
from .linears import Linear, as_linear

_KEYWORDS = "**"  # In a dict, it stands for the keywords that the forward got and does not name.


@dataclass(frozen=True, eq=False)
class Layer:
    """In a trace, a layer that is called and not entered. It gives a result of the right shape."""

    source: str
    module: Any
    width: int
    linear: Linear | None = None

    def __call__(self, x: Tensor) -> Any:
        assert self.linear is not None
        result = x.new_empty(*x.shape[:-1], self.width)
        return (result, None) if self.linear.returns_pair else result


def _linear(x: Tensor, layer: Callable[[Tensor], Any]) -> Tensor:
    result = layer(x)
    return result[0] if isinstance(result, tuple) else result


def _attend(q: Tensor, k: Tensor | None, v: Tensor | None, layer: Layer) -> Tensor:
    return q.new_empty(q.shape[0], layer.width)


class ForwardTracer(ModelTracer):
    """`forms` has a `Like` or a constant for each parameter of the forward."""

    recorder: Sampler

    def __init__(
        self, function: FunctionType, tree: Any, module: nn.Module, layer: nn.Module, layout: private.Layout,
        forms: dict[str, Any], guards: Guards, device: torch.device,
    ) -> None:  # fmt: skip
        self.tree, self.layer, self.layout, self.forms = tree, layer, layout, forms
        self.root = function.__code__.co_varnames[0]
        self.layers: dict[str, Layer] = {}
        self.read_forms: dict[str, Any] = {}
        self.absent: set[str] = set()  # keywords that a call must not have
        self.kernels: dict[Node, Node] = {}  # for a traced result, the call of vLLM's own kernel
        self.attention: Node | None = None
        super().__init__(function, source.local_names(tree), {self.root: module}, guards, Sampler(device, self._given))

    def run_to_attention(self) -> tuple[int, list[str]]:
        """How many statements that takes, and which of their variables the rest may read."""
        for count, statement in enumerate(self.tree.body, 1):
            try:
                self.run([statement], self.scope)
            except (Refused, Raises, Return) as error:
                reason = {Raises: "raises", Return: "returns"}.get(type(error), error)
                raise Refused(f"{source.quoted(statement)} {reason}") from None
            if self.attention is not None:
                cells, rest = self.scope.function.__code__.co_cellvars, self.tree.body[count:]
                stored = [name for name in liveness.stored(self.tree.body[:count]) if name in self.scope.values]
                return count, [name for name in stored if name in cells or liveness.is_read(name, rest)]
        raise Refused("its forward does not call it")

    def settled(self, outputs: list[str]) -> tuple[Path, dict[Node, Node]]:
        """The path to these variables, and the calls that give those of its nodes which the launch does not take in."""
        record, values = self.recorder.record, tuple([self.scope.values[name] for name in outputs])
        path = record.settle(Path(self.recorder.nodes, self.recorder.current(self.plain(values))))
        nodes = {id(record[node]): node for node in path.nodes}  # A settled node has the same `Meta`.
        calls: dict[Node, Node] = {}
        for result, call in self.kernels.items():
            given = record.settled((call.args, call.kwargs))
            args, kwargs = mapped(given, lambda each: nodes[id(record[each])] if isinstance(each, Node) else each)
            alike = [node for node in casts_of(nodes[id(record[result])]) if record[node].dtype == record[result].dtype]
            calls |= dict.fromkeys(alike, Node(call.op, call.target, args, kwargs))
        return path, calls

    def _given(self, origin: str) -> Any:
        if origin in self.layers:
            return self.layers[origin]
        given = self.forms | self.roots
        return self.guards.names.function([f"a_{name}" for name in given], [f"return {origin}"])(*given.values())

    def load(self, scope: Scope | None, name: str) -> Any:
        if scope is self.scope and name not in self.scope.values:
            if name in self.forms:
                self.read_forms[name] = self.forms[name]
                self.scope.values[name] = self._argument(self.forms[name], f"a_{name}")
            elif name == getattr(self.tree.args.kwarg, "arg", None):
                self.scope.values[name] = {_KEYWORDS: Known(None, "")}
        return super().load(scope, name)

    def _argument(self, form: object, origin: str) -> Any:
        if type(form) is tuple:
            return tuple([self._argument(each, f"{origin}[{place}]") for place, each in enumerate(form)])
        return self.recorder.input(origin, is_tensor=True) if type(form) is Like else form

    def read(self, value: object, origin: str) -> Any:
        found = super().read(value, origin)
        if isinstance(value, Tensor):
            self.guards.require(f"{origin}.shape == {tuple(value.shape)}")
        return found

    def attribute(self, owner: Any, name: str, default: object = MISSING) -> Any:
        if isinstance(owner, Node) and name == "data":
            return owner
        if type(owner) is dict and name == "get":
            return Bound(name, owner)
        return super().attribute(owner, name, default)

    def truth(self, value: object) -> bool:
        if type(value) is dict and _KEYWORDS in value:
            raise Refused("branches on keywords that only a call knows")
        return super().truth(value)

    def items(self, value: object, count: int | None = None) -> list[Any]:
        if isinstance(value, Node) and isinstance(known := self.recorder.values[value], tuple | list):
            count = len(known) if count is None else count
        return super().items(value, count)

    def enter(self, closure: Closure, args: list[object], kwargs: dict[str, Any]) -> Any:
        if _KEYWORDS in kwargs:
            self.absent |= closure.defaults.keys()
        return super().enter(closure, args, kwargs)

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
        value: Any = callee.value if isinstance(callee, Known) else None
        if isinstance(callee, Bound) and type(callee.owner) is dict:
            self.absent |= {args[0]} - callee.owner.keys()
            return callee.owner.get(*args)
        if isinstance(value, private.IrOp):  # vLLM tests each of its kernels against this code.
            native = value.impls["native"].impl_fn
            call = Node("kernel", value, *self.recorder.current(self.plain((tuple(args), kwargs))))
            result = super().call(Known(native, self.guards.names.of(native)), args, kwargs, scope)
            self.kernels |= {result: call} if isinstance(result, Node) else {}
            return result
        if value is private.CustomOp.forward:  # Whichever method it dispatches to stands for `forward_native`.
            if isinstance(method := self.attribute(args[0], "_forward_method"), Known) and ismethod(method.value):
                self.attribute(method, "__func__")
            return self.call(self.attribute(args[0], "forward_native"), args[1:], kwargs, scope)
        if value in (private.Attention.forward, private.MLAAttention.forward):
            return self._attention(*args, **kwargs)
        if getattr(value, "__qualname__", "") == "AttentionInterface.get_interface":  # transformers' registry
            origin = f"{args[0].source}.get_interface({args[1]!r}, {args[2].source})"
            return self.read(value(args[0].value, args[1], args[2].value), origin)
        if value is torch.compiler.is_compiling:
            return True  # What runs otherwise computes the same, and may keep a cast table for later.
        if value is len and isinstance(args[0], Node) and isinstance(self.recorder.values[args[0]], Tensor):
            return self.recorder.emit("size", "size", (args[0], 0))
        if value is torch.arange:
            return self.recorder.emit("arange", value, *self.plain((args, kwargs)))
        return super().call(callee, args, kwargs, scope)

    def _call_submodule(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        try:
            return self.call_module(module, args, kwargs)
        except Refused as reason:
            raise Refused(f"calls {name_of(module.source)}, which {reason}") from None

    def call_forward(self, module: Known, args: list[object], kwargs: dict[str, Any]) -> Any:
        linear = as_linear(module.value)
        if linear is None:
            return super().call_forward(module, args, kwargs)
        if len(args) != 1 or kwargs or not isinstance(args[0], Node):
            raise Refused("gets more than one tensor")
        self.attribute(module, "forward")
        if linear.matmul:
            self.attribute(self.attribute(module, "quant_method"), "apply")
        layer = self._layer(Layer(module.source, module.value, linear.outputs, linear))
        result = self.recorder.emit("linear", _linear, (args[0], layer))
        return (result, None) if linear.returns_pair else result

    def _layer(self, layer: Layer) -> Node:
        self.layers[layer.source] = layer
        return self.recorder.input(layer.source)

    def _attention(self, layer: Known, *args: Any, output_shape: Any = None, **others: Any) -> Node:
        names = ("q", "kv_c_normed", "k_pe") if self.layout.is_latent else ("query", "key", "value")
        q, k, v = [*args, *[others.pop(name) for name in names[len(args) :]]][:3]
        k, v = (v, k) if self.layout.is_latent else (k, v)
        if layer.value is not self.layer or self.attention is not None:
            raise Refused("attends more than once")
        if len(args) > 3 or any(each is not None for each in others.values()):
            raise Refused("gives attention more than q, k and v")
        self.attribute(self.attribute(layer, "impl"), "do_kv_cache_update")
        for name in ("kv_cache_dtype", "kv_sharing_target_layer_name"):
            self.attribute(layer, name)
        stand_in = self._layer(Layer(layer.source, layer.value, math.prod(self.layout.output)))
        self.attention = result = self.recorder.emit("attend", _attend, (q, k, v, stand_in))
        return result if output_shape is None else self.recorder.emit("view", "view", (result, output_shape))
