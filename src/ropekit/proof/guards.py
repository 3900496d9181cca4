"""What a trace reads of the program's state. Every read leaves a check, and the proof holds while all checks do."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..call import private
from . import Refused
from .graph import Names

_SCALARS = (bool, int, float, str, torch.dtype, torch.device, torch.finfo, type(None), type(...))
_BY_IDENTITY = (FunctionType, BuiltinFunctionType, ModuleType, type)
MISSING: Any = object()


@dataclass(frozen=True, eq=False)
class Known:
    """An object from outside the trace, and an expression that gives it again."""

    value: Any
    source: str


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else type(value) in _SCALARS


class Guards:
    def __init__(self) -> None:
        self.names = Names()
        self.checks: dict[str, frozenset[int]] = {}  # with their stages. Each may rely on those before it.
        self.stage = 0  # how many steps of the prelude come before the reads
        self.all_checks: dict[str, None] = {}  # also of reads that led to a refusal

    def require(self, check: str) -> None:
        self.checks[check], self.all_checks[check] = self.checks.get(check, frozenset()) | {self.stage}, None

    def set_aside(self, earlier: dict[str, frozenset[int]]) -> None:
        """The reads since then led to a refusal. No proof rests on them, but a change may be worth a new one."""
        self.checks = earlier

    def read(self, value: object, source: str) -> Any:
        """A constant as it is, and anything else as a `Known`. Of a tensor only the type is settled."""
        if value is None or isinstance(value, (bool, *_BY_IDENTITY)):
            self.require(f"{source} is {self.names.of(value)}")
            return value if is_constant(value) else Known(value, self.names.of(value))
        if isinstance(value, Tensor):
            is_plain = type(value) in private.PLAIN_TENSORS
            self.require(f"type({source}) {'in' if is_plain else 'not in'} {self.names.of(private.PLAIN_TENSORS)}")
            if not is_plain:
                raise Refused(f"reads a {type(value).__name__}, as for a sharded or quantised weight")
        elif is_constant(value):
            self.require(f"{source} == {self.names.of(value)}")
            if type(value) is not str and not isinstance(value, tuple):  # 1.0 equals 1, and so does a tensor
                self.require(f"type({source}) is {self.names.of(type(value))}")
            return value
        else:
            self.require(f"type({source}) is {self.names.of(type(value))}")
        return Known(value, source)

    def attribute(self, owner: Known, name: str) -> tuple[Any, str]:
        """The value and its source, not yet read. The value is `MISSING` if there is none."""
        value = owner.value
        if not name.isidentifier():
            raise Refused(f"reads an attribute called {name!r}")
        if isinstance(value, torch.nn.Module) and inspect.getattr_static(value, name, MISSING) is MISSING:
            for registry in private.MODULE_REGISTRIES:  # `__getattr__` takes ten times as long.
                if name in vars(value).get(registry, ()):
                    return vars(value)[registry][name], f"{owner.source}.{registry}[{name!r}]"
        found = getattr(value, name, MISSING)
        if found is MISSING:
            self.require(f"not hasattr({owner.source}, {name!r})")
        return found, f"{owner.source}.{name}"

    def items(self, container: Known) -> Iterator[tuple[Any, str]]:
        self.require(f"len({container.source}) == {len(container.value)}")
        return ((item, f"{container.source}[{index}]") for index, item in enumerate(container.value))

    def variable(self, function: FunctionType, name: str) -> tuple[Any, str]:
        """One that the function closes over, or a global. The source of a builtin is empty."""
        if name in function.__code__.co_freevars:
            place = function.__code__.co_freevars.index(name)
            cell = (function.__closure__ or ())[place]
            return cell.cell_contents, f"{self.names.of(function)}.__closure__[{place}].cell_contents"
        namespace = function.__globals__
        module = sys.modules.get(namespace.get("__name__", ""))
        is_imported = module is not None and vars(module) is namespace
        if name in namespace:
            source = f"{self.names.of(module)}.{name}" if is_imported else f"{self.names.of(namespace)}[{name!r}]"
            return namespace[name], source
        self.require(f"{name!r} not in {self.names.of(namespace)}")
        return function.__builtins__[name], ""  # type: ignore[attr-defined]


def checking(checks: Iterable[str], otherwise: str = "None") -> list[str]:
    """Lines that return unless all checks hold."""
    test = " and ".join(checks) or "True"
    return [
        "try:",
        f"    holds = {test}",
        "except Exception:",
        "    holds = False",
        f"if not holds: return {otherwise}",
    ]
