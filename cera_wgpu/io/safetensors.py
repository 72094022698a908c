"""safetensors files, as mappings of tensors that are read piece by piece."""

from math import prod
from pathlib import Path

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BF16, F16, F32, Format
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.gguf_header import MOST_AXES
from cera_wgpu.io.text import LFS_POINTER, json_object, refuse_pointer

LONGEST_HEADER = 100_000_000  # the format's own limit
FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
BYTES = {"U8": Format("u8", -1, 1, 1)}  # which no Tensor can have


def open_safetensors(path: Path, packed: tuple[str, ...] = ()) -> dict[str, Entry]:
    """The tensors as they lie in the file. The safetensors package is no use here: NumPy has no bf16.

    Those whose names have one of the `packed` endings hold bytes, and the others floats.
    """
    if path.exists() and not path.is_file():
        raise FormatError(f"{path}: this is a folder, pipe or device, not a safetensors file")
    start = _read(path, 0, 8).tobytes()
    length = int.from_bytes(start, "little")
    if LFS_POINTER.startswith(start):
        refuse_pointer(LFS_POINTER, path)
    if length > LONGEST_HEADER:
        raise FormatError(f"{path}: not a safetensors file: it starts with {start!r}")
    if (room := path.stat().st_size - 8 - length) < 0:
        raise FormatError(f"{path}: the file is truncated: it ends before byte {8 + length}")
    header = json_object(_read(path, 8, length).tobytes(), f"{path}: its header")
    header.pop("__metadata__", None)
    return {
        name: _entry(path, name, record, 8 + length, room, BYTES if name.endswith(packed) else FLOATS)
        for name, record in header.items()
    }


def _entry(path: Path, name: str, record: object, base: int, room: int, formats: dict[str, Format]) -> Entry:
    subject = f"{path}: tensor {name!r:.80}"
    match record:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [first, last]} if len(
            shape
        ) <= MOST_AXES and all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, first, last)):
            pass
        case _:
            raise FormatError(f"{subject} has no valid dtype, shape and offsets: {record!r:.200}")
    if dtype not in formats:
        raise FormatError(f"{subject} has dtype {dtype!r:.80}; only {', '.join(formats)} are supported")
    if last - first != prod(shape) * formats[dtype].block_bytes:
        raise FormatError(f"{subject} has {last - first} bytes, which is not {dtype} of shape {shape!r:.80}")
    if last > room:
        raise FormatError(f"{subject} lies past the end of the file, which is truncated")
    offset = base + first
    return Entry(formats[dtype], tuple(shape), lambda start, stop: _read(path, offset + start, stop - start))


def _read(path: Path, offset: int, size: int) -> Bytes:
    """Reads, because mapped pages would count as a second copy of the model."""
    data = np.empty(size, np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(data.data)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror or error}") from error
    if count < size:
        raise FormatError(f"{path}: the file is truncated: it ends before byte {offset + size}")
    return data
