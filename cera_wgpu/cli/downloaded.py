"""The models in huggingface_hub's cache, which other programs share."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqdm import tqdm

from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.loading.sources import GGUF_ENDING, NOT_A_MODEL

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo

_TAG = re.compile(r"(?<=[-.])(UD-)?([IT]?Q\d|B?F\d\d|(MX|NV)?FP\d)[^/]*$", re.IGNORECASE)


@dataclass(frozen=True)
class Downloaded:
    """A GGUF model with all its parts, or a repository's other files, in every revision."""

    names: tuple[str, ...]  # the sources that mean it, the shortest first
    kind: str
    files: frozenset["CachedFileInfo"]

    @property
    def size(self) -> int:
        return size_of(self.files)


def scan() -> "HFCacheInfo | None":
    """Returns None if nothing was ever downloaded."""
    hub = extra("huggingface_hub")
    try:
        cache: HFCacheInfo = hub.scan_cache_dir(hub.constants.HF_HUB_CACHE)
    except hub.CacheNotFound:
        return None
    return cache


def repositories(cache: "HFCacheInfo | None") -> list["CachedRepoInfo"]:
    models = (repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model")
    return sorted(models, key=lambda repo: repo.repo_id.lower())


def contents(repo: "CachedRepoInfo") -> list[Downloaded]:
    groups: dict[str, set[CachedFileInfo]] = {}  # by a GGUF's name without its ending, and "" for the rest
    for revision in repo.revisions:
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            ending = GGUF_ENDING.search(name)
            groups.setdefault(name[: ending.start()] if ending else "", set()).add(file)
    tags = {stem: tag[0] for stem in groups if (tag := _TAG.search(stem)) and not NOT_A_MODEL.search(stem)}
    uses, found = Counter(tag.lower() for tag in tags.values()), []
    for stem, files in groups.items():
        if stem:
            short = [tags[stem]] if uses[tags.get(stem, "").lower()] == 1 else []
            names, kind = tuple(f"{repo.repo_id}:{tag}" for tag in [*short, stem]), "GGUF"
        else:
            weights = any(file.file_name.endswith(".safetensors") for file in files)
            names, kind = (repo.repo_id,), "safetensors" if weights else "other files"
        found.append(Downloaded(names, kind, frozenset(files)))
    return sorted(found, key=lambda model: model.names)


def unfinished_size(repo: "CachedRepoInfo") -> int:
    return sum(path.stat().st_size for path in repo.repo_path.glob("blobs/*.incomplete"))


def size_of(files: Iterable["CachedFileInfo"]) -> int:
    """Counts content that several revisions share once."""
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def in_units(size: int) -> str:
    return (
        re.sub(r"(?=[a-zA-Z])", " ", tqdm.format_sizeof(size, "B"), count=1) if size >= 1000 else f"{size} B"
    )


def table(rows: list[tuple[str, int, str]]) -> str:
    """Lines up names, sizes in bytes, and remarks."""
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{name:{width}}  {in_units(size):>8}  {remark}".rstrip() for name, size, remark in rows)
