"""A folder's WordPiece tokenizer as GGUF metadata."""

from typing import Any

from gguf import TokenType

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE
from cera_wgpu.llm.text.tokenizers.wordpiece import SPECIALS


def wordpiece_metadata(folder: Folder) -> dict[str, Any]:
    """Returns the GGUF metadata of a folder's tokenizer.json or vocab.txt."""
    options, description = folder.settings("tokenizer_config.json"), folder.settings("tokenizer.json")
    model, normalizer = description.section("model"), description.section("normalizer")
    model.expect("type", "WordPiece", "an encoder's tokenizer other than WordPiece")
    model.expect("continuing_subword_prefix", "##", "another mark on the rest of a word")
    normalizer.expect("type", "BertNormalizer", "a normalizer other than BERT's")
    normalizer.expect("handle_chinese_chars", True, "keeping Chinese characters together")
    options.expect("tokenize_chinese_chars", True, "keeping Chinese characters together")
    options.expect("word_tokenizer_type", "basic", "a word splitter other than BERT's")
    description.section("pre_tokenizer").expect(
        "type", "BertPreTokenizer", "a word splitter other than BERT's"
    )
    if "tokenizer.json" in folder.files:
        added = description.list_of("added_tokens", dict, default=[])
        ids = dict(model.section("vocab").values)
        ids = {token.removeprefix("model.vocab."): id for token, id in ids.items()}
        ids |= {str(token.get("content")): token.get("id") for token in added}
    elif "vocab.txt" in folder.files:
        lines = folder.text("vocab.txt").rstrip().split("\n")
        added, ids = [], {line.removesuffix("\r"): id for id, line in enumerate(lines)}
    else:
        return {"tokenizer.ggml.model": "no_vocab"}
    if not all(type(id) is int and 0 <= id < 2 * len(ids) for id in ids.values()):
        raise FormatError(f"{folder.name}: the vocabulary must map its tokens to ids that count from 0")

    values: dict[str, Any] = {"model": "bert"}
    for name, (theirs, usual, _) in SPECIALS.items():
        token = options.get(f"{theirs}_token") or usual
        if (token := str(token.get("content") if isinstance(token, dict) else token)) in ids:
            values[f"{name}_token_id"] = ids[token]
        elif name in ("unknown", "bos", "seperator"):
            raise FormatError(f"{folder.name}: the vocabulary lacks its {theirs} token, {token!r:.80}")
    control = {token["id"] for token in added if token.get("special")}
    control |= {id for key, id in values.items() if key.endswith("_token_id")}
    if plain := [token.get("content") for token in added if not token.get("special")]:
        raise description.error(
            f"added tokens that are not special are not supported, such as {plain[0]!r:.80}"
        )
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
    values["normalizer.lowercase"] = lowercase or folder.settings("sentence_bert_config.json").flag(
        "do_lower_case", False
    )
    values["normalizer.strip_accents"] = options.flag(
        "strip_accents", normalizer.flag("strip_accents", lowercase)
    )
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
