"""GPU time of each dispatch, from timestamp queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.executor import Step
from cera_wgpu.runtime.stream import QUERIES, Stream

QUERY_SETS = 8  # held at a time by one device. Metal allows a process 32.


@contextmanager
def timed(stream: Stream, each: bool = True) -> Iterator[list[tuple[Step, float]]]:
    """A list that, after the block, holds each step that was launched in it with its seconds.

    They are zero where the driver wrote no timestamp.

    Without `each`, a batch stays one pass, as it is when nothing is timed, and its first step stands for it.
    The block must then hold no copies, which end a pass.
    """
    if "timestamp-query" not in stream.device.features:
        raise DeviceError("this adapter has no timestamp queries, so it cannot time kernels")
    if stream.timer:
        raise DeviceError("this device is being profiled already")
    batches: list[tuple[Any, list[Step]]] = []
    times: list[tuple[Step, float]] = []

    def collect() -> None:
        """Reads the submitted batches, and leaves what is pending as it is."""
        with stream.lock:
            held, stream.pending, stream.timer = stream.pending, [], None
            try:
                stream.synchronize()
                while batches:
                    queries, steps = batches.pop(0)
                    times.extend(zip(steps, _seconds(stream, queries)))
            finally:
                stream.pending, stream.timer = held, timer

    def timer(commands: list[Command]) -> Any:
        if steps := [command[-1][0] for command in commands if command[0] is not None]:
            if len(batches) >= QUERY_SETS:
                collect()
            steps = steps if each else steps[:1]
            batches.append((stream.device.create_query_set(type="timestamp", count=2 * len(steps)), steps))
            return batches[-1][0]
        return None

    with stream.guard():
        stream.flush()
        stream.timer = timer
    try:
        yield times
        with stream.lock:
            stream.flush()
            collect()
    finally:
        stream.timer = None


def _seconds(stream: Stream, queries: Any) -> list[float]:
    """The time between each pair of queries."""
    stamps = np.empty(queries.count, np.int64)
    buffer = stream.buffer(stamps.nbytes, QUERIES)
    with stream.guard():
        encoder = stream.device.create_command_encoder()
        encoder.resolve_query_set(queries, 0, len(stamps), buffer.handle, 0)
        stream.device.queue.submit([encoder.finish()])
    stream.read(buffer, stamps.view(np.uint8).data)
    starts, ends = stamps[::2], stamps[1::2]
    ticks = np.where((starts > 0) & (ends > starts), ends - starts, 0)  # a driver can leave either at zero
    seconds: list[float] = (ticks * stream.backend.nanoseconds_a_tick(stream.device.queue) * 1e-9).tolist()
    return seconds
