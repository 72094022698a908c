"""Download a model from the Hugging Face hub. A download that was interrupted goes on where it stopped."""

import argparse
import os
import sys
from contextlib import nullcontext, suppress

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.loading.sources import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="owner/repo:Q4_K_M for a GGUF, or owner/repo")


def main(args: argparse.Namespace) -> None:
    if os.path.exists(os.path.expanduser(args.source)):
        raise FormatError(f"{args.source} is a path on this machine, so there is nothing to download")
    extra("huggingface_hub")
    from cera_wgpu.cli.downloading import download

    try:
        is_folder = isinstance(locate(args.source, download=download), Folder)
        # This fetches just the files that loading reads, such as an mmproj. Any GGUF can be pulled.
        with nullcontext() if is_folder else suppress(FormatError):
            if blind := model_files(args.source, download=download).checkpoint.blind:
                print(f"It will not see images: {blind}", file=sys.stderr)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", file=sys.stderr)
        raise
    print(f"{args.source} is downloaded.")
