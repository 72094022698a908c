"""How a repository on the Hugging Face hub is named, and how its failures are told."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from cera_wgpu.errors import Error, FormatError

_NAME = r"(\w[\w.-]*/\w[\w.-]*)"
_PLAIN = re.compile(rf"{_NAME}(?::(.+))?", re.ASCII)
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/{_NAME}"
    r"(?::([^?#]+)|/(?:tree|blob|resolve)/([^/?#]+)(?:/([^?#]*))?|/)?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)


def repository_and_tag(source: str) -> tuple[str, str | None] | None:
    """Reads `owner/repo:TAG`, with or without `hf.co/`, or the address of a repository's or a file's page."""
    if url := _URL.fullmatch(source):
        name, tag, revision, file = url.groups()
        if revision not in (None, "main"):
            raise FormatError(f"{source}: only a repository's main branch can be used, not {revision!r}")
        tag = tag or unquote(file or "").rstrip("/")
        return name, None if tag in ("", "latest") else tag  # Ollama's word for the default
    plain = _PLAIN.fullmatch(source)
    if not plain or plain[1].lower().endswith((".gguf", ".safetensors")) or plain[1].startswith("hf.co/"):
        return None
    return plain[1], plain[2]


def failure(what: str, error: Exception) -> Error:
    return Error(f"{what} from the Hugging Face hub: {' '.join(str(error).split())}")


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client also raises those of whichever HTTP library it uses
        raise failure(what, error) from error
