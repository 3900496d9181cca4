"""The kernels compile for NVIDIA and AMD without a GPU. That needs a process in which Triton is not interpreted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
def test_the_kernels_compile(target):
    command = [sys.executable, Path(__file__).with_name("compile_offline.py"), target]
    kernels = json.loads(
        subprocess.check_output(
            command, env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        )
    )
    assert len(kernels) == 12 and all(kernel["binary"] for kernel in kernels.values())
    if target == "gfx942":
        return
    for kernel in kernels.values():
        assert kernel["direct"]
        assert ("griddepcontrol.wait" in kernel["instructions"]) == (target == "sm_90")
    assert [kernels[name]["shared"] for name in ("table", "computed", "fused")] == [0, 0, 0]
    for name in ("table", "computed"):
        instructions = kernels[name]["instructions"]
        assert "ld.global.v4.b32" in instructions and not any(word.startswith("fma") for word in instructions)
        assert [word for word in instructions if word.startswith("st.")] == ["st.global.v4.b32"]
