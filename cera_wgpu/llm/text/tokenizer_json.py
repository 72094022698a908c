"""A tokenizer from tokenizer.json and the settings that transformers keeps beside it."""

from typing import Any

from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.loading.sources import Folder
from cera_wgpu.llm.text.tokenizer import Tokenizer, encoder, named_ends

BYTE_LEVEL_STEPS = {"ByteLevel"}
SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


def json_tokenizer(folder: Folder) -> Tokenizer | None:
    """None for a folder without tokenizer.json."""
    if "tokenizer.json" not in folder.files:
        return None
    description, options = folder.settings("tokenizer.json"), folder.settings("tokenizer_config.json")
    # Once the library has accepted the description, its parts have the expected types.
    encode = encoder(description.values, description.origin)
    model = description.section("model")
    model.expect("type", "BPE", "a tokenizer model other than BPE")
    added: list[dict[str, Any]] = description.get("added_tokens") or []
    ids: dict[str, int] = model.get("vocab") | {token["content"]: token["id"] for token in added}
    control = frozenset(token["id"] for token in added if token.get("special"))
    byte_level = _is_byte_level(description)

    def token_id(key: str) -> int | None:
        token = options.get(key) or folder.settings("special_tokens_map.json").get(key)
        text = token.get("content") if isinstance(token, dict) else token
        if text is not None and (not isinstance(text, str) or text not in ids):
            raise options.error(f"{key} is {text!r:.80}, which is no token")
        return ids.get(text) if text else None

    bos, eos = token_id("bos_token"), token_id("eos_token")
    bare, wrapped = encode("a"), encode("a", True)
    if adds_first := bool(bare) and wrapped[0] != bare[0]:
        bos = wrapped[0]
    tokens = {id: token for token, id in ids.items()}
    return Tokenizer(
        encode=encode,
        tokens=tokens,
        literal=frozenset(token["id"] for token in added),
        control=control,
        byte_level=byte_level,
        space_prefix=bool(bare) and tokens[bare[0]].startswith(("▁", "Ġ")),
        bos=bos,
        eos=eos,
        add_bos=adds_first or options.flag("add_bos_token", False),
        ends=frozenset(named_ends(ids, control) | ({eos} if eos is not None else set())),
        chat_template=_chat_template(folder, options),
    )


def configured_ends(folder: Folder) -> frozenset[int]:
    ends: set[int] = set()
    for settings in map(folder.settings, ("config.json", "generation_config.json")):
        value = settings.get("eos_token_id")
        ends.update([value] if type(value) is int else settings.list_of("eos_token_id", int, default=[]))
    return frozenset(ends)


def _is_byte_level(description: Settings) -> bool:
    decoder = description.get("decoder") or {}
    steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if not (steps == BYTE_LEVEL_STEPS or steps <= SENTENCEPIECE_STEPS):
        raise description.unsupported("decoder", "a tokenizer that is neither byte-level nor SentencePiece")
    return steps == BYTE_LEVEL_STEPS


def _chat_template(folder: Folder, options: Settings) -> str:
    if "chat_template.jinja" in folder.files:
        return folder.read("chat_template.jinja").decode(errors="replace")
    if isinstance(options.get("chat_template"), list):
        named = (t for t in options.list_of("chat_template", dict) if t.get("name") == "default")
        return Settings(next(named, {}), options.origin).text("template", "")
    return options.text("chat_template", "")
