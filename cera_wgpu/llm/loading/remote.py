"""Weights files on the Hugging Face hub, read by HTTP ranges, to plan a model without a download."""

from collections.abc import Collection, Generator
from pathlib import Path, PurePosixPath
from posixpath import dirname, join

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.io.stored import LocalFile, StoredFile
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.loading.hub import hub_errors

FIRST_BYTES = 1 << 14
MOST_SKIPPED = 64 << 20
TIMEOUT = 60  # seconds without an answer


class RemoteFile(StoredFile):
    """Nothing that it reads is cached. If the cache has the whole file already, that is read instead."""

    def __init__(self, repository: str, files: Collection[str], file: str) -> None:
        self._hub, self._repository, self._files, self._file = (
            extra("huggingface_hub"),
            repository,
            files,
            file,
        )
        self.path, self._url = PurePosixPath(repository, file), self._hub.hf_hub_url(repository, file)
        with hub_errors(f"cannot read {file!r} of {repository}"):
            about = self._hub.get_hf_file_metadata(self._url)
            self.size = int(about.size)
        cached = self._hub.try_to_load_from_cache(repository, file, revision=about.commit_hash)
        self._copy = LocalFile(Path(cached)) if isinstance(cached, str) else None

    def read(self, offset: int, size: int) -> Bytes:
        if self._copy:
            return self._copy.read(offset, size)
        return np.frombuffer(self._range(offset, size) if size else bytearray(), np.uint8)

    def _range(self, offset: int, size: int) -> bytearray:
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        headers, data = self._hub.utils.build_hf_headers() | wanted, bytearray()
        with (
            hub_errors(f"cannot read {self._file!r} of {self._repository}"),
            self._hub.get_session().stream("GET", self._url, headers=headers, timeout=TIMEOUT) as response,
        ):
            self._hub.utils.hf_raise_for_status(response)
            # A server that knows no ranges sends the whole file, of which only the start comes cheaply.
            skipped = 0 if response.status_code == 206 else offset
            if skipped > MOST_SKIPPED:
                raise FormatError("the server does not send parts of files; download the model first")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > skipped + size:
                    break
            if len(data) < skipped + size:
                raise FormatError(f"{len(data) - skipped} of {size} bytes arrived")
        return data[skipped : skipped + size]

    def beginnings(self) -> Generator[bytes]:
        data = b""
        while len(data) < self.size:
            more = min(max(len(data), FIRST_BYTES), self.size - len(data))
            yield (data := data + self.read(len(data), more).tobytes())

    def beside(self, name: str) -> "RemoteFile | None":
        file = join(dirname(self._file), name)
        return RemoteFile(self._repository, self._files, file) if file in self._files else None
