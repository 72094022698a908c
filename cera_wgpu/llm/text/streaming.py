"""Token ids to pieces of text that can be shown at once."""

import codecs
from collections.abc import Iterable

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text

# Decoded text never holds a lone surrogate, so these can stand for what is not text.
MARK = "\ud800-\udfff"  # all of them, for a character class
STRAY = "\udc00-\udffd"  # control tokens that are no marker
CUT = "\udffe"  # the reply was cut short here
END = "\udfff"  # the model ended its reply here
_MOST_MARKS = 0x3FE


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise FormatError(f"stop must be a string or a list of strings, none empty, got {stop!r:.80}")
    return tuple(map(checked_text, stops))


class Marks:
    """Gives each control token one character, so that text which spells the token is not taken for it."""

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str], strays: bool = False) -> None:
        """The tokens in `texts` get marks. With `strays` all others do too, for a call's strings to keep."""
        joined = "\0".join(texts)
        found = filter(joined.__contains__, tokenizer.control_ids) if joined else ()
        tokens = sorted(found, key=len, reverse=True)[:_MOST_MARKS]
        self._tokenizer, self._strays = tokenizer, 0 if strays else _MOST_MARKS
        self._marks = {token: chr(0xD800 + i) for i, token in enumerate(tokens)}
        self._spellings = {ord(mark): token for token, mark in self._marks.items()}
        self._by_id = {tokenizer.control_ids[token]: mark for token, mark in self._marks.items()}
        self._marked: dict[str, str] = {}

    def of(self, id: int, is_end: bool) -> str:
        """Returns a control token's mark, or "" if it has none."""
        if id not in self._by_id and self._strays < _MOST_MARKS and not is_end:
            self._by_id[id] = chr(code := 0xDC00 + self._strays)
            self._spellings[code] = self._tokenizer.tokens.get(id, "")
            self._strays += 1
        return self._by_id.get(id, "")

    def marked(self, text: str) -> str:
        """Returns a marker or a stop string with its control tokens as marks."""
        if text not in self._marked:
            marked = text
            for token, mark in self._marks.items():
                marked = marked.replace(token, mark)
            self._marked[text] = marked
        return self._marked[text]

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)


class Detokenizer:
    """Gives each token's whole characters. The start of a character that was cut off is never given."""

    def __init__(
        self, tokenizer: Tokenizer, marks: Marks, strip: bool, ends: frozenset[int] = frozenset()
    ) -> None:
        """`strip` drops the space that SentencePiece puts before a text. The `ends` give no text."""
        self._tokenizer, self._marks, self._strip, self._ends = tokenizer, marks, strip, ends
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def is_text(self, id: int) -> bool:
        return id not in self._tokenizer.control and id not in self._ends

    def feed(self, id: int) -> str:
        if not self.is_text(id):
            return self._marks.of(id, is_end=id in self._ends)
        piece = self._tokenizer.piece(id)
        text, self._strip = self._decode(piece.removeprefix(b" ") if self._strip else piece), False
        return text


class StopFilter:
    """Passes text on up to the first stop string, and holds back an ending that could grow into one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops, self._held = set(stops), ""
        self.found: str | None = None

    def feed(self, text: str, last: bool = False) -> str:
        if self.found:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(found)
            return text[:at]
        ready = len(text) if last else min(unfinished(text, stop) for stop in self._stops)
        self._held = text[ready:]
        return text[:ready]


def unfinished(text: str, marker: str, start: int = 0) -> int:
    """Returns where an ending of the text starts that could grow into the marker, or else its length."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, start))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
