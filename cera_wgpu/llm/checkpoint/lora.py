"""What a LoRA adapter adds to one matrix."""

from dataclasses import dataclass, replace
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries

ALWAYS = ""  # the name of an adapter that applies to everything


@dataclass(frozen=True)
class Lora:
    """The matrix W becomes W + scale * b @ a."""

    a: Entry  # (rank, columns)
    b: Entry  # (rows, rank)
    scale: float
    bias: Entry | None = None  # is added to the layer's bias, times the scale
    magnitudes: Entry | None = None  # DoRA's: the length of each row of the result

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]

    def rows(self, indices: entries.Indices) -> "Lora":
        """Returns the change to some of the matrix's rows."""
        bias, magnitudes = (each and entries.rows(each, indices) for each in (self.bias, self.magnitudes))
        return replace(self, b=entries.rows(self.b, indices), bias=bias, magnitudes=magnitudes)

    def merged(self, matrix: Entry) -> Entry:
        """Returns the changed matrix, which is computed in f32 as it is read."""

        def rows(first: int, last: int) -> NDArray[np.float32]:
            result = values(matrix, first, last) + (self.scale * values(self.b, first, last)) @ values(self.a)
            if self.magnitudes:
                result *= (values(self.magnitudes, first, last) / np.linalg.norm(result, axis=1))[:, None]
            return result

        return entries.from_rows(matrix.shape, rows)


def values(entry: Entry, first: int = 0, last: int | None = None) -> NDArray[np.float32]:
    """Returns a range of a tensor's rows on the host."""
    shape, last = entry.shape[1:], entry.shape[0] if last is None else last
    if not entry.format.quantized:
        return entries.floats(entry, first * prod(shape), last * prod(shape)).reshape(-1, *shape)
    size = entry.format.nbytes(shape)
    try:
        kind = gguf.GGMLQuantizationType(entry.format.ggml_id)
        return gguf.dequantize(entry.read(first * size, last * size).reshape(-1, size), kind)
    except (ValueError, NotImplementedError):
        raise FormatError(
            f"an adapter cannot be read from, or compared with, {entry.format} weights"
        ) from None
