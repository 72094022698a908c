"""`<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]`: Granite 3."""

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Parse, Source
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import constrain_call, parse_calls
from cera_wgpu.llm.text.tools.values import dumps


class Granite3(ToolForm):
    name = "Granite 3"
    opening, aliases = "<|tool_call|>", ("<tool_call>",)
    inner = ("</tool_call>",)
    listed = True

    def recognizes(self, template: str) -> bool:
        return self.opening in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from parse_calls(source, calls)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return constrain_call(lark, name, schema)

    def write(self, calls: list[ToolCall]) -> str:
        return self.opening + dumps([call._asdict() for call in calls])
