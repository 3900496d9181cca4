"""Warnings and errors, kept short whatever they quote from a config."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator

MAX_LENGTH = 800


def warn(message: str) -> None:
    """Warn at the caller's line, so that Python's once-per-line filter does not hide a second model's warning."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ropekit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"ropekit: {_shortened(message)}", stacklevel=level)


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if len(message := str(error)) > MAX_LENGTH:
            error.args = (_shortened(message),)
        raise


def no_rope(reason: str) -> ValueError:
    return ValueError(f"this model does not use RoPE: {reason}")


def _shortened(message: str) -> str:
    # The start names the key, and the end says what to do.
    return message if len(message) <= MAX_LENGTH else f"{message[: MAX_LENGTH // 2]} ... {message[-MAX_LENGTH // 2 :]}"
