"""Compiling kernels on background threads. A CPU adapter is told to, since by itself it would not."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_product, normal, weights

import cera_wgpu as cw
from cera_wgpu.runtime import background
from cera_wgpu.runtime.ahead import compile_ahead
from cera_wgpu.runtime.compilers.compiler import Compiler


@pytest.fixture
def eager():
    device = cw.Device()
    if device.adapter.backend == "opengl":
        pytest.skip("OpenGL compiles on one thread")
    device.pipelines.compiles_ahead = True
    yield device
    background.wait()


@pytest.fixture
def held(monkeypatch):
    """Background compilers start, and then stand still until `release` is set."""
    build, entered, release = Compiler.build, threading.Event(), threading.Event()

    def build_later(*arguments):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            assert release.wait(60)
        return build(*arguments)

    monkeypatch.setattr(Compiler, "build", build_later)
    monkeypatch.setattr(background, "THREADS", 1)
    yield entered, release
    release.set()


def test_a_traced_call_runs_nothing_and_later_compiles_nothing(eager, monkeypatch):
    x, (w, values) = cw.array(normal(1, 64), device=eager), weights("q4_0", 9, 64, device=eager)
    cache, results = cw.nn.KVCache(1, 8, 32, device=eager), []

    def call():
        results.append(cw.linear(x, w))
        cache.advance(1)

    with monkeypatch.context() as patch:
        patch.setattr(eager.stream.device, "create_buffer", None)
        compile_ahead(eager, call)
    background.wait()
    misses = eager.pipelines.misses
    assert misses and cache.length == 0
    assert_product(cw.linear(x, w), normal(1, 64), values)
    assert eager.pipelines.misses == misses
    with pytest.raises(cw.DeviceError, match="made inside"):
        results[0].numpy()


def test_a_launch_waits_for_no_kernel_but_its_own(eager, held):
    entered, release = held
    x = cw.array(normal(4), device=eager)
    compile_ahead(eager, lambda: (x * x, x + x))
    assert entered.wait(60)
    np.testing.assert_array_equal(x + x, 2 * normal(4))  # it was still in the queue
    assert eager.pipelines.misses == 1
    threading.Timer(0.01, release.set).start()
    np.testing.assert_array_equal(x * x, normal(4) ** 2)  # it was being compiled
    background.wait()
    assert eager.pipelines.misses == 2


def test_a_delayed_job_holds_up_no_other_and_waiting_ends_its_delay(monkeypatch):
    monkeypatch.setattr(background, "THREADS", 1)
    late, soon, prompt = (threading.Event() for _ in range(3))
    background.submit(late.set, delay=3600)
    background.submit(soon.set, delay=0.01)
    background.submit(prompt.set)
    assert prompt.wait(60) and soon.wait(60) and not late.is_set()
    background.wait()
    assert late.is_set()


def test_a_cpu_adapter_traces_nothing(device):
    if device.adapter.kind != "cpu":
        pytest.skip("needs a CPU adapter")
    compile_ahead(device, pytest.fail)
    assert not background._threads


def test_each_thread_gets_its_own_compilers_errors(eager):
    x = cw.array([1.0], device=eager)
    code = "var<storage> x: array<f32>; var<storage, read_write> y: array<f32>;"
    code += "@compute @workgroup_size(1) fn main() { y[0] = x[0] + {{ term }}; }"

    def compile_some(thread):
        for i in range(10):
            kernel = cw.Kernel(code, constants={"term": f"missing{i}" if thread else i}, checked=False)
            if thread:
                with pytest.raises(cw.DeviceError, match=f"missing{i}"):
                    cw.explain(kernel, x, shape=1, grid=1)
            else:
                assert cw.explain(kernel, x, shape=1, grid=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_some, range(2)))


def test_a_process_forks_and_exits_with_kernels_in_the_queue_and_a_last_thread_still_uploads():
    script = """
import os, threading, numpy as np, cera_wgpu as cw
from cera_wgpu.runtime import background
from cera_wgpu.runtime.ahead import compile_ahead
device = cw.default_device()
device.pipelines.compiles_ahead = device.adapter.backend != "opengl"
ws = [cw.quantize(np.ones((8, 256)), dtype) for dtype in ("q4_0", "q8_0")]
compile_ahead(device, lambda: [cw.linear(np.ones((m, 256)), w) for w in ws for m in (1, 2, 4, 8, 64)])
if hasattr(os, "fork"):
    if not os.fork():
        try:
            cw.linear(np.ones(256), ws[0])
        except cw.DeviceError as error:
            background._stop()
            os._exit("forked" not in str(error))  # a driver's own exit handlers can crash in a child
    assert os.wait()[1] == 0
def upload():
    threading.main_thread().join()
    print(float(cw.array(np.ones(1 << 20, np.float32)).numpy().sum()))
threading.Thread(target=upload).start()
"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["1048576.0"], "")
