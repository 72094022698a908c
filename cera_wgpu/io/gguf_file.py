"""One GGUF file on disk, and the bytes of its tensors."""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BY_GGML_ID, FORMATS
from cera_wgpu.io.entry import Entry, converting, mxfp4_codes
from cera_wgpu.io.gguf_header import TensorInfo, parse

MOST_ELEMENTS = 1 << 48

_CONVERTED = {24: "<i1", 25: "<i2", 27: "<i8", 28: "<f8"}  # GGML's I8, I16, I64 and F64
_OLLAMA_MXFP4 = 4  # a retired type's id, which Ollama's first gpt-oss files use
_TYPE_NAMES = {kind.value: f" ({kind.name})" for kind in GGMLQuantizationType}


@contextmanager
def _blamed_on(subject: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FormatError(f"{subject}: {error.strerror or error}") from error
    except ValueError as error:  # FormatError, ShapeError, or a path that the system cannot spell
        raise FormatError(f"{subject}: {error}") from None


class File:
    """A GGUF file's header, and a way to read its tensors. Only the header is mapped, while it is parsed.

    Tensors are read piece by piece: mapped pages would count as the process's memory, and would kill it with
    SIGBUS if the file shrank. Each read opens the file anew, so threads and forks share no position.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _blamed_on(path):
            self._status = path.stat()
            if not stat.S_ISREG(self._status.st_mode):
                raise FormatError("this is a folder, pipe or device, not a GGUF file")
            if not self._status.st_size:
                raise FormatError("the file is empty")
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self.metadata, tensors = parse(data)
            self._check_extents(tensors)
        self.tensors = {info.name: info for info in tensors}

    def _check_extents(self, tensors: list[TensorInfo]) -> None:
        size, last, last_end = self._status.st_size, "", 0
        for info in sorted(tensors, key=lambda info: info.offset):
            name = f"tensor {info.name!r:.80}"
            with _blamed_on(name):
                end = info.offset + _least_bytes(info)
            if end == info.offset:
                continue
            if end > size:
                raise FormatError(
                    f"the file is truncated or corrupt: {name} lies at offset {info.offset} to {end}, "
                    f"past the end at {size}"
                )
            if info.offset < last_end:
                raise FormatError(f"the file is corrupt: {name} overlaps {last}")
            last, last_end = name, end

    def entry(self, name: str) -> Entry:
        info, subject = self.tensors[name], f"{self.path}: tensor {name!r:.80}"

        def read(start: int, stop: int) -> Bytes:
            return self._read(info.offset + start, stop - start)

        def read_reordered(start: int, stop: int) -> Bytes:
            blocks = read(start, stop).reshape(-1, FORMATS["mxfp4"].block_bytes)
            blocks[:, 1:] = mxfp4_codes(blocks[:, 1:])
            return blocks.reshape(-1)

        if info.ggml_id == _OLLAMA_MXFP4 and self.metadata.get("general.architecture") == "gptoss":
            entry = Entry(FORMATS["mxfp4"], info.shape, read_reordered)
        elif info.ggml_id in BY_GGML_ID:
            entry = Entry(BY_GGML_ID[info.ggml_id], info.shape, read)
        elif info.ggml_id in _CONVERTED:
            entry = converting(np.dtype(_CONVERTED[info.ggml_id]), info.shape, read)
        else:
            kind = f"{info.ggml_id}{_TYPE_NAMES.get(info.ggml_id, '')}"
            raise FormatError(f"{subject} has the unknown or unsupported GGML type {kind}")
        return replace(entry, read=_blamed_on(subject)(entry.read))

    def _read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self.path.open("rb") as file:
            file.seek(offset)
            count, now = file.readinto(data.data), os.fstat(file.fileno())
        if (count, now.st_size, now.st_mtime_ns) != (size, self._status.st_size, self._status.st_mtime_ns):
            raise FormatError("the file was truncated or changed after it was opened; load it again")
        return data


def _least_bytes(info: TensorInfo) -> int:
    """Returns a tensor's size in the file, or 1 if its type is unknown."""
    if prod(size or 1 for size in info.shape) > MOST_ELEMENTS:
        raise FormatError(f"shape {info.shape} is too large; the file is corrupt")
    if info.ggml_id in BY_GGML_ID:
        return BY_GGML_ID[info.ggml_id].nbytes(info.shape)
    if info.ggml_id in _CONVERTED:
        return prod(info.shape) * np.dtype(_CONVERTED[info.ggml_id]).itemsize
    return min(prod(info.shape), 1)
