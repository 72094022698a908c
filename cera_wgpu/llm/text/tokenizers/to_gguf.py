"""A folder's BPE tokenizer as the GGUF metadata that gives the same ids."""

import logging
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.tokenizers.from_gguf import NAMED_TOKENS, gguf_tokenizer
from cera_wgpu.llm.text.tokenizers.pretokenizers import PRETOKENIZERS, Pretokenizer
from cera_wgpu.llm.text.tokenizers.tokenizer import BYTE_CHARACTERS, BYTE_TOKEN, Tokenizer, encoder

# GGUF names its pre-tokenizer, so the one is looked for that cuts this text as the folder's does.
PROBE = (
    "Hello world! It's I'LL we'VE camelCase HTTPServer 1 22 333 4444 1234567 3.14 x2 ٣٤ ½ a/b //\n/ "
    "$5+<a>=`b`|~^\n\n \n  indented\t\ttabs\r\n end.\n\n\n((x)), ...?!\n     (y)   \n naïve ÉCOLE "
    "привет 中文，かなカナ。한국어 नमस्ते ภาษาไทย 🙂🙂 #tag @name _under_score  "
)
# llama.cpp's converter gives gpt-oss and Phi-4-mini the second name, and many builds do not know the first.
USUAL_NAMES = {"inkling2": "gpt-4o"}


def gguf_vocabulary(
    folder: Folder, tokenizer: Tokenizer | None, size: int, ends: frozenset[int]
) -> dict[str, Any]:
    """Returns the metadata for a vocabulary of `size` tokens, in which `ends` end a generation."""
    if tokenizer is None:
        logging.getLogger("cera_wgpu").warning(
            "%s has no tokenizer.json, so the saved model has no vocabulary and takes only ids", folder.name
        )
        return {"tokenizer.ggml.model": "no_vocab"}
    description = folder.settings("tokenizer.json")
    tokens = [tokenizer.tokens.get(id, f"[PAD{id}]") for id in range(size)]
    ids = {token: id for id, token in enumerate(tokens)}
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in description.get("model")["merges"]
    ]
    values: dict[str, Any] = {
        "tokens": tokens,
        "token_type": [int(_kind(tokenizer, id)) for id in range(size)],
    }
    named = {
        key: ids.get(tokenizer.named_tokens.get(f"{name}_token", "")) for name, key in NAMED_TOKENS.items()
    }
    named |= {"bos": tokenizer.bos, "eos": tokenizer.eos}
    # Those that neither the file's eos nor their spelling would make an end.
    others = sorted(id for id in ends - tokenizer.ends if 0 <= id < size)
    named |= dict(zip([key for key in ("eos", "eot", "eom") if named.get(key) is None], others))
    values |= {f"{key}_token_id": id for key, id in named.items() if id is not None and key != "cls"}
    values |= {"add_bos_token": tokenizer.add_bos, "add_space_prefix": tokenizer.space_prefix}
    if suppressed := sorted(id for id in tokenizer.suppressed if 0 <= id < size):
        values["suppress_tokens"] = suppressed
    if tokenizer.byte_level:
        values |= {"model": "gpt2", "pre": _pretokenizer_name(description)}
        values |= {"merges": [" ".join(pair) for pair in merges], "clean_spaces": False}
        if tokenizer.encode("e\u0301") == tokenizer.encode("é"):
            values["normalizer.nfc"] = True
    else:  # SentencePiece merges the pair whose token has the highest score
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        values |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
    templates = {"chat_template": tokenizer.chat_template, "chat_template.tool_use": tokenizer.tool_template}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    metadata |= {f"tokenizer.{key}": template for key, template in templates.items() if template}
    saved = gguf_tokenizer(Settings(metadata, description.origin))
    if not saved or saved.encode(PROBE) != tokenizer.encode(PROBE) or not saved.ends >= set(others):
        raise _no_equivalent(description)
    return metadata


def _no_equivalent(description: Settings) -> FormatError:
    return description.error("GGUF has no tokenizer that is known to give this one's ids")


def _kind(tokenizer: Tokenizer, id: int) -> TokenType:
    if id not in tokenizer.tokens:
        return TokenType.UNUSED
    if id in tokenizer.literal:
        return TokenType.CONTROL if id in tokenizer.control else TokenType.USER_DEFINED
    is_byte = not tokenizer.byte_level and BYTE_TOKEN.fullmatch(tokenizer.tokens[id])
    return TokenType.BYTE if is_byte else TokenType.NORMAL


def _pretokenizer_name(description: Settings) -> str:
    """Compares the cuts themselves, through a vocabulary in which every stretch of the probe is a token."""
    spelled = "".join(BYTE_CHARACTERS[byte] for byte in PROBE.encode())
    stretches = {
        spelled[i:j] for i in range(len(spelled)) for j in range(i + 1, min(i + 64, len(spelled)) + 1)
    }
    vocabulary = {token: id for id, token in enumerate(sorted(stretches | set(BYTE_CHARACTERS)))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True}

    def cuts(cutter: object) -> list[int]:
        whole = {"version": "1.0", "added_tokens": [], "pre_tokenizer": cutter, "model": model}
        return encoder(whole, description.origin)(PROBE)

    wanted = cuts(description.get("pre_tokenizer"))
    whole_words = description.section("model").flag("ignore_merges", False)
    for name, pre in sorted(_families(), key=lambda family: family[1].whole_words != whole_words):
        if cuts(pre.description()) == wanted:
            return USUAL_NAMES.get(name, name)
    raise _no_equivalent(description)


def _families() -> Iterator[tuple[str, Pretokenizer]]:
    """Each byte-level pre-tokenizer once, under its first name."""
    first: dict[Pretokenizer, str] = {}
    for name, pre in PRETOKENIZERS.items():
        if pre.byte_level and first.setdefault(pre, name) == name:
            yield name, pre
