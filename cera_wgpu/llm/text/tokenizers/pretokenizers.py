"""How BPE cuts text into words, under llama.cpp's names for `tokenizer.ggml.pre`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # where the file does not say
    byte_level: bool = True  # or else tokens are spelled in characters
    rewrite: Callable[[str], str] = str  # comes before the cuts
    keeps_spaces: bool = True
    unknown: bool = False  # a character that is no token gives the unknown token, and not its bytes

    def description(self) -> dict[str, Any]:
        """Returns its cuts as tokenizer.json has them."""
        steps: list[dict[str, Any]] = [{"type": "WhitespaceSplit"}] * (not self.keeps_spaces)
        steps += [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        if self.byte_level:
            steps += [
                {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
            ]
        return {"type": "Sequence", "pretokenizers": steps}


def lowered(text: str) -> str:
    """Each character by itself, so a final sigma stays an ordinary one."""
    return "".join(map(str.lower, text))


def _spelled_spaces(text: str) -> str:
    return text.replace(" ", SPACE)


def _space_before_lines(text: str) -> str:
    return re.sub(f"(?m)^(?=[^\n{SPACE}])", SPACE, _spelled_spaces(text))


def _lowered_with_single_spaces(text: str) -> str:
    return re.sub(r"[^\S\x1c-\x1f]+", " ", lowered(text))  # Python alone takes those four for white space


_CONTRACTION = r"'(?:[sS]|[tT]|[rR][eE]|[vV][eE]|[mM]|[lL][lL]|[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # 1234567 gives 1, 234 and 567
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_LINES = r"[^\n]+|\n+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_AFMOE_ASIAN = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_ASIAN = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    "[\u3105-\u312f]+"
)
# The cased letters of the Unicode version that DeepSeek's first vocabulary was made with.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _gpt4(
    digits: str, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_CONTRACTION}|{_LEAD}{letters}|{digits}|{signs}|{spaces}"


def _cased(rest: str, ending: str = f"(?:{_CONTRACTION})?", guard: str = "") -> str:
    """GPT-4o's words, which also end where a capital follows a small letter."""
    upper, lower = (rf"(?:{guard}[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}])" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{rest}|{_SPACES}"


def _deepseek(breaks: str = rf"[\r\n]*|{_SPACES}") -> str:
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{words}| ?[\p{{P}}\p{{S}}]+{breaks}"


def _cuts(*patterns: str, whole_words: bool = False, add_bos: bool = False) -> Pretokenizer:
    return Pretokenizer(patterns, whole_words, add_bos)


_PATH_SIGNS = rf"{_SIGNS}[\r\n/]*"
_GPT4O = _cased(f"{_DIGITS}|{_PATH_SIGNS}")
_TEKKEN = _cuts(_cased(f"{_DIGIT}|{_PATH_SIGNS}", ""), whole_words=True, add_bos=True)
_JAIS_SPACES = "|".join([r"\s*[\r\n]+", *(rf"\s{{{1 << n}}}(?!\S)" for n in range(9, 1, -1))])

_FAMILIES = {
    "default": _cuts(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": _cuts(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "gpt-2 mpt olmo jais trillion granite-docling exaone4 phi-2 gigachat a.x-4.0 mellum modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _cuts(_GPT2),
    "smollm starcoder refact command-r minerva-7b codeshell exaone mellum2": _cuts(_DIGIT, _GPT2),
    "chameleon": _cuts(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
        add_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": _cuts(
        _gpt4(_DIGITS), whole_words=True, add_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": _cuts(_gpt4(_DIGITS)),
    "glm4 glm5": _cuts(_gpt4(_DIGITS), whole_words=True),
    "jais-2": _cuts(_gpt4(_DIGITS, spaces=rf"{_JAIS_SPACES}|\s{{1,2}}(?!\S)|\s")),
    "k2-horizon": _cuts(_gpt4(_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+")),
    "minicpm5": _cuts(_DIGITS, _gpt4(r"\p{N}+"), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez stablelm2 kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _cuts(_gpt4(_DIGIT)),
    "qwen35": _cuts(_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _cuts(_gpt4(_DIGIT, signs=_SIGNS)),
    "ufakzeka": _cuts(_gpt4(_DIGIT).removeprefix(f"{_CONTRACTION}|")),
    "laguna": _cuts(_LINES, _gpt4(_DIGIT)),
    "exaone-moe": _cuts(_gpt4(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", rf"{_SIGNS}[\r\n/]?")),
    "tekken pixtral": _TEKKEN,
    "nemotron-3.5-embed": _TEKKEN._replace(rewrite=partial(re.compile("(?<=[<[])\u200c").sub, "")),
    "tekken-num3": _cuts(_cased(f"{_THOUSANDS}|{_PATH_SIGNS}", ""), whole_words=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _cuts(_GPT4O),
    "inkling2 granite-embed-multi-97m": _cuts(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": _cuts(_THOUSANDS, _GPT4O),
    "kimi-k2": _cuts(r"\p{Han}+|" + _cased(rf"{_DIGITS}|{_SIGNS}[\r\n]*", guard=r"(?!\p{Han})")),
    "youtu": _cuts(f"{_YOUTU_ASIAN}|{_HAN_AND_KANA}", _cased(f"{_DIGIT}|{_PATH_SIGNS}"), whole_words=True),
    "flint": _cuts(_DIGITS, _HAN_AND_KANA, _cased(r" ?[\p{P}\p{S}]+[\r\n]*")),
    "deepseek-llm": _cuts(
        r"[\r\n]",
        rf"\s?[{_CASED}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _ASIAN,
        r"\p{N}+",
    ),
    "deepseek-coder": _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _cuts(_DIGITS, _HAN_AND_KANA, _deepseek()),
    "spark2_5": _cuts(_DIGITS, _HAN_AND_KANA, _deepseek(rf"|[\r\n]|{_BLANKS}"), _DIGIT),
    "afmoe": _cuts(_THOUSANDS, _AFMOE_ASIAN, _deepseek()),
    "bloom poro-chat gpt3-finnish": _cuts(_BLOOM),
    "viking": _cuts(_BLOOM, _DIGIT),
    "superbpe": _cuts(r"\p{N}+", r"\d{1,3}(?=(?:\d{3})*(?!\d))"),
    "zonos3": _cuts(rf"{_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)"),
    "gemma4 granite-embed-multi-311m": Pretokenizer(
        (_LINES,), add_bos=True, byte_level=False, rewrite=_spelled_spaces
    ),
    "sarvam-moe domyn-small": Pretokenizer((_LINES,), byte_level=False, rewrite=_spelled_spaces),
    "mmbert": Pretokenizer((rf"{SPACE}[^{SPACE}\n]*|\n+",), byte_level=False, rewrite=_space_before_lines),
    "soprano": Pretokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        byte_level=False,
        rewrite=_lowered_with_single_spaces,
        unknown=True,
    ),
    "whitespace": Pretokenizer((), byte_level=False, keeps_spaces=False),
}
PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
