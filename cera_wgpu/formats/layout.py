"""Rearranges GGML's blocks into the GPU's layout and back, bit for bit.

A shard is the format's codebook, if it has one, and then tiles of 8 rows. A tile holds one plane after the
other, each ordered (element, row), so that neighbouring threads read neighbouring rows in one wide load.
"""

from collections.abc import Iterator
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import Format, Plane

TILE_ROWS = 8
Bytes = NDArray[np.uint8]


def header(format: Format) -> Bytes:
    """Returns the bytes that each shard starts with: the format's codebook, or none."""
    return format.codebook().reshape(-1).view(np.uint8) if format.codebook else np.empty(0, np.uint8)


def tile_bytes(format: Format, k: int) -> int:
    """The size of a tile whose rows hold k weights."""
    return -(-TILE_ROWS * format.nbytes((k,)) // 16) * 16


def pack(format: Format, rows: Bytes) -> Bytes:
    """Tiles from an array of (rows, GGML's bytes a row). Missing rows of the last tile are zero."""
    if len(rows) % TILE_ROWS:
        rows = np.pad(rows, ((0, -len(rows) % TILE_ROWS), (0, 0)))
    blocks = rows.reshape(len(rows) // TILE_ROWS, TILE_ROWS, -1, format.block_bytes)
    tiles = np.zeros((len(blocks), tile_bytes(format, blocks.shape[2] * format.block)), np.uint8)
    for plane, elements in _planes(format, tiles, blocks.shape[2]):
        data = blocks[..., plane.offset : plane.offset + plane.size]
        if plane.regroup:
            data = _regroup(data, *plane.regroup)
        elements[...] = data.view(elements.dtype)
    return tiles.reshape(-1)


def unpack(format: Format, data: Bytes, k: int) -> Bytes:
    """The inverse of `pack`, with the last tile's padding rows."""
    tiles = data.reshape(-1, tile_bytes(format, k))
    blocks = np.empty((len(tiles), TILE_ROWS, k // format.block, format.block_bytes), np.uint8)
    for plane, elements in _planes(format, tiles, blocks.shape[2]):
        fields = np.ascontiguousarray(elements).view(np.uint8)
        if plane.regroup:
            bits, theirs, ours = plane.regroup
            fields = _regroup(fields, bits, ours, theirs)
        blocks[..., plane.offset : plane.offset + plane.size] = fields
    return blocks.reshape(len(tiles) * TILE_ROWS, -1)


def _planes(format: Format, tiles: Bytes, blocks: int) -> Iterator[tuple[Plane, NDArray[Any]]]:
    """Each plane as a view of (tile, row, block, element)."""
    start = 0
    for plane in format.planes:
        stop = start + TILE_ROWS * blocks * plane.size
        elements = tiles[:, start:stop].view("V16" if plane.unit == 16 else f"u{plane.unit}")
        yield plane, elements.reshape(len(tiles), blocks, plane.parts, TILE_ROWS).transpose(0, 3, 1, 2)
        start = stop


def _regroup(data: Bytes, bits: int, old_span: int, new_span: int) -> Bytes:
    """Move fields of `bits` bits from one span to another (see `Plane`), as many at once as a word holds."""
    width = gcd(old_span, new_span, 8)
    words = np.ascontiguousarray(data).view(f"u{width}").reshape(-1, data.shape[-1] // width).T.copy()
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * width)
    slots, old, new = 8 // bits, old_span // width, new_span // width
    moved = np.zeros_like(words)
    for field in range(len(words) * slots):
        value = words[field // (old * slots) * old + field % old] >> bits * (field // old % slots) & mask
        moved[field // (new * slots) * new + field % new] |= value << bits * (field // new % slots)
    return np.ascontiguousarray(moved.T).view(np.uint8).reshape(data.shape)
