"""A folder's WordPiece or Unigram tokenizer as GGUF metadata."""

from base64 import b64decode
from typing import Any

from gguf import TokenType

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.encoders import UNIGRAM, WORDPIECE
from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE

# GGUF's names, with transformers' names, and their usual spellings in WordPiece and in Unigram.
SPECIALS = {
    "padding": ("pad", "[PAD]", "<pad>"),
    "unknown": ("unk", "[UNK]", "<unk>"),
    "bos": ("cls", "[CLS]", "<s>"),
    "seperator": ("sep", "[SEP]", "</s>"),  # the format's own spelling
    "mask": ("mask", "[MASK]", "<mask>"),
}


def encoder_vocabulary(folder: Folder) -> dict[str, Any]:
    """Returns the GGUF metadata of a folder's tokenizer.json or vocab.txt."""
    if "tokenizer.json" not in folder.files and "vocab.txt" not in folder.files:
        if "sentencepiece.bpe.model" in folder.files:
            raise FormatError(
                f"{folder.name} lacks tokenizer.json, which transformers' save_pretrained writes"
            )
        return {"tokenizer.ggml.model": "no_vocab"}
    model = folder.settings("tokenizer.json").section("model")
    unigram = (
        model.get("type") in (None, "Unigram") and type(model.get("vocab")) is list
    )  # old files name no type
    values = _unigram(folder) if unigram else _wordpiece(folder)
    if folder.settings("sentence_bert_config.json").flag("do_lower_case", False):
        values["normalizer.lowercase"] = True
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _special_ids(folder: Folder, ids: dict[str, int], unigram: bool) -> dict[str, int]:
    options, found = folder.settings("tokenizer_config.json"), {}
    for name, (theirs, *usual) in SPECIALS.items():
        token = options.get(f"{theirs}_token") or usual[unigram]
        if (token := str(token.get("content") if isinstance(token, dict) else token)) in ids:
            found[f"{name}_token_id"] = ids[token]
        elif name in ("unknown", "bos", "seperator"):
            raise FormatError(f"{folder.name}: the vocabulary lacks its {theirs} token, {token!r:.80}")
    return found


def _added(description: Settings) -> list[dict[str, Any]]:
    added = description.list_of("added_tokens", dict, default=[])
    if plain := [token.get("content") for token in added if not token.get("special")]:
        raise description.error(
            f"added tokens that are not special are not supported, such as {plain[0]!r:.80}"
        )
    return added


def _steps(description: Settings, key: str, plural: str) -> list[Settings]:
    """Returns the steps of the normalizer or the pre-tokenizer, which can be one or a Sequence."""
    whole = description.section(key)
    listed = whole.list_of(plural, dict, default=[description.get(key)] if whole.values else [])
    return [Settings(step, f"{description.origin}: a step of its {key}") for step in listed]


