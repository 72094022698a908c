"""`[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`: Mistral Nemo."""

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Parse, Source
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import constrain_call, parse_calls


class MistralNemo(ToolForm):
    name = "Mistral Nemo"
    opening = "[TOOL_CALLS]"
    short_ids = True
    listed = True

    def recognizes(self, template: str) -> bool:
        return self.opening in template and "tojson" in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from parse_calls(source, calls)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return constrain_call(lark, name, schema)
