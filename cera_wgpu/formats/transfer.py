"""Uploads GGML's bytes to a tensor's shards, and downloads them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from cera_wgpu.errors import DeviceError
from cera_wgpu.formats import host, repack
from cera_wgpu.formats.layout import TILE_ROWS, Bytes, header, pack, tile_bytes, unpack
from cera_wgpu.formats.storage import Layout
from cera_wgpu.formats.table import Format
from cera_wgpu.runtime import background
from cera_wgpu.runtime.executor import ESCAPED, Executor, recorder
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.staging import Send, Uploads

PIECE_BYTES = 2 << 20  # the most that a thread reads at a time, so that it stays in the CPU's cache
LEAST_PIECE_BYTES = 128 << 10
DIRECT_BYTES = 4 << 20  # of one job that needs no copy
TRIAL_BYTES = 512 << 10
QUICK_SECONDS, QUICK_RATE = 5e-4, 5e8  # to open a file, and bytes a second: a quantizer takes longer
# Smaller shards are not worth a submit and threads. Plain ones have less to gain, as nothing repacks them.
LARGE_QUANTIZED_BYTES, LARGE_PLAIN_BYTES = 256 << 10, 4 << 20

Reader = Callable[[int, int], Bytes]
"""Gives GGML's bytes from one offset to another, both between blocks. Several threads call it at once."""


@dataclass(frozen=True)
class DirectReader:
    """A Reader that can also put the bytes from an offset on straight where they are needed."""

    read_into: Callable[[int, Bytes], None]

    def __call__(self, start: int, stop: int) -> Bytes:
        self.read_into(start, data := np.empty(stop - start, np.uint8))
        return data


@dataclass
class _Source:
    """A reader, and whether it is fast. A slow one is quantizing floats, so small parts save memory."""

    read: Reader
    quick: bool = False  # set by timing the first read


@dataclass(frozen=True)
class _Rows:
    """A range of a tensor's rows that starts a tile. The rows of a plain tensor are its elements."""

    source: _Source
    format: Format
    k: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.format.nbytes((self.stop - self.start, self.k))

    def parts(self, size: int) -> Iterator["_Rows"]:
        """Whole tiles, of at most `size` bytes unless one tile is larger."""
        step = max(size // tile_bytes(self.format, self.k), 1) * TILE_ROWS
        for at in range(self.start, self.stop, step):
            yield replace(self, start=at, stop=min(at + step, self.stop))

    def offset_in(self, whole: "_Rows", packed: bool = True) -> int:
        rows = self.start - whole.start
        return (
            rows // TILE_ROWS * tile_bytes(self.format, self.k)
            if packed
            else self.format.nbytes((rows, self.k))
        )

    def data(self, packed: bool = True) -> Bytes:
        row = self.format.nbytes((self.k,))
        data = self.source.read(self.start * row, self.stop * row)
        return pack(self.format, data.reshape(-1, row)) if packed and self.format.quantized else data

    def reads(self, memory: memoryview, packed: bool = True) -> list[Callable[[], object]]:
        """Returns jobs that between them read the rows into memory."""

        def read_part(part: _Rows) -> None:
            data = part.data(packed)
            np.frombuffer(memory, np.uint8, len(data), part.offset_in(self, packed))[:] = data

        if isinstance(read := self.source.read, DirectReader) and not (packed and self.format.quantized):
            target = np.frombuffer(memory, np.uint8, self.nbytes)
            start = self.format.nbytes((self.start, self.k))
            places = range(0, len(target), DIRECT_BYTES)
            return [partial(read.read_into, start + at, target[at : at + DIRECT_BYTES]) for at in places]
        size, rest = min(max(self.nbytes // background.THREADS, LEAST_PIECE_BYTES), PIECE_BYTES), self
        if not self.source.quick:
            first, began = next(self.parts(min(size, TRIAL_BYTES))), time.perf_counter()
            read_part(first)
            self.source.quick = time.perf_counter() - began < QUICK_SECONDS + first.nbytes / QUICK_RATE
            size, rest = size if self.source.quick else LEAST_PIECE_BYTES, replace(self, start=first.stop)
        return [partial(read_part, part) for part in rest.parts(size)]


def upload(
    executor: Executor, layout: Layout, read: Reader, shards: Sequence[Allocation], uploads: Uploads
) -> None:
    format, source = layout.format, _Source(read)
    k = layout.stored_shape[-1] if format.quantized else 1
    large = LARGE_QUANTIZED_BYTES if format.quantized else LARGE_PLAIN_BYTES
    for shard, start, stop in zip(shards, layout.bounds, layout.bounds[1:]):
        executor.stream.write(shard.buffer, 0, header(format).data)
        rows = _Rows(source, format, k, start, stop)
        if shard.size >= large and tile_bytes(format, k) <= executor.staging.capacity // 2:
            # A CPU adapter would repack more slowly than NumPy does.
            on_gpu = format.quantized and not executor.profile.cpu
            (_send_blocks if on_gpu else _send_tiles)(executor, rows, shard, uploads)
        elif k:
            for part in rows.parts(PIECE_BYTES):
                executor.stream.write(
                    shard.buffer, len(header(format)) + part.offset_in(rows), part.data().data
                )


def _send_tiles(executor: Executor, rows: _Rows, shard: Allocation, uploads: Uploads) -> None:
    format = rows.format

    def deliver(send: Send, part: _Rows) -> None:
        send(shard.buffer, len(header(format)) + part.offset_in(rows))

    for part in rows.parts(executor.staging.capacity):
        tiles = -(-(part.stop - part.start) // TILE_ROWS)
        size = tiles * tile_bytes(format, rows.k) if format.quantized else part.nbytes
        memory, send = executor.staging.mapped(size)
        uploads.add(part.reads(memory), partial(deliver, send, part))


def _send_blocks(executor: Executor, rows: _Rows, shard: Allocation, uploads: Uploads) -> None:
    """Sends GGML's bytes as they are, for a kernel to repack."""
    format, table, capacity = rows.format, repack.table(rows.format), executor.staging.capacity

    def deliver(send: Send, part: _Rows) -> None:
        # In few sizes, so that the pool keeps few buffers.
        blocks = executor.allocate(min(1 << (len(table) + rows.nbytes).bit_length(), capacity))
        send(blocks.buffer, 0)
        offset = len(header(format)) + part.offset_in(rows)
        repack.repack(executor, format, part.stop - part.start, rows.k, blocks, shard, offset)

    for part in rows.parts(capacity - len(table)):
        memory, send = executor.staging.mapped(len(table) + part.nbytes)
        memory[: len(table)] = table.data
        uploads.add(part.reads(memory[len(table) :], packed=False), partial(deliver, send, part))


def check_readable(executor: Executor, shards: Sequence[Allocation]) -> None:
    if recorder.get():
        raise DeviceError(
            "a Tensor cannot be read back inside a compiled function, which only records launches"
        )
    if shards[0].pool is not executor.pool:
        raise DeviceError(ESCAPED)


@host.memory()
def download(executor: Executor, layout: Layout, shards: Sequence[Allocation]) -> Bytes:
    """Returns GGML's bytes of the whole storage, ignoring the layout's view of it."""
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
