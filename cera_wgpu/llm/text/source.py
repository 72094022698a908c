"""The text of a reply as its parsers read it, while it is still arriving.

A parser is a generator that yields whenever it needs more text, and goes on from there with the next token.
So it gives the same result however the text is cut, and takes linear time.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from cera_wgpu.llm.text.streaming import CUT, END, STRAY, Marks, unfinished

T = TypeVar("T")
Parse: TypeAlias = Generator[None, None, T]
Write: TypeAlias = Callable[[str], object]

LOOKAHEAD = 256  # characters
_BLANKS = re.compile(rf"[\s{STRAY}]*")


class Malformed(Exception):
    """The text is not the tool call that it began as."""


class Source:
    """A cursor in the reply. The last character is END or CUT, and the cursor never passes it.

    Markers are given as they are spelled. One that is a control token matches only that token.
    """

    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self.position = 0  # in the whole reply
        self._whole = io.StringIO(newline="")
        self._text, self._at = "", 0

    def feed(self, text: str) -> None:
        self._whole.seek(0, io.SEEK_END)
        self._whole.write(text)
        self._text, self._at = self._text[self._at :] + text, 0

    def since(self, position: int) -> str:
        """Returns the text from an earlier position up to the cursor."""
        self._whole.seek(position)
        return self._whole.read(self.position - position)

    def advance(self, count: int) -> str:
        self._at += count
        self.position += count
        return self._text[self._at - count : self._at]

    def peek(self) -> Parse[str]:
        """Returns the next character."""
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def sees(self, *markers: str) -> Parse[str]:
        """Returns the first of the markers that comes next, or "" if none does."""
        for marker in filter(None, markers):
            marked = self.marks.marked(marker)
            while marked.startswith(coming := self._text[self._at : self._at + len(marked)]):
                if coming == marked:
                    return marker
                yield
        return ""

    def take(self, *markers: str) -> Parse[str]:
        """As `sees`, and moves past the marker."""
        marker = yield from self.sees(*markers)
        self.advance(len(self.marks.marked(marker)))
        return marker

    def expect(self, *markers: str) -> Parse[None]:
        """Moves past white space and one of the markers, which must be there."""
        yield from self.run()
        if not (yield from self.take(*markers)):
            raise Malformed

    def run(self, characters: re.Pattern[str] = _BLANKS) -> Parse[str]:
        """Takes a run of characters that a pattern such as `[a-z]*` matches, by default white space."""
        start = self.position
        while True:
            found = characters.match(self._text, self._at)
            self.advance(len(found[0].rstrip(END + CUT)) if found else 0)
            if self._at < len(self._text):
                return self.since(start) if self.position > start else ""
            yield

    def until(self, write: Write, *markers: str) -> Parse[str]:
        """Passes text to `write` up to the first marker, and returns that marker, or "" at the end."""
        spellings = {self.marks.marked(marker): marker for marker in markers if marker}
        pattern = _any_of(*spellings, END, CUT)
        while True:
            found = pattern.search(self._text, self._at)
            ready = min([found.start() if found else len(self._text), *self._beginnings(*spellings)])
            if ready > self._at:
                write(self.advance(ready - self._at))
            if found and found.start() == ready:
                return spellings.get(found[0], "")
            yield

    def ahead(self, pattern: re.Pattern[str]) -> Parse[re.Match[str] | None]:
        """Waits until the pattern matches at the cursor, or cannot within LOOKAHEAD. It takes nothing."""
        while not (found := self.match(pattern)):
            if len(self._text) - self._at >= LOOKAHEAD or self._text.endswith((END, CUT)):
                break
            yield
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Matches the text that has arrived, up to LOOKAHEAD."""
        return pattern.match(self._text, self._at, self._at + LOOKAHEAD)

    def _beginnings(self, *markers: str) -> list[int]:
        return [unfinished(self._text, marker, self._at) for marker in markers]


@lru_cache(maxsize=64)
def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))
