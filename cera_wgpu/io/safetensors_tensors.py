"""safetensors files as mappings of Tensors."""

import os
from pathlib import Path

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.gguf import Tensors
from cera_wgpu.io.safetensors import NUMBERS, open_safetensors
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import resolve_device


class _Entries(dict[str, Entry]):
    def __init__(self, path: Path) -> None:
        super().__init__(open_safetensors(path, lambda name: NUMBERS))
        self._path = path

    def __missing__(self, name: str) -> Entry:
        raise MissingTensorError(f"{self._path} has no tensor {name!r}")

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._path}>"


def load_safetensors(path: str | os.PathLike[str], *, device: Device | None = None) -> Tensors:
    """Returns a read-only mapping of names to Tensors, each of which is uploaded when you ask for it."""
    try:
        absolute = Path(os.path.expanduser(os.fsdecode(path))).absolute()
    except TypeError:
        raise FormatError(f"expected the path of a safetensors file, got a {type(path).__name__}") from None
    return Tensors({}, _Entries(absolute), None if device is None else resolve_device(device))
