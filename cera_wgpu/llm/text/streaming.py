"""Token ids to pieces of text that can be shown at once."""

import codecs
from collections.abc import Iterable, Sequence

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise FormatError(f"stop must be a string or a list of strings, none empty, got {stop!r:.80}")
    return tuple(map(checked_text, stops))


class Marks:
    """Stands one character for each control token that a stop string or a parser looks for.

    They are lone surrogates, which no decoded text holds, so text that spells a token is never taken for it.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        joined = "\0".join(texts)
        tokens = (
            sorted(filter(joined.__contains__, tokenizer.control_ids), key=len, reverse=True)
            if joined
            else []
        )
        self._marks = {token: chr(0xD800 + i) for i, token in enumerate(tokens[:0x800])}
        self._spellings = {ord(mark): token for token, mark in self._marks.items()}
        self._hidden = dict.fromkeys(self._spellings)
        self.by_id = {tokenizer.control_ids[token]: mark for token, mark in self._marks.items()}

    def marked(self, text: str) -> str:
        for token, mark in self._marks.items():
            text = text.replace(token, mark)
        return text

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def shown(self, text: str) -> str:
        return text.translate(self._hidden) if self._hidden else text


class Detokenizer:
    """Gives each token's whole characters, up to the first stop string.

    An ending that could grow into a stop string is held back. The start of a character that was cut off is
    never given.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        marks: Marks,
        stops: Sequence[str],
        strip: bool,
        ends: frozenset[int] = frozenset(),
    ) -> None:
        """`strip` drops the space that SentencePiece puts before a text. The `ends` give no text."""
        self._ends = ends
        self._tokenizer, self._marks, self._strip = tokenizer, marks, strip
        self._stops = {*stops, *map(marks.marked, stops)}
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self.stopped = False

    def feed(self, id: int) -> str:
        if self.stopped:
            return ""
        if id in self._tokenizer.control or id in self._ends:
            text = self._marks.by_id.get(id, "")
        else:
            piece = self._tokenizer.piece(id)
            text, self._strip = self._decode(piece.removeprefix(b" ") if self._strip else piece), False
        if not self._stops:
            return text
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        ready = min(unfinished(text, stop) for stop in self._stops)
        self._held = text[ready:]
        return text[:ready]

    def rest(self) -> str:
        """Returns what was held back, once no token follows."""
        text, self._held = self._held, ""
        return text


def unfinished(text: str, marker: str) -> int:
    """Returns where an ending of the text starts that could grow into the marker, or else its length."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
