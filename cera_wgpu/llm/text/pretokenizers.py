"""How byte-level BPE cuts text into words, under llama.cpp's names for `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # where the file does not say


_CONTRACTION = r"'(?:[sS]|[tT]|[rR][eE]|[vV][eE]|[mM]|[lL][lL]|[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")

_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3": Pretokenizer((_gpt4(r"\p{N}{1,3}"),), True, True),
    "smaug-bpe dbrx": Pretokenizer((_gpt4(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": Pretokenizer((_gpt4(r"\p{N}"),)),
    "smollm starcoder refact command-r minerva-7b": Pretokenizer((r"\p{N}", _GPT2)),
    "gpt-2 mpt olmo": Pretokenizer((_GPT2,)),
    "tekken": Pretokenizer((_TEKKEN,), True, True),
    "deepseek-coder": Pretokenizer(_DEEPSEEK_CODER),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
