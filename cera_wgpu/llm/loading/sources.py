"""Finds the files that a model's source names, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from cera_wgpu.errors import FormatError, did_you_mean
from cera_wgpu.io.stored import StoredFile
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.loading.hub import failure, hub_errors, repository_and_tag
from cera_wgpu.llm.loading.remote import RemoteFile

GGUF_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# Image encoders, draft models and importance matrices lie beside a model, and are none themselves.
NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix$|mtp-|dflash-|eagle3-|dspark-")
INNER_FILES = ("additional_chat_templates/*", "*/config.json")  # the latter of sentence-transformers' modules
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")

Download = Callable[[str, str], str]  # as hf_hub_download: from a repository and a file's name to a path


def locate(
    source: str | os.PathLike[str], *, download: Download | None = None, remote: bool = False
) -> Path | StoredFile | Folder:
    """Returns a GGUF file, or a folder with safetensors. A path that exists wins over a repository.

    With `remote`, a repository's weights are not downloaded, and are read from the hub where they are needed.
    """
    return located(source, download, remote)[0]


def located(
    source: str | os.PathLike[str],
    download: Download | None,
    remote: bool,
    is_peft: Callable[[Folder], bool] = lambda _: False,
) -> tuple[Path | StoredFile | Folder, Folder | None]:
    """Returns what `locate` does, and the repository that it lies in."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise FormatError(f"a model's source is a path or a repository's name, got {source!r:.80}")
    path = Path(os.path.expanduser(source)).absolute()
    if os.path.isdir(path):
        folder = _local(path)
        return folder if is_peft(folder) or _has_safetensors(folder) else _gguf(folder, list), None
    if os.path.exists(path):
        if path.suffix == ".safetensors":
            raise FormatError(f"{path} holds weights only; give its folder, which also has config.json")
        return path, None
    if not (isinstance(source, str) and (named := repository_and_tag(source))):
        raise FormatError(f"{source}: no such file or folder, and not a repository's name (owner/name)")
    folder, tag = _repository(named[0], download, remote), named[1]
    if tag is None and (is_peft(folder) or _has_safetensors(folder)):
        return folder, folder
    return _gguf(folder, lambda models: _tagged(models, tag) if tag else _default(models), tag), folder


def locate_adapter(
    source: str | os.PathLike[str], download: Download | None, remote: bool
) -> Path | StoredFile | Folder:
    """Returns PEFT's folder, also for one of its files, or else a GGUF file."""
    path = Path(os.path.expanduser(source)).absolute()
    if path.name in ("adapter_config.json", "adapter_model.safetensors") and os.path.exists(path):
        return _local(path.parent)
    if source == "":
        raise FormatError("an adapter's source is a path or a repository's name, got ''")
    return located(source, download, remote, lambda folder: "adapter_config.json" in folder.files)[0]


def _has_safetensors(folder: Folder) -> bool:
    """Returns whether the model is in safetensors. Other such files can lie beside a GGUF model."""
    if any(map(GGUF_ENDING.search, folder.files)):
        return bool(folder.files & {"model.safetensors", "model.safetensors.index.json"})
    return any(file.endswith(".safetensors") for file in folder.files)


def _visible(files: Iterable[str]) -> frozenset[str]:
    """Leaves out the ._name files that macOS adds when it copies to another system's disk."""
    return frozenset(file for file in files if not file.rpartition("/")[2].startswith("._"))


def _local(path: Path) -> Folder:
    try:
        inner = (file.relative_to(path).as_posix() for pattern in INNER_FILES for file in path.glob(pattern))
        return Folder(str(path), _visible([*os.listdir(path), *inner]), path.joinpath)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror or error}") from error


def _repository(name: str, download: Download | None, remote: bool) -> Folder:
    hub = extra("huggingface_hub")

    def fetch(file: str) -> Path:
        with hub_errors(f"cannot download {file!r} of {name}"):
            return Path((download or hub.hf_hub_download)(name, file))

    try:
        listed = _visible(hub.list_repo_files(name))
        return Folder(name, listed, fetch, partial(RemoteFile, name, listed) if remote else None)
    except Exception as error:
        try:
            cached = Path(hub.snapshot_download(name, allow_patterns=[], local_files_only=True))
        except Exception:
            raise failure(f"{name} is no local path, and cannot be had", error) from error
    files = (file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file())
    return Folder(f"the cached copy of {name}", _visible(files), cached.joinpath)


def _gguf(
    folder: Folder, choose: Callable[[list[str]], list[str]], tag: str | None = None
) -> Path | StoredFile:
    """Fetches every part of the one model that `choose` picks from the names without their endings."""
    copies: dict[str, dict[int, list[str]]] = {}  # for each model, its files by their number of parts
    for file in sorted(folder.files):
        if ending := GGUF_ENDING.search(file):
            copies.setdefault(file[: ending.start()], {}).setdefault(int(ending[1] or 1), []).append(file)
    models = [name for name in copies if not NOT_A_MODEL.search(name.rpartition("/")[2])]
    if tag and (whole_name := GGUF_ENDING.sub("", tag)) in copies:
        chosen = [whole_name]
    elif not models:
        raise FormatError(f"{folder.name} has no GGUF {'' if tag else 'or safetensors '}file")
    else:
        chosen = choose(models)
    if len(chosen) != 1:
        words = (word for name in models for word in re.split(r"[-./]", name))
        tagged = f" tagged {tag!r}{did_you_mean(tag, words)}" if tag else ""
        raise FormatError(
            f"{folder.name} has {len(chosen) or 'no'} GGUF models{tagged}; "
            f"name one of {[min(copies[name].items())[1][0] for name in chosen or models]}"
        )
    # Of a whole and a split copy, the one that was named, or else a complete one in the fewest parts.
    _, files = min(copies[chosen[0]].items(), key=lambda c: (tag not in c[1], len(c[1]) < c[0], c[0]))
    if tag is None and "adapter_config.json" in folder.files:
        raise FormatError(
            f"{folder.name} has an adapter (adapter_config.json), which its GGUF model may lack; "
            f"name the file {files[0]} to load that, and give lora= to add the adapter"
        )
    parts = [folder.weights(file) for file in files]
    return parts[0]


def _tagged(models: list[str], tag: str) -> list[str]:
    """Returns the shortest name that has the tag as a whole word: m-Q6_K before m-UD-Q6_K."""
    word = re.escape(GGUF_ENDING.sub("", tag))
    for pattern in rf"(^|[-./]){word}($|[-.])", rf"_{word}$":
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return [min(found, key=lambda name: len(name.rpartition("/")[2]))]
    return []


def _default(models: list[str]) -> list[str]:
    """Returns llama.cpp's choice for a repository that is given without a tag."""
    return next((found for tag in DEFAULT_TAGS if (found := _tagged(models, tag))), models[:1])
