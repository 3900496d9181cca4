"""Find out what a model's rotation function computes, by calling it and comparing bits."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import reference
from ..call.call import Call, Options
from ..call.operands import FLOATS
from .probing import Unrecognised, attempt, isolated, noise

AXIS_PARAMETER = "unsqueeze_dim"
PAIRINGS = (("half", None), ("interleaved", None), ("interleaved", "half"))
RANKS = ((4, 3, 1), (4, 3, 2), (4, 2, 1), (4, 2, 2), (3, 2, 0), (3, 2, 1))  # of q, of cos; and the head axis


class Signature(NamedTuple):
    """A function of q, perhaps k, two tables, and then only parameters with defaults."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    tensors: int
    sin_first: bool


class Formula(NamedTuple):
    pairing: str
    out_pairing: str | None
    inverse: bool
    table: str  # "full": a value per element. "half": a value per pair. "first": full, but only its first half is read.
    span: str = "whole"  # or "leading" or "trailing": what rotates where the tables are too narrow for the head

    def rotary_dim(self, cos: Tensor) -> int:
        return cos.shape[-1] * (2 if self.table == "half" else 1)

    def call(self, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, **options: Any) -> Call:
        rotary_dim = int(self.rotary_dim(cos))
        start = int(q.shape[-1]) - rotary_dim if self.span == "trailing" else 0
        if self.table == "first":
            cos, sin = cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]
        options |= {"pairing": self.pairing, "out_pairing": self.out_pairing, "inverse": self.inverse}
        return Call(Options(rotary_dim=rotary_dim, q_start=start, k_start=start, **options), q, k, cos, sin)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The calls for which ropekit gives a function's bits. Anything not listed here is left to the function."""

    signature: Signature
    formula: Formula
    head_axes: dict[tuple[Any, int, int], int]  # by unsqueeze_dim, q's rank and cos's rank
    # By the dtypes of q and cos: whether each step rounds, and the result's dtype.
    roundings: dict[tuple[torch.dtype, torch.dtype], tuple[bool, torch.dtype]]
    without_k: type | None  # what k=None returns: a Tensor or a tuple
    contiguous: bool  # whether results are contiguous, and not in their inputs' order of axes


class _Trial(NamedTuple):
    """One call of the function on random tensors."""

    tensors: tuple[Any, ...]
    head_axis: int
    results: Any

    def q_result(self) -> Tensor:
        return self.results[0] if isinstance(self.results, tuple) else self.results

    def matches(self, formula: Formula, stepwise: bool = False) -> bool:
        results = self.results if isinstance(self.results, tuple) else (self.results,)
        if not results or not isinstance(results[0], Tensor) or results[0].dtype not in FLOATS:
            return False
        call = formula.call(*self.tensors, head_axis=self.head_axis, stepwise=stepwise, out_dtype=results[0].dtype)
        return all(
            theirs is None if ours is None else _same(ours, theirs)
            for ours, theirs in itertools.zip_longest(reference.forward(call), results)
        )


def _same(ours: Tensor, theirs: Any) -> bool:
    return isinstance(theirs, Tensor) and ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Named parameters. The kernels package wraps functions in modules, whose forward has their signature."""
    signature = attempt(inspect.signature, function.forward if isinstance(function, nn.Module) else function)
    found = signature.parameters.values() if signature else ()
    return [parameter for parameter in found if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _signature(function: Any) -> Signature:
    parameters = parameters_of(function)
    names = tuple(parameter.name for parameter in parameters)
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    tensors = max([required] + [index + 1 for index, name in enumerate(names) if name in ("cos", "sin")])
    if tensors not in (3, 4):
        raise Unrecognised("takes other arguments than q, k, cos and sin")
    return Signature(names, tuple(p.default for p in parameters), tensors, sin_first=names[tensors - 2] == "sin")


def _trial(
    function: Callable[..., Any],
    signature: Signature,
    layout: tuple[Any, int, int, int],
    head_dim: int = 16,
    width: int = 16,
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.float32, torch.float32),
    with_k: bool = True,
) -> _Trial:
    # No two axes have the same size, so nothing broadcasts by accident.
    axis, rank, table_rank, head_axis = layout
    tokens = (2, 5)[4 - rank :]
    q, k = (noise(*tokens[:head_axis], n, *tokens[head_axis:], head_dim, seed=n).to(dtypes[0]) for n in (3, 4))
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    cos, sin = (noise(*tokens[1 - table_rank :], width, seed=seed).to(dtypes[1]) for seed in (0, 1))
    tensors = (q, k if with_k and signature.tensors == 4 else None, cos, sin)
    arguments = (*tensors[: signature.tensors - 2], *((sin, cos) if signature.sin_first else (cos, sin)))
    keywords = {} if axis is None else {AXIS_PARAMETER: axis}
    copies = [None if tensor is None else tensor.clone() for tensor in arguments]
    results = attempt(function, *copies, **keywords)
    overwrites = any(a is not None and not _same(a, b) for a, b in zip(arguments, copies, strict=True))
    well_formed = isinstance(results, Tensor if signature.tensors == 3 else tuple) or not with_k
    return _Trial(tensors, head_axis, results if well_formed and not overwrites else None)


def _first_match(trial: Callable[..., _Trial], layouts: list[Any]) -> tuple[Any, Formula]:
    for layout, (width, tables) in itertools.product(layouts, ((16, ("full", "first")), (8, ("half",)))):
        tried = trial(layout, width=width)
        for table, inverse, (pairing, out_pairing) in itertools.product(tables, (False, True), PAIRINGS):
            if tried.matches(formula := Formula(pairing, out_pairing, inverse, table)):
                return layout, formula
    raise Unrecognised("does not give the bits of any rotation that ropekit has")


@functools.cache
def recognise(function: Callable[..., Any]) -> Recipe:
    signature = _signature(function)
    trial = functools.partial(_trial, function, signature)
    axes = (1, 2, 0, -2) if AXIS_PARAMETER in signature.names else (None,)
    layouts = [(axis, *ranks) for axis in axes for ranks in RANKS]
    with isolated():
        layout, formula = _first_match(trial, layouts)
        shrink = 2 if formula.table == "half" else 1
        if not trial(layout, 520, 520 // shrink).matches(formula):
            raise Unrecognised("rotates wide heads differently from narrow ones")
        partial = trial(layout, 40, 16 // shrink)
        spans = [span for span in ("leading", "trailing") if partial.matches(formula._replace(span=span))]
        formula = formula._replace(span=spans[0]) if spans else formula
        trial = functools.partial(trial, head_dim=40 if spans else 16, width=16 // shrink)

        head_axes = {other[:3]: other[3] for other in layouts if trial(other).matches(formula)}
        roundings = {}
        for dtypes in itertools.product(FLOATS, FLOATS):
            tried = trial(layout, dtypes=dtypes)
            for stepwise in (False, True) if dtypes[0] == dtypes[1] else (False,):
                if tried.matches(formula, stepwise):
                    roundings[dtypes] = stepwise, tried.q_result().dtype
                    break
        alone = trial(layout, with_k=False)
        without_k = type(alone.results) if alone.matches(formula) else None
        return Recipe(signature, formula, head_axes, roundings, without_k, trial(layout).q_result().is_contiguous())
