"""The speeds in a report: an 8B model's matmuls and attention, beside the bandwidth of the memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from statistics import median
from typing import NamedTuple

import numpy as np

from cera_wgpu.errors import Error
from cera_wgpu.ops import reductions
from cera_wgpu.ops.linear import linear
from cera_wgpu.runtime.device import Device
from cera_wgpu.selftest.attention import paged
from cera_wgpu.selftest.run import markdown
from cera_wgpu.selftest.survey import Inputs
from cera_wgpu.tensor import array
from cera_wgpu.tuning.attention_workload import attention_workload
from cera_wgpu.tuning.timing import MOST_LAUNCHES, SAMPLE, seconds_a_call
from cera_wgpu.tuning.workload import copies_for, copy_of

SECONDS = 60.0  # after which no further speed is measured
EACH = 1 / 60  # of those, for one speed


class Work(NamedTuple):
    call: Callable[[], object]
    bytes: int  # of the weights or the cache, which a call has to read
    flops: int


def speeds(device: Device) -> str:
    """Returns the bandwidth, and a Markdown table of the speeds that there was time for."""
    deadline = time.monotonic() + SECONDS
    bandwidth = max(work.bytes / _seconds(device, work) for work in _streams(device))
    lines = [["", "us", "GB/s", "of the bandwidth", "TFLOP/s"]]
    for name, prepare in _works(device):
        try:
            work = prepare()
            seconds = _seconds(device, work)
        except Error as error:
            lines.append([name, type(error).__name__, "", "", ""])
        else:
            rate, flops = work.bytes / seconds, work.flops / seconds
            figures = f"{seconds * 1e6:.1f} {rate / 1e9:.2f} {rate / bandwidth:.0%} {flops / 1e12:.3f}"
            lines.append([name, *figures.split()])
        if time.monotonic() > deadline:
            break
    return f"Measured bandwidth: {bandwidth / 1e9:.2f} GB/s\n\n{markdown(lines)}"


def _seconds(device: Device, work: Work) -> float:
    """The first half of the samples let the GPU raise its clocks."""
    sample = partial(seconds_a_call, device, work.call)
    sample(1)  # which compiles
    launches, end = min(int(SAMPLE / sample(1)) + 1, MOST_LAUNCHES), time.monotonic() + SECONDS * EACH
    samples = [sample(launches)]
    while time.monotonic() < end:
        samples.append(sample(launches))
    return median(samples[len(samples) // 2 :])


def _streams(device: Device) -> Iterator[Work]:
    """Reading, and reading with writing, of more than a cache holds."""
    size = min(device.profile.binding_bytes, (8 if device.profile.cpu else 256) << 20)
    first = array(np.random.default_rng(0).random((size >> 14, 4096), np.float32), device=device)
    turns = cycle([first, *(copy_of(first) for _ in range(copies_for(device, size)))])
    yield Work(lambda: reductions.sum(next(turns), 1), first.nbytes, 0)
    yield Work(lambda: next(turns) + 1, 2 * first.nbytes, 0)


def _works(device: Device) -> Iterator[tuple[str, Callable[[], Work]]]:
    """The most telling come first. A CPU gets smaller sizes."""
    n, k, keys = (1024, 512, 1024) if device.profile.cpu else (14336, 4096, 8192)
    for dtypes in ("q4_k", "q8_0"), ("q4_0", "q6_k", "f16"):
        for rows in 1, 512, 8, 64:
            for dtype in dtypes:
                yield f"{dtype} M={rows} N={n} K={k}", partial(_matmul, device, dtype, rows, n, k)
            if "q4_k" in dtypes:
                yield f"attention of {rows} to {keys} keys", partial(_attention, device, rows, keys)


def _matmul(device: Device, dtype: str, m: int, n: int, k: int) -> Work:
    inputs = Inputs(device, dtype)
    w, x = inputs.weights(dtype, n, k)[0], inputs.normal(m, k)[0]
    turns = cycle([w, *(copy_of(w) for _ in range(copies_for(device, w.nbytes) - 1))])
    return Work(lambda: linear(x, next(turns), precision="fast"), w.nbytes, 2 * m * n * k)


def _attention(device: Device, tokens: int, keys: int) -> Work:
    """Up to 8 tokens are each of their own sequence, and more are the end of one prompt."""
    problem = paged("f16", 128, 4, tokens, 1 if device.profile.cpu else 8, keys, True)
    sequences, seen = (1, keys - tokens // 2) if problem.chunks else (tokens, keys)
    read = sequences * keys * problem.form.heads.token_bytes(problem.kv_heads)
    return Work(attention_workload(problem, device).call, read, 4 * tokens * seen * problem.heads * 128)
