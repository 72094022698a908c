"""A tokenizer from tokenizer.json and the settings that transformers keeps beside it."""

import secrets
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.tokenizer import (
    BYTE_TOKEN,
    FRAMING_TOKEN,
    SPACE,
    Parts,
    Tokenizer,
    encoder,
    named_ends,
)

BYTE_LEVEL_STEPS = {"ByteLevel"}
SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}
TOKEN_FLAGS = ("special", "single_word", "lstrip", "rstrip", "normalized")
LARGEST_ID = (1 << 22) - 1  # the library keeps tables that are indexed by id


def json_tokenizer(folder: Folder) -> Tokenizer | None:
    """Returns the folder's tokenizer, or None if it has no tokenizer.json."""
    if "tokenizer.json" not in folder.files:
        return None
    description, options = folder.settings("tokenizer.json"), folder.settings("tokenizer_config.json")
    model = description.section("model")
    model.expect("type", "BPE", "a tokenizer model other than BPE")
    added = _added_tokens(description, options)
    ids = _vocabulary(model, added)
    ends = named_ends(ids, frozenset(id for id, token in added.items() if token["special"]))
    framing = {id for id, token in added.items() if FRAMING_TOKEN.fullmatch(token["content"])}
    control = frozenset(id for id, token in added.items() if token["special"] or id in ends or id in framing)

    # The library numbers the added tokens that are not in the vocabulary by itself, so all are put in it.
    whole = {
        **description.values,
        "added_tokens": list(added.values()),
        "model": description.get("model") | {"vocab": ids},
    }
    encode = encoder(whole, description.origin)
    named = _named_tokens(folder, options)
    for key in "bos_token", "eos_token":
        if key in named and named[key] not in ids:
            raise options.error(f"{key} is {named[key]!r:.80}, which is no token")
    bos, eos = (ids[named[key]] if key in named else None for key in ("bos_token", "eos_token"))
    tokens = {id: token for token, id in ids.items()} | {id: token["content"] for id, token in added.items()}
    bare, wrapped = encode("a"), encode("a", True)
    if adds_first := bool(bare and wrapped) and wrapped[0] != bare[0]:
        bos = wrapped[0]
    templates, byte_level = _chat_templates(folder, options), _is_byte_level(description)
    # Gemma's runs of spaces are added tokens, and are spelled as SentencePiece spells the others.
    coded = {
        id for id in added if not byte_level and (SPACE in tokens[id] or BYTE_TOKEN.fullmatch(tokens[id]))
    }
    generation = folder.settings("generation_config.json")
    return Tokenizer(
        encode=encode,
        encode_parts=_parts_encoder(encode, whole, {id: tokens[id] for id in control}, description.origin),
        tokens=tokens,
        literal=control | frozenset(added.keys() - coded),
        control=control,
        byte_level=byte_level,
        space_prefix=bool(bare) and tokens.get(bare[0], "").startswith((SPACE, "Ġ")),
        bos=bos,
        eos=eos,
        add_bos=adds_first or options.flag("add_bos_token", False),
        ends=frozenset(ends | ({eos} if eos is not None else set())),
        suppressed=frozenset(generation.list_of("suppress_tokens", int, default=[])),
        chat_template=templates.get("default", ""),
        tool_template=templates.get("tool_use", ""),
        named_tokens=named,
        appended=tuple(wrapped[adds_first + len(bare) :]),
    )


def configured_ends(folder: Folder) -> frozenset[int]:
    ends: set[int] = set()
    for settings in map(folder.settings, ("config.json", "generation_config.json")):
        value = settings.get("eos_token_id")
        ends.update([value] if type(value) is int else settings.list_of("eos_token_id", int, default=[]))
    return frozenset(ends)


