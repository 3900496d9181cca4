"""What `patch` tells its caller."""

from __future__ import annotations

import collections
import functools
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..backends import SlowPathWarning
from ..call.private import assume_constant_result

MAX_SHOWN = 3  # patterns of names in a line, and reasons in a field


@dataclass(repr=False)
class PatchReport:
    """What `patch` did, by the names of `model.named_modules()`. For a pipeline they start with the component's.

    Attributes:
        patched: The modules that rotate with ropekit. One whose calls never reach its rotation may be listed.
        skipped: The modules that rotate but stay as they were, each with the reason.
        fused: The patched modules whose q/k norm runs inside the rotation, whenever they call both.
        unfused: The patched modules in which a q/k norm or the projections run apart though their fusion was asked
            for, each with the reason.
        projected: The patched modules whose q, k and v projections go to ropekit with the rotation.
            Only the last bits of `fused` and `projected` modules may differ from the model's.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)
    projected: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"projected": [], **state})  # The first release had no such field.

    def __repr__(self) -> str:
        lines = [f"patched: {_counted(self.patched)}"]
        lines += [f"{title}: {_counted(names)}" for title in ("fused", "projected") if (names := getattr(self, title))]
        for title in ("unfused", "skipped"):
            by_reason = collections.defaultdict(list)
            for name, reason in getattr(self, title).items():
                by_reason[reason].append(name)
            lines += [f"{title}: {_counted(names)}: {reason}" for reason, names in by_reason.items()][:MAX_SHOWN]
            if rest := sum(len(names) for names in list(by_reason.values())[MAX_SHOWN:]):
                lines.append(f"{title}: {rest} more, for other reasons")
        return "\n  ".join(["PatchReport", *lines])


@assume_constant_result  # so that compiled code warns as it is traced
def warn_unfused(reason: str) -> None:
    _warn_once(reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"some steps run as the model wrote them, which is slower: {reason}", SlowPathWarning, stacklevel=3)


def _counted(names: Iterable[str]) -> str:
    """As in `28 modules (layers.*.self_attn)`."""
    patterns = collections.Counter(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "the model itself" for name in names)
    count, shown = patterns.total(), [*patterns][:MAX_SHOWN] + ["..."] * (len(patterns) > MAX_SHOWN)
    return f"{count} module{'s' * (count != 1)}" + f" ({', '.join(shown)})" * bool(count)
