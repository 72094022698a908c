"""Text and JSON from the bytes of a file or a pipe."""

import json
from typing import Any

from cera_wgpu.errors import FormatError

LFS_POINTER = b"version https://git-lfs"
HOLDS_NULS = "is not UTF-8 text: it holds NUL bytes, as UTF-16 and binary files do"


def decoded(data: bytes, subject: object) -> str:
    """Returns UTF-8 as text, without a BOM and with Windows' line ends as newlines."""
    if b"\0" in data:  # which is valid UTF-8, so UTF-16 without a BOM would pass
        raise FormatError(f"{subject} {HOLDS_NULS}")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise FormatError(f"{subject} is not UTF-8 text ({error.reason} at byte {error.start})") from None


def refuse_pointer(start: bytes, subject: object) -> None:
    if start.startswith(LFS_POINTER):
        raise FormatError(f"{subject}: this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def json_object(data: bytes, subject: str) -> dict[str, Any]:
    text = decoded(data, subject)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{subject} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{subject} is not a JSON object")
    return value
