"""Our side of each case, on the default device, which CERA_WGPU_ROUTE chooses."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from dense import Convolution, Matmul, repeats
from workers import Job

import cera_wgpu as cw
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.kernels.staged import Tiled
from cera_wgpu.model_ops.batch import Batch, Span
from cera_wgpu.model_ops.paged import paged_attention
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning.attention import AttentionLayer
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.tuning.chain import Chain
from cera_wgpu.tuning.reference import BOUNDS, RandomWeights, row_error
from cera_wgpu.tuning.workload import sample

device = cw.default_device()


def version() -> str:
    runtime = device.stream.backend.package
    return f"{device.route} route, {runtime.__name__} {runtime.__version__}"


def adapter() -> dict[str, str]:
    return {name: getattr(device.adapter, name) for name in ("name", "backend", "driver")}


def binding_bytes() -> int:
    return device.profile.binding_bytes


def _job(launch: Callable[[], Any], count: int, error: Callable[[Any], float], bound: float) -> Job:
    last = [None]

    def run() -> None:
        last[0] = None
        last[0] = launch()
        device.synchronize()

    return Job(run, count, lambda: error(last[0]), bound)


def _classic_tile(problem: Problem, limits: DeviceProfile) -> Choice:
    return Choice(Tiled(problem.form, False, 64, 64, 16, 1, 4, 4, False))


def products(chain: Chain, precision: str, kernel: str | None = None) -> Job:
    launch = chain.on(device, precision)
    with forcing(_classic_tile) if kernel == "classic" else nullcontext():
        launch()
    return _job(launch, chain.length, lambda last: chain.error([y.numpy() for y in last]), BOUNDS[precision])


def gated(chain: Chain, fused: bool) -> Job:
    """One operation is silu(x @ gate.T) * (x @ up.T)."""
    first = chain.weights[0]
    pair = [first, RandomWeights(first.format, first.shape, 2, chain.width**-0.5)]
    copies = [[cw.from_blocks(w.blocks, chain.dtype, w.shape) for w in pair] for _ in range(chain.copies)]

    @cw.compile
    def launch(x: cw.Tensor) -> cw.Tensor:
        for gate, up in islice(cycle(copies), chain.length // 2):
            if fused:
                y = cw.swiglu(x, gate, up, precision="fast")
            else:
                y = cw.linear(x, gate, activation="silu", precision="fast") * cw.linear(
                    x, up, precision="fast"
                )
        return y

    def error(y: cw.Tensor) -> float:
        rows, columns = sample(chain.m, 8), sample(chain.hidden, 256)
        gate, up = (chain.x[rows] @ w.values(columns).T for w in pair)
        return row_error(y.numpy()[np.ix_(rows, columns)], gate / (1 + np.exp(-gate)) * up)

    return _job(partial(launch, cw.array(chain.x)), chain.length // 2, error, 3 * BOUNDS["fast"])


def _repeated(op: Callable[[], cw.Tensor], count: int) -> Callable[[], cw.Tensor]:
    @cw.compile
    def launch() -> cw.Tensor:
        for _ in range(count - 1):
            op()
        return op()

    return launch


def dense(case: Matmul | Convolution) -> Job:
    op = cw.matmul if isinstance(case, Matmul) else partial(cw.conv2d, padding=1, groups=case.groups)
    launch = _repeated(partial(op, *map(cw.array, case.operands())), repeats(case))
    return _job(launch, repeats(case), lambda y: case.error(y.numpy()), BOUNDS["exact"])


def copy(size: int) -> Job:
    threads, source = 512, (Path(__file__).parent / "templates/copy.wgsl").read_text("utf-8")
    kernel = cw.Kernel(source, constants={"threads": threads}, checked=False)
    values = np.random.default_rng(0).random(size // 4, np.float32)
    once = partial(kernel, cw.array(values), shape=values.shape, grid=size // 16 // threads)
    return _job(_repeated(once, 64), 64, lambda y: float((y.numpy() != values).any()), 0)


def host_costs() -> dict[str, float]:
    """Microseconds of the calling thread a dispatch, on a product too small to keep the GPU busy."""
    x, w = cw.array(np.ones((1, 256), np.float32)), cw.quantize(np.eye(256), "q4_0")

    def chain(x: cw.Tensor) -> cw.Tensor:
        for _ in range(500):
            x = cw.linear(x, w)
        return x

    costs = {}
    for name, launch in {"eager": chain, "replay": cw.compile(chain)}.items():
        times = []
        for _ in range(40):
            start = time.perf_counter()
            y = launch(x)
            with device.stream.guard():
                device.stream.flush()
            times.append(time.perf_counter() - start)
            assert np.allclose(y.numpy(), 1)
        costs[name] = round(float(np.median(times)) / len(cw.explain(chain, x)) * 1e6, 2)
    return costs


def attention(tokens: int, depth: int) -> Job:
    """One layer of the 8B shape: writing new keys and values, and attending to them and `depth` more."""
    heads, kv_heads, size, layers, rng = 32, 8, 128, 4, np.random.default_rng(0)
    layer = AttentionLayer(Heads(size, "f16"), kv_heads, size**-0.5, fast=True)
    count = -(-(depth + tokens) // PAGE)
    cached = rng.standard_normal((count * PAGE, kv_heads, 2, size), np.float32).astype(np.float16)
    caches = [cw.array(cached.reshape(count, -1).view(np.int32)) for _ in range(layers)]
    values = rng.standard_normal((tokens, heads + 2 * kv_heads, size), np.float32)
    qkv, batch = cw.array(values.reshape(tokens, -1)), Batch(device, tokens, 1, count)
    batch.describe([Span([0] * tokens, depth, range(count))])

    def error(out: cw.Tensor) -> float:
        k, v = (np.concatenate([cached[:depth, 0, i], values[:, heads + i * kv_heads]]) for i in (0, 1))
        weights = np.exp(k.astype(np.float64) @ values[-1, 0] * layer.scale)
        return row_error(out.numpy()[-1, :size], weights @ v / weights.sum())

    launch = cw.compile(lambda: [paged_attention(qkv, cache, batch, layer) for cache in caches * 8][-1])
    return _job(launch, 8 * layers, error, 5e-3)