def _unigram(folder: Folder) -> dict[str, Any]:
    description = folder.settings("tokenizer.json")
    model = description.section("model")
    model.expect("byte_fallback", False, "a Unigram vocabulary with bytes")
    pieces = model.list_of("vocab", list)
    if not all(len(p) == 2 and type(p[0]) is str and type(p[1]) in (float, int) for p in pieces):
        raise model.error("model.vocab must be a list of tokens with their scores")
    tokens, scores, control = [token for token, _ in pieces], [float(score) for _, score in pieces], set()
    for token in _added(description):
        id, content = token.get("id"), str(token.get("content"))
        if id == len(tokens):
            tokens, scores = [*tokens, content], [*scores, 0.0]
        if type(id) is not int or not 0 <= id < len(tokens) or tokens[id] != content:
            raise description.error(f"the added token {content!r:.80} does not have the id {id!r:.80}")
        control.add(id)
    named = _special_ids(folder, {token: id for id, token in enumerate(tokens)}, True)
    kinds = dict.fromkeys([*control, *named.values()], TokenType.CONTROL)
    kinds[named["unknown_token_id"]] = TokenType.UNKNOWN
    values = {
        "model": UNIGRAM,
        "tokens": tokens,
        "scores": scores,
        "token_type": [int(kinds.get(id, TokenType.NORMAL)) for id in range(len(tokens))],
        "eos_token_id": named["seperator_token_id"],
        **dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True),
        **dict.fromkeys(("add_space_prefix", "remove_extra_whitespaces"), True),
    }
    # Files drop extra spaces in several ways, and transformers puts SentencePiece's own in their place.
    for step in _steps(description, "normalizer", "normalizers"):
        if step.get("type") == "Precompiled":
            try:
                table = b64decode(step.text("precompiled_charsmap", ""))
            except ValueError:
                raise step.error("precompiled_charsmap is not base64") from None
            values |= {"precompiled_charsmap": list(table)} if table else {}
        elif step.get("type") != "Strip" and step.get("pattern") != {"Regex": " {2,}"}:
            raise step.unsupported("type", "this step before a Unigram tokenizer")
    cuts = [
        s for s in _steps(description, "pre_tokenizer", "pretokenizers") if s.get("type") != "WhitespaceSplit"
    ]
    if [step.get("type") for step in cuts] != ["Metaspace"]:
        raise description.unsupported("pre_tokenizer", "a word splitter other than SentencePiece's")
    for key, usual in {"replacement": SPACE, "add_prefix_space": True, "prepend_scheme": "always"}.items():
        cuts[0].expect(key, usual, "another mark at the start of a word")
    return values | named


def _wordpiece(folder: Folder) -> dict[str, Any]:
    options, description = folder.settings("tokenizer_config.json"), folder.settings("tokenizer.json")
    model, normalizer = description.section("model"), description.section("normalizer")
    model.expect("type", "WordPiece", "an encoder's tokenizer other than WordPiece or Unigram")
    model.expect("continuing_subword_prefix", "##", "another mark on the rest of a word")
    normalizer.expect("type", "BertNormalizer", "a normalizer other than BERT's")
    normalizer.expect("handle_chinese_chars", True, "keeping Chinese characters together")
    options.expect("tokenize_chinese_chars", True, "keeping Chinese characters together")
    options.expect("word_tokenizer_type", "basic", "a word splitter other than BERT's")
    description.section("pre_tokenizer").expect(
        "type", "BertPreTokenizer", "a word splitter other than BERT's"
    )
    if "tokenizer.json" in folder.files:
        added, vocabulary = _added(description), model.section("vocab")
        ids = {token: vocabulary.get(token) for token in vocabulary.names()}
        ids |= {str(token.get("content")): token.get("id") for token in added}
    else:
        lines = folder.text("vocab.txt").rstrip().split("\n")
        added, ids = [], {line.removesuffix("\r"): id for id, line in enumerate(lines)}
    if not all(type(id) is int and 0 <= id < 2 * len(ids) for id in ids.values()):
        raise FormatError(f"{folder.name}: the vocabulary must map its tokens to ids that count from 0")

    named = _special_ids(folder, ids, False)
    values: dict[str, Any] = {"model": WORDPIECE, **named}
    control = {token["id"] for token in added} | set(named.values())
    by_id = {id: token for token, id in ids.items()}
    tokens = [by_id.get(id, f"[PAD{id}]") for id in range(max(by_id) + 1)]
    values["tokens"] = [
        token if id in control else token[2:] if token.startswith("##") and token[2:] else SPACE + token
        for id, token in enumerate(tokens)
    ]
    values["token_type"] = [
        int(TokenType.CONTROL if id in control else TokenType.NORMAL) for id in range(len(tokens))
    ]
    # tokenizer_config.json wins, as in transformers.
    lowercase = options.flag("do_lower_case", normalizer.flag("lowercase", True))
    accents = options.flag("strip_accents", normalizer.flag("strip_accents", lowercase))
    return values | {"normalizer.lowercase": lowercase, "normalizer.strip_accents": accents}
