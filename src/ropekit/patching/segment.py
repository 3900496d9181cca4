"""Running traced steps. The first call with some shapes runs them as they are and proves what can be fused.

While PyTorch compiles, that happens on its fake tensors, and the unused first run drops out of its graph.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..call import private
from ..plans import choice
from ..proof import Refused
from ..proof.graph import Node, Path, as_function, leaves, with_replacements
from ..proof.guards import is_constant
from ..proof.lengths import SIZES, Lengths, flattened
from ..proof.match import MISFIT, matches
from ..proof.record import Record, recorded
from . import launches, projections
from .report import warn_unfused

MAX_SHAPES, MAX_PROOFS = 2048, 16  # that a segment remembers, and that it remembers for one path
_IN_MEMORY = (Tensor, torch.nn.Parameter)
_segments: weakref.WeakValueDictionary[Any, Segment] = weakref.WeakValueDictionary()  # by their code, and by number
_numbers = itertools.count()


class PatchOptions(NamedTuple):
    fuse_norm: bool
    fuse_projection: bool


class Segment:
    """Statements that write nothing, as their paths. `run` gives their outputs, or None if they take no such path."""

    def __init__(self, paths: Sequence[Path], inputs: Sequence[str], options: PatchOptions, fused: set[int]) -> None:
        """`fused` are the `id`s of the paths whose norms the report counts as fused."""
        self.paths, self.inputs, self.options, self.fused = paths, inputs, options, fused
        self.replays = tuple([as_function(path, inputs) for path in paths])
        self.by_shapes: dict[Any, Callable[..., Any]] = {}
        self.by_path: dict[Any, list[tuple[Lengths, Callable[..., Any]]]] = {}
        outputs = paths[0].outputs if len(paths) == 1 and all(node.op != "assume" for node in paths[0].nodes) else ()
        self.gives_tensors = bool(outputs) and all(getattr(each, "is_tensor", False) for each in outputs)
        self.number = next(_numbers)
        self.follows_calls = any(source.startswith("p") for source in inputs)  # Its statements would repeat them.

    def shared(self) -> Segment:
        """Equal layers are proved once."""
        found = _segments.setdefault((self.replays, self.follows_calls, self.options), self)
        _segments[found.number] = found
        return found

    def run(self, *inputs: Any) -> Any:
        if is_dynamo_compiling():
            return self._run_compiled(inputs)
        try:
            key = _key(inputs), _autocast("cuda"), _autocast("cpu")
        except (_NotInMemory, RuntimeError):  # A sparse tensor has no strides.
            return self._run_first(inputs, None)
        if self.options.fuse_projection:
            key += _learns(inputs), choice.asked_for()  # type: ignore[assignment]
        fused = self.by_shapes.get(key)
        return self._run_first(inputs, key) if fused is None else fused(*inputs)

    def replay(self, *inputs: Any) -> Any:
        for replay in self.replays:
            if (outputs := replay(*inputs)) is not None:
                return outputs
        return None

    def _run_first(self, inputs: tuple[Any, ...], key: object) -> Any:
        if not _is_plain(inputs):
            warn_unfused("a patched model gets a tensor subclass or another object that only its own code handles")
            return self._as_written(inputs)
        try:
            with _unseen() if key or torch.compiler.is_exporting() else contextlib.nullcontext():
                path, record = self._recorded(inputs)
        except Refused as reason:
            warn_unfused(f"a patched model {reason}")
            return self._remember(key, self.replay)(*inputs)
        except Exception:
            return self._as_written(inputs)  # which raises it again, from the model's own line
        try:
            fused = self._for_any_length(path, record, inputs, key) if key else self._fused(path, record, inputs)
            try:
                outputs = fused(*inputs)
            except (TypeError, ValueError) as error:  # The same steps have just run as written.
                raise Refused(f"makes a call that the kernel refuses: {error}") from None
        except Refused as reason:
            warn_unfused(f"a patched model {reason}")
            outputs = (fused := self.replay)(*inputs)
        self._remember(key, fused)
        return outputs

    def _as_written(self, inputs: tuple[object, ...]) -> Any:
        return self.replay(*inputs) if self.follows_calls else None

    def _remember(self, key: object, fused: Callable[..., Any]) -> Callable[..., Any]:
        if key is not None:
            if len(self.by_shapes) >= MAX_SHAPES:
                self.by_shapes.pop(next(iter(self.by_shapes)), None)
            self.by_shapes[key] = fused
        return fused

    @functools.cached_property
    def _noting(self) -> list[Callable[..., Any]]:
        return [as_function(path, self.inputs, note=True) for path in self.paths]

    def _recorded(self, inputs: tuple[object, ...]) -> tuple[Path, Record]:
        for path, noting in zip(self.paths, self._noting, strict=True):
            if (record := recorded(path, noting, inputs)) is not None:
                return path, record
        raise Refused("takes a branch that could not be traced")

    def _for_any_length(self, path: Path, record: Record, inputs: tuple[Any, ...], key: Any) -> Callable[..., Any]:
        flat, proved = flattened(record), self.by_path.setdefault((id(path), key[1:]), [])
        for lengths, function in proved:
            if (sizes := lengths.sizes_in(flat)) is not None:
                return functools.partial(function, sizes)
        try:
            lengths = Lengths(flat, proved[0][0] if proved else None)
            function = self._fused(path, lengths.opened(record), inputs, lengths)
        except Refused:  # What has changed may be no length, but an axis or a width.
            function = self._fused(path, record, inputs, lengths := Lengths(flat, None))
        proved[:] = [(lengths, function), *proved[: MAX_PROOFS - 1]]
        return functools.partial(function, lengths.sizes)

    def _fused(self, path: Path, record: Record, inputs: Sequence[object], lengths: Lengths | None = None) -> Any:
        is_promised = id(path) in self.fused
        try:
            found, reasons = matches(path := record.settle(path), record, self.options.fuse_norm)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(f"gives an operator arguments that the proof cannot read: {error!r}") from error
        if is_promised and not reasons and not any(match.norm for match in found):
            reasons = [MISFIT]
        for reason in reasons:
            if lengths and lengths.places:
                raise Refused(reason)
            warn_unfused(f"a patched model {reason}")
        new: dict[Node, Node] = {}
        may_project, values = self.options.fuse_projection and not _learns(inputs), dict(zip(self.inputs, inputs))  # noqa: B905
        for launch in launches.grouped(found, record):
            projected = projections.replacements(launch, path, record, values) if may_project else {}
            new |= projected or launches.replacements(launch, record)
        if lengths is None:
            return as_function(with_replacements(path, new), self.inputs)
        return as_function(lengths.closed(with_replacements(path, new)), [SIZES, *self.inputs])

    def _run_compiled(self, inputs: tuple[object, ...]) -> Any:
        """Dynamo follows the model's own steps if it must take their branches, or needs outputs that are no tensors."""
        if not _is_plain(inputs):
            return self._as_written(inputs)
        if self.gives_tensors:
            return tuple(_fused_tensors(self.number, *inputs))
        outputs = self.replay(*inputs)
        return None if outputs is None else _with_tensors(outputs, [*_fused_tensors(self.number, *inputs)])


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """An export would keep these steps, and checkpointing compares a first call with one that has none."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # It would keep a weight's cast, without a gradient, for the real run.
    try:  # An export would keep a switch of the gradient mode too, and could then not be loaded.
        with contextlib.nullcontext() if torch.compiler.is_exporting() else torch.no_grad(), private.modes_off():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def _fused_tensors(number: int, *inputs: Any) -> list[Tensor]:
    outputs = _segments[number].run(*inputs) or _segments[number].replay(*inputs)
    return [each for each in leaves(outputs) if isinstance(each, Tensor)]


@functools.cache
def prepare_compiler() -> None:
    torch.compiler.allow_in_graph(_fused_tensors)


def _with_tensors(value: Any, tensors: list[Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_with_tensors(each, tensors) for each in value])
    if type(value) is dict:
        return {key: _with_tensors(each, tensors) for key, each in value.items()}
    return tensors.pop(0) if isinstance(value, Tensor) else value


class _NotInMemory(Exception):
    """An input's key would not tell all that the steps depend on."""


def _key(values: Any) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _IN_MEMORY and not value.is_nested:
            key += kind, value.shape, value.stride(), value.dtype, value.device
        elif kind is list or isinstance(value, tuple):
            key += kind, _key(value)
        elif kind is dict:
            key += kind, _key(value), _key(value.values())
        elif is_constant(value) or isinstance(value, int | float | str):
            key += kind, value
        else:
            raise _NotInMemory
    return tuple(key)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict, torch.Size):
        return all([_is_plain(each) for each in (value.values() if isinstance(value, dict) else value)])
    if isinstance(value, tuple):  # With names, which it would lose as a constant.
        return all([isinstance(each, Tensor) and _is_plain(each) for each in value])
    if isinstance(value, Tensor):
        return type(value) in private.PLAIN_TENSORS and not value.is_nested and value.layout == torch.strided
    return value is None or isinstance(value, (int, float, str, torch.SymInt, torch.dtype, torch.device))


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _learns(inputs: Sequence[object]) -> bool:
    """The projection kernel has no backward."""
    found = leaves(inputs) if torch.is_grad_enabled() else ()
    return private.transform_is_active() or any(isinstance(each, Tensor) and each.requires_grad for each in found)
