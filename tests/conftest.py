"""Every test runs on the default device, whose new buffers are filled with NaN.

CERA_WGPU_ADAPTER, _BACKEND and _ROUTE choose that device. With no adapter, tests fail.
"""

import gc
import logging
from functools import cache

import hypothesis
import pytest

import cera_wgpu as cw
from cera_wgpu.runtime import capabilities
from cera_wgpu.runtime import device as devices

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

WEBGPU_DEFAULTS = {
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-compute-workgroups-per-dimension": 65535,
}
SMALL = WEBGPU_DEFAULTS | {"max-compute-invocations-per-workgroup": 128}  # as PowerVR has
LARGEST_POISONED = 4 << 20


def pytest_addoption(parser):
    parser.addoption(
        "--baseline", action="store_true", help="no optional features, and WebGPU's default limits"
    )
    parser.addoption("--small", action="store_true", help="128 threads and 16 KiB to a workgroup")
    parser.addoption(
        "--matrix", metavar="MxNxK", help="matrix units of this shape, which the device must list"
    )
    parser.addoption("--gpu-tiles", action="store_true", help="run each GPU family's kernels on a CPU too")
    parser.addoption("--every-kernel", action="store_true", help="validate all kernels, and not a sample")


def pytest_collection_finish():
    """Otherwise every full collection walks the millions of objects that the imports have made."""
    gc.collect()
    gc.freeze()


def poisoned(device):
    """Makes an unwritten output, or a read of padding, show as NaN."""
    pool = device.executor.pool
    allocate = pool.allocate

    def allocate_poisoned(size, reusable=True):
        allocation = allocate(size, reusable)
        if allocation.buffer.size <= LARGEST_POISONED:
            device.stream.write(allocation.buffer, 0, memoryview(b"\xff" * allocation.buffer.size))
        return allocation

    pool.allocate = allocate_poisoned
    return device


@pytest.fixture(scope="session")
def open_device(request):
    """Gives a shared Device for a route, with limits such as max_storage_buffer_binding_size=4096."""
    baseline, small = map(request.config.getoption, ("--baseline", "--small"))
    lowered = SMALL if small else WEBGPU_DEFAULTS if baseline else {}

    @cache
    def opened(route=None, **limits):
        limits = lowered | {k.replace("_", "-"): v for k, v in limits.items()}
        disable = ("f16", "subgroups", "int8-dot", "matrix") if baseline else ()
        return poisoned(cw.Device(route=route, limits=limits, disable=disable))

    return opened


@pytest.fixture(scope="session", autouse=True)
def device(open_device, own_cache_folder, request):
    with pytest.MonkeyPatch.context() as patch:
        if wanted := request.config.getoption("--matrix"):
            shape, listed = tuple(map(int, wanted.split("x"))), capabilities.matrix_shapes
            patch.setattr(capabilities, "matrix_shapes", lambda *a: [u for u in listed(*a) if u[:3] == shape])
        devices._default[:] = [open_device()]
        assert not wanted or cw.default_device().profile.matrix, f"it has no matrix units of {wanted}"
    return cw.default_device()


@pytest.fixture(autouse=True)
def no_kernel_falls_back(caplog):
    """A kernel that fails to compile is replaced, with a warning. A test that expects one clears caplog."""
    yield
    records = caplog.get_records("call")
    assert not [r.getMessage() for r in records if r.name == "cera_wgpu" and r.levelno >= logging.WARNING]


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps the user's tuning results out of the tests, and the tests' out of the user's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CERA_WGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
