"""The tokenizers of encoders, from GGUF metadata: BERT's WordPiece and XLM-RoBERTa's Unigram.

WordPiece's tokens "play" and "##ing" are "▁play" and "ing" in GGUF.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.from_gguf import per_token
from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE, checked_text, encoder

WORDPIECE, UNIGRAM = "bert", "t5"  # as GGUF names them
LONGEST_WORD = 100  # characters, in WordPiece. A longer one is the unknown token.


@dataclass(frozen=True)
class EncoderTokenizer:
    tokens: list[str]
    control: frozenset[int]
    first: int  # [CLS] or <s>
    last: int  # [SEP] or </s>
    unigram: bool
    _encode: Callable[[str], list[int]]

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, without `first` and `last` around them."""
        return self._encode(checked_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        pieces = (SPACE * (id in self.control) + self.tokens[id] for id in ids if id < len(self.tokens))
        return "".join(pieces).replace(SPACE, " ").removeprefix(" ")


def encoder_tokenizer(metadata: Settings) -> EncoderTokenizer | None:
    """Returns the tokenizer that GGUF metadata describes, or None if it has no vocabulary."""
    settings = metadata.under("tokenizer.ggml")
    if settings.text("model", "no_vocab") in ("no_vocab", "none"):
        return None
    unigram = settings.choice("model", (WORDPIECE, UNIGRAM), "tokenizer model of an encoder") == UNIGRAM
    tokens: list[str] = settings.list_of("tokens", str)
    kinds = per_token(settings, "token_type", [int(TokenType.NORMAL)] * len(tokens), int)

    def token_id(*names: str, default: int) -> int:
        id = next((id for name in names if (id := settings.get(f"{name}_token_id")) is not None), default)
        if type(id) is not int or not 0 <= id < len(tokens):
            raise settings.error(f"{settings.prefix}{names[-1]}_token_id is {id!r:.80}, which is no token")
        return id

    first = token_id("cls", "bos", default=0 if unigram else 101)
    # "seperator" is the format's own spelling.
    last = token_id("seperator", "eos", default=2) if unigram else token_id("seperator", default=102)
    unknown = token_id("unknown", default=3 if unigram else 100)
    control = {id for id, kind in enumerate(kinds) if kind == TokenType.CONTROL} | {first, last, unknown}
    added = control | {id for id, kind in enumerate(kinds) if unigram and kind == TokenType.USER_DEFINED}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": tokens[id], **flags} for id in sorted(added)],
        **(_unigram(settings, kinds, unknown) if unigram else _wordpiece(settings, control, unknown)),
    }
    encode = encoder(description, settings.origin)
    return EncoderTokenizer(tokens, frozenset(control), first, last, unigram, encode)


def _wordpiece(settings: Settings, control: set[int], unknown: int) -> dict[str, Any]:
    tokens, lowercase = settings.get("tokens"), settings.flag("normalizer.lowercase", True)
    spelled = [
        token if id in control else token[1:] if token.startswith(SPACE) else f"##{token}"
        for id, token in enumerate(tokens)
    ]
    return {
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


def _unigram(settings: Settings, kinds: list[int], unknown: int) -> dict[str, Any]:
    """Every word starts with a space. Files that say otherwise took that from a setting of the decoder."""
    scores = per_token(settings, "scores", [0.0] * len(kinds), float, int)
    # No word has a blank, so an unused token is never found. Its score would change the unknown token's.
    vocabulary = [
        (f" {id}", 0.0) if kind == TokenType.UNUSED else (token, float(score))
        for id, (token, score, kind) in enumerate(zip(settings.get("tokens"), scores, kinds))
    ]
    steps: list[dict[str, Any]] = [{"type": "Lowercase"}] * settings.flag("normalizer.lowercase", False)
    if table := bytes(byte % 256 for byte in settings.list_of("precompiled_charsmap", int, default=[])):
        steps += [{"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()}]
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": vocabulary, "byte_fallback": False},
    }
