"""A model's text side, the same whichever kind of file it came from."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from cera_wgpu.errors import FormatError, LimitError
from cera_wgpu.llm.extras import extra

SPACE = "▁"  # SentencePiece's
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
LONGEST_BLANK_RUN = 500_000  # the library's regular expressions give up at a million

# Byte-level BPE spells a printable byte as itself, and the others with the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_CHARACTERS = [chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256)]
_BYTES = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}

# Files often name only one of the tokens that end a turn, a document or a source file.
END_TOKENS = """
    <|endoftext|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|end|> <|return|>
    <|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> <EOT> _<EOT>
    [EOT] [EOS] [e~[ <｜end▁of▁sentence｜> <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|>
    <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|> <|plamo:file_separator|>
""".split()  # noqa: SIM905
# Tokens that frame a turn, though files mark some as text: by mistake, or for llama.cpp's parsers to see.
FRAMING_TOKEN = re.compile(r"<[|｜].+[|｜]>|<\|(tool_call|channel)>|<(tool_call|tool_response|channel)\|>")

Parts: TypeAlias = Sequence[str | int]


@dataclass(frozen=True, repr=False, eq=False)
class Tokenizer:
    """Text comes from each token's bytes, so a stream can tell an unfinished character from a bad one."""

    encode: Callable[[str], list[int]]  # parses special tokens, adds none
    encode_parts: Callable[[Parts], list[int]]  # of control tokens' ids, and texts that never give one
    tokens: Mapping[int, str]  # as the vocabulary spells them
    literal: frozenset[int]  # tokens whose spelling is their text
    control: frozenset[int]  # literal tokens that a reply does not show
    byte_level: bool  # or else SentencePiece
    space_prefix: bool  # `encode` puts a space before the text
    bos: int | None
    eos: int | None
    add_bos: bool
    ends: frozenset[int]
    suppressed: frozenset[int]  # tokens that a reply never has
    chat_template: str
    tool_template: str  # replaces `chat_template` in a chat with tools, if there is one
    named_tokens: Mapping[str, str]  # "bos_token" and the like, for the template
    appended: tuple[int, ...] = ()  # to a text that is embedded

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The control tokens by their spelling."""
        return {self.tokens[id]: id for id in sorted(self.control) if self.tokens[id]}

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.tokens.values()), default=1)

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
        return self.with_bos(self.encode(text))

    def with_bos(self, ids: list[int]) -> list[int]:
        return [self.bos, *ids] if self.add_bos and self.bos is not None and ids[:1] != [self.bos] else ids


def named_ends(ids: Mapping[str, int], control: frozenset[int]) -> set[int]:
    """Returns the tokens that end a reply by their spelling alone, as in llama.cpp."""
    ends = {token for token in END_TOKENS if token in ids}
    if ends >= {"<|return|>", "<|call|>"} or ends >= {"<|calls|>", "<|flush|>"}:
        ends.discard("<|end|>")  # it closes one message of a reply, such as the reasoning
    # In Qwen's vocabulary "</s>" is ordinary text, as it is in HTML.
    return {ids[token] for token in ends} | ({ids["</s>"]} if ids.get("</s>") in control else set())


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise FormatError(f"expected a str, got a {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"the text is not valid Unicode: {error}") from None
    return text


@contextmanager
def _library_errors(subject: str) -> Iterator[None]:
    """Before 1.0 the library has no error type of its own, and a panic in it is not even an Exception."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise FormatError(f"{subject}: {error!s:.300}") from None


def encoder(description: Mapping[str, Any], origin: object) -> Callable[..., list[int]]:
    """The `tokenizers` library's encoder for a tokenizer.json, which all of its versions read."""
    library = extra("tokenizers")
    with _library_errors(f"{origin}: the tokenizer is not valid"):
        built = library.Tokenizer.from_str(json.dumps({**description, "truncation": None, "padding": None}))
        if hasattr(built, "compile"):  # from 1.0
            built = built.compile()

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > LONGEST_BLANK_RUN and max(map(len, re.split(r"\S+", text))) > LONGEST_BLANK_RUN:
            raise LimitError(f"the text has more than {LONGEST_BLANK_RUN} white space characters in a row")
        with _library_errors(f"{origin}: the tokenizer failed on this text"):
            return list(built.encode(text, add_special_tokens=add_special_tokens).ids)

    return encode
