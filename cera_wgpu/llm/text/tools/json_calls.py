"""A call as a JSON object with a name and arguments, which several forms wrap."""

import re
from collections.abc import Mapping
from typing import Any

from cera_wgpu.llm.text.lark import ANY_TEXT, Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import Schema
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.tools.values import Values, dumps, read_value

ARGUMENT_KEYS = ("arguments", "parameters", "args")
_SEPARATORS = re.compile("[;,]*")


def parse_calls(source: Source, calls: Calls, closing: str = "") -> Parse[None]:
    """Reads one call, or a list of them."""
    values = Values(source, closing)
    yield from source.run()
    if (yield from source.take("[")):
        yield from values.items("]", lambda: _call(values, calls))
    else:
        yield from _call(values, calls)


def parse_bare_call(source: Source, calls: Calls, before: re.Pattern[str]) -> Parse[None]:
    """Reads JSON that has no marker, and so may be an answer.

    It is a call only if `before` matches the end of the text before it, and it begins with a tool's name and
    its arguments.
    """
    if not before.search(source.since(max(source.position - 32, 0))):
        raise Malformed
    values, fields, begun = Values(source), dict[str, Any](), calls.begun

    def field() -> Parse[None]:
        key, name = (yield from values.key()), fields.get("name")
        if calls.begun > begun or key in ("name", "type", "id"):
            fields[key] = yield from values.whole()
        elif key in ARGUMENT_KEYS and isinstance(name, str) and name in calls.tools:
            yield from parse_arguments(values, calls, name)
        else:
            raise Malformed

    yield from source.expect("{")
    yield from values.items("}", field)
    if calls.begun == begun:
        raise Malformed
    yield from source.run(_SEPARATORS)


def parse_arguments(values: Values, calls: Calls, name: str) -> Parse[None]:
    """Reads the arguments of a call whose name is known."""
    yield from values.source.run()
    if (yield from values.source.sees("{")):
        calls.begin(name)
        yield from values.object(calls.write)
        calls.end()
    else:
        calls.add(ToolCall(name, _as_object((yield from values.whole()), values)))


def _call(values: Values, calls: Calls) -> Parse[None]:
    """Arguments are streamed if the name comes first. Otherwise the call is put together at its end."""
    fields: dict[str, Any] = {}
    begun = calls.begun

    def field() -> Parse[None]:
        key, name = (yield from values.key()), fields.get("name")
        if key in ARGUMENT_KEYS and name and isinstance(name, str) and calls.begun == begun:
            yield from parse_arguments(values, calls, name)
        else:
            fields[key] = yield from values.whole()

    yield from values.source.expect("{")
    doubled = yield from values.source.take("{")  # as some of Qwen2.5's templates show it
    yield from values.items("}", field)
    if doubled:
        yield from values.source.take("}")
    if calls.begun > begun:
        return
    if isinstance(fields.get("function"), dict):  # as OpenAI's API has it
        fields = fields["function"]
    name = fields.pop("name", None) or fields.pop("function", None)
    if not (name and isinstance(name, str)):
        raise Malformed
    beside = {key: value for key, value in fields.items() if key not in ("id", "type")}
    given = next((fields[key] for key in ARGUMENT_KEYS if key in fields), beside)
    calls.add(ToolCall(name, _as_object(given, values)))


def _as_object(given: object, values: Values) -> dict[str, Any]:
    """Models also write the arguments as a string of JSON, and no arguments as null."""
    if given and isinstance(given, str):
        given = read_value(given, values.source.marks)
    if given in (None, "", []):
        return {}
    if not isinstance(given, dict):
        raise Malformed
    return given


def constrain_call(lark: Lark, name: str, schema: Schema, key: str = "arguments") -> str:
    opening = f'{{"name": {dumps(name)}, "{key}": '
    return f'{lark.text(opening)} {lark.json(schema)} "}}"'


def text_then_bare_call(lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
    """With no marker, it is a tool's name in a JSON object that starts the grammar."""
    options = []
    for name, schema in tools.items():
        named = rf"""/\{{[^{{}}]{{0,40}}name["']?\s*:\s*["']/ {lark.text(name)} /["']/"""
        start = lark.rule(f"{ANY_TEXT} {named}", "[lazy]")
        options.append(f'{start} /, ?"(parameters|arguments)": ?/ {lark.json(schema)} "}}"')
    return options
