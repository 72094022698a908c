"""GPU time of each dispatch, from timestamp queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.executor import Step
from cera_wgpu.runtime.stream import QUERIES, Stream


@contextmanager
def timed(stream: Stream, each: bool = True) -> Iterator[list[tuple[Step, float]]]:
    """A list that, after the block, holds each step that was launched in it with its seconds.

    Without `each`, a batch stays one pass, as it is when nothing is timed, and its first step stands for it.
    The block must then hold no copies, which end a pass.
    """
    if "timestamp-query" not in stream.device.features:
        raise DeviceError("this adapter has no timestamp queries, so it cannot time kernels")
    if stream.timer:
        raise DeviceError("this device is being profiled already")
    batches: list[tuple[Any, list[Step]]] = []
    times: list[tuple[Step, float]] = []

    def timer(commands: list[Command]) -> Any:
        if steps := [command[-1][0] for command in commands if command[0] is not None]:
            steps = steps if each else steps[:1]
            batches.append((stream.device.create_query_set(type="timestamp", count=2 * len(steps)), steps))
            return batches[-1][0]
        return None

    with stream.guard():
        stream.flush()
        stream.timer = timer
    try:
        yield times
        stream.synchronize()
    finally:
        stream.timer = None
    tick = stream.backend.nanoseconds_a_tick(stream.device.queue) * 1e-9
    for queries, steps in batches:
        stamps = np.empty(2 * len(steps), np.int64)
        buffer = stream.buffer(stamps.nbytes, QUERIES)
        with stream.guard():
            encoder = stream.device.create_command_encoder()
            encoder.resolve_query_set(queries, 0, len(stamps), buffer.handle, 0)
            stream.device.queue.submit([encoder.finish()])
        stream.read(buffer, stamps.view(np.uint8).data)
        times += zip(steps, ((stamps[1::2] - stamps[::2]) * tick).tolist())
