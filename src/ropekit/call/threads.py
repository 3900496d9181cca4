"""Work that must not happen on the caller's thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def on_new_thread(work: Callable[[], Result]) -> Result:
    """A new thread is outside the caller's modes and a CUDA graph's memory pool, and Ctrl-C cannot stop it."""
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run).start()  # An executor would refuse once the main thread has ended.
    except RuntimeError:  # So do some Python releases.
        return work()
    return result.result()
