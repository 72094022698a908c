"""The files of a model in a local folder or in a repository."""

import stat
from collections.abc import Callable
from pathlib import Path

from cera_wgpu.errors import FormatError
from cera_wgpu.io.stored import StoredFile
from cera_wgpu.io.text import decoded, json_object, refuse_pointer
from cera_wgpu.llm.checkpoint.settings import Settings


class Folder:
    """Reads each small file once, so that saving a model later sees the files that it was loaded from."""

    def __init__(
        self,
        name: str,
        files: frozenset[str],
        fetch: Callable[[str], Path],
        remote: Callable[[str], StoredFile] | None = None,
    ) -> None:
        """`remote` opens a weights file where it is, in place of `fetch`."""
        self.name, self.files, self._fetch, self.remote = name, files, fetch, remote
        self.used: set[Path] = set()  # every file that was asked for
        self._contents: dict[str, bytes] = {}

    def path(self, file: str) -> Path:
        """Returns where a file is on disk, after downloading it if need be."""
        # Only listed names are fetched, so a name that came from a file cannot lead out of the folder.
        if file not in self.files:
            raise FormatError(f"{self.name} has no file {file!r:.200}")
        self.used.add(path := self._fetch(file))
        return path

    def weights(self, file: str) -> Path | StoredFile:
        """Returns a GGUF or safetensors file, which a remote folder does not download."""
        return self.remote(file) if self.remote and file in self.files else self.path(file)

    def read(self, file: str) -> bytes:
        if file not in self._contents:
            path = self.path(file)
            try:
                if not stat.S_ISREG(path.stat().st_mode):
                    raise FormatError(f"{self.name}/{file}: this is a folder, pipe or device, not a file")
                data = path.read_bytes()
            except OSError as error:
                raise FormatError(f"{self.name}/{file}: {error.strerror or error}") from error
            refuse_pointer(data, f"{self.name}/{file}")
            self._contents[file] = data
        return self._contents[file]

    def text(self, file: str) -> str:
        return decoded(self.read(file), f"{self.name}/{file}")

    def settings(self, file: str) -> Settings:
        """Returns a JSON file's values, or none if there is no such file."""
        origin = f"{self.name}/{file}"
        return Settings(json_object(self.read(file), origin) if file in self.files else {}, origin)
