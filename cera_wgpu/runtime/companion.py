"""Checked kernels on a device that has no checks. They run on a second device, by way of the host."""

from collections.abc import Sequence

from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.memory import Buffer
from cera_wgpu.runtime.pipelines import Pipeline
from cera_wgpu.runtime.stream import Stream, copying


def run(
    home: Stream,
    away: Stream,
    pipeline: Pipeline,
    grid: tuple[int, int, int],
    buffers: Sequence[Buffer],
    uniform: Buffer | None,
) -> list[Command]:
    """Dispatches on `away` with twins of `home`'s buffers. The commands put the results in their places."""
    twins = [_twin(buffer, home, away) for buffer in buffers]
    with away.lock, away.checked():
        group = away.bind_group(pipeline.layout, [*twins, uniform] if uniform else twins)
        away.pending.append((pipeline.argument, away.backend.argument(group), *grid, (pipeline, group)))
    return [
        copying(_twin(twin, away, home), buffer, buffer.size)
        for buffer, twin, (_, writable) in zip(buffers, twins, pipeline.source.bindings)
        if writable
    ]


def _twin(buffer: Buffer, source: Stream, target: Stream) -> Buffer:
    twin = target.buffer(buffer.size)
    step = source.transfer_bytes
    for offset in range(0, buffer.size, step):
        data = memoryview(bytearray(min(step, buffer.size - offset)))
        source.read(buffer, data, offset)
        target.write(twin, offset, data)
    return twin
