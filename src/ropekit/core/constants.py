"""Host values that kernels read, uploaded once per device."""

from __future__ import annotations

import threading
from concurrent.futures import Future

import torch
from torch import Tensor

from .call import count_frequencies, unpack_frequencies

# Never emptied: a captured CUDA graph may read a constant long after its plan is gone.
_uploaded: dict[tuple[tuple[float, ...], torch.dtype, torch.device], Tensor] = {}


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    key = (values, dtype, device)
    if key not in _uploaded:
        _uploaded.setdefault(key, _upload(*key))
    return _uploaded[key]


def _upload(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a new thread, which is outside the caller's modes (fake, inference) and a graph warm-up's memory pool."""
    result: Future[Tensor] = Future()

    def upload() -> None:
        try:
            result.set_result(torch.tensor(values, dtype=dtype, device=device))
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=upload).start()  # An executor would refuse once the main thread has ended.
    except RuntimeError:  # So do some Python releases.
        with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
            upload()
    return result.result()


def _frequencies(packed: str, device: str) -> Tensor:
    inv_freq, factor = unpack_frequencies(packed)
    return constant((*inv_freq, factor), torch.float64, torch.device(device)).clone()


def _fake_frequencies(packed: str, device: str) -> Tensor:
    return torch.empty(count_frequencies(packed) + 1, dtype=torch.float64, device=device)


_library = torch.library.Library("ropekit", "FRAGMENT")
_library.define("frequencies(str packed, str device) -> Tensor")  # jit.trace cannot record a Device
_library.impl("frequencies", _frequencies, "CompositeExplicitAutograd")
torch.library.register_fake("ropekit::frequencies", _fake_frequencies, lib=_library)


def frequencies_on(frequencies: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The float64 inv_freq and factor of packed frequencies, in a way that every tracer can follow."""
    values = torch.ops.ropekit.frequencies(frequencies, str(device))
    return values[:-1], values[-1]
