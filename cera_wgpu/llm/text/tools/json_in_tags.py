"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`: Hermes, Qwen2.5, Qwen3 and Granite 4."""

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
    parse_calls,
    text_then_bare_call,
)

_ANSWER_START = re.compile(rf"(\A|</think>|</tool_call>|[}}{MARK}])\s*\Z")
_BETWEEN = re.compile(r"[\s,;]*")


class JsonInTags(ToolForm):
    name = "JSON in tags"
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    bare = "{"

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

    def parse_bare(self, source: Source, calls: Calls) -> Parse[None]:
        yield from parse_bare_call(source, calls, _ANSWER_START)

    def text_then_call(self, lark: Lark, tools: Mapping[str, Schema]) -> list[str]:
        return [*super().text_then_call(lark, tools), *text_then_bare_call(lark, tools)]

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'"\\n"? {constrain_call(lark, name, schema)} "\\n"?'
