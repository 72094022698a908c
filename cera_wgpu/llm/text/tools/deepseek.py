"""DeepSeek's calls, which stand together between two markers, each between two more."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import Schema
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import parse_arguments
from cera_wgpu.llm.text.tools.values import Values, dumps

BEGIN, SEPARATOR, FINISH = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
FENCE = "```"
_NAME = re.compile(rf"[^<{{`\n{MARK}]*")


class DeepSeek31(ToolForm):
    """A call is its name, a separator and its arguments. The parser also takes the form of V3 and R1."""

    name = "DeepSeek-V3.1"
    opening, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    inner = (BEGIN, SEPARATOR, FINISH)
    before, after = "{name}" + SEPARATOR, ""  # a call's arguments

    def recognizes(self, template: str) -> bool:
        return self.opening in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from source.expect(BEGIN)
        while True:
            name = (yield from source.run(_NAME)).strip()
            yield from source.expect(SEPARATOR)
            if name == "function":
                name = (yield from source.run(_NAME)).strip() or name
            if not name:
                raise Malformed
            yield from source.run()
            yield from source.take(f"{FENCE}json", FENCE)
            if (yield from source.sees(FINISH)):
                calls.add(ToolCall(name, {}))
            else:
                yield from parse_arguments(Values(source, FINISH), calls, name)
            for marker in FENCE, FINISH:
                yield from source.run()
                yield from source.take(marker)
            yield from source.run()
            if not (yield from source.take(BEGIN)):
                return

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        first, second = (lark.text(part.format(name=name)) for part in self.before.split(SEPARATOR))
        return f"{first} {lark.marker(SEPARATOR)} {second} {lark.json(schema)} {lark.text(self.after)}"

    def _rest(self, lark: Lark, tools: Mapping[str, Schema], parallel: bool = True) -> str:
        body = lark.either(self.constrain(lark, name, schema) for name, schema in tools.items())
        call = lark.rule(f"{lark.marker(BEGIN)} {body} {lark.marker(FINISH)}")
        more = f'("\\n"? {call})*' if parallel else ""
        return f"{call} {more} {lark.marker(self.closing)}"

    def describe(self, tools: Sequence[Mapping[str, Any]]) -> str:
        listed = "\n".join(dumps(tool["function"]) for tool in tools)
        call = f"{BEGIN}{self.before.format(name='NAME')}ARGUMENTS{self.after}{FINISH}"
        return (
            f"## Tools\nYou can call these tools:\n{listed}\n\nWrite calls in this form, with the arguments "
            f"as a JSON object that fits the tool's parameters:\n{self.opening}{call}{self.closing}"
        )


class DeepSeek3(DeepSeek31):
    """V3 and R1 write `function`, the separator, the name, and the arguments in a fenced block."""

    name = "DeepSeek-V3"
    before, after = f"function{SEPARATOR}{{name}}\n{FENCE}json\n", f"\n{FENCE}"

    def recognizes(self, template: str) -> bool:
        return self.opening in template and f"{FENCE}json" in template
