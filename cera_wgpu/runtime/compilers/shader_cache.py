"""Compilers' results on disk. A folder that is damaged, full or read-only costs time and nothing else."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cera_wgpu.runtime.folder import cache_folder, write_atomically

LARGEST_BYTES = 64 << 20


def cached(key: tuple[object, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` gave for a key with this repr."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path = cache_folder() / "shaders" / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(name, stored[32:]):
            with suppress(OSError):
                path.touch()
            return stored[32:]
    data = make()
    with suppress(OSError):
        write_atomically(path, _checksum(name, data) + data)
        _trim(path.parent)
    return data


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _trim(folder: Path) -> None:
    """Keeps the entries that were used last."""
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += max(status.st_size, 4096)
        if total > LARGEST_BYTES:
            path.unlink(missing_ok=True)
