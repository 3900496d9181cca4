"""`ropekit info`: this machine's versions, devices and backends."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

from ..plans import choice
from .text import table

SWITCHES = "ROPEKIT_|TRITON_INTERPRET$"


def report() -> dict[str, Any]:
    devices = [torch.device("cpu"), *[torch.device("cuda", index) for index in range(_gpus())]]
    return {
        "versions": versions(),
        "devices": {str(device): {"backend": backend(device), "name": device_name(device)} for device in devices},
        "backends": {name: _status(name, devices) for name in choice.BACKENDS},
        "environment": {name: value for name, value in sorted(os.environ.items()) if re.match(SWITCHES, name)},
    }


def as_text(report: dict[str, Any]) -> str:
    devices = [[name, device["backend"], device["name"]] for name, device in report["devices"].items()]
    backends = [
        [name, f"unavailable: {each['reason']}" if each["reason"] else f"available on {', '.join(each['devices'])}"]
        for name, each in report["backends"].items()
    ]
    parts = [
        table([[name, found or "not installed"] for name, found in report["versions"].items()]),
        table([["device", "backend", "name"], *devices]),
        table([["backend", "status"], *backends]),
        "\n".join(f"{name}={value}" for name, value in report["environment"].items()),
    ]
    return "\n\n".join(filter(None, parts))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {
        "ropekit": sys.modules["ropekit"].__version__,  # It may run from a checkout, without being installed.
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": next(filter(None, map(_version, ("triton", "triton-rocm", "pytorch-triton"))), None),
        "numba": _version("numba"),
    }


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if _gpus() else "cpu")
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch("cuda(?::([0-9]+))?", name)):
        raise ValueError(f"--device is {name!r}, expected cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if index >= _gpus():
        raise ValueError(
            f"--device is {name}, but " + (f"the last GPU is cuda:{_gpus() - 1}" if _gpus() else _no_gpu())
        )
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()


def backend(device: torch.device) -> str:
    """The backend that calls on a device go to."""
    if asked := choice.asked_for():
        return asked
    name = choice.default_for(device)
    return "torch" if choice.unavailable(name, device) else name


def _status(name: str, devices: list[torch.device]) -> dict[str, object]:
    reasons = [choice.unavailable(name, device) for device in devices]
    usable = [str(device) for device, reason in zip(devices, reasons, strict=True) if not reason]
    if name == "triton" and not choice.interprets_triton():
        reasons = [reasons[-1] if _gpus() else _no_gpu()]
    return {"devices": usable, "reason": None if usable else reasons[0]}


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _no_gpu() -> str:
    if torch.backends.cuda.is_built():
        return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    return "this build of PyTorch has no CUDA or ROCm support"
