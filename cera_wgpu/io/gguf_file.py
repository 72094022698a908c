"""One GGUF file, and the bytes of its tensors."""

from contextlib import closing
from dataclasses import replace
from math import prod

import numpy as np
from gguf import GGMLQuantizationType

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BY_GGML_ID, FORMATS
from cera_wgpu.formats.transfer import DirectReader
from cera_wgpu.io.entry import Entry, converting, mxfp4_codes
from cera_wgpu.io.gguf_header import Header, TensorInfo, TruncatedError, parse
from cera_wgpu.io.stored import StoredFile, blamed_on

MOST_ELEMENTS = 1 << 48

_CONVERTED = {24: "<i1", 25: "<i2", 27: "<i8", 28: "<f8"}  # GGML's I8, I16, I64 and F64
_OLLAMA_MXFP4 = 4  # a retired type's id, which Ollama's first gpt-oss files use
_TYPE_NAMES = {kind.value: f" ({kind.name})" for kind in GGMLQuantizationType}


class File:
    """A GGUF file's header, and a way to read its tensors piece by piece."""

    def __init__(self, stored: StoredFile) -> None:
        self.stored, self.path = stored, stored.path
        with blamed_on(self.path):
            self.metadata, tensors = _header(stored)
            self._check_extents(tensors)
        self.tensors = {info.name: info for info in tensors}

    def _check_extents(self, tensors: list[TensorInfo]) -> None:
        size, last, last_end = self.stored.size, "", 0
        for info in sorted(tensors, key=lambda info: info.offset):
            name = f"tensor {info.name!r:.80}"
            with blamed_on(name):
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

        def read_into(start: int, target: Bytes) -> None:
            self.stored.read_into(info.offset + start, target)

        read = DirectReader(read_into)

        def read_reordered(start: int, stop: int) -> Bytes:
            blocks = read(start, stop).reshape(-1, FORMATS["mxfp4"].block_bytes)
            blocks[:, 1:] = mxfp4_codes(blocks[:, 1:])
            return blocks.reshape(-1)

        if info.ggml_id == _OLLAMA_MXFP4 and self.metadata.get("general.architecture") == "gptoss":
            entry = Entry(FORMATS["mxfp4"], info.shape, read_reordered)
        elif info.ggml_id in BY_GGML_ID:
            return Entry(BY_GGML_ID[info.ggml_id], info.shape, DirectReader(blamed_on(subject)(read_into)))
        elif info.ggml_id in _CONVERTED:
            entry = converting(np.dtype(_CONVERTED[info.ggml_id]), info.shape, read)
        else:
            kind = f"{info.ggml_id}{_TYPE_NAMES.get(info.ggml_id, '')}"
            raise FormatError(f"{subject} has the unknown or unsupported GGML type {kind}")
        return replace(entry, read=blamed_on(subject)(entry.read))


def _header(file: StoredFile) -> Header:
    if not file.size:
        raise FormatError("the file is empty")
    with closing(file.beginnings()) as beginnings:
        while True:
            try:
                return parse(data := next(beginnings))
            except TruncatedError:
                if len(data) >= file.size:
                    raise


def _least_bytes(info: TensorInfo) -> int:
    """Returns a tensor's size in the file, or 1 if its type is unknown."""
    if prod(size or 1 for size in info.shape) > MOST_ELEMENTS:
        raise FormatError(f"shape {info.shape} is too large; the file is corrupt")
    if info.ggml_id in BY_GGML_ID:
        return BY_GGML_ID[info.ggml_id].nbytes(info.shape)
    if info.ggml_id in _CONVERTED:
        return prod(info.shape) * np.dtype(_CONVERTED[info.ggml_id]).itemsize
    return min(prod(info.shape), 1)
