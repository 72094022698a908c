"""A tokenizer from a GGUF file's metadata, which gives the ids that llama.cpp gives."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from string import whitespace
from typing import Any, TypeVar

from gguf import TokenType

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.pretokenizers import PRETOKENIZERS, Pretokenizer, lowered
from cera_wgpu.llm.text.tokenizers.sentencepiece import sentencepiece_encoder
from cera_wgpu.llm.text.tokenizers.tokenizer import (
    BYTE_CHARACTERS,
    FRAMING_TOKEN,
    SPACE,
    Parts,
    Tokenizer,
    encoder,
    named_ends,
)

Encode = Callable[[str], list[int]]
Key = TypeVar("Key")

# The names that a chat template has for tokens, and the file's. "seperator" is the format's own spelling.
NAMED_TOKENS = {"unk": "unknown", "sep": "seperator", "pad": "padding", "cls": "cls", "mask": "mask"}
END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
STAND_IN = "an unknown character"  # which no word spells
MASK_TAKES_SPACE = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert")


def gguf_tokenizer(metadata: Settings) -> Tokenizer | None:
    """Returns the file's tokenizer, or None for a model without a vocabulary."""
    settings = metadata.under("tokenizer.ggml")
    if settings.text("model", "no_vocab") in ("no_vocab", "none"):
        return None
    pre = _pretokenizer(settings)
    tokens: list[str] = settings.list_of("tokens", str)
    ids = {token: id for id, token in enumerate(tokens) if token}
    kinds = per_token(settings, "token_type", [1] * len(tokens), int)

    def token_id(name: str, default: int | None = None) -> int | None:
        id = settings.get(f"{name}_token_id")
        if id is not None and (type(id) is not int or not 0 <= id < len(tokens)):
            raise settings.error(f"{settings.prefix}{name}_token_id is {id!r:.80}, which is no token")
        return default if id is None and default is not None and default < len(tokens) else id

    bos, eos = (token_id("bos"), token_id("eos")) if pre else (token_id("bos", 1), token_id("eos", 2))
    # Gemma 4 needs its BOS token, which the first files of it did not ask for.
    add_bos = settings.flag("add_bos_token", not pre or pre.add_bos) or pre is PRETOKENIZERS["gemma4"]
    if add_bos and bos is None:
        raise settings.error("the model wants a BOS token, but tokenizer.ggml.bos_token_id is missing")

    def of_kind(*wanted: TokenType) -> frozenset[int]:
        return frozenset(compress(range(len(kinds)), map(set(wanted).__contains__, kinds)))

    control, added = of_kind(TokenType.UNKNOWN, TokenType.CONTROL), of_kind(TokenType.USER_DEFINED)
    ends = named_ends(ids, control)
    control |= ends | {id for id in added if FRAMING_TOKEN.fullmatch(tokens[id])}
    literal = control | added

    # Without the control tokens, so that no merge can make one out of text.
    ordinary = _without(ids, (tokens[id] for id in control if ids.get(tokens[id]) == id))
    space_prefix = not pre and settings.flag("add_space_prefix", True)
    plain = _plain_encoder(settings, ordinary, len(tokens), pre, space_prefix)
    # Phi-3's special tokens swallow the white space after them, which no key says.
    stripping: frozenset[int] = frozenset()
    if pre is None and re.search("(?i)phi[- ]?3", metadata.text("general.name", "")):
        stripping = literal - {ids.get(token) for token in ("<unk>", "<s>", "<|endoftext|>")}
    mask = ids.get("<mask>") if settings.get("pre") in MASK_TAKES_SPACE else None
    encode = _with_specials(plain, {tokens[id]: id for id in sorted(literal)}, stripping, mask)

    listed = [
        id for id in settings.list_of("eos_token_ids", int, default=[]) if 0 <= id < len(tokens)
    ]  # Ollama's
    named = {"bos": bos, "eos": eos} | {n: settings.get(f"{key}_token_id") for n, key in NAMED_TOKENS.items()}
    return Tokenizer(
        encode=lambda text: encode([text]),
        encode_parts=_with_specials(
            plain, {tokens[id]: id for id in sorted(literal - control)}, stripping, mask
        ),
        tokens=_without(dict(enumerate(tokens)), of_kind(TokenType.UNUSED) - literal),
        literal=literal,
        control=control,
        byte_level=pre is not None and pre.byte_level,
        space_prefix=space_prefix,
        bos=bos,
        eos=eos,
        add_bos=add_bos,
        appended=(eos,) if eos is not None and settings.flag("add_eos_token", False) else (),
        ends=frozenset(id for id in (*ends, *listed, eos, *map(token_id, END_KEYS)) if id is not None),
        suppressed=frozenset(settings.list_of("suppress_tokens", int, default=[])),
        chat_template=metadata.text("tokenizer.chat_template", ""),
        tool_template=metadata.text("tokenizer.chat_template.tool_use", ""),
        named_tokens={
            f"{name}_token": tokens[id]
            for name, id in named.items()
            if type(id) is int and 0 <= id < len(tokens)
        },
    )


