"""Quantizes float weights while they are read, so that the host holds only one piece at a time."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.quantizers import QUANTIZERS, check_finite, encode
from cera_wgpu.formats.table import BF16, F16, F32, FORMATS, Format, lookup
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.loading.checkpoint import Checkpoint

FLOATS = (F32, F16, BF16)
SUBSTITUTES = tuple(FORMATS[name] for name in ("q4_0", "q5_0", "q8_0"))  # blocks of 32, coarsest first


def target_format(dtype: str) -> Format:
    """Raises for a format that has no quantizer, before anything is downloaded."""
    known = [name for name, format in FORMATS.items() if format in FLOATS or format.name in QUANTIZERS]
    if not isinstance(dtype, str) or dtype.lower() not in known:
        raise FormatError(
            f"weights cannot be quantized to {dtype!r:.80} here; the formats are {', '.join(known)}. "
            "llama.cpp's llama-quantize makes the others"
        )
    return lookup(dtype)


def quantized(checkpoint: Checkpoint, format: Format) -> Checkpoint:
    """Matrices take the format. Norms and biases stay as they are."""
    tensors = dict(checkpoint.tensors)
    for name, entry in checkpoint.tensors.items():
        if len(entry.shape) == 2 and entry.format is not format:
            if entry.format not in FLOATS:
                raise FormatError(f"quantize needs float weights, but {name!r:.80} is already {entry.format}")
            tensors[name] = converted(name, entry, _fitting(format, entry))
    return replace(checkpoint, tensors=tensors)


def _fitting(format: Format, entry: Entry) -> Format:
    """Rows that are no whole number of blocks get the next finer format that fits, or else stay floats."""
    finer = (f for f in SUBSTITUTES if f.block_bytes / f.block > format.block_bytes / format.block)
    return next((f for f in (format, *finer) if entry.shape[-1] % f.block == 0), entry.format)


def converted(name: str, entry: Entry, format: Format) -> Entry:
    def read(start: int, stop: int) -> Bytes:
        first, last = (offset // format.block_bytes * format.block for offset in (start, stop))
        values = floats(entry, first, last)
        try:
            check_finite(values, format)
            return _encoded(values, format)
        except FormatError as error:
            raise FormatError(f"tensor {name!r:.80}, counting from element {first}: {error}") from None

    return entry if format is entry.format else Entry(format, entry.shape, read)


def floats(entry: Entry, first: int, last: int) -> NDArray[np.float32]:
    """A range of a float tensor's elements."""
    data = entry.read(first * entry.format.block_bytes, last * entry.format.block_bytes)
    if entry.format is BF16:
        return (data.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return data.view(host.NUMPY_TYPES[entry.format]).astype(np.float32, copy=False)


def _encoded(values: NDArray[np.float32], format: Format) -> Bytes:
    if format in host.NUMPY_TYPES:
        return host.converted(values, format).view(np.uint8)
    return encode(values, format)
