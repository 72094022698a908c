"""A tensor in a file, not yet uploaded."""

from dataclasses import dataclass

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
