"""The user's cache folder."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(
        os.environ.get("CERA_WGPU_CACHE") or platformdirs.user_cache_dir("cera-wgpu", appauthor=False)
    )


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
