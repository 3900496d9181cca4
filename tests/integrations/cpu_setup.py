"""The environment of a process that runs vLLM on `cpu_platform`, offline."""

import os
from pathlib import Path

HERE = Path(__file__).parent
VLLM = HERE.parents[1] / ".vllm"


def platform():
    """The entry point. vLLM calls it before `cpu_platform` could be imported."""
    return "cpu_platform.Interpreted"


def environment(folder):
    """All that vLLM and torch write goes to `folder`."""
    package = folder / "cpu_platform-0.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\ninterpreted = cpu_setup:platform\n")
    paths = [VLLM, HERE, HERE.parent, folder, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "CUDA_VISIBLE_DEVICES": "",  # With this, vLLM keeps Triton though it finds no driver.
        "TRITON_INTERPRET": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
