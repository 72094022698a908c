"""What could abort or hang a process. test_faults.py runs each as `python fault_scenarios.py NAME`."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import cera_wgpu as cw

A = np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 7


def assert_works(device=None):
    a = cw.array(A, device=device)
    assert np.array_equal(a @ a + a, A @ A + A)


def busy(device=None):
    """Launches work that outlasts the call."""
    a = cw.array(np.ones((256, 256)), device=device)
    results = [a @ a for _ in range(3)]
    a.device.stream.flush()
    return results[-1]


def lost_device():
    for first in range(5):
        device = cw.Device()
        a, result = cw.array(A, device=device), busy(device)
        device.stream.device.destroy()
        calls = [
            result.numpy,
            device.synchronize,
            lambda device=device: cw.array(np.ones(7777), device=device),
            lambda device=device: cw.array(A, device=device).numpy(),
            lambda a=a: a * a,
        ]
        for call in calls[first:] + calls[:first]:
            with pytest.raises(cw.DeviceError, match=r"is lost.*new Device"):
                call()
        assert_works()


def out_of_memory_in_an_upload():
    """wgpu then gives the device up, and a submit to it would abort."""
    device = cw.Device()
    result, handle = cw.array(A, device=device) @ A, device.stream.device

    def fail(*_):
        handle.destroy()
        raise device.stream.backend.package.GPUValidationError("Not enough memory left.")

    handle.queue.write_buffer = fail
    for call in lambda: cw.array(A, device=device), device.synchronize, result.numpy, lambda: result + result:
        with pytest.raises(cw.DeviceError, match=r"is lost.*new Device"):
            call()
    assert_works()


def dropped_device():
    gc.disable()
    assert_works()
    for in_a_cycle in False, True:
        device = cw.Device()
        assert_works(device)
        held, handle = [busy(device) + 1], weakref.ref(device.stream.device)
        held += [held] * in_a_cycle
        del device, held
        gc.collect()  # the Tensors, and with them the pool
        gc.collect()  # what the pool held
        assert handle() is None
        assert_works()


def interrupts():
    """Ctrl-C at random moments: in planning, uploads, launches, replays, waits and frees."""
    armed, swallowed = [], []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def note(report):
        if report.exc_type is KeyboardInterrupt:
            swallowed.append(repr(report.object))

    def unchanged(y, times):
        for _ in range(times):
            y = y + y * -1 + y
        return y

    def work():
        rows = random.randrange(17, 33)
        y = unchanged(cw.linear(A[:rows], a), random.choice([0, 5, 50]))
        assert np.array_equal(replayed(A + rows, 20), A + rows)
        assert np.array_equal(y, A[:rows] @ A.T)

    random.seed(0)
    a, replayed, caught = cw.array(A), cw.compile(unchanged), 0
    for _ in range(20):
        work()
    used = a.device.memory_used
    sys.unraisablehook = note
    signal.signal(signal.SIGALRM, interrupt)
    with ThreadPoolExecutor(1) as other:
        for _ in range(600):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
                while armed:
                    work()
            except KeyboardInterrupt:
                caught += 1
                other.submit(assert_works).result(60)  # while the traceback is alive
    gc.collect()
    assert a.device.memory_used == used
    assert caught + len(swallowed) == 600
    # Python ignores what a finalizer raises. wgpu-py has two: its objects', and that of its table of structs.
    assert not [name for name in swallowed if "GPU" not in name and "WeakKeyDictionary" not in name]


def interrupted_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts ignoring it
    stream = cw.default_device().stream
    poll = stream.backend.poll
    for wait in cw.Tensor.numpy, lambda result: result.device.synchronize():
        result = busy()
        stream.backend.poll = lambda _: signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            wait(result)
        stream.backend.poll = poll
        assert (result.numpy() == 256).all()


def threads():
    """Eight race to open the default device, and share it and a compiled function. A ninth has its own."""

    def work(seed):
        device = cw.Device() if seed == 8 else None
        for i in range(60):
            x = A[: 17 + (seed + i) % 16] + seed
            cycle = [cw.array(np.zeros(1 << 18 if i % 20 == 0 else 1), device=device)]
            cycle.append(cycle)
            assert np.array_equal(cw.linear(x, cw.array(A, device=device)) + x, x @ A.T + x)
            assert np.array_equal(square(cw.array(A + seed, device=device)), (A + seed) @ (A + seed))
        return cycle[0].device

    square = cw.compile(lambda x: x @ x)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(9) as pool:
        assert len(set(pool.map(work, range(9)))) == 2
    gc.collect()
    assert cw.default_device().memory_used == 0


def fork():
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    result, locked, forked = busy(), threading.Event(), threading.Event()

    def hold_the_locks():
        with result.device.stream.lock, result.device.executor.pool._lock:
            locked.set()
            forked.wait()

    threading.Thread(target=hold_the_locks).start()
    locked.wait()
    if child := os.fork():
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        assert (result.numpy() == 256).all()
        return
    signal.alarm(30)
    for call in result.numpy, result.device.synchronize, assert_works, cw.Device, lambda: result @ result:
        with pytest.raises(cw.DeviceError, match="spawn"):
            call()
    assert result.device.memory_used > 0
    for shard in result.shards:
        shard.buffer.handle.__del__()
        assert shard.buffer.handle._internal is not None  # the memory is the parent's
    os._exit(0)  # as multiprocessing does, since a driver's exit handlers can wait for its threads


def spawn():
    a = cw.quantize(A, "q8_0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(cw.matmul, A, a.T).result(), A @ a.T)
        with pytest.raises(cw.ShapeError, match="32"):
            pool.submit(cw.matmul, A[:, :3], a.T).result()


def cache_folder_is_a_file():
    os.environ["CERA_WGPU_CACHE"] = __file__
    assert_works()


def exit_with_work_in_flight():
    def forever():
        with suppress(cw.DeviceError):
            while True:
                assert_works()

    assert_works()
    threading.Thread(target=forever, daemon=True).start()
    time.sleep(0.01)
    sys.kept = [busy() * 2, busy(cw.Device())]
    sys.kept.append(sys.kept)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
