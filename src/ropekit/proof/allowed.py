"""The operators that a trace may hold. Each writes nothing, draws no random number and talks to no other rank."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Only these may lie inside what the kernel replaces.
RESHAPES = _names("view reshape flatten unflatten unsqueeze squeeze view_as reshape_as contiguous")
PERMUTES = _names("transpose swapaxes permute")
CASTS = _names("to type type_as float half bfloat16 double")
CUTS = _names("getitem narrow select chunk split unbind view_as_real view_as_complex real imag expand expand_as")
COPIES = _names("clone cat stack complex flip roll repeat tile repeat_interleave put")
MOVES = RESHAPES | PERMUTES | CASTS | CUTS | COPIES
ARITHMETIC = _names("add sub mul div neg pow square sqrt rsqrt mean sum addcmul rms_norm layer_norm linear")

# These run as they are, before or after it.
_LIKE = _names("empty_like zeros_like ones_like")
_OTHERS = _LIKE | _names("cos sin exp log tanh sigmoid abs clamp clip where polar outer index_select gather matmul")
_OTHERS |= _names("floor ceil log1p")
_MAY_ALIAS = _names("detach conj movedim mT T")

ALLOCATING = COPIES | ARITHMETIC | _OTHERS  # The result shares no memory.
METADATA = _names("shape dtype device ndim is_cuda size dim numel stride is_floating_point is_complex is_contiguous")
ATTRIBUTES = _names("shape dtype device ndim is_cuda real imag mT T")
METHODS = (MOVES | ALLOCATING | _MAY_ALIAS | METADATA) - ATTRIBUTES - {"getitem", "put"}
# Of which argument on an operator reads only the shape, dtype and device.
READS_NO_VALUES = dict.fromkeys(METADATA | _LIKE | {"len", "isinstance", "is_tensor", "is", "is_not"}, 0)
READS_NO_VALUES |= dict.fromkeys(_names("to type_as view_as reshape_as expand_as"), 1)
AUTOCAST_CHANGES = _names("linear matmul rms_norm layer_norm pow square rsqrt exp log sum addcmul outer")

_ALIASES = {"concat": "cat", "concatenate": "cat", "multiply": "mul", "negative": "neg", "subtract": "sub"}
FUNCTIONS: dict[Any, str] = {
    function: _ALIASES.get(name, name)
    for home in (torch, F)
    for name in (*METHODS, *_ALIASES, "real", "imag", "is_tensor")
    if callable(function := getattr(home, name, None))
    and not isinstance(function, type)
    and (function.__module__ or "torch").startswith("torch")  # not one that another library has put in its place
}
# On constants they are called, and on sizes they join the trace.
ON_NUMBERS: dict[Any, str] = {each: each.__name__ for each in (len, int, min, max, abs, isinstance, math.prod)}
ON_NUMBERS |= {math.sqrt: "math.sqrt", math.log: "math.log", torch.finfo: "finfo", torch.promote_types: "promote"}
# The answer becomes a guard.
QUERIES = (torch.jit.is_scripting, torch.jit.is_tracing, torch.is_grad_enabled, torch.cuda.is_available)

SYNTAX: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.Pow: ("pow", operator.pow),
    ast.USub: ("neg", operator.neg),
    ast.MatMult: ("matmul", operator.matmul),
    ast.FloorDiv: ("floordiv", operator.floordiv),
    ast.Mod: ("mod", operator.mod),
    ast.BitAnd: ("and", operator.and_),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is_not", operator.is_not),
    ast.In: ("in", lambda item, container: item in container),
    ast.NotIn: ("not_in", lambda item, container: item not in container),
}
