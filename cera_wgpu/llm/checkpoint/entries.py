"""Tensors in a file that are other tensors rearranged. Each is computed piece by piece, as it is read."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BF16, F16, F32, FORMATS, Format
from cera_wgpu.formats.transfer import DirectReader
from cera_wgpu.io.entry import Entry, mxfp4_codes

FLOATS = (F32, F16, BF16)
Indices = NDArray[np.integer[Any]]


def floats(entry: Entry, first: int, last: int) -> NDArray[np.float32]:
    """Returns a range of a float tensor's elements."""
    data = entry.read(first * entry.format.block_bytes, last * entry.format.block_bytes)
    if entry.format is BF16:
        return (data.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return data.view(host.NUMPY_TYPES[entry.format]).astype(np.float32, copy=False)


def from_values(values: Any) -> Entry:
    data = np.ascontiguousarray(values, np.float32)
    return Entry(F32, data.shape, lambda start, stop: data.reshape(-1).view(np.uint8)[start:stop])


def mapped(entry: Entry, function: Callable[[NDArray[np.float32]], Any]) -> Entry:
    """Returns a function of each element of a float tensor, in f32."""

    def read(start: int, stop: int) -> Bytes:
        return np.asarray(function(floats(entry, start // 4, stop // 4)), np.float32).view(np.uint8)

    return Entry(F32, entry.shape, read)


def from_rows(shape: tuple[int, ...], compute: Callable[[int, int], NDArray[Any]]) -> Entry:
    """Returns an f32 matrix, of which `compute(first, last)` gives a range of rows."""

    def units(first: int, last: int) -> Bytes:
        return np.ascontiguousarray(compute(first, last), np.float32).view(np.uint8)

    return _in_units(F32, shape, 4 * shape[-1], units)


def plus_one(entry: Entry) -> Entry:
    return mapped(entry, lambda values: values + 1)


def squeezed(entry: Entry) -> Entry:
    return Entry(entry.format, tuple(size for size in entry.shape if size != 1), entry.read)


def joined(entries: Sequence[Entry]) -> Entry:
    """Joins entries of one format along their first axis."""
    starts = [0, *accumulate(entry.nbytes for entry in entries)]

    def spans(start: int, stop: int) -> Iterator[tuple[Any, int, int, int]]:
        """Yields each entry's reader, its place in the whole, and the range that is wanted of it."""
        for entry, at in zip(entries, starts):
            if (first := max(start - at, 0)) < (last := min(stop - at, entry.nbytes)):
                yield entry.read, at, first, last

    def read(start: int, stop: int) -> Bytes:
        parts = [own(first, last) for own, _, first, last in spans(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def read_into(start: int, target: Bytes) -> None:
        for own, at, first, last in spans(start, start + len(target)):
            own.read_into(first, target[at + first - start : at + last - start])

    direct = all(isinstance(entry.read, DirectReader) for entry in entries)
    shape = sum(entry.shape[0] for entry in entries), *entries[0].shape[1:]
    return Entry(entries[0].format, shape, DirectReader(read_into) if direct else read)


def rows(entry: Entry, indices: Indices) -> Entry:
    """Returns the given rows of each matrix, or the given elements of a vector."""
    *outer, count = entry.shape[:-1] or entry.shape
    inner = entry.shape[len(outer) + 1 :]
    size = entry.format.nbytes(inner or (1,))

    def units(first: int, last: int) -> Bytes:
        matrix, row = np.divmod(np.arange(first, last), len(indices))
        wanted = matrix * count + indices[row]
        low, high = int(wanted.min()), int(wanted.max()) + 1
        data = entry.read(low * size, high * size).reshape(-1, size)
        return data if (np.diff(wanted) == 1).all() else data[wanted - low]

    return _in_units(entry.format, (*outer, len(indices), *inner), size, units)


def columns(entry: Entry, indices: Indices) -> Entry:
    """Returns the given columns of a float tensor."""
    item = entry.format.block_bytes
    size = entry.shape[-1] * item

    def units(first: int, last: int) -> Bytes:
        data = entry.read(first * size, last * size).view(f"u{item}").reshape(last - first, -1)
        return data.take(indices, axis=1).view(np.uint8)

    return _in_units(entry.format, (*entry.shape[:-1], len(indices)), len(indices) * item, units)


def transposed(entry: Entry) -> Entry:
    """Returns a float tensor with its last two axes swapped."""
    *outer, height, width = entry.shape
    item = entry.format.block_bytes

    def units(first: int, last: int) -> Bytes:
        matrices = range(first // width, (last - 1) // width + 1)
        parts = [_matrix(entry, i).T[max(first - i * width, 0) : last - i * width] for i in matrices]
        return np.ascontiguousarray(np.concatenate(parts)).view(np.uint8)

    return _in_units(entry.format, (*outer, width, height), height * item, units)


def mxfp4(blocks: Entry, scales: Entry) -> Entry:
    """Returns the MXFP4 tensor whose codes and scales transformers keeps apart."""
    format = FORMATS["mxfp4"]

    def read(start: int, stop: int) -> Bytes:
        first, last = start // format.block_bytes, stop // format.block_bytes
        codes = mxfp4_codes(blocks.read(16 * first, 16 * last).reshape(-1, 16))
        return np.column_stack([scales.read(first, last), codes]).reshape(-1)

    return Entry(format, (*scales.shape[:-1], format.block * scales.shape[-1]), read)


@lru_cache(2)
def _matrix(entry: Entry, index: int) -> NDArray[Any]:
    """Cached, because every piece of a matrix's transpose needs the whole of it."""
    size = entry.format.nbytes(entry.shape[-2:])
    data = entry.read(index * size, (index + 1) * size)
    return data.view(f"u{entry.format.block_bytes}").reshape(entry.shape[-2:])


def _in_units(format: Format, shape: tuple[int, ...], size: int, units: Callable[[int, int], Bytes]) -> Entry:
    """`units` gives a range of the entry's consecutive parts of `size` bytes."""

    def read(start: int, stop: int) -> Bytes:
        if start == stop or not prod(shape):
            return np.empty(0, np.uint8)
        first = start // size
        return units(first, -(-stop // size)).reshape(-1)[start - first * size : stop - first * size]

    return Entry(format, shape, read)
