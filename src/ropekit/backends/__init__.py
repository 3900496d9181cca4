"""The implementations of a call, and how one says that it cannot run something.

`reference` runs everything. `triton` and `cpu` each have `IMPLEMENTS`, the names from `Layout.features` that they know,
and `prepare`, which turns a `Layout` into a `Binder`.
"""

from __future__ import annotations

import functools
import warnings


class SlowPathWarning(UserWarning):
    """A call runs in plain PyTorch instead of a fused kernel."""


class PastLimit(Exception):
    """A kernel has a call's features, but not at this size or on this processor. The message names the limit."""


class Broken(Exception):
    """A backend cannot run here at all. The message says why."""


@functools.cache
def warn_slow(reason: str) -> None:
    """Say so once for each reason."""
    warnings.warn(f"ropekit runs in plain PyTorch, which is slower: {reason}", SlowPathWarning, stacklevel=2)
