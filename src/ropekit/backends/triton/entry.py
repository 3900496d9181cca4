"""A program as the source of a kernel with flat arguments, which a compiler can build and launch by itself."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from .program import Parameter, Program

# Inductor puts its decorators above, and knows no other way to keep Triton from fusing a multiply-add.
_SOURCE = """def {name}({parameters}):
    # Triton's cache knows this kernel by its text, so here is its spec's digest: {digest}
    {body}

from {kernel.fn.__module__} import {kernel.__name__}
from {spec.__class__.__module__} import *
SPEC = tl.constexpr({spec!r})
for each in [*globals().values()]:
    getattr(each, "__dict__", dict()).get("triton_meta", dict())["enable_fp_fusion"] = False
"""


def entry_source(
    program: Program, name: str, pointers: Sequence[str], sizes: Sequence[str], spell: Callable[[Parameter], str]
) -> str:
    """`spell` gives a parameter as an expression in the pointers and the sizes."""

    def text(value: object) -> str:
        if not isinstance(value, tuple):
            return spell(value) if isinstance(value, Parameter) else repr(value)
        return f"{type(value).__name__ * hasattr(value, '_fields')}({''.join(f'{text(item)}, ' for item in value)})"

    lines = [f"{size} = tl.full((), 0, tl.int64) + {size}" for size in sizes]
    lines.append(f"{program.kernel.__name__}({', '.join(map(text, program.arguments[:-1]))}, SPEC)")
    digest = hashlib.sha256(repr(program.spec).encode()).hexdigest()[:16]
    named = {"parameters": ", ".join([*pointers, *sizes]), "body": "\n    ".join(lines), "digest": digest}
    return _SOURCE.format(name=name, kernel=program.kernel, spec=program.spec, **named)
