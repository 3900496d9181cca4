"""From LLVM IR to a function that Python can call, by way of a disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm
import numba

if llvm.llvm_version_info < (20,):
    raise ImportError(f"it needs Numba 0.62 or later, not {numba.__version__}")
if sys.byteorder != "little":
    raise ImportError("it needs a little-endian processor")

Kernel = Callable[[bytes], int]

_DIGEST_SIZE = hashlib.sha256().digest_size
_loaded: dict[str, Kernel] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compilation.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def target() -> tuple[str, str, str]:
    """The triple, processor and features to compile for: the host's, unless Numba's settings name others."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None:
        features = ""
        with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system.
            features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features


def converts_float16() -> bool:
    triple, _, features = target()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def has_wide_vectors() -> bool:
    return "+avx512bw" in target()[2]


def load(source: str) -> Kernel:
    """The source's `launch`. Calling it releases the GIL."""
    # Named by all that decides the code, so an entry is never stale and one folder can serve different machines.
    name = "ropekit_" + hashlib.sha256(repr((source, target(), llvm.llvm_version_info)).encode()).hexdigest()[:32]
    with _lock:
        if name not in _loaded:
            code = _read(name)
            if code is None:
                code = _machine().emit_object(_parse(source.replace("@launch(", f"@{name}(")))
                _write(name, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded[name] = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(_engine().get_function_address(name))
        return _loaded[name]


def assembly(source: str) -> str:
    with _lock:
        return _machine().emit_assembly(_parse(source))


def _parse(source: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target()[0], str(_machine().target_data)
    module.verify()
    return module


def _new_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=name, features=features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())


def _folder() -> Path:
    return Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ropekit"


def _digest(name: str, code: bytes) -> bytes:
    """It covers the name too: another kernel's entry would lack the function, whose address would then be null."""
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    """An entry is a digest, then the code. A damaged one counts as missing."""
    try:
        entry = (_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # The latter: there is no home folder.
        return None
    digest, code = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    return code if _digest(name, code) == digest else None


def _write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            (Path(draft) / name).write_bytes(_digest(name, code) + code)
            (Path(draft) / name).replace(folder / name)
