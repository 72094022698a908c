"""GGUF files, whole or split into parts, as mappings of tensors."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entries, Entry
from cera_wgpu.io.gguf_file import File
from cera_wgpu.io.stored import LocalFile, StoredFile
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, resolve_device


class Tensors(Mapping[str, Tensor]):
    """What `load_gguf` returns. It keeps no Tensor alive, so dropping one frees its memory."""

    # Mapping's comparison would upload every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, metadata: dict[str, Any], entries: Mapping[str, Entry], device: Device | None) -> None:
        self.metadata = metadata
        self.entries, self._device = entries, device
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def __getitem__(self, name: str) -> Tensor:
        if (tensor := self._alive.get(name)) is None:
            tensor = self._alive[name] = self.entries[name].upload(self._device)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(self.entries)


def load_gguf(path: str | os.PathLike[str], *, device: Device | None = None) -> Tensors:
    """Returns a read-only mapping of names to Tensors, each of which is uploaded when you ask for it.

    The mapping has the file's `.metadata`. For a split file, `path` is any of its parts.
    """
    return Tensors(*open_gguf(path), None if device is None else resolve_device(device))


def open_gguf(path: str | os.PathLike[str] | StoredFile) -> tuple[dict[str, Any], Entries]:
    """Returns the metadata, and the tensors as they lie in the file."""
    parts = _parts(File(path if isinstance(path, StoredFile) else _local(path)))
    metadata, entries = parts[0].metadata, _entries(parts)
    if len(parts) > 1 and (promised := metadata.get("split.tensors.count", len(entries))) != len(entries):
        raise FormatError(
            f"{parts[0].path}: its {len(parts)} parts hold {len(entries)} tensors, not {promised!r:.80}"
        )
    return metadata, entries


def _local(path: str | os.PathLike[str]) -> LocalFile:
    try:
        # Links stay unresolved: in Hugging Face's cache, only they have the names of a file's parts.
        absolute = Path(os.path.expanduser(os.fsdecode(path))).absolute()
    except TypeError:
        raise FormatError(f"expected the path of a GGUF file, got a {type(path).__name__}") from None
    return LocalFile(absolute)


def _entries(parts: list[File]) -> Entries:
    files: dict[str, File] = {}
    for part in parts:
        for name in part.tensors:
            if (first := files.setdefault(name, part)) is not part:
                raise FormatError(f"{part.path}: tensor {name!r:.80} is also in {first.path.name}")
    return Entries(
        [part.path for part in parts], {name: partial(file.entry, name) for name, file in files.items()}
    )


def _place(file: File) -> tuple[int, int]:
    """Returns which part a file is, counting from 1, and of how many."""
    index, count = file.metadata.get("split.no", 0), file.metadata.get("split.count", 1)
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    if type(index) is not int or type(count) is not int or not 0 <= index < (count or 1):
        raise FormatError(f"{file.path}: split.no {index!r:.80} and split.count {count!r:.80} name no part")
    return index + 1, count or 1


def _parts(given: File) -> list[File]:
    number, count = _place(given)
    if count == 1:
        return [given]
    ending = f"-{number:05}-of-{count:05}.gguf"
    if not given.path.name.endswith(ending):
        raise FormatError(
            f"{given.path}: this is part {number} of a file split into {count}, "
            f"so its name must end in {ending} for the others to be found"
        )
    stem, parts = given.path.name.removesuffix(ending), []
    for wanted in range(1, count + 1):
        name = f"{stem}-{wanted:05}-of-{count:05}.gguf"
        if not (stored := given.stored.beside(name)):
            raise FormatError(f"{given.path}: part {wanted} of {count} is missing: {name}")
        part = given if wanted == number else File(stored)
        if (found := _place(part)) != (wanted, count):
            raise FormatError(f"{part.path}: it holds part {found[0]} of {found[1]}, not {wanted} of {count}")
        parts.append(part)
    return parts
