"""A model's text side, the same whichever kind of file it came from."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.extras import extra

SPACE = "▁"  # SentencePiece's
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others with the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_CHARACTERS = [chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256)]
_BYTES = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}

# Files often name only one of the tokens that end a turn or a document.
END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
)


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """Text comes from each token's bytes, so a stream can tell an unfinished character from a bad one."""

    encode: Callable[[str], list[int]]  # parses special tokens, adds none
    tokens: Mapping[int, str]  # as the vocabulary spells them
    literal: frozenset[int]  # tokens whose spelling is their text
    control: frozenset[int]  # literal tokens that a reply does not show
    byte_level: bool  # or else SentencePiece
    space_prefix: bool  # `encode` puts a space before the text
    bos: int | None
    eos: int | None
    add_bos: bool
    ends: frozenset[int]
    chat_template: str

    def piece(self, id: int) -> bytes:
        """Empty for the rows that pad a model's vocabulary."""
        token = self.tokens.get(id, "")
        if id in self.literal:
            return token.encode()
        if self.byte_level:
            return bytes(map(_BYTES.__getitem__, token)) if set(token) <= _BYTES.keys() else token.encode()
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE, " ").encode()

    def decode(self, ids: Iterable[int]) -> str:
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.space_prefix else text

    def prompt(self, text: str) -> list[int]:
        """With BOS where the model wants one, unless the text, such as a chat template's, brings its own."""
        ids = self.encode(text)
        return [self.bos, *ids] if self.add_bos and self.bos is not None and ids[:1] != [self.bos] else ids


def named_ends(ids: Mapping[str, int], control: frozenset[int]) -> set[int]:
    ends = {ids[token] for token in END_TOKENS if token in ids}
    # In Qwen's vocabulary "</s>" is ordinary text, as it is in HTML.
    return ends | {ids["</s>"]} if ids.get("</s>") in control else ends


def encoder(description: Mapping[str, Any], origin: object) -> Callable[..., list[int]]:
    """The `tokenizers` library's encoder for a tokenizer.json, which all of its versions read."""
    library = extra("tokenizers")
    try:
        built = library.Tokenizer.from_str(json.dumps({**description, "truncation": None, "padding": None}))
        if hasattr(built, "compile"):  # from 1.0
            built = built.compile()
    except Exception as error:  # before 1.0, the library has no narrower type
        raise FormatError(f"{origin}: the tokenizer is not valid: {error}") from None

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        ids: Sequence[int] = built.encode(text, add_special_tokens=add_special_tokens).ids
        return list(ids)

    return encode
