"""safetensors files as mappings of Tensors."""

import os
from pathlib import Path

from cera_wgpu.errors import FormatError
from cera_wgpu.io.gguf import Tensors
from cera_wgpu.io.safetensors import NUMBERS, open_safetensors
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import resolve_device


def load_safetensors(path: str | os.PathLike[str], *, device: Device | None = None) -> Tensors:
    """Returns a read-only mapping of names to Tensors, each of which is uploaded when you ask for it."""
    try:
        absolute = Path(os.path.expanduser(os.fsdecode(path))).absolute()
    except TypeError:
        raise FormatError(f"expected the path of a safetensors file, got a {type(path).__name__}") from None
    entries = open_safetensors(absolute, lambda name: NUMBERS)
    return Tensors({}, entries, None if device is None else resolve_device(device))
