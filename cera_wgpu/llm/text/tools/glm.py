"""`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`: GLM-4.5 and later."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import Schema, alternatives, parameter_alternatives
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import END, MARK
from cera_wgpu.llm.text.tools.bare_values import constrain_value, parse_value, text_through
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.values import dumps

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_NAME = re.compile(rf"[^<\n{MARK}]*")


class Glm(ToolForm):
    """GLM-4.5 and 4.6 put each tag on a line of its own, and GLM-4.7 does not."""

    name = "GLM"
    opening, closing = "<tool_call>", "</tool_call>"
    inner = (KEY, KEY_END, VALUE, VALUE_END)

    def recognizes(self, template: str) -> bool:
        return self.opening in template and KEY in template and VALUE in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        name = (yield from source.run(_NAME)).strip()
        yield from source.run()
        follows = yield from source.sees(KEY, self.closing, END)
        if not (name and follows) or (follows == END and name not in calls.tools):
            raise Malformed
        calls.begin(name)
        calls.write("{")
        separator, read = "", partial(text_through, source, VALUE_END, (KEY, self.closing))
        while not (yield from source.sees(self.closing, END)):
            yield from source.expect(KEY)
            key = (yield from source.run(_NAME)).strip()
            yield from source.expect(KEY_END)
            yield from source.expect(VALUE)
            calls.write(f"{separator}{dumps(key)}: ")
            yield from parse_value(
                source, parameter_alternatives(key, calls.tools.get(name, {})), calls.write, read
            )
            yield from source.run()
            separator = ", "
        calls.write("}")
        calls.end()

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        def argument(key: str, inner: Any) -> str:
            value = f"{lark.marker(VALUE)} {constrain_value(lark, inner, schema, VALUE_END)}"
            return f'{lark.marker(KEY)} {key} {lark.marker(KEY_END)} "\\n"? {value} "\\n"?'

        members = lark.either(lark.members(each, schema, argument) for each in alternatives(schema, schema))
        return f'{lark.text(name)} "\\n"? {members}'

    def required_calls(self, lark: Lark, tools: Mapping[str, Schema], parallel: bool) -> str:
        call = super().required_calls(lark, tools, parallel=False)
        return f'{call} ("\\n"? {call})*' if parallel else call
