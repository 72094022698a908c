"""Show what a model is, and how it would fit this machine.

It reads only headers, so it downloads no weights and takes none of the GPU's memory.
"""

import argparse
from collections import Counter

from cera_wgpu import llm
from cera_wgpu.cli.loading import add_loading_arguments, loading_options
from cera_wgpu.llm.architectures import ENCODER
from cera_wgpu.llm.loading.files import ModelFiles, model_files
from cera_wgpu.llm.loading.sizes import spelled
from cera_wgpu.llm.text.tools import find_form


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser)


def main(args: argparse.Namespace) -> None:
    options = loading_options(args)
    for name, text in _facts(model_files(args.source, args.quantize, remote=True)).items():
        print(f"{name:17}{text}")
    print(flush=True)
    print(llm.plan(args.source, **options))


def _facts(files: ModelFiles) -> dict[str, str]:
    checkpoint, sizes = files.checkpoint, Counter[str]()
    for entry in checkpoint.tensors.values():
        sizes[entry.format.name.upper()] += entry.nbytes
    facts = {
        "Architecture": checkpoint.architecture,
        "Formats": ", ".join(f"{name} {spelled(size)}" for name, size in sizes.most_common()),
    }
    if checkpoint.architecture == ENCODER:
        return facts | {
            "Trained context": f"{checkpoint.metadata.under(ENCODER).size('context_length')} tokens"
        }
    template = files.tokenizer and (files.tokenizer.tool_template or files.tokenizer.chat_template)
    form = find_form(template) if template else None
    without = "none that is known" if template else "none, since it has no chat template"
    return facts | {
        "Trained context": f"{checkpoint.config().context} tokens",
        "Tool form": form.name if form else without,
    }
