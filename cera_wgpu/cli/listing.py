"""List the downloaded models, with their sizes."""

import argparse
import sys

from cera_wgpu.cli.downloaded import contents, in_units, repositories, scan, table, unfinished_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(args: argparse.Namespace) -> None:
    cache, rows = scan(), []
    repos = repositories(cache)
    for repo in repos:
        rows += [(model.names[0], model.size, model.kind) for model in contents(repo)]
        if size := unfinished_size(repo):
            rows.append((repo.repo_id, size, "unfinished download"))
    for warning in cache.warnings if cache else ():
        print("Not listed:", warning, file=sys.stderr)
    if rows:
        total = sum(repo.size_on_disk + unfinished_size(repo) for repo in repos)
        print(table(rows), flush=True)
        print(f"{in_units(total)} in {repos[0].repo_path.parent}", file=sys.stderr)
    else:
        print("No model is downloaded. `cera-wgpu pull SOURCE` gets one.", file=sys.stderr)
