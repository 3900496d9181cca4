"""Find out what a model's rotation function computes, by calling it and comparing with the reference."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends import reference
from ..call.description import Call, Options
from ..call.operands import FLOATS
from .probing import Unrecognised, attempt, is_close, isolated, noise
from .tables import COLUMNS, PACKINGS, Tables, packed, unpacked

PAIRINGS = (("half", None), ("interleaved", None), ("interleaved", "half"))
SIZES = (3, 5, 7, 9)  # of q's axes but the last. They differ, so nothing broadcasts by accident.
# These fuse a multiplication with an addition on some devices, as complex products do.
FUSING = {"addcmul", "addcmul_", "baddbmm", "bmm", "einsum", "matmul", "__matmul__"}
F32 = torch.float32
USUAL_DTYPES = [(x, table) for x in (torch.float16, torch.bfloat16, F32) for table in (x, F32)]


class Overwrites(Unrecognised):
    """The function writes to its arguments."""


class Formula(NamedTuple):
    tables: Tables
    pairing: str
    out_pairing: str | None
    inverse: bool
    span: str = "whole"  # or "leading" or "trailing": what rotates where the tables are too narrow for the head

    def call(self, axes: tuple[Any, ...], q: Tensor, k: Any, first: Tensor, second: Any, **options: Any) -> Call:
        """`axes` holds, for each leading axis of the tables, the axis of q that it follows, or None."""
        rotary_dim = int(self.tables.rotary_dim(first.shape))
        start = int(q.shape[-1]) - rotary_dim if self.span == "trailing" else 0
        cos, sin = [_laid_out(table, axes, q.dim()) for table in self.tables.read(first, second)]
        options |= {"pairing": self.pairing, "out_pairing": self.out_pairing, "inverse": self.inverse}
        return Call(Options(rotary_dim=rotary_dim, q_start=start, k_start=start, **options), q, k, cos, sin)


def _laid_out(table: Tensor, axes: tuple[Any, ...], rank: int) -> Tensor:
    new = rank - table.dim()
    spare = [*range(new)] + [new + index for index, axis in enumerate(axes) if axis is None]
    order = [new + axes.index(axis) if axis in axes else spare.pop() for axis in range(rank - 1)]
    return table[(None,) * new].permute(*order, rank - 1)


class Layout(NamedTuple):
    """How q and the tables line up."""

    rank: int  # of q, as the function gets it
    axes: tuple[int | None, ...]  # as for `Formula.call`
    flat: bool = False  # q is [batch, seq, heads * head_dim], and `axes` count as if it had an axis of heads


class Rounding(NamedTuple):
    dtype: torch.dtype  # of the result
    exact: bool  # whether ropekit gives the very bits
    stepwise: bool = False
    casts_tables: bool = False  # to q's dtype, first


@dataclass(frozen=True, eq=False)
class Recipe:
    """The calls for which ropekit gives a function's results. Anything not listed here is left to the function."""

    tensors: int  # how many it rotates: q and k, or one
    formula: Formula
    layouts: dict[tuple[int, int], Layout]  # by the ranks of q and of a table
    roundings: dict[tuple[torch.dtype, torch.dtype], Rounding]  # by the dtypes of q and of a table
    exact: bool  # in all usual dtypes
    without_k: type | None  # what k=None returns: a Tensor or a tuple
    mixes_dtypes: bool  # whether q's dtype and k's may differ, each deciding only its own result
    contiguous: bool  # whether results are contiguous, and not in their inputs' order of axes


