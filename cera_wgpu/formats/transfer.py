"""GGML's bytes to the shards on a device, and back."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from cera_wgpu.errors import DeviceError
from cera_wgpu.formats import host
from cera_wgpu.formats.layout import TILE_ROWS, Bytes, header, pack, tile_bytes, unpack
from cera_wgpu.formats.storage import Layout
from cera_wgpu.runtime.executor import ESCAPED, Executor, recorder
from cera_wgpu.runtime.memory import Allocation

PIECE_BYTES = 2 << 20  # repacking is fastest on pieces that stay in the CPU's cache

Reader = Callable[[int, int], Bytes]
"""Gives GGML's bytes from one offset to another. The offsets are in order, and lie between blocks."""


def _pieces(layout: Layout, shard: int) -> Iterator[tuple[int, int, int]]:
    """A shard in pieces: where each starts in the buffer, and its range of GGML's bytes."""
    format, (first, last) = layout.format, layout.bounds[shard : shard + 2]
    k = layout.stored_shape[-1] if format.quantized else 1
    row, tile = format.nbytes((k,)), tile_bytes(format, k)
    if not row:
        return
    step = max(PIECE_BYTES // tile, 1) * TILE_ROWS
    for start in range(first, last, step):
        offset = len(header(format)) + (start - first) // TILE_ROWS * tile
        yield offset, start * row, min(start + step, last) * row


def upload(executor: Executor, layout: Layout, read: Reader, reusable: bool) -> tuple[Allocation, ...]:
    format = layout.format
    shards = tuple(executor.allocate(size, reusable) for size in layout.shard_bytes())
    for i, shard in enumerate(shards):
        executor.stream.write(shard.buffer, 0, header(format).data)
        for offset, start, stop in _pieces(layout, i):
            data = read(start, stop)
            if format.quantized:
                data = pack(format, data.reshape(-1, format.nbytes(layout.shape[-1:])))
            executor.stream.write(shard.buffer, offset, data.data)
    return shards


def check_readable(executor: Executor, shards: Sequence[Allocation]) -> None:
    if recorder.get():
        raise DeviceError(
            "a Tensor cannot be read back inside a compiled function, which only records launches"
        )
    if shards[0].pool is not executor.pool:
        raise DeviceError(ESCAPED)


@host.memory()
def download(executor: Executor, layout: Layout, shards: Sequence[Allocation]) -> Bytes:
    """GGML's bytes of the stored tensor, whatever the order of the layout's axes."""
    check_readable(executor, shards)
    format, shape = layout.format, layout.stored_shape
    result = np.empty(format.nbytes(shape), np.uint8)
    unit = len(result) // max(prod(shape[:-1] if format.quantized else shape), 1)
    for shard, size, start, stop in zip(shards, layout.shard_bytes(), layout.bounds, layout.bounds[1:]):
        target = result[start * unit : stop * unit]
        if not format.quantized:
            executor.stream.read(shard.buffer, target.data)
        elif len(target):
            tiles = np.empty(size - len(header(format)), np.uint8)
            executor.stream.read(shard.buffer, tiles.data, len(header(format)))
            target[:] = unpack(format, tiles, shape[-1]).reshape(-1)[: len(target)]
    return result
