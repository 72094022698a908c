"""safetensors files, as mappings of tensors that are read piece by piece."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BF16, F16, F32, Format
from cera_wgpu.io.entry import Entries, Entry, converting
from cera_wgpu.io.gguf_header import MOST_AXES
from cera_wgpu.io.stored import LocalFile, StoredFile, blamed_on
from cera_wgpu.io.text import LFS_POINTER, json_object, refuse_pointer

LONGEST_HEADER = 100_000_000  # the format's own limit

Dtypes = Mapping[str, Format | np.dtype[Any]]  # by the file's names. NumPy's are converted as they are read.
FLOATS: Dtypes = {"F32": F32, "F16": F16, "BF16": BF16}
BYTES: Dtypes = {"U8": Format("u8", -1, 1, 1)}  # which no Tensor can have
NUMBERS: Dtypes = {**FLOATS, "F64": np.dtype("<f8"), "BOOL": np.dtype("?")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
}


def open_safetensors(
    source: Path | StoredFile, dtypes: Callable[[str], Dtypes] = lambda name: FLOATS
) -> Mapping[str, Entry]:
    """Returns the file's tensors. `dtypes` gives the types that the tensor of a name may have.

    The safetensors package cannot do this, because NumPy has no bf16.
    """
    file = LocalFile(source) if isinstance(source, Path) else source
    path = file.path

    def read_range(offset: int, size: int) -> Bytes:
        with blamed_on(path):
            if offset + size > file.size:
                raise FormatError(f"the file is truncated: it ends before byte {offset + size}")
            return file.read(offset, size)

    start = read_range(0, 8).tobytes()
    length = int.from_bytes(start, "little")
    if LFS_POINTER.startswith(start):
        refuse_pointer(LFS_POINTER, path)
    if length > LONGEST_HEADER:
        raise FormatError(f"{path}: not a safetensors file: it starts with {start!r}")
    header = json_object(read_range(8, length).tobytes(), f"{path}: its header")
    room = file.size - 8 - length
    header.pop("__metadata__", None)

    def read(offset: int, size: int) -> Bytes:
        return read_range(8 + length + offset, size)

    makers = {
        name: _maker(f"{path}: tensor {name!r:.80}", record, read, room, dtypes(name))
        for name, record in header.items()
    }
    return Entries([path], makers)


def _maker(
    subject: str, record: object, read: Callable[[int, int], Bytes], room: int, formats: Dtypes
) -> Callable[[], Entry]:
    """A damaged record raises at once, and an unsupported dtype when the tensor is made."""
    match record:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [first, last]} if len(
            shape
        ) <= MOST_AXES and all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, first, last)):
            pass
        case _:
            raise FormatError(f"{subject} has no valid dtype, shape and offsets: {record!r:.200}")
    if last > room:
        raise FormatError(f"{subject} lies past the end of the file, which is truncated")
    if dtype not in formats:
        return partial(_refuse, f"{subject} has dtype {dtype!r:.80}; only {', '.join(formats)} are supported")
    stored = formats[dtype]
    if last - first != prod(shape) * (stored.block_bytes if isinstance(stored, Format) else stored.itemsize):
        raise FormatError(f"{subject} has {last - first} bytes, which is not {dtype} of shape {shape!r:.80}")

    def part(start: int, stop: int) -> Bytes:
        return read(first + start, stop - start)

    if isinstance(stored, Format):
        return partial(Entry, stored, tuple(shape), part)
    return partial(converting, stored, tuple(shape), part)


def _refuse(message: str) -> NoReturn:
    raise FormatError(message)
