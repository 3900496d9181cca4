"""One run of an attention module's forward on the CPU, with stand-ins for its layers that note what they get."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import reference
from ...call.private import shallow_copy
from ...compat._shared import table_call, unpack
from ...patching.probing import Unrecognised
from . import private, rope_layers
from .watch import Watch

TABLE_ROWS = 16  # of a stand-in's table


class Trial:
    """The stand-ins' weights and results are random. The module and its layers are left as they are."""

    def __init__(self, module: nn.Module, tokens: int, dtype: torch.dtype) -> None:
        self.module, self.tokens, self.dtype = module, tokens, dtype
        self.inputs: dict[str, tuple[Tensor, ...]] = {}  # of each layer that was called, by its name
        self.results: dict[str, Tensor] = {}  # of the linear layers and attention
        self.weights: dict[str, Any] = {}  # of the norms; for a RoPE layer, its table
        self.watch = Watch()
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return self.watch.know(torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self.dtype))

    def positions(self, *axes: int) -> Tensor:
        return torch.randint(TABLE_ROWS, (*axes, self.tokens), generator=self._generator)

    def run(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        twin = shallow_copy(self.module)
        for name, layer in self.module.named_children():
            if type(layer) not in (nn.Dropout, nn.Identity):
                vars(twin)[name] = stand_in = shallow_copy(layer)
                vars(stand_in)["forward"] = self.watch.trusted(functools.partial(self._call, name, layer))
        before = dict(vars(twin))
        with self.watch:
            result = forward(twin, **arguments)
        if any(name not in before or value is not before[name] for name, value in vars(twin).items()):
            raise Unrecognised("its forward keeps something for later")
        return result

    def _call(self, name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name in self.inputs:
            raise Unrecognised(f"its forward calls {name} twice")
        stand_in: Callable[..., Any]
        if isinstance(layer, private.Attention):
            stand_in = self._attend
        elif rope_layers.is_known(layer):
            stand_in = self._rotate
        elif private.as_norm(layer) is not None:
            stand_in = self._normalise
        elif private.as_linear(layer) is not None:
            stand_in = self._project
        else:
            raise Unrecognised(f"its forward calls {name}, a {type(layer).__name__}")
        return stand_in(name, layer, *args, **kwargs)

    def _note(self, name: str, *inputs: Any) -> None:
        if not all(isinstance(each, Tensor) and each.dtype == self.dtype for each in inputs):
            raise Unrecognised(f"{name} is not given tensors of the model's dtype")
        if not self.watch.knows(inputs):
            raise Unrecognised(f"{name} is given a tensor from elsewhere")
        self.inputs[name] = inputs

    def _attend(self, name: str, layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._note(name, query, key, value)
        self.results[name] = self.random(self.tokens, layer.num_heads * layer.head_size)
        return self.results[name]

    def _project(self, name: str, layer: Any, x: Tensor) -> Any:
        self._note(name, x)
        linear: Any = private.as_linear(layer)
        self.results[name] = result = self.random(*x.shape[:-1], linear.outputs)
        return (result, None) if linear.returns_pair else result

    def _normalise(self, name: str, layer: Any, x: Tensor, residual: None = None) -> Tensor:
        self._note(name, x)
        norm: Any = private.as_norm(layer)
        if residual is not None or x.shape[-1] != norm.width:
            raise Unrecognised(f"{name} takes more than this rank's q or k")
        self.weights[name] = weight = self.random(norm.width) if norm.has_weight else None
        weight = None if weight is None else weight.float() + norm.weight_offset
        return F.rms_norm(x.float(), [norm.width], weight, norm.eps).to(x.dtype)

    def _rotate(self, name: str, layer: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        self._note(name, query, key)
        self.inputs[name] = (positions,)
        self.weights[name] = table = self.random(TABLE_ROWS, layer.cos_sin_cache.shape[1])
        settings = layer.head_size, layer.is_neox_style, rope_layers.sections(layer, positions)
        q, k = query.clone(), key.clone()
        reference.run(table_call(*settings, positions, q, k, unpack(table), None, None, None).with_outputs())
        return q, k
