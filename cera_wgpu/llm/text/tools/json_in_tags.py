"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`: Hermes, Qwen2.5, Qwen3 and Granite 4."""

import re

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Parse, Source
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import constrain_call, parse_calls

_BETWEEN = re.compile(r"[\s,;]*")


class JsonInTags(ToolForm):
    name = "JSON in tags"
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"

    def recognizes(self, template: str) -> bool:
        return self.opening in template and bool(re.search(r'"arguments\\?":', template))

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from source.run()
        fenced = yield from source.take("```json", "```")
        while True:  # some models put several calls in one pair of tags
            yield from parse_calls(source, calls, self.closing)
            yield from source.run(_BETWEEN)
            if not (yield from source.sees("{")):
                break
        if fenced:
            yield from source.take("```")

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'"\\n"? {constrain_call(lark, name, schema)} "\\n"?'
