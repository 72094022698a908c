"""The header of one GGUF file: its metadata and its table of tensors.

Every count and length is checked before it is used. Being within the file is not enough, because a damaged
length in a file of gigabytes still fits.
"""

import struct
from collections.abc import Callable
from mmap import mmap
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cera_wgpu.errors import FormatError

MOST_VALUES = 1 << 22  # Gemma's vocabulary with its scores, types and merges has 1.3 million
RECORD_COST = 16  # a key or a tensor counts as this many values, because it is slower to read
INNER_ARRAY_COST = 64
LONGEST_NAME = 65535
LONGEST_ELEMENT = 1 << 20
LONGEST_TEXT = 1 << 26  # one value can be a whole tokenizer.json
DEEPEST = 8
MOST_AXES = 16

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

Data: TypeAlias = bytes | mmap


class TruncatedError(FormatError):
    """The bytes end before the header does."""


class InvalidText(str):
    """A string that is not UTF-8. It reads with U+FFFD, and is saved as the bytes that it came from."""

    data: bytes


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        text = InvalidText(data, "utf-8", "replace")
        text.data = data
        return text


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    ggml_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def parse(data: Data) -> Header:
    """The header of a file's bytes. The result keeps no reference to them."""
    _check_magic(data[:256])
    cursor = _Cursor(data)
    _check_version(cursor.number("I"))
    tensor_count, key_count = cursor.count("tensors", RECORD_COST), cursor.count("keys", RECORD_COST)
    values: dict[str, Callable[[], Any]] = {}
    for _ in range(key_count):
        key = cursor.name("metadata key")
        if key in values:
            raise FormatError(f"{cursor.place} appears twice")
        values[key] = cursor.value(cursor.number("I"))
    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        name = cursor.name("tensor")
        if name in tensors:
            raise FormatError(f"{cursor.place} appears twice")
        tensors[name] = TensorInfo(name, cursor.shape(), cursor.number("I"), cursor.number("Q"))

    metadata = {key: value() for key, value in values.items()}
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise FormatError(f"general.alignment must be a positive integer, got {alignment!r:.80}")
    for info in tensors.values():
        if info.offset % alignment:
            raise FormatError(
                f"tensor {info.name!r:.80} has offset {info.offset}, "
                f"which is no multiple of the alignment {alignment}"
            )
    start = cursor.at + -cursor.at % alignment
    return Header(metadata, [info._replace(offset=start + info.offset) for info in tensors.values()])


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if b"GGUF".startswith(start):
        raise FormatError(f"the file is truncated: it ends at byte {len(start)}")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("this is a Git LFS pointer, not the GGUF file itself; run `git lfs pull`")
    if start.lstrip().startswith(b"<"):
        raise FormatError("this is an HTML or XML page, not a GGUF file; the download may have failed")
    raise FormatError(f"not a GGUF file: its magic is missing, and it starts with {start[:32]!r}")


def _check_version(version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise FormatError("this GGUF file is big-endian; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise FormatError(f"GGUF version {version} is not supported, only versions 2 and 3")


class _Cursor:
    """Reads a header from after its magic."""

    def __init__(self, data: Data) -> None:
        self.data, self.at = data, 4
        self.place = "the header"  # what is being read, for errors
        self._values_left = MOST_VALUES

    def _skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self._truncated()
        return start

    def _truncated(self) -> FormatError:
        return TruncatedError(f"the file is truncated: it ends at byte {len(self.data)}, in {self.place}")

    def _absurd(self, count: int, what: str) -> FormatError:
        return FormatError(f"{self.place} claims {count} {what}, which is too many; the file is corrupt")

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self._skip(struct.calcsize(code)))[0]

    def count(self, what: str, cost: int = 1) -> int:
        count: int = self.number("Q")
        self._values_left -= count * cost
        if self._values_left < 0:
            raise self._absurd(count, what)
        return count

    def name(self, kind: str) -> str:
        self.place = f"the name of the {kind} at byte {self.at}"
        (name,) = self._strings(1, LONGEST_NAME)
        self.place = f"{kind} {name!r:.80}"
        return name

    def shape(self) -> tuple[int, ...]:
        if (axes := self.number("I")) > MOST_AXES:
            raise self._absurd(axes, "axes")
        return struct.unpack_from(f"<{axes}Q", self.data, self._skip(8 * axes))[::-1]

    def value(self, kind: int) -> Callable[[], Any]:
        """Steps over a value. Long ones are built by the result, once the whole header has proved sound."""
        if kind == _ARRAY:
            return self._array(1)
        if kind == _STRING:
            if (length := self.number("Q")) > LONGEST_TEXT:
                raise self._absurd(length, "bytes of string")
            start = self._skip(length)
            return lambda: _text(self.data[start : start + length])
        number = self.number(self._code(kind))
        return lambda: number

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise FormatError(f"{self.place} has the unknown value type {kind}")
        return _NUMBERS[kind]

    def _array(self, depth: int) -> Callable[[], list[Any]]:
        if depth > DEEPEST:
            raise FormatError(f"{self.place} has arrays nested more than {DEEPEST} deep")
        kind = self.number("I")
        count = self.count("array elements", INNER_ARRAY_COST if kind == _ARRAY else 1)
        if kind == _ARRAY:
            inner = [self._array(depth + 1) for _ in range(count)]
            return lambda: [array() for array in inner]
        if kind == _STRING:
            strings = self._strings(count, LONGEST_ELEMENT)
            return lambda: strings
        dtype = np.dtype(f"<{self._code(kind)}")
        start, stop = self._skip(count * dtype.itemsize), self.at
        return lambda: np.frombuffer(self.data[start:stop], dtype).tolist()

    def _strings(self, count: int, longest: int) -> list[str]:
        """A vocabulary spends nearly all of a header's time here, so the loop keeps to local names."""
        data, at, end, read_length = self.data, self.at, len(self.data), _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > end:
                raise self._truncated()
            (length,) = read_length(data, at)
            if length > longest:
                raise self._absurd(length, "bytes of string")
            at = start + length
            try:
                strings.append(data[start:at].decode())
            except UnicodeDecodeError:
                strings.append(_text(data[start:at]))
        self._skip(at - self.at)
        return strings