def _added_tokens(description: Settings, options: Settings) -> dict[int, dict[str, Any]]:
    """Either file can declare a token. Where both do, tokenizer_config.json wins, as in transformers."""
    listed = description.list_of("added_tokens", dict, default=[])
    declared = [
        (token.get("id"), Settings(token, f"{description.origin}: an added token")) for token in listed
    ]
    decoder = options.section("added_tokens_decoder")
    for key in options.get("added_tokens_decoder") or {}:
        declared.append((int(key) if key.isdecimal() and len(key) < 10 else key, decoder.section(key)))
    added = {}
    for id, token in declared:
        if type(id) is not int or not 0 <= id <= LARGEST_ID:
            raise token.error(f"{id!r:.80} is no token's id")
        flags = {flag: token.flag(flag, False) for flag in TOKEN_FLAGS}
        added[id] = {"id": id, "content": token.text("content"), **flags}
    return dict(sorted(added.items()))


def _vocabulary(model: Settings, added: Mapping[int, Mapping[str, Any]]) -> dict[str, int]:
    ids = model.get("vocab")
    if type(ids) is not dict or not all(type(id) is int and 0 <= id <= LARGEST_ID for id in ids.values()):
        raise model.error(f"model.vocab must map tokens to ids from 0 to {LARGEST_ID}")
    kept = {token: id for token, id in ids.items() if id not in added}
    return kept | {token["content"]: id for id, token in added.items()}


def _parts_encoder(
    encode: Callable[[str], list[int]], whole: Mapping[str, Any], control: Mapping[int, str], origin: object
) -> Callable[[Parts], list[int]]:
    """A text that spells a control token goes to a second encoder, in which those have secret names."""
    secret = secrets.token_hex(16)
    aliases = {id: f"<{secret}{id}>" for id in control}

    @cache
    def aliased() -> Callable[[str], list[int]]:
        model = whole["model"]
        ids = {aliases.get(id, token): id for token, id in model["vocab"].items()}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        changes: dict[str, Any] = {
            "vocab": ids,
            "merges": [pair for pair in pairs if all(token in ids for token in (*pair, "".join(pair)))],
            "unk_token": aliases.get(model["vocab"].get(model.get("unk_token")), model.get("unk_token")),
        }
        added = [t | {"content": aliases.get(t["id"], t["content"])} for t in whole["added_tokens"]]
        return encoder(
            {**whole, "added_tokens": added, "model": model | changes, "post_processor": None}, origin
        )

    def encode_parts(parts: Parts) -> list[int]:
        ids = encode("".join(part if isinstance(part, str) else control[part] for part in parts))
        if [id for id in ids if id in control] == [part for part in parts if isinstance(part, int)]:
            return ids
        return aliased()("".join(part if isinstance(part, str) else aliases[part] for part in parts))

    return encode_parts


def _named_tokens(folder: Folder, options: Settings) -> dict[str, str]:
    """Returns bos_token, pad_token and a model's own, such as image_token."""
    values = {**folder.settings("special_tokens_map.json").values}
    for source in (
        options.values,
        options.get("extra_special_tokens"),
        options.get("model_specific_special_tokens"),
    ):
        if isinstance(source, dict):
            values |= {key: value for key, value in source.items() if value is not None}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    for key in "bos_token", "eos_token":
        if not isinstance(texts.get(key), str | None):
            raise options.error(f"{key} is {texts[key]!r:.80}, which is no token")
    return {key: text for key, text in texts.items() if key.endswith("_token") and text and type(text) is str}


def _is_byte_level(description: Settings) -> bool:
    decoder = description.section("decoder")
    listed = decoder.list_of("decoders", dict, default=[{"type": decoder.get("type")}])
    steps = {str(step.get("type")) for step in listed}
    if not (steps == BYTE_LEVEL_STEPS or steps <= SENTENCEPIECE_STEPS):
        raise description.unsupported("decoder", "a tokenizer that is neither byte-level nor SentencePiece")
    return steps == BYTE_LEVEL_STEPS


def _chat_templates(folder: Folder, options: Settings) -> dict[str, str]:
    """Returns the templates by name. Files of their own win over those inside a JSON file."""
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if own := {name: folder.text(file) for name, file in files.items() if file in folder.files}:
        return own
    if options.get("chat_template") is None:
        options = folder.settings("chat_template.json")  # a model with a vision tower keeps it here
    if not isinstance(options.get("chat_template"), list):
        return {"default": options.text("chat_template", "")}
    listed = (Settings(template, options.origin) for template in options.list_of("chat_template", dict))
    return {template.text("name"): template.text("template") for template in listed}
