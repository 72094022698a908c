"""Finds the files that a model's source names, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cera_wgpu.errors import Error, FormatError
from cera_wgpu.io.safetensors import json_object
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.loading.settings import Settings

REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Folder:
    """A local folder or a repository."""

    name: str
    files: frozenset[str]
    fetch: Callable[[str], Path]

    def path(self, file: str) -> Path:
        # Only listed names are fetched, so a name that came from a file cannot lead out of the folder.
        if file not in self.files:
            raise FormatError(f"{self.name} has no file {file!r:.200}")
        return self.fetch(file)

    def read(self, file: str) -> bytes:
        try:
            return self.path(file).read_bytes()
        except OSError as error:
            raise FormatError(f"{self.name}/{file}: {error.strerror or error}") from error

    def settings(self, file: str) -> Settings:
        """A JSON file's values, or none if there is no such file."""
        origin = f"{self.name}/{file}"
        return Settings(json_object(self.read(file), origin) if file in self.files else {}, origin)


def locate(source: str | os.PathLike[str]) -> Path | Folder:
    """A GGUF file, or a folder with safetensors. A path that exists wins over a repository."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise FormatError(f"a model's source is a path or a repository's name, got {source!r:.80}")
    path, tag = Path(os.path.expanduser(source)).absolute(), None
    if os.path.isdir(path):
        folder = _local(path)
    elif os.path.exists(path):
        if path.suffix == ".safetensors":
            raise FormatError(f"{path} holds weights only; give its folder, which also has config.json")
        return path
    elif (
        isinstance(source, str) and (named := REPOSITORY.fullmatch(source)) and not named[1].endswith(".gguf")
    ):
        folder, tag = _repository(named[1]), named[2]
    else:
        raise FormatError(f"{source}: no such file or folder, and not a repository's name (owner/name)")
    if tag is None and any(file.endswith(".safetensors") for file in folder.files):
        return folder
    return _gguf(folder, tag)


def _local(path: Path) -> Folder:
    try:
        return Folder(str(path), frozenset(os.listdir(path)), path.joinpath)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror or error}") from error


def _repository(name: str) -> Folder:
    hub = extra("huggingface_hub")

    # Exception, because the hub's client also raises the errors of whichever HTTP library it uses.
    def failed(what: str, error: Exception) -> Error:
        return Error(f"{what} from the Hugging Face hub: {' '.join(str(error).split())}")

    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file))
        except Exception as error:
            raise failed(f"cannot download {file!r} of {name}", error) from error

    try:
        return Folder(name, frozenset(hub.list_repo_files(name)), fetch)
    except Exception as error:
        try:
            cached = Path(hub.snapshot_download(name, allow_patterns=[], local_files_only=True))
        except Exception:
            raise failed(f"{name} is no local path, and cannot be had", error) from error
    files = (file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file())
    return Folder(f"the cached copy of {name}", frozenset(files), cached.joinpath)


def _gguf(folder: Folder, tag: str | None) -> Path:
    """Fetches every part of the one model whose name ends in the tag."""
    models: dict[str, list[str]] = {}
    for file in sorted(folder.files):
        # An mmproj file is the image encoder that accompanies a model.
        if GGUF_ENDING.search(file) and "mmproj" not in file.lower():
            models.setdefault(GGUF_ENDING.sub("", file), []).append(file)
    if not models:
        raise FormatError(f"{folder.name} has no GGUF {'' if tag else 'or safetensors '}file")
    chosen = list(models)
    if tag:
        wanted = GGUF_ENDING.sub("", tag)
        ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
        chosen = [wanted] if wanted in models else [name for name in models if ending.search(name)]
    if len(chosen) != 1:
        raise FormatError(
            f"{folder.name} has {len(chosen) or 'no'} GGUF models{f' tagged {tag!r}' if tag else ''}; "
            f"name one of {[models[name][0] for name in chosen or models]}"
        )
    parts = [folder.path(file) for file in models[chosen[0]]]
    return parts[0]
