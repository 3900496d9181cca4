"""The launches that go straight to the CUDA driver, with a stand-in for the driver."""

import ctypes
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest

driver = pytest.importorskip("ropekit.backends.triton.driver")


def test_a_launch_keeps_alive_all_that_it_points_to():
    def get_function(function, *_):
        function._obj.value = 1

    def made(*arguments):
        buffers.append(weakref.ref(buffer := create(*arguments)))
        return buffer

    buffers, create = [], ctypes.create_string_buffer
    metadata = SimpleNamespace(name="kernel", shared=0, num_warps=4, launch_pdl=False)
    with (
        mock.patch.multiple(driver, gpu_driver=mock.Mock(), _on_device=mock.MagicMock()),
        mock.patch.object(driver, "_call", lambda name, *given: "GetFunction" in name and get_function(*given)),
        mock.patch.object(ctypes, "create_string_buffer", made),
    ):
        # Uncached, as for the thread that loses a race to load the kernel.
        launch = driver.load.__wrapped__(SimpleNamespace(metadata=metadata, asm={"cubin": b""}), 1, 1, 0)(
            1, 0, [7], False
        )
    gc.collect()
    assert callable(launch) and buffers and all(each() is not None for each in buffers)
