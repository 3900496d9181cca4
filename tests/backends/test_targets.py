"""The kernels compile for NVIDIA and AMD without a GPU. That needs a process in which Triton is not interpreted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx1100"])
def test_the_kernels_compile(target):
    command = [sys.executable, Path(__file__).with_name("compile_offline.py"), target]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len(kernels) == 14 + (target == "sm_90") and all(kernel["binary"] for kernel in kernels.values())
    # This is read in the machine code, since an assembler may fuse what the PTX keeps apart. AMD's sine uses them.
    unfused = ["table"] + ["computed", "norm", "across heads", "shift", "norm of v"] * target.startswith("sm")
    if target.startswith("sm") and target != "sm_75":  # There the matmul itself is made of them.
        unfused.append("projection")
    assert {name: kernels[name]["fused"] for name in unfused} == dict.fromkeys(unfused, 0)
    if not target.startswith("sm"):
        return
    for kernel in kernels.values():
        assert kernel["direct"]
        assert ("griddepcontrol.wait" in kernel["instructions"]) == (int(target[3:]) >= 90)
    assert [kernels[name]["shared"] for name in ("table", "computed", "fused")] == [0, 0, 0]
    for name in ("table", "computed"):
        instructions = kernels[name]["instructions"]
        assert "ld.global.v4.b32" in instructions
        assert [word for word in instructions if word.startswith("st.")] == ["st.global.v4.b32"]
