"""Arguments that stand between tags without quotes, so that only the schema tells the string "1" from 1."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.schemas import Schema, allows, alternatives, choices, types
from cera_wgpu.llm.text.source import Malformed, Parse, Source, Write
from cera_wgpu.llm.text.streaming import CUT, END, Marks
from cera_wgpu.llm.text.tools.values import CONSTANTS, Values, dumps, read_value


def parse_value(
    source: Source, options: list[Schema], write: Write, read: Callable[[Write], Parse[None]]
) -> Parse[None]:
    """Writes a value as JSON. `read` passes on its text, and moves past its closing tag."""
    if options and all(types(option) == {"string"} for option in options):
        write('"')
        yield from read(lambda text: write(Values(source).escaped(text)))
        write('"')
    else:
        pieces: list[str] = []
        yield from read(pieces.append)
        write(dumps(_typed(source.marks.spelled("".join(pieces)), options, source.marks)))


def text_through(source: Source, closing: str, following: tuple[str, ...], write: Write) -> Parse[None]:
    """Reads through `closing`. A value can hold that tag too, so one of `following` must come after it."""
    first, *others = (re.escape(source.marks.marked(marker)) for marker in (closing, *following))
    ending = re.compile(rf"{first}(?=\s*(?:{'|'.join(others)}|[{END}{CUT}]))")
    while (yield from source.until(write, closing)):
        if found := (yield from source.ahead(ending)):
            source.advance(len(found[0]))
            return
        write(source.advance(1))
    raise Malformed


def constrain_value(lark: Lark, schema: Any, root: Schema, closing: str) -> str:
    """Returns the grammar of a value that fits the schema, and then of `closing`."""

    def closed(word: str) -> str:
        return (
            f"{lark.text(word)} {lark.marker(closing)}"
            if lark.is_control(closing)
            else lark.text(word + closing)
        )

    def spellings(option: Schema) -> list[str]:
        if (values := choices(option)) is not None:
            words = {word for v in values for word in ([v] if isinstance(v, str) else _spelled(v))}
            return [closed(word) for word in sorted(words)]
        kinds = types(option)
        found = [closed(word) for word, v in CONSTANTS.items() if allows(option, v)]
        if others := sorted(kinds - {"string", "boolean", "null"}):
            found.append(f"{lark.json({**option, 'type': others}, root)} {lark.marker(closing)}")
        return [*found, lark.raw_string(option, closing)] if "string" in kinds else found

    return lark.either(each for option in alternatives(schema, root) for each in spellings(option))


def _spelled(value: object) -> list[str]:
    """A template can print a constant as Python does, so models write it both ways."""
    return [word for word, constant in CONSTANTS.items() if value is constant] or [dumps(value)]


def _typed(text: str, options: list[Schema], marks: Marks) -> Any:
    """Returns the value that the text spells if the schema allows it, and else the text."""
    try:
        value = read_value(text, marks)
    except Malformed:
        return text
    if not any(allows(option, text) for option in options):
        return text if isinstance(value, str) and not any(allows(o, value) for o in options) else value
    # Where a string would do, only an exact spelling is anything else: "007" stays as it is.
    with suppress(ValueError):
        exact = CONSTANTS[text] if text in CONSTANTS else json.loads(text)
        if exact == value and not isinstance(value, str) and any(allows(o, value) for o in options):
            return value
    return text
