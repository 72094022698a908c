"""What shows only over many calls: leaks, and results that vary."""

import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import PRECISIONS, SETTINGS, VARIANTS, forced, normal, rows_for, weights

import cera_wgpu as cw
from cera_wgpu.runtime import executor, memory, pipelines, stream


def resident():
    """The process's bytes in RAM, or 0 where the system does not tell."""
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if statm.exists() else 0


@pytest.fixture(scope="module")
def fresh():
    """Not the shared device, which writes to every new buffer."""
    return cw.Device()


@pytest.fixture
def buffers(fresh, monkeypatch):
    """wgpu's buffers that are made during the test and still alive, but for the few that serve uploads."""
    live, create = weakref.WeakSet(), fresh.stream.device.create_buffer

    def create_and_watch(**options):
        buffer = create(**options)
        if options["usage"] != stream.UPLOAD:
            live.add(buffer)
        return buffer

    monkeypatch.setattr(fresh.stream.device, "create_buffer", create_and_watch)
    return live


@pytest.mark.slow
def test_memory_is_flat_over_100000_operations(fresh):
    w, _ = weights("q4_0", 32, 32, device=fresh)
    one, used, sizes = cw.array(1.0, device=fresh), fresh.memory_used, []
    for step in range(2000):  # two shapes that no earlier step had, and one that recurs
        x, ramp = cw.array(normal(1, 32), device=fresh), cw.array(np.ones(step + 2), device=fresh)
        for _ in range(12):
            x, ramp = cw.linear(x, w, activation="gelu") * one, ramp * one + one
        total = cw.take(w, np.arange(step % 7 + 1)) + x
        if step % 250 == 249:
            assert (ramp.numpy() == 13).all()
            sizes.append(resident())
    assert fresh.pipelines.hits + fresh.pipelines.misses >= 100_000
    assert sizes[-1] - sizes[3] < 16 << 20
    del x, ramp, total
    assert fresh.memory_used == used


def test_every_cache_is_bounded(monkeypatch):
    for module, name in (executor, "PROGRAMS"), (executor, "BIND_GROUPS"), (memory, "IDLE_BUFFERS"):
        monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr(pipelines, "CAPACITY", 2)
    device = cw.Device()
    tensors = [
        cw.array(np.ones(size), ("f32", "f16", "bf16")[size % 3], device=device) for size in range(2, 60)
    ]
    sums = [tensor + tensor for tensor in tensors]
    assert all((total.numpy() == 2).all() for total in sums)
    assert max(len(device.executor.programs), len(device.executor._commands)) <= 8
    assert len(device.pipelines) <= 2
    del tensors, sums
    assert device.memory_used == 0
    assert sum(map(len, device.executor.pool._idle.values())) <= 8


def test_dropping_a_weight_frees_its_buffer(fresh, buffers):
    used, (w, _) = fresh.memory_used, weights("q8_0", 1024, 1024, device=fresh)
    assert w.nbytes <= fresh.memory_used - used <= 1.1 * w.nbytes
    view = w.T
    del w
    cw.matmul(normal(1024), view).numpy()
    assert max(buffer.size for buffer in buffers) >= view.nbytes > 1 << 20
    del view
    assert max(buffer.size for buffer in buffers) < 1 << 20
    assert fresh.memory_used == used


def test_explaining_leaves_no_buffer_behind(fresh, buffers):
    column = cw.array(np.ones((1024, 1)), device=fresh)
    assert cw.explain(lambda: column * column.T)
    gc.collect()
    assert max(buffer.size for buffer in buffers) < 1 << 20


def test_discarded_results_do_not_pile_up_behind_unfinished_work(fresh, buffers, monkeypatch):
    monkeypatch.setattr(stream, "NEW_BYTES", 4 << 20)
    monkeypatch.setattr(fresh.executor.pool, "_idle_limit", 1 << 19)
    column = cw.array(np.ones((512, 1)), device=fresh)
    for _ in range(20):
        column * column.T
        assert sum(buffer.size for buffer in buffers) < 6 << 20
    assert fresh.executor.pool.idle <= 1 << 19


