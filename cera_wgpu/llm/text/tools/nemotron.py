"""`<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]</TOOLCALL>`: Nemotron Nano 2."""

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import Schema
from cera_wgpu.llm.text.source import Parse, Source
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import constrain_call, parse_calls


class Nemotron(ToolForm):
    name = "Nemotron Nano 2"
    opening, closing = "<TOOLCALL>", "</TOOLCALL>"
    listed = True

    def recognizes(self, template: str) -> bool:
        return self.opening in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from parse_calls(source, calls, self.closing)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return constrain_call(lark, name, schema)
