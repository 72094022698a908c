"""WordPiece, BERT's tokenizer. Its tokens "play" and "##ing" are "▁play" and "ing" in GGUF."""

from collections.abc import Callable
from dataclasses import dataclass

from gguf import TokenType

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE, checked_text, encoder

# GGUF's names, with transformers' names, their usual spellings, and llama.cpp's default ids.
SPECIALS = {
    "padding": ("pad", "[PAD]", 0),
    "unknown": ("unk", "[UNK]", 100),
    "bos": ("cls", "[CLS]", 101),
    "seperator": ("sep", "[SEP]", 102),  # the format's own spelling
    "mask": ("mask", "[MASK]", 103),
}
LONGEST_WORD = 100  # characters. A longer one is the unknown token.


@dataclass(frozen=True)
class WordPiece:
    tokens: list[str]
    control: frozenset[int]
    first: int  # [CLS]
    last: int  # [SEP]
    _encode: Callable[[str], list[int]]

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, without [CLS] and [SEP] around them."""
        return self._encode(checked_text(text))

    def decode(self, ids: list[int]) -> str:
        pieces = (SPACE * (id in self.control) + self.tokens[id] for id in ids if id < len(self.tokens))
        return "".join(pieces).replace(SPACE, " ").removeprefix(" ")


def wordpiece(metadata: Settings) -> WordPiece | None:
    """Returns the tokenizer that GGUF metadata describes, or None if it has no vocabulary."""
    settings = metadata.under("tokenizer.ggml")
    if settings.text("model", "no_vocab") in ("no_vocab", "none"):
        return None
    settings.choice("model", ("bert",), "tokenizer model of an encoder")
    tokens: list[str] = settings.list_of("tokens", str)
    kinds = settings.list_of("token_type", int, default=[TokenType.NORMAL] * len(tokens))

    def token_id(name: str, *keys: str) -> int:
        id = next(
            (id for key in (*keys, name) if (id := settings.get(f"{key}_token_id")) is not None),
            SPECIALS[name][2],
        )
        if type(id) is not int or not 0 <= id < len(tokens):
            raise settings.error(f"{settings.prefix}{name}_token_id is {id!r:.80}, which is no token")
        return id

    first, last, unknown = token_id("bos", "cls"), token_id("seperator"), token_id("unknown")
    control = {id for id, kind in enumerate(kinds[: len(tokens)]) if kind == TokenType.CONTROL}
    control |= {first, last, unknown}
    spelled = [
        token if id in control else token[1:] if token.startswith(SPACE) else f"##{token}"
        for id, token in enumerate(tokens)
    ]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    lowercase = settings.flag("normalizer.lowercase", True)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": tokens[id], **flags} for id in sorted(control)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": settings.flag("normalizer.strip_accents", lowercase),
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": tokens[unknown],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": LONGEST_WORD,
            "vocab": {token: id for id, token in enumerate(spelled)},
        },
    }
    return WordPiece(tokens, frozenset(control), first, last, encoder(description, settings.origin))
