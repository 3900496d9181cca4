import os
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

import ropekit

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when the kernels are first imported, which has not happened yet.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "cpu", "triton"])
def device(request):
    """Runs a test once on each backend, and gives the device for its tensors. Without a GPU, Triton is interpreted."""
    if request.param != "torch":
        pytest.importorskip({"cpu": "numba", "triton": "triton"}[request.param])
    with ropekit.use_backend(request.param), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # NumPy on masked-off lanes
        yield torch.device("cuda" if GPU and request.param == "triton" else "cpu")
