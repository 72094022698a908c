"""A tokenizer from a GGUF file's metadata, which gives the ids that llama.cpp gives."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.text.pretokenizers import PRETOKENIZERS, Pretokenizer
from cera_wgpu.llm.text.tokenizer import BYTE_CHARACTERS, SPACE, Tokenizer, encoder, named_ends

Encode = Callable[[str], list[int]]


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def gguf_tokenizer(metadata: Settings) -> Tokenizer | None:
    """None for a model without a vocabulary."""
    settings = metadata.under("tokenizer.ggml")
    if settings.text("model", "no_vocab") in ("no_vocab", "none"):
        return None
    byte_level = settings.choice("model", ("gpt2", "llama"), "tokenizer model") == "gpt2"
    tokens: list[str] = settings.list_of("tokens", str)
    ids = {token: id for id, token in enumerate(tokens) if token}
    kinds = _per_token(settings, "token_type", [1] * len(tokens), int)

    def token_id(name: str, default: int | None = None) -> int | None:
        id = settings.get(f"{name}_token_id")
        if id is not None and (type(id) is not int or not 0 <= id < len(tokens)):
            raise settings.error(f"{settings.prefix}{name}_token_id is {id!r:.80}, which is no token")
        return default if id is None else id

    if byte_level:
        pre = PRETOKENIZERS[settings.choice("pre", PRETOKENIZERS, "pre-tokenizer")]
        bos, eos, add_bos, space_prefix = token_id("bos"), token_id("eos"), pre.add_bos, False
        plain = _byte_level(settings, ids, len(tokens), pre)
    else:
        bos, eos, add_bos = token_id("bos", 1), token_id("eos", 2), True
        space_prefix = settings.flag("add_space_prefix", True)
        plain = _sentencepiece(settings, ids, len(tokens), space_prefix)
    if (add_bos := settings.flag("add_bos_token", add_bos)) and bos is None:
        raise settings.error("the model wants a BOS token, but tokenizer.ggml.bos_token_id is missing")

    control = frozenset(id for id, kind in enumerate(kinds) if kind in (Kind.UNKNOWN, Kind.CONTROL))
    named = named_ends(ids, control)
    control |= named  # some converters left them unmarked
    literal = control | {id for id, kind in enumerate(kinds) if kind == Kind.USER_DEFINED}
    return Tokenizer(
        encode=_with_specials(plain, {tokens[id]: id for id in sorted(literal) if tokens[id]}),
        tokens={id: token for id, token in enumerate(tokens) if kinds[id] != Kind.UNUSED or id in literal},
        literal=literal,
        control=control,
        byte_level=byte_level,
        space_prefix=space_prefix,
        bos=bos,
        eos=eos,
        add_bos=add_bos,
        ends=frozenset(id for id in (*named, eos, token_id("eot"), token_id("eom")) if id is not None),
        chat_template=metadata.text("tokenizer.chat_template", ""),
    )


def _per_token(settings: Settings, key: str, default: list[Any], *kinds: type) -> list[Any]:
    values = settings.list_of(key, *kinds, default=default)
    if len(values) != len(default):
        raise settings.error(f"{settings.prefix}{key} has {len(values)} values for {len(default)} tokens")
    return values


def _bpe(
    settings: Settings,
    ids: dict[str, int],
    count: int,
    alphabet: Iterable[str],
    model: dict[str, Any],
    pre_tokenizer: dict[str, Any] | None,
) -> Encode:
    """A byte that has no token gets a stand-in, which keeps its neighbours apart and is then dropped."""
    missing = {symbol: count + i for i, symbol in enumerate(s for s in alphabet if s not in ids)}
    description: dict[str, Any] = {"version": "1.0", "added_tokens": [], "pre_tokenizer": pre_tokenizer}
    encode = encoder(
        description | {"model": {"type": "BPE", "vocab": ids | missing} | model}, settings.origin
    )
    return lambda text: [id for id in encode(text) if id < count]


def _byte_level(settings: Settings, ids: dict[str, int], count: int, pre: Pretokenizer) -> Encode:
    pairs = (merge.partition(" ")[::2] for merge in settings.list_of("merges", str))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    model = {"merges": merges, "ignore_merges": pre.whole_words}
    return _bpe(settings, ids, count, BYTE_CHARACTERS, model, {"type": "Sequence", "pretokenizers": steps})


def _sentencepiece(settings: Settings, ids: dict[str, int], count: int, space_prefix: bool) -> Encode:
    """SentencePiece joins the neighbours that make the best-scored token: BPE with every cut as a merge."""
    scores = _per_token(settings, "scores", [0.0] * count, float, int)
    longest = 256  # SentencePiece's own limit is 16 by default; trying every cut of a huge token would hang
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        if len(token) <= longest
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    # Among equal scores the leftmost pair wins, which in a run of spaces is the one with the longest left.
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))
    alphabet = (f"<0x{byte:02X}>" for byte in range(256))
    encode = _bpe(settings, ids, count, alphabet, {"merges": merges, "byte_fallback": True}, None)
    return lambda text: encode((" " * space_prefix + text).replace(" ", SPACE))


def _with_specials(plain: Encode, specials: dict[str, int]) -> Encode:
    """Cuts out the special tokens, longest first, and encodes each stretch between them by itself."""
    ordered = sorted(specials, key=lambda token: -len(token.encode()))

    def cut(part: str | int, token: str) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        return [piece for stretch in part.split(token) for piece in (specials[token], stretch)][1:]

    def encode(text: str) -> list[int]:
        parts: list[str | int] = [text]
        for token in filter(text.__contains__, ordered):
            parts = [piece for part in parts for piece in cut(part, token)]
        return [
            id for part in parts if part != "" for id in ([part] if isinstance(part, int) else plain(part))
        ]

    return encode
