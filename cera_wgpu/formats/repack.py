"""`layout.pack` on the GPU. One kernel serves every format, by a table of where each field comes from."""

from contextvars import Context
from dataclasses import dataclass
from functools import cache

import numpy as np

from cera_wgpu.formats.layout import TILE_ROWS, Bytes, pack, tile_bytes
from cera_wgpu.formats.table import Format
from cera_wgpu.runtime.executor import Executor
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.program import Launch, Program
from cera_wgpu.runtime.source import Source, render

THREADS = 128


@dataclass(frozen=True)
class Repack:
    variant: str = "repack"
    tile: tuple[int, ...] = ()
    trusted: bool = True
    threads: int = THREADS

    def source(self) -> Source:
        return render("lib/repack.wgsl", {"kernel": self})


@cache
def table(format: Format) -> Bytes:
    """What the kernel's input starts with: a column for each word of a tile that is one block wide.

    The lines are the first word of its plane, the words of that plane, and the bits of a field. A line for
    each of the word's 32 bits follows, with the row that it comes from and its place in the row's block.
    """
    bits = 8 * format.block_bytes
    places = np.arange(TILE_ROWS, dtype=np.uint32)[:, None] << 16 | np.arange(bits, dtype=np.uint32)
    sources = np.zeros(TILE_ROWS * bits, np.uint32)
    for digit in range(19):  # `pack` only moves bits, so it can carry their places, a binary digit at a time
        blocks = np.packbits(places >> digit & 1, axis=1, bitorder="little")
        sources |= (
            np.unpackbits(pack(format, blocks), count=len(sources), bitorder="little").astype(np.uint32)
            << digit
        )
    words = np.array([TILE_ROWS * plane.size // 4 for plane in format.planes])
    fields = [plane.regroup[0] if plane.regroup else 8 for plane in format.planes]
    planes = np.repeat([words.cumsum() - words, words, fields], words, axis=1)
    return (
        np.ascontiguousarray(np.vstack([planes, sources.reshape(-1, 32).T]), np.uint32)
        .reshape(-1)
        .view(np.uint8)
    )


def repack(
    executor: Executor, format: Format, rows: int, k: int, source: Allocation, target: Allocation, offset: int
) -> None:
    """Launches the kernel. `source` holds the table and then GGML's rows; the tiles go to a byte `offset`."""
    words, blocks = TILE_ROWS * format.block_bytes // 4, k // format.block
    count = -(-rows // TILE_ROWS) * blocks * words
    parameters = {
        "count": count,
        "rows": rows,
        "blocks": blocks,
        "block_bytes": format.block_bytes,
        "words": words,
        "table_words": len(table(format)) // 4,
        "tile_words": tile_bytes(format, k) // 4,
        "first_word": offset // 4,
    }
    launch = Launch(Repack(), -(-count // THREADS), parameters, {"input": 0, "tiles": 1}, work=64 * count)

    def run() -> None:
        key = Repack, format, rows, k, offset
        prepared = executor.programs.get(key) or executor.prepare(
            key, lambda _: Program(2, (), (launch,), ())
        )
        executor.run(prepared, [source, target])

    Context().run(run)  # an upload happens at once, even within a function that is being recorded
