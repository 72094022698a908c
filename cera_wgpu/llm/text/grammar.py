"""Grammars that hold a reply to a JSON Schema, a regular expression or a tool call, through llguidance."""

import re
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer

MOST_ITEMS = 50_000  # ways to go on at one place, of which an optional property takes about four
_INTERRUPTED = re.compile(r"panic: .*PyErr \{ type: <class 'KeyboardInterrupt'>")


class Grammar:
    """Tells which tokens may come next in one reply."""

    def __init__(self, matcher: Any, size: int, ends: frozenset[int]) -> None:
        self._matcher, self._words, self._ends = matcher, -(-size // 32), ends

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), 32 * self._words, self._ends)

    def mask(self) -> NDArray[np.uint32]:
        """Returns a bit for each token, lowest first, which is set if the token can come next."""
        bits: NDArray[np.uint32] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        return bits[: self._words]

    def accept(self, id: int) -> None:
        if id not in self._ends:
            self._matcher.consume_token(id)
            self._check()

    def after(self, ids: list[int]) -> "Grammar":
        """Returns the grammar after these tokens if it can start with them, and else as it is."""
        matcher = self._matcher.deep_copy()
        fits = matcher.try_consume_tokens(ids) == len(ids)
        return Grammar(matcher, 32 * self._words, self._ends) if fits else self

    def _check(self) -> None:
        if _has_failed(self._matcher):
            raise LimitError(f"the reply cannot go on within its grammar: {_cause(self._matcher)}")


class Grammars:
    """Compiles grammars for one model. Building it takes up to a second, so a model keeps one."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        """`size` is the number of the model's logits, which can be more than its tokenizer has tokens."""
        self._library, self._size = extra("llguidance"), size
        self._ends = frozenset(id for id in ends if 0 <= id < size)
        if not self._ends:
            raise FormatError("this model has no end token, so a schema, regex or tool cannot end its reply")
        vocabulary = self._library.TokenizerWrapper(_Vocabulary(tokenizer, size, self._ends))
        self._tokenizer = self._library.LLTokenizer(vocabulary, eos_token=sorted(self._ends))
        self._recent = lru_cache(maxsize=16)(partial(_matcher, self._library, self._tokenizer))

    def compile(self, lark: str, what: str, written: str = "", salt: str | None = None) -> Grammar:
        """Returns the grammar at its start, or after `written` if it can start so.

        `what` names the user's argument for an error. A compiled grammar is reused only with the same
        `salt`, or the time would show whether another client had sent its schema.
        """
        matcher = self._recent(lark, salt).deep_copy()
        if matcher.is_error():
            raise FormatError(f"{what} cannot be enforced: {_cause(matcher)}")
        grammar = Grammar(matcher, self._size, self._ends)
        return grammar.after(self._tokenizer.tokenize_str(written)) if written else grammar


def _matcher(library: Any, tokenizer: Any, lark: str, _salt: str | None) -> Any:
    limits = library.LLParserLimits(
        max_items_in_row=MOST_ITEMS, step_max_items=20 * MOST_ITEMS, verbose_errors=False
    )
    matcher = library.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some limits show only now
    _has_failed(matcher)  # so that an interrupted one is not kept
    return matcher


def _has_failed(matcher: Any) -> bool:
    """Raises a Ctrl-C that came while llguidance called the tokenizer, and that it took for a failure."""
    if matcher.is_error() and _INTERRUPTED.match(matcher.get_error()):
        raise KeyboardInterrupt
    return bool(matcher.is_error())


def _cause(matcher: Any) -> str:
    """Returns llguidance's error without its quotation of the grammar, which the user did not write."""
    lines = (line for line in matcher.get_error().splitlines() if not re.match(r"\s*\d* \|", line))
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))[:400]


class _Vocabulary:
    """A tokenizer as llguidance reads one. No text in a grammar can match a special token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        pieces = [tokenizer.piece(id) for id in range(size)]
        special = tokenizer.control | ends
        self.special_token_ids = [id for id in range(size) if id in special or not pieces[id]]
        for id in self.special_token_ids:
            pieces[id] = b"<[%d]>" % id
        self.tokens, self.eos_token_id = pieces, min(ends)
        self._encode = tokenizer.encode_parts
        # A text that continues a reply gets no space before it, so it is encoded after another character.
        self._lead = "\x02" if tokenizer.space_prefix else ""
        self._skipped = len(self._encode([self._lead]))

    def __call__(self, text: str | bytes) -> list[int]:
        text = text if isinstance(text, str) else text.decode()
        return self._encode([self._lead + text])[self._skipped :]
