"""`{"name": "f", "parameters": {"a": 1}}` with no marker: Llama 3."""

import re
from collections.abc import Mapping

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Parse, Source
from cera_wgpu.llm.text.streaming import MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import (
    constrain_call,
    parse_bare_call,
    text_then_bare_call,
)

_LINE_START = re.compile(rf"(\A|(?<!```)(?<!```json)\n|[}}{MARK}])[ ;,]*\Z")  # but not of a block of code


class Llama3(ToolForm):
    name = "Llama 3"
    bare, between = "{", "\n"

    def recognizes(self, template: str) -> bool:
        return '"parameters": dictionary' in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from parse_bare_call(source, calls, _LINE_START)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return constrain_call(lark, name, schema, "parameters")

    def text_then_call(self, lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
        return text_then_bare_call(lark, tools)
