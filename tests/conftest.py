import functools
import gc
import importlib.util
import os
import runpy
import sys
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import ropekit

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when the kernels are first imported, which has not happened yet.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--as-sm-80", action="store_true", help="run the code for Ampere on a later card, from its PTX")


def pytest_configure(config):
    if config.getoption("--as-sm-80"):
        runpy.run_path(str(config.rootpath / "benchmarks" / "harness.py"))["launch_code_for_sm_80"]()


def pytest_collection_finish():
    """Python would spend a tenth of the run looking for garbage among the libraries' own objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report its objects as leaked.


def pytest_collection_modifyitems(items):
    if GPU:  # Of many workers, most would otherwise wait at the end for a few long tests.
        items.sort(key=lambda item: not {"torch_ops", "backends", "test_wheel.py"} & {*item.path.parts[-2:]})
        items.sort(key=lambda item: "aotinductor" not in item.name)
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Triton's interpreter patches its language anew for each call of a device function, which is most of its time."""
    if GPU or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        kind = "tl" in function.__globals__, "core" in function.__globals__
        if kind not in patched:
            patched.add(kind)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield


class MadeOnFirstUse:
    def __init__(self, make):
        self._make = functools.cache(make)

    def __getattr__(self, name):
        return getattr(self._make(), name)


@pytest.fixture(autouse=True)
def larger_tiles_on_first_use(request):
    """Most tests have few tokens, and on a GPU would spend their time compiling tiles that they never launch."""
    if not GPU or request.node.get_closest_marker("gpu"):
        yield
        return
    from ropekit.backends.triton import launch

    def lazily(launcher, misaligned, tile, small_index, real=launch.TileKernel):
        make = functools.partial(real, launcher, misaligned, tile, small_index)
        return make() if vars(launcher).setdefault("first_tile", tile) == tile else MadeOnFirstUse(make)

    with mock.patch.object(launch, "TileKernel", lazily):
        yield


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


@pytest.fixture(scope="session")
def timm():
    """Its models need nothing of torchvision, which has no build for every torch."""
    if importlib.util.find_spec("torchvision"):
        return pytest.importorskip("timm")
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    stand_ins = {f"torchvision{part}": mock.MagicMock(FrozenBatchNorm2d=torch.nn.BatchNorm2d) for part in parts}
    sys.modules.update(stand_ins)
    try:
        return pytest.importorskip("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]