class _Trial(NamedTuple):
    """What to call the function on."""

    function: Callable[..., Any]
    tensors: int
    packing: str
    layout: Layout
    head_dim: int = 16
    width: int = 16  # of cos
    dtypes: tuple[torch.dtype, torch.dtype] = (F32, F32)
    batch: int = SIZES[0]
    with_k: bool = True
    k_dtype: torch.dtype | None = None  # None: q's
    more_rows: int = 0  # in the tables than q has tokens
    more_keys: int = 0

    def run(self) -> _Outcome | None:
        """None if the function refuses."""
        rank, axes, flat = self.layout
        sizes = [self.batch, *SIZES[1 : rank - 1 + flat]]
        longest = [axis for axis in axes if axis is not None][-1]

        def sized(of: Any, more: int) -> list[int]:
            return [1 if axis is None else sizes[axis] + more * (axis == longest) for axis in of]

        q, k = (
            noise(*sized(range(len(sizes)), more), self.head_dim, seed=seed).to(dtype or self.dtypes[0])
            for seed, more, dtype in ((2, 0, None), (3, self.more_keys, self.k_dtype))
        )
        heads: Any = [q.transpose(0, -2).contiguous().transpose(0, -2), k if self.with_k else None][: self.tensors]
        cos, sin = (noise(*sized(axes, self.more_rows), self.width, seed=seed).to(self.dtypes[1]) for seed in (0, 1))
        given: Any = [x if x is None else x.clone().flatten(-1 - flat) for x in heads]
        arguments = packed(self.packing, cos, sin)
        if (results := attempt(self.function, *given, *arguments)) is None and any(map(torch.equal, given[:1], heads)):
            return None

        tables = unpacked(self.packing, packed(self.packing, cos, sin))
        after = [*given, *unpacked(self.packing, arguments)]
        pairs = zip([*heads, *tables], after, strict=True)
        if any(a is not None and (b is None or not torch.equal(a.flatten(), b.flatten())) for a, b in pairs):
            raise Overwrites("overwrites its arguments")
        each = [*results] if type(results) is tuple and self.tensors == 2 else [results]
        if each and isinstance(each[0], Tensor) and each[0].shape == given[0].shape and each[0].dtype in FLOATS:
            return _Outcome(self, heads, tables, each, type(results))
        return None


class _Outcome(NamedTuple):
    trial: _Trial
    heads: list[Any]
    tables: tuple[Any, Any]
    results: list[Any]
    kind: type

    def matches(self, formula: Formula, rounding: Rounding | None = None) -> bool:
        """With a rounding, bit for bit."""
        trial, dtype = self.trial, self.results[0].dtype
        rotary_dim = formula.tables.rotary_dim(self.tables[0].shape)
        if trial.more_rows or trial.more_keys or len(self.results) > len(self.heads) or rotary_dim > trial.head_dim:
            return False
        if formula.span == "whole" and rotary_dim != trial.head_dim:
            return False
        stepwise = rounding is not None and rounding.stepwise
        tables: Any = self.tables
        if rounding is not None and rounding.casts_tables:
            tables = tuple([table if table is None else table.to(trial.dtypes[0]) for table in tables])
        for x, theirs in itertools.zip_longest(self.heads, self.results):
            if x is None and theirs is None:
                continue
            shape = None if x is None else x.flatten(-1 - trial.layout.flat).shape
            if not isinstance(theirs, Tensor) or theirs.dtype != dtype or theirs.shape != shape:
                return False
            call = formula.call(trial.layout.axes, x, None, *tables, stepwise=stepwise, out_dtype=dtype)
            ours = reference.forward(call)[0].reshape(theirs.shape)
            if not (is_close(ours, theirs, *trial.dtypes) if rounding is None else torch.equal(ours, theirs)):
                return False
        return True


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.fuses = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_complex = isinstance(result, Tensor) and result.is_complex()
        self.fuses |= is_complex or getattr(function, "__name__", "") in FUSING
        return result


_known: dict[Any, tuple[_Trial, Recipe] | Unrecognised] = {}


def recognise(function: Callable[..., Any], arguments: int, options: tuple[tuple[str, Any], ...]) -> Recipe | Exception:
    """The recipe of a function that takes so many tensors and tables, and then these options; or why it has none."""
    known = _known.get(key := (function, arguments, options))
    try:
        with isolated():
            # What it calls may have been replaced since it was probed.
            if known is None or (isinstance(known, tuple) and not _still_holds(*known)):
                trial, formula = _first_match(functools.partial(function, **dict(options)), arguments)
                known = trial, _recipe(trial, formula)
    except Unrecognised as reason:
        if known is not None:  # It may be put back.
            return reason
        known = reason.with_traceback(None)
    _known[key] = known
    return known[1] if isinstance(known, tuple) else known


def _still_holds(trial: _Trial, recipe: Recipe) -> bool:
    outcome = trial.run()
    return outcome is not None and outcome.matches(recipe.formula)


def _layouts(ranks: tuple[int, ...]) -> Iterator[Layout]:
    """Each way for the tables' axes to follow some of q's in their order, or to have size 1."""
    for rank in ranks:
        for count in range(1, rank):
            for axes in itertools.product([*range(rank - 1), None], repeat=count):
                followed = [axis for axis in axes if axis is not None]
                if followed and followed == sorted({*followed}) and (rank < 5 or None not in axes):
                    yield Layout(rank, axes)
    yield from (Layout(3, axes, flat=True) for axes in ((0, 2, 1), (0, 1, 2)))


