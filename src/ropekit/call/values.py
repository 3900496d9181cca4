"""Checks of what a call's tensors hold. On a GPU, reading them means waiting for it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.func import debug_unwrap

from . import private
from .description import Call, arithmetic_dtype
from .operands import OPERANDS, Kind

ROWS_IN_A_GRAPH = 64  # A graph looks at a table on every run, so only at the last rows of one that is looked up.
HALF_WIDE = (
    "cos and sin are half a head wide and hold each angle twice, so they could be for either: pass rotary_dim, "
    "as their width for a value per element of half a head, or as twice that for a value per pair"
)


def are_checked(on_cpu: bool) -> bool:
    return on_cpu or os.environ.get("ROPEKIT_CHECK", "0") not in ("", "0")


def can_wait(call: Call) -> bool:
    return call.device().type != "cuda" or not torch.cuda.is_current_stream_capturing()


def check_values(call: Call) -> None:
    """Raise for a position outside the table, a slot past the cache or repeated, or a scale that would destroy."""
    for error, name, values, is_bad, why in _conditions(call):
        if debug_unwrap(is_bad).any():
            found = debug_unwrap(torch.where(is_bad, values, 0)).flatten()
            raise error(f"{name} holds {found[found.double().abs().argmax()].item()}{why}".format(*_sizes(call)))


def assert_values(call: Call) -> Call:
    """The same checks as steps of a graph. A failed one may come after the cache's write, which it therefore masks."""
    failures = []
    if is_half_wide(call):
        rows = slice(None if call.positions is None else -ROWS_IN_A_GRAPH, None)
        is_doubled, is_identity = _looks(*[each.flatten(0, -2)[rows] for each in torch.atleast_2d(call.cos, call.sin)])
        failures.append((is_doubled & ~is_identity, HALF_WIDE))
    for _, name, _, is_bad, _ in _conditions(call) if are_checked(call.device().type == "cpu") else ():
        if name != "positions" or are_checked(False):
            failures.append((is_bad.any(), f"{name} holds a value that is out of range, repeated or not usable"))
    for has_failed, message in failures:
        private.assert_async(~has_failed, message)
        call = call if call.slots is None else call._replace(slots=call.slots.masked_fill(has_failed, -1))
    return call


def _sizes(call: Call) -> tuple[int, int]:
    return 0 if call.cos is None else len(call.cos), 0 if call.slots is None else math.prod(call.k_cache.shape[:-2])


def _conditions(call: Call) -> Iterator[tuple[type[Exception], str, Tensor, Tensor, str]]:
    if call.cos is not None and call.positions is not None:
        rows = call.positions if call.offsets is None else call.positions.long() + call.offsets
        yield IndexError, "positions", rows, (rows < 0) | (rows >= call.cos.shape[0]), ", but cos and sin have {0} rows"
    if call.slots is not None:
        slots = call.slots.flatten().long().sort().values
        yield IndexError, "slots", slots, slots >= math.prod(call.k_cache.shape[:-2]), ", but the cache has {1} slots"
        repeats = (slots[1:] == slots[:-1]) & (slots[1:] >= 0)
        yield ValueError, "slots", slots[1:], repeats, " more than once; name each slot once, and skip a token with -1"
    for name, tensor in call.tensors().items():
        if OPERANDS[name].kind is Kind.SCALE:
            scale = tensor.to(arithmetic_dtype(getattr(call, call.lead()).dtype))
            yield ValueError, name, scale, (scale == 0) | ~scale.isfinite(), ", expected a finite number other than 0"


def is_half_wide(call: Call) -> bool:
    """Whether the tables' shape fits both a value per pair of a whole head, and a value per element of half a head."""
    options = call.options
    if call.cos is None or options.rotary_dim is not None or options.axes is not None:
        return False
    return options.pairing != "two_tensors" and call.cos.shape[-1] == call.pairs() and call.pairs() % 2 == 0


def shows_pairs(call: Call) -> bool:
    """For half-wide tables. Raises if they look like a value per element; the identity shows nothing."""
    is_doubled, is_identity = _looks(call.cos.detach(), call.sin.detach())
    outcome = int(debug_unwrap(~is_identity * (1 + is_doubled.int())).max())
    if outcome == 2:
        raise ValueError(HALF_WIDE)
    return outcome == 1


def _looks(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each row holds its angles twice, in either pairing's order; and whether no row has an angle."""
    both = torch.stack([cos, sin.abs()]).nan_to_num()  # Some tables carry the sign of the rotation in sin.
    (first, second), even, odd = both.chunk(2, -1), both[..., 0::2], both[..., 1::2]
    return (first == second).all() | (even == odd).all(), (sin == 0).all() | (cos == 1).all()
