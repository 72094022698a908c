"""Delete a downloaded model, after showing its files and asking."""

import argparse
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from cera_wgpu.cli.downloaded import contents, in_units, repositories, scan, size_of, table, unfinished_size
from cera_wgpu.errors import Error, FormatError, did_you_mean
from cera_wgpu.llm.loading.hub import repository_and_tag
from cera_wgpu.llm.loading.sources import GGUF_ENDING

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="owner/repo:Q4_K_M for one GGUF, or owner/repo for all its files")
    add("-y", "--yes", action="store_true", help="do not ask")


def main(args: argparse.Namespace) -> None:
    cache = scan()
    repo, chosen = _named(args.source, repositories(cache))
    assert cache
    everything = frozenset(file for revision in repo.revisions for file in revision.files)
    whole = chosen is None or (chosen == everything and not unfinished_size(repo))
    files, unfinished = chosen or everything, unfinished_size(repo) if whole else 0
    still_linked = {file.blob_path for file in everything - files}
    freed = [file for file in files if file.blob_path not in still_linked]
    size = in_units(size_of(freed) + unfinished)

    rows = sorted({(_name(file, repo), file.size_on_disk, "") for file in files})
    rows += [("an unfinished download", unfinished, "")] if unfinished or not rows else []
    print(f"To delete from {repo.repo_path}, which other programs may also use:\n{table(rows)}")
    if not (args.yes or _agrees(f"Delete {size}? [y/N] ")):
        raise Error(
            "nothing was deleted" + ("" if sys.stdin and sys.stdin.isatty() else "; --yes does not ask")
        )

    # Not by revision: copies of a repository have the same commits, and the wrong one could go.
    deletion = cache.delete_revisions()
    if whole:
        deletion = replace(deletion, repos=frozenset([repo.repo_path]))
    else:
        for file in files:
            file.file_path.unlink()
        deletion = replace(deletion, blobs=frozenset(f.blob_path for f in freed if f.blob_path.exists()))
    deletion.execute()
    if left := [path for path in deletion.repos | deletion.blobs if path.exists()]:
        raise Error(f"{left[0]} could not be deleted")
    print(f"Deleted {size}.")


def _named(
    source: str, repos: list["CachedRepoInfo"]
) -> tuple["CachedRepoInfo", frozenset["CachedFileInfo"] | None]:
    """Returns the repository, and the files of the one model in it if the source has a tag."""
    name, tag = repository_and_tag(source) or (source, None)
    wanted = f"{name}:{GGUF_ENDING.sub('', tag)}" if tag else name
    choices: dict[str, tuple[CachedRepoInfo, frozenset[CachedFileInfo] | None]] = {}
    for repo in repos:
        choices |= {each: (repo, model.files) for model in contents(repo) for each in model.names}
        choices[repo.repo_id] = repo, None
    alike = [each for each in choices if each.lower() == wanted.lower()]
    if wanted in choices or len(alike) == 1:
        return choices.get(wanted) or choices[alike[0]]
    advice = did_you_mean(wanted, choices) or "; `cera-wgpu list` shows them"
    raise FormatError(f"{source} is not among the downloaded models{advice}")


def _name(file: "CachedFileInfo", repo: "CachedRepoInfo") -> str:
    _commit, *name = file.file_path.relative_to(repo.repo_path / "snapshots").parts
    return "/".join(name)


def _agrees(question: str) -> bool:
    try:
        return sys.stdin is not None and input(question).strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False