def _first_match(function: Callable[..., Any], arguments: int) -> tuple[_Trial, Formula]:
    ran = False
    layouts = sorted(_layouts((4, 3)), key=lambda layout: (layout.axes.count(None), len(layout.axes)))
    for layout, packing, width in itertools.product(layouts, PACKINGS, (16, 8)):
        trial = _Trial(function, arguments - PACKINGS[packing][0], packing, layout, width=width)
        if trial.tensors not in (1, 2) or (outcome := trial.run()) is None:
            continue
        ran = True
        choices = itertools.product(COLUMNS[:-1] if width == 16 else COLUMNS[-1:], (False, True), (False, True))
        for (columns, sin_first, inverse), pairings in itertools.product(choices, PAIRINGS):
            if outcome.matches(formula := Formula(Tables(packing, sin_first, columns), *pairings, inverse)):
                return trial, formula
    raise Unrecognised("computes no rotation that ropekit has" if ran else "refuses every probe on the CPU")


def _recipe(trial: _Trial, formula: Formula) -> Recipe:
    narrow = trial._replace(head_dim=40).run()
    spans = [span for span in ("leading", "trailing") if narrow and narrow.matches(formula._replace(span=span))]
    formula = formula._replace(span=spans[0]) if spans else formula

    def accepts(problem: str, **changes: Any) -> bool:
        """Whatever the function accepts, ropekit must do too. Else the report would promise too much."""
        outcome = trial._replace(**changes).run()
        if outcome is not None and not outcome.matches(formula):
            raise Unrecognised(problem)
        return outcome is not None

    for head_dim, width in ((32, trial.width), (40, trial.width), (520, 520 * trial.width // 16)):
        accepts("rotates heads of some widths in another way", head_dim=head_dim, width=width)
    accepts("rotates a batch of one in another way", batch=1)
    for rows, keys in ((-1, 0), (2, 0), (2, 2), (0, 2))[: 2 * trial.tensors]:
        accepts("takes tables of another length than q and k", more_rows=rows, more_keys=keys)

    layouts: dict[tuple[int, int], Layout] = {}
    for layout in _layouts((2, 3, 4, 5)):
        key = layout.rank, len(layout.axes) + PACKINGS[trial.packing][1]
        if accepts("lines the tables up with q in a way that ropekit lacks", layout=layout):
            layouts[key] = _merged(layouts.get(key, layout), layout)

    with _Recorder() as recorder:
        usual: Any = trial.run()
    roundings, exact = {}, not recorder.fuses
    for dtypes in itertools.product(FLOATS, FLOATS[2:] if trial.packing == "complex" else FLOATS):
        if (outcome := trial._replace(dtypes=dtypes).run()) is not None:
            if rounding := _rounding(outcome, formula, recorder.fuses):
                roundings[dtypes[0], outcome.tables[0].dtype] = rounding
            exact &= dtypes not in USUAL_DTYPES or (rounding is not None and rounding.exact)
    alone = trial._replace(with_k=False).run()
    without_k = alone.kind if alone and alone.matches(formula) else None
    contiguous = usual.results[0].is_contiguous()
    return Recipe(trial.tensors, formula, layouts, roundings, exact, without_k, _mixes_dtypes(trial), contiguous)


def _mixes_dtypes(trial: _Trial) -> bool:
    def result(index: int, q: torch.dtype, k: torch.dtype) -> Any:
        outcome = trial._replace(dtypes=(q, F32), k_dtype=k).run()
        return outcome and (outcome.results[index].dtype, outcome.results[index].flatten().tolist())

    pairs = itertools.permutations((F32, torch.bfloat16))
    return trial.tensors == 2 and all(result(i, *two) == result(i, two[i], two[i]) for two in pairs for i in (0, 1))


def _merged(a: Layout, b: Layout) -> Layout:
    """One layout for tables of a rank, whichever of their axes have size 1."""
    if any(None not in pair and pair[0] != pair[1] for pair in zip(a.axes, b.axes, strict=True)):
        raise Unrecognised("lines the tables up with q by their sizes")
    return a._replace(axes=tuple([y if x is None else x for x, y in zip(a.axes, b.axes, strict=True)]))


def _rounding(outcome: _Outcome, formula: Formula, fuses: bool) -> Rounding | None:
    dtype, (x, table) = outcome.results[0].dtype, outcome.trial.dtypes
    for stepwise in () if fuses else (False, True):
        for casts_tables in (False,) if x == table else (True,) if stepwise else (False, True):
            if outcome.matches(formula, rounding := Rounding(dtype, True, stepwise, casts_tables)):
                return rounding
    return Rounding(dtype, False) if outcome.matches(formula) else None
