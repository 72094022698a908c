"""The tensors of a file, not yet uploaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from cera_wgpu.errors import MissingTensorError
from cera_wgpu.formats import host
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import Format
from cera_wgpu.formats.transfer import Reader
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.staging import Uploads
from cera_wgpu.tensor import Tensor, streamed


@dataclass(frozen=True)
class Entry:
    """A tensor whose format and shape are known, and whose bytes are read when they are needed."""

    format: Format
    shape: tuple[int, ...]
    read: Reader  # GGML's bytes between two offsets

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape)

    def upload(self, device: Device | None, on_host: bool = False, uploads: Uploads | None = None) -> Tensor:
        return streamed(self.read, self.format, self.shape, device, on_host, uploads)


class Entries(Mapping[str, Entry]):
    """A file's tensors by name. One of an unsupported type is listed, and raises when it is asked for."""

    def __init__(self, paths: Sequence[PurePath], makers: Mapping[str, Callable[[], Entry]]) -> None:
        self.paths = paths  # of the file's parts
        self._path, self._makers = paths[0], makers

    def __getitem__(self, name: str) -> Entry:
        if name not in self._makers:
            some = ", ".join(f"{other!r:.80}" for other in islice(self._makers, 3))
            hint = f"its {len(self)} tensors include {some}" if some else "it holds only metadata"
            raise MissingTensorError(f"{self._path} has no tensor {name!r}; {hint}")
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._path}>"


def converting(stored: np.dtype[Any], shape: tuple[int, ...], read: Reader) -> Entry:
    """Returns numbers of a type that no Tensor has, converted as `array` converts them."""
    format = host.natural_format(np.empty(0, stored))

    def converted(start: int, stop: int) -> Bytes:
        first, last = (at // format.block_bytes * stored.itemsize for at in (start, stop))
        return host.converted(read(first, last).view(stored), format).view(np.uint8)

    return Entry(format, shape, converted)


def mxfp4_codes(pairs: Bytes) -> Bytes:
    """Reorders (n, 16) bytes of 4-bit codes: each holds two neighbours, and in GGML two that are 16 apart."""
    low, high, codes = pairs[:, :8], pairs[:, 8:], np.empty_like(pairs)
    codes[:, 0::2], codes[:, 1::2] = low & 15 | high << 4, low >> 4 | high & 240
    return codes
