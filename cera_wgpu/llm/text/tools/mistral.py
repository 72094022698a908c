"""`[TOOL_CALLS]f[ARGS]{"a": 1}`, perhaps with `[CALL_ID]` and an id after the name: newer Mistrals."""

import re

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import END, MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import parse_arguments, parse_calls
from cera_wgpu.llm.text.tools.values import Values

_NAME = re.compile(rf"[^\[{{\n{MARK}]*")


class Mistral(ToolForm):
    name = "Mistral"
    opening, inner, between = "[TOOL_CALLS]", ("[CALL_ID]", "[ARGS]"), ""
    short_ids = True

    def recognizes(self, template: str) -> bool:
        return self.opening in template and "[ARGS]" in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        if not (name := (yield from source.run(_NAME)).strip()):  # the older models' form
            yield from parse_calls(source, calls)
            return
        if (yield from source.take("[CALL_ID]")):
            yield from source.run(_NAME)
            yield from source.expect("[ARGS]")
        elif not (yield from source.take("[ARGS]")) and name not in calls.tools:
            raise Malformed
        if (yield from source.sees(self.opening, END)):
            calls.add(ToolCall(name, {}))
        else:
            yield from parse_arguments(Values(source), calls, name)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        id = f"({lark.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{lark.text(name)} {id} {lark.marker('[ARGS]')} {lark.json(schema)}"