def test_ten_times_the_size_takes_ten_times_the_memory_and_launches(open_device):
    device, costs = open_device(max_storage_buffer_binding_size=1 << 16), []
    for rows in 2000, 20000:
        used, (w, _) = device.memory_used, weights("q4_0", rows, 256, device=device)
        y = cw.linear(normal(1, 256), w)
        costs.append(np.array([device.memory_used - used, len(cw.explain(cw.linear, normal(1, 256), w))]))
        del w, y
    assert (costs[1] <= 10.5 * costs[0]).all()


def assert_repeatable(call):
    """A thousand runs, back to back in tens. A CPU adapter hides races, and gets few."""
    first = call()
    rounds, runs = (1, 2) if first.device.adapter.kind == "cpu" else (100, 10)
    expected = first.to_blocks()
    for _ in range(rounds):
        results = [call() for _ in range(runs)]
        assert all(result.to_blocks() == expected for result in results)


@pytest.mark.parametrize("variant", [*VARIANTS, *SETTINGS])
def test_each_body_gives_the_same_bits_every_time(device, variant):
    w, x = weights("q4_0", 67, 1280)[0], cw.array(normal(*rows_for(variant, 67), 1280))
    with forced(variant) as precision:
        assert_repeatable(lambda: cw.linear(x, w, precision=precision))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 8, 40, 200])
@pytest.mark.parametrize("dtype", ["f16", "iq4_nl"])
@pytest.mark.slow
def test_the_default_tiles_give_the_same_bits_every_time(device, dtype, m, precision):
    if device.adapter.kind == "cpu" and dtype != "f16":
        pytest.skip("this is for a GPU's tiles, which a CPU adapter does not get")
    w, x = weights(dtype, 600, 1024)[0], cw.array(normal(m, 1024))
    assert_repeatable(lambda: cw.linear(x, w, precision=precision))


@pytest.mark.parametrize("groups", [1, 16], ids=["tiled", "direct"])
def test_convolutions_give_the_same_bits_every_time(groups):
    x, w = cw.array(normal(2, 16, 28, 28)), cw.array(normal(16, 16 // groups, 3, 3))
    assert_repeatable(lambda: cw.conv2d(x, w, padding=1, groups=groups))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [1, 40])
def test_a_normed_swiglu_gives_the_same_bits_every_time(m, precision):
    (gate, _), (up, _) = (weights("q4_0", 600, 1024, seed=seed) for seed in range(2))
    x, gains = cw.array(normal(m, 1024)), cw.array(normal(1024))
    assert_repeatable(lambda: cw.nn.normed_swiglu(x, gains, gate, up, precision=precision))


def test_tiny_matrices_give_the_same_bits_every_time():
    x = cw.array(normal(999, 4, 4))
    assert_repeatable(lambda: x @ x)


@pytest.mark.parametrize("operation", [cw.nn.softmax, cw.nn.argmax])
def test_row_operations_give_the_same_bits_every_time(operation):
    x = cw.array(np.round(normal(9, 50000)))  # with ties
    assert_repeatable(lambda: operation(x))


@pytest.mark.parametrize("tokens", [1, 70])
def test_attention_gives_the_same_bits_every_time(tokens):
    cache, rope = cw.nn.KVCache(2, 64, 256), cw.nn.Rope(64)
    cw.nn.attention(cache, normal(150, 8, 64), rope=rope)
    cache.advance(150)
    qkv = cw.array(normal(tokens, 8, 64))
    assert_repeatable(lambda: cw.nn.attention(cache, qkv, rope=rope))


def test_threads_that_share_a_word_give_the_same_bits_every_time():
    x = cw.array(normal(301, 203), "f16")
    assert_repeatable(lambda: x.T.reshape(-1))
