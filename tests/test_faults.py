"""Faults give a clear error, and the device stays usable unless it is lost."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from fault_scenarios import A, assert_works

import cera_wgpu as cw


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "scenario",
    [
        "lost_device",
        "out_of_memory_in_an_upload",
        "dropped_device",
        "interrupted_wait",
        "interrupts",
        "threads",
        "fork",
        "spawn",
        "cache_folder_is_a_file",
        "exit_with_work_in_flight",
    ],
)
@pytest.mark.slow
def test_in_a_process_of_its_own(scenario):
    if sys.platform == "win32" and scenario in ("interrupts", "fork"):
        pytest.skip("Windows has no fork and no interval timer")
    done = python("-X", "faulthandler", Path(__file__).with_name("fault_scenarios.py"), scenario)
    assert done.stdout == "done\n"
    assert "Traceback" not in done.stderr


def test_importing_prints_nothing_and_loads_no_driver_and_no_models():
    loaded = "[name for name in sys.modules if name.startswith(('wgpu', 'cera_wgpu.llm'))]"
    done = python("-c", f"import sys, cera_wgpu; assert not {loaded}; cera_wgpu.llm.load")
    assert done.stdout + done.stderr == ""


@pytest.fixture(scope="module")
def other():
    return cw.Device()


@pytest.mark.parametrize(
    "call",
    [
        cw.linear,
        cw.matmul,
        cw.take,
        lambda a, b: a + b,
        lambda a, b: cw.swiglu(A, a, b),
        lambda a, b: cw.linear(a, a, residual=b),
        lambda a, b: cw.conv2d(a.reshape(1, 32, 32), b.reshape(1, 1, 32, 32)),
    ],
)
def test_tensors_of_two_devices(other, call):
    with pytest.raises(cw.DeviceError, match=r"two devices.*array\(tensor, device="):
        call(cw.array(A), cw.array(A, device=other))
    assert_works(other)


def test_a_tensor_moves_to_another_device_and_arrays_follow_it(other):
    w = cw.quantize(A, "q8_0").T
    moved = cw.array(w, device=other)
    assert (moved.dtype, moved.device, (A @ moved).device) == ("q8_0", other, other)
    np.testing.assert_array_equal(A @ moved, A @ w)


@pytest.fixture
def scarce(other, monkeypatch):
    """A device that runs out of memory as wgpu does, once its live buffers would pass 10 MiB."""
    handle, live = other.stream.device, []
    create = handle.create_buffer

    def create_or_fail(*, size, usage):
        if size + sum(buffer.size for reference in live if (buffer := reference())) > 10 << 20:
            raise other.stream.backend.package.GPUValidationError("Not enough memory left.")
        live.append(weakref.ref(buffer := create(size=size, usage=usage)))
        return buffer

    monkeypatch.setattr(handle, "create_buffer", create_or_fail)
    return other


def test_out_of_memory_loses_nothing(scarce):
    column, used = cw.array(np.ones((700, 1)), device=scarce), scarce.memory_used
    results = []
    with pytest.raises(cw.LimitError, match=r"cannot allocate .* out of memory"):
        while True:
            results.append(column * column.T)
    with pytest.raises(cw.LimitError, match="out of memory"):
        cw.quantize(np.ones((4096, 1024)), "q8_0", device=scarce)
    del results[1:]
    assert (results.pop().numpy() == 1).all()  # its staging buffer needs the room that the pool holds
    assert scarce.memory_used <= used + 16


def test_garbage_and_idle_buffers_make_room(scarce):
    gc.disable()
    try:
        for rows in range(600, 900, 30):
            cycle = [cw.array(np.ones((rows, 1)), device=scarce) * np.ones(rows)]
            cycle.append(cycle)
    finally:
        gc.enable()
    assert_works(scarce)


def test_a_buffer_from_a_garbage_cycle_can_be_used_again():
    for _ in range(3):
        cycle = [cw.array(A) @ A]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert_works()
