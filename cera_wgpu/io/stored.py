"""The bytes of a weights file, which are read by ranges, wherever the file is."""

import mmap
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes


@contextmanager
def blamed_on(subject: object) -> Iterator[None]:
    """Turns a failure into a FormatError that starts with the subject."""
    try:
        yield
    except OSError as error:
        raise FormatError(f"{subject}: {error.strerror or error}") from error
    except ValueError as error:  # FormatError, ShapeError, or a path that the system cannot spell
        raise FormatError(f"{subject}: {error}") from None


class StoredFile(ABC):
    """Its reads raise errors that do not name it, since the caller knows better what it was reading."""

    path: PurePath
    size: int

    @abstractmethod
    def read(self, offset: int, size: int) -> Bytes:
        """Returns a range that lies within the file."""

    def read_into(self, offset: int, target: Bytes) -> None:
        target[:] = self.read(offset, len(target))

    @abstractmethod
    def beginnings(self) -> Generator[bytes | mmap.mmap]:
        """Yields ever more of the file, for a header of unknown length. The last is all of it."""

    @abstractmethod
    def beside(self, name: str) -> "StoredFile | None":
        """Returns the file of that name in the same folder, if there is one."""


class LocalFile(StoredFile):
    """Only a header is mapped, while it is parsed.

    Mapped pages would count as the process's memory, and would kill it with SIGBUS if the file shrank. Each
    read opens the file anew, so threads and forks share no position.
    """

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        with blamed_on(path):
            self._status = path.stat()
            if not stat.S_ISREG(self._status.st_mode):
                raise FormatError("this is a folder, pipe or device, not a file")
        self.size = self._status.st_size

    def read(self, offset: int, size: int) -> Bytes:
        self.read_into(offset, data := np.empty(size, np.uint8))
        return data

    def read_into(self, offset: int, target: Bytes) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            count, now = file.readinto(target.data), os.fstat(file.fileno())
        if (count, now.st_size, now.st_mtime_ns) != (len(target), self.size, self._status.st_mtime_ns):
            raise FormatError("the file was truncated or changed after it was opened; load it again")

    def beginnings(self) -> Generator[mmap.mmap]:
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data

    def beside(self, name: str) -> "LocalFile | None":
        path = self.path.with_name(name)
        return LocalFile(path) if path.exists() else None
