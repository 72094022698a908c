"""Finds the pre-tokenizer that a byte-level vocabulary was trained with, for files that name none.

Training merges only within words. So the right pre-tokenizer leaves the merged tokens whole, and among those
that do, it is the finest: a coarser one would have let other tokens form.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.pretokenizers import PRETOKENIZERS
from cera_wgpu.llm.text.tokenizers.tokenizer import BYTE_CHARACTERS, encoder

CANDIDATES = (  # the finest first
    *("default", "falcon", "deepseek-coder", "deepseek-llm", "starcoder", "gpt-2"),
    *("tekken", "qwen2", "deepseek-v3", "gpt-4o", "dbrx", "bloom"),
)
SAMPLE = 6000  # of the earliest merges, which are the commonest
STRAYS = 300  # tokens that may be cut, since some vocabularies were extended after training
_WORD = re.compile("Ġ?[A-Z]?[a-z]+")  # which no candidate cuts
_BYTES = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}


def inferred_pretokenizer(settings: Settings) -> str:
    """Returns its name in GGUF. `settings` are those under `tokenizer.ggml`."""
    texts, counts = dict(islice(_merged(settings), SAMPLE)), {}
    for name in CANDIDATES:
        counts[name] = _count_cut(name, texts, settings.origin)
        if not counts[name]:
            return name
    if (fewest := min(counts.values())) > STRAYS:
        raise settings.error(
            "the file names no pre-tokenizer (tokenizer.ggml.pre), and no known one fits its vocabulary; "
            "convert the model again"
        )
    return next(name for name, count in counts.items() if count <= 1.05 * fewest)


def _merged(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the merged tokens that can tell candidates apart, each with its text."""
    for merge in settings.list_of("merges", str):
        if not _WORD.fullmatch(token := merge.replace(" ", "")):
            with suppress(KeyError, UnicodeDecodeError):  # a part of a character
                yield token, bytes(map(_BYTES.__getitem__, token)).decode()


def _count_cut(name: str, texts: dict[str, str], origin: object) -> int:
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys([*BYTE_CHARACTERS, *texts]))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True}
    cutter = PRETOKENIZERS[name].description()
    encode = encoder({"version": "1.0", "added_tokens": [], "pre_tokenizer": cutter, "model": model}, origin)
    return sum(len(encode(text)) > 1 for text in texts.values())
