"""The models and vocabularies that scripts/make-models keeps in the user's cache."""

import subprocess
from functools import cache
from pathlib import Path

END = "\n__ggml_vocab_test__\n"


@cache
def made_models():
    script = Path(__file__).parents[2] / "scripts/make-models"
    return Path(subprocess.check_output([script], text=True).strip())


def vocabulary_path(name):
    return made_models() / f"vocab/ggml-vocab-{name}.gguf"


def expected_ids(name):
    """The texts that llama.cpp tests a vocabulary on, each with its ids."""
    path = vocabulary_path(name)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(END).split(END)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    return [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines)]
