"""Downloads that go on where they stopped. huggingface_hub's own start again in each process."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from cera_wgpu.errors import FormatError

_HASH = re.compile(r"[0-9a-f]+")
_SHA256_DIGITS = 64  # the hub names large files by their SHA-256, and small ones by their hash in Git


def download(repository: str, file: str) -> str:
    """Puts a file's content in the hub's cache, and has huggingface_hub link it there. Returns the link."""
    url = hf_hub_url(repository, file)
    about = get_hf_file_metadata(url)
    hash, size = about.etag or "", about.size or 0
    cache, name = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repository, repo_type="model")
    linked = (cache / name / "snapshots" / str(about.commit_hash) / file).exists()
    if linked or not _HASH.fullmatch(hash) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return hf_hub_download(repository, file)

    blob, lock = cache / name / "blobs" / hash, cache / ".locks" / name / f"{hash}.lock"
    for folder in blob.parent, lock.parent, cache / name / "snapshots":
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if is_new := not blob.exists():
            _complete(blob, url, size, file)
    link = hf_hub_download(repository, file)
    if is_new and not Path(link).is_symlink():  # Windows can forbid links, and the file was then copied
        blob.unlink(missing_ok=True)
    return link


def _complete(blob: Path, url: str, size: int, name: str) -> None:
    partial = blob.with_suffix(".incomplete")
    with partial.open("a+b") as out:
        start = out.tell() if out.tell() <= size else out.truncate(0)
        headers = build_hf_headers()
        http_get(url, out, resume_size=start, headers=headers, expected_size=size, displayed_filename=name)
        out.seek(0)
        right = (
            len(blob.name) != _SHA256_DIGITS or hashlib.file_digest(out, "sha256").hexdigest() == blob.name
        )
    if not right:
        partial.unlink()
        raise FormatError("what arrived does not have the file's SHA-256, and was deleted; pull it again")
    partial.replace(blob)
