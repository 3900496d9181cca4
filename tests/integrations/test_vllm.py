"""The vLLM plugin and layers against the real vLLM, which tests/requirements-vllm.txt installs into .vllm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

VLLM = Path(__file__).parents[2] / ".vllm"


@pytest.mark.skipif(not (VLLM / "vllm").is_dir(), reason="vLLM is not in .vllm; see tests/requirements-vllm.txt")
def test_with_the_real_vllm():
    # Importing vLLM patches PyTorch and sets environment variables, so it gets a process of its own.
    path = os.pathsep.join(filter(None, [str(VLLM), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("with_vllm.py")]
    run = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_switch_is_read_before_vllm_is_touched(monkeypatch):
    from ropekit.integrations.vllm import register

    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would raise.
    for off in ("", "0"):
        monkeypatch.setenv("ROPEKIT_VLLM", off)
        register()
    monkeypatch.setenv("ROPEKIT_VLLM", "yes")
    with pytest.raises(ValueError, match="ROPEKIT_VLLM is 'yes', expected 1 or 0"):
        register()
