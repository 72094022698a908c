"""`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`: Qwen3.5 and Qwen3-Coder."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import (
    Schema,
    alternatives,
    parameter_alternatives,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source, Write
from cera_wgpu.llm.text.streaming import CUT, END, MARK
from cera_wgpu.llm.text.tools.bare_values import constrain_value, parse_value
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import parse_calls
from cera_wgpu.llm.text.tools.values import dumps

_NAME = re.compile(rf"[^>\n{MARK}]*")
_CLOSING = "\n</parameter>"


class Qwen35(ToolForm):
    """A value has no quotes, so only the tool's schema tells the string "1" from the number."""

    name = "Qwen3.5"
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    bare = "<function="
    markup = r"<(?:function|parameter)=|</(?:function|parameter)>|>(?=\n)"

    def recognizes(self, template: str) -> bool:
        return self.opening in template and "<parameter=" in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from source.run()
        if (yield from source.sees("{")):  # the form of the family's earlier models
            yield from parse_calls(source, calls, self.closing)
            return
        name = yield from _tag(source, self.bare)
        yield from source.run()
        if not (yield from source.sees("<parameter=", "</function>", self.closing, END)):
            raise Malformed
        calls.begin(name)
        calls.write("{")
        separator = ""
        while not (yield from source.take("</function>")) and not (yield from source.sees(self.closing, END)):
            key = yield from _tag(source, "<parameter=")
            calls.write(f"{separator}{dumps(key)}: ")
            options = parameter_alternatives(key, calls.tools.get(name, {}))
            yield from parse_value(source, options, calls.write, partial(_text, source))
            yield from source.run()
            separator = ", "
        calls.write("}")
        calls.end()

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'"\\n{self.bare}" {self._function(lark, name, schema)} "\\n"'

    def text_then_call(self, lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
        functions = lark.either(self._function(lark, name, schema) for name, schema in tools.items())
        closing = f'("\\n" {lark.marker(self.closing)})?' if lark.is_control(self.closing) else ""
        return [*super().text_then_call(lark, tools), f"{lark.through(self.bare)} {functions} {closing}"]

    def _function(self, lark: Lark, name: str, schema: Schema) -> str:
        def parameter(key: str, inner: Any) -> str:
            value = constrain_value(lark, inner, schema, _CLOSING)
            return f'"\\n<parameter=" {key} ">\\n" {value}'

        members = lark.either(lark.members(each, schema, parameter) for each in alternatives(schema, schema))
        return f'{lark.text(f"{name}>")} {members} "\\n</function>"'


def _tag(source: Source, start: str) -> Parse[str]:
    yield from source.expect(start)
    name = (yield from source.run(_NAME)).strip().strip("\"'")
    if not (name and (yield from source.take(">"))):
        raise Malformed
    return name


def _text(source: Source, write: Write) -> Parse[None]:
    """Reads through `</parameter>`. A value can hold that tag too, so what follows it must fit."""
    closing = re.escape(source.marks.marked(Qwen35.closing))
    following = rf"\s*(?:<parameter=|</function>|{closing}|[{END}{CUT}])"
    own_lines = yield from source.take("\n")
    inline = rf"(?=[\n{END}])" if own_lines else ""
    ending = re.compile(
        rf"(?:\n</parameter>|</parameter>{inline})(?={following})"
        rf"|(?=\n</function>\s*(?:{closing}\s*)?{END})"  # the last tag is missing
    )
    while (yield from source.until(write, _CLOSING, "</parameter>", "\n</function>")):
        if found := (yield from source.ahead(ending)):
            source.advance(len(found[0]))
            return
        write(source.advance(1))
    raise Malformed
