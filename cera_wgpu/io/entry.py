"""A tensor in a file, not yet uploaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import Format
from cera_wgpu.formats.transfer import Reader
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, streamed


@dataclass(frozen=True)
class Entry:
    format: Format
    shape: tuple[int, ...]
    read: Reader  # GGML's bytes between two offsets

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape)

    def upload(self, device: Device | None) -> Tensor:
        return streamed(self.read, self.format, self.shape, device)


def converting(stored: np.dtype[Any], shape: tuple[int, ...], read: Reader) -> Entry:
    """Numbers of a type that no Tensor has, as what `array` makes of them."""
    format = host.natural_format(np.empty(0, stored))

    def converted(start: int, stop: int) -> Bytes:
        first, last = (at // format.block_bytes * stored.itemsize for at in (start, stop))
        return host.converted(read(first, last).view(stored), format).view(np.uint8)

    return Entry(format, shape, converted)
