"""Four other projects' own RoPE tests. They are not ours to ship, so this runs only where they lie nearby."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

RUNNER = Path(__file__).parents[3] / "shared" / "upstream" / "run.py"


@pytest.mark.skipif(not RUNNER.exists(), reason="the other libraries' own tests are not beside this checkout")
def test_upstream_tests_pass():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run([sys.executable, RUNNER, device], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