def _without(entries: dict[Key, Any], keys: Iterable[Key]) -> dict[Key, Any]:
    """For a vocabulary, copying and deleting is far faster than filtering."""
    kept = entries.copy()
    for key in keys:
        del kept[key]
    return kept


def _pretokenizer(settings: Settings) -> Pretokenizer | None:
    """None stands for SentencePiece."""
    model = settings.choice("model", ("gpt2", "llama", "gemma4", "whitespace"), "tokenizer model")
    if model != "gpt2":
        return PRETOKENIZERS.get(model)
    settings.expect("metaspace.prepend_scheme", "never", "a space before the text in a BPE vocabulary")
    return PRETOKENIZERS[settings.choice("pre", PRETOKENIZERS, "pre-tokenizer")]


def per_token(settings: Settings, key: str, default: list[Any], *kinds: type) -> list[Any]:
    values = settings.list_of(key, *kinds, default=default)
    if len(values) != len(default):
        raise settings.error(f"{settings.prefix}{key} has {len(values)} values for {len(default)} tokens")
    return values


def _plain_encoder(
    settings: Settings, ids: dict[str, int], count: int, pre: Pretokenizer | None, space_prefix: bool
) -> Encode:
    """Returns an encoder for the text between special tokens."""
    if pre is None:
        pieces = sentencepiece_encoder(ids, per_token(settings, "scores", [0.0] * count, float, int))
        return lambda text: pieces((" " * space_prefix + text).replace(" ", SPACE))

    # A byte that has no token gets a stand-in, which keeps its neighbours apart and is then dropped.
    alphabet = BYTE_CHARACTERS if pre.byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    missing = {symbol: count + i for i, symbol in enumerate(s for s in alphabet if s not in ids)}
    pairs = (merge.partition(" ")[::2] for merge in settings.list_of("merges", str))
    model: dict[str, Any] = {
        "type": "BPE",
        "vocab": ids | missing,
        "merges": [
            (left, right) for left, right in pairs if left in ids and right in ids and left + right in ids
        ],
        "ignore_merges": pre.whole_words,
        "byte_fallback": not pre.byte_level,
    }
    if pre.unknown:
        unknown = settings.get("unknown_token_id")
        if type(unknown) is not int or not 0 <= unknown < count:
            raise settings.error(f"{settings.prefix}unknown_token_id is {unknown!r:.80}, which is no token")
        vocabulary = {token: id for token, id in ids.items() if id != unknown} | {STAND_IN: unknown}
        model |= {"vocab": vocabulary, "unk_token": STAND_IN, "byte_fallback": False, "fuse_unk": False}
    merge = encoder(
        {"version": "1.0", "added_tokens": [], "pre_tokenizer": pre.description(), "model": model},
        settings.origin,
    )
    nfc = settings.flag("normalizer.nfc", False)
    lowercase = settings.get("model") == "whitespace" and settings.flag("normalizer.lowercase", False)

    def encode(text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text) if nfc else text
        return [id for id in merge(pre.rewrite(lowered(text) if lowercase else text)) if id < count]

    return encode


def _with_specials(
    plain: Encode, specials: Mapping[str, int], stripping: frozenset[int], mask: int | None
) -> Callable[[Parts], list[int]]:
    """Cuts out the special tokens, longest first, and encodes each stretch between them by itself.

    The tokens of `stripping` swallow the white space after them, and `mask` swallows that before it.
    """
    ordered = sorted(filter(None, specials), key=lambda token: -len(token.encode()))

    def cut(part: str | int, token: str) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        return [piece for stretch in part.split(token) for piece in (specials[token], stretch)][1:]

    def encode(parts: Parts) -> list[int]:
        whole = "".join(part for part in parts if isinstance(part, str))
        for token in filter(whole.__contains__, ordered):
            parts = [piece for part in parts for piece in cut(part, token)]
        ids: list[int] = []
        for before, part, after in zip([None, *parts], parts, [*parts[1:], ""]):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip(whitespace) if before in stripping else part
            if text := text.rstrip(whitespace) if after == mask else text:
                ids += plain(text)
        return ids

    return encode
