"""Reads values as models write them, and writes them as JSON while they arrive.

Besides JSON it takes what models mix into it: Python's constants and quotes, keys without quotes, trailing
commas, leading zeros, quotes inside a string that are not escaped, and last brackets that are missing.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cera_wgpu.llm.text.source import Malformed, Parse, Source, Write
from cera_wgpu.llm.text.streaming import END, MARK, Marks

DEEPEST = 100
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_WORD = re.compile(rf"""[^,()\[\]{{}}"<\n{MARK}]*""")
_KEY = re.compile(rf"""[^:,{{}}"<\n{MARK}]*""")
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
AFTER_STRING = re.compile(rf"\s*(?:[,:)\]}}{MARK}]|</tool_call>)|\s{{32}}")
_HEX = "[0-9a-fA-F]"
_SURROGATES = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = re.compile(rf"{_SURROGATES}|\\u(?![dD][89abAB]){_HEX}{{4}}|\\[^u]")
_UNICODE_ESCAPE = re.compile(rf"\\u{_HEX}{{4}}")
_ESCAPES = dict(zip("bfnrt/\\\"'", "\b\f\n\r\t/\\\"'"))


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def scalar(word: str) -> Any:
    """Returns the constant or the number that a word spells, or else the word."""
    if _NUMBER.fullmatch(word):
        with suppress(ValueError):  # more digits than Python converts
            number = float(word) if re.search("[.eE]", word) else int(word)
            return word if number in (math.inf, -math.inf) else number
    return CONSTANTS.get(word, word)


class Values:
    """A form with other strings or keys overrides `quotes`, `string`, `escape` or `member`."""

    quotes: tuple[str, ...] = ('"', "'")

    def __init__(self, source: Source, closing: str = "") -> None:
        """`closing` is the marker after the call, before which brackets may be missing."""
        self.source, self._closing, self.depth = source, closing, 0

    def value(self, write: Write, after: re.Pattern[str] = AFTER_STRING) -> Parse[None]:
        """A quote ends a string only if what follows it matches `after`."""
        yield from self.source.run()
        if quote := (yield from self.source.take(*self.quotes)):
            write('"')
            yield from self.string(quote, lambda text: write(self.escaped(text)), after)
            write('"')
        elif (yield from self.source.sees("{")):
            yield from self.object(write)
        elif bracket := (yield from self.source.take("[", "(")):
            write("[")
            yield from self.items("]" if bracket == "[" else ")", lambda: self.value(write), write)
            write("]")
        elif word := (yield from self.source.run(_WORD)).strip():
            write(dumps(scalar(word)))
        else:
            raise Malformed

    def object(self, write: Write) -> Parse[None]:
        yield from self.source.expect("{")
        write("{")
        yield from self.items("}", lambda: self.member(write), write)
        write("}")

    def items(self, bracket: str, item: Callable[[], Parse[None]], write: Write = len) -> Parse[None]:
        """Reads items with commas between them, through the closing bracket."""
        source, first = self.source, True
        self.depth += 1
        if self.depth > DEEPEST:
            raise Malformed
        yield from source.run()
        while not (yield from source.take(bracket)):
            if not first:
                write(", ")
            yield from item()
            yield from source.run()
            if (yield from source.sees(self._closing, END)):
                break
            if not (yield from source.sees(bracket)):
                yield from source.expect(",")
                yield from source.run()
            first = False
        self.depth -= 1

    def member(self, write: Write) -> Parse[None]:
        write(f"{dumps((yield from self.key()))}: ")
        yield from self.value(write)

    def key(self) -> Parse[str]:
        """Reads a key and its colon."""
        pieces: list[str] = []
        if quote := (yield from self.source.take(*self.quotes)):
            yield from self.string(quote, pieces.append)
        else:
            pieces.append((yield from self.source.run(_KEY)).strip())
        yield from self.source.expect(":")
        return self.source.marks.spelled("".join(pieces))

    def whole(self) -> Parse[Any]:
        """Returns the next value, for one that is not to be streamed."""
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def string(self, quote: str, write: Write, after: re.Pattern[str] = AFTER_STRING) -> Parse[None]:
        """Passes a string's characters to `write`, from after its first quote."""
        source = self.source
        closing = re.compile(f"{re.escape(quote)}(?:{after.pattern})")
        while found := (yield from source.until(write, quote, "\\")):
            if found == "\\":
                write((yield from self.escape()))
            elif (yield from source.ahead(closing)):
                source.advance(len(quote))
                return
            else:
                write(source.advance(1))
        raise Malformed

    def escape(self) -> Parse[str]:
        """Reads what starts with a backslash. Where that is no escape, as in a path, the backslash stays."""
        found = (yield from self.source.ahead(_ESCAPE)) or self.source.match(_UNICODE_ESCAPE)
        if found and found[0][1] == "u":
            units = bytes.fromhex(self.source.advance(len(found[0])).replace("\\u", ""))
            return units.decode("utf-16-be", "replace")
        if found and found[0][1] in _ESCAPES:
            return _ESCAPES[self.source.advance(2)[1]]
        return self.source.advance(1)

    def escaped(self, text: str) -> str:
        """Returns part of a string as JSON has it between quotes, with control tokens spelled out."""
        return dumps(self.source.marks.spelled(text))[1:-1]


def read_value(text: str, marks: Marks) -> Any:
    """Returns the value that a whole text spells, or raises Malformed."""
    source = Source(marks)
    source.feed(text.strip() + END)
    pieces: list[str] = []
    next(Values(source).value(pieces.append), None)  # with its end there, it never waits
    if source.position < len(text.strip()):
        raise Malformed
    return json.loads("".join(pieces))
