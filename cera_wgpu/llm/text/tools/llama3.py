"""`{"name": "f", "parameters": {"a": 1}}` with no marker: Llama 3."""

import re
from collections.abc import Mapping
from typing import Any

from cera_wgpu.llm.text.lark import ANY_TEXT, Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import ARGUMENT_KEYS, constrain_call, parse_arguments
from cera_wgpu.llm.text.tools.values import Values

_LINE_START = re.compile(rf"[\n}}{MARK}][ ;,]*\Z")
_BETWEEN = re.compile("[;,]*")


class Llama3(ToolForm):
    """JSON is a call only if it starts a line, and begins with a tool's name and its parameters."""

    name = "Llama 3"
    bare, between = "{", "\n"

    def recognizes(self, template: str) -> bool:
        return '"parameters": dictionary' in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        if not _LINE_START.search(("\n" + source.since(max(source.position - 8, 0)))[-8:]):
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
        yield from source.run(_BETWEEN)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return constrain_call(lark, name, schema, "parameters")

    def text_then_call(self, lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
        """With no marker, it is the tool's name that starts the grammar."""
        options = []
        for name, schema in tools.items():
            named = rf"""/name["']?\s*:\s*["']/ {lark.text(name)} /["']/"""
            start = lark.rule(f"{ANY_TEXT} {named}", "[lazy]")
            options.append(f'{start} /, ?"(parameters|arguments)": ?/ {lark.json(schema)} "}}"')
        return options
