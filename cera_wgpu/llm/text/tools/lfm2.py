"""`<|tool_call_start|>[f(a=1), g(b="x")]<|tool_call_end|>`: LFM2, whose calls are Python."""

import re
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import (
    Schema,
    allows,
    alternatives,
    parameter_names,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source, Write
from cera_wgpu.llm.text.streaming import MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import parse_calls
from cera_wgpu.llm.text.tools.values import AFTER_STRING, Values, dumps

_NAME = re.compile(rf"""[^()\[\]{{}},="'\n{MARK}]*""")
_KEYWORD = re.compile(rf"""([^()\[\]{{}},="'\n{MARK}]*)(?:=|(?=[()\[\]{{}},"'\n{MARK}]))""")
# The template does not escape quotes, so one ends an argument only before the next or before the call's end.
_AFTER_ARGUMENT = re.compile(
    rf"""\s*(?:,\s*(?:[^()\[\]{{}},="'\n]+=|["'\[{{]|[-\w.]+\s*[,)])"""
    rf"""|,?\s*\)\s*(?:,\s*[^()\s]+\(|,?\s*\]?\s*(?:[{MARK}]|<\|tool_call_end))|[{MARK}])"""
)
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}|[av])")


class Lfm2(ToolForm):
    name = "LFM2"
    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    listed = True

    def recognizes(self, template: str) -> bool:
        return "List of tools: " in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        values = _PythonValues(source, self.closing)
        yield from source.run()
        if (yield from source.take("[")):
            yield from values.items("]", lambda: self._call(values, calls))
        else:
            yield from self._call(values, calls)

    def _call(self, values: Values, calls: Calls) -> Parse[None]:
        source = values.source
        if (yield from source.sees("{")):  # it writes JSON when a system message asks for that
            yield from parse_calls(source, calls, self.closing)
            return
        if not (name := (yield from source.run(_NAME)).strip()):
            raise Malformed
        yield from source.expect("(")
        positions = iter(parameter_names(calls.tools.get(name, {})))

        def argument() -> Parse[None]:
            found = yield from source.ahead(_KEYWORD)
            named = found and found[0].endswith("=") and source.advance(len(found[0]))[:-1].strip()
            if not (key := named or next(positions, None)):
                raise Malformed
            calls.write(f"{dumps(key)}: ")
            yield from values.value(calls.write, _AFTER_ARGUMENT)

        calls.begin(name)
        calls.write("{")
        yield from values.items(")", argument, calls.write)
        calls.write("}")
        calls.end()

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        def argument(key: str, inner: Any) -> str:
            options = alternatives(inner, schema)
            words = [f'"{v}"' for v in (True, False, None) if any(allows(each, v) for each in options)]
            return f'{key} "=" {lark.either([lark.json(inner, schema), *words])}'

        members = (lark.members(each, schema, argument, ", ") for each in alternatives(schema, schema))
        return f'{lark.text(f"{name}(")} {lark.either(members)} ")"'

    def write(self, calls: list[ToolCall]) -> str:
        def value(item: object) -> str:
            return repr(item) if item is None or isinstance(item, bool) else dumps(item)

        listed = (f"{name}({', '.join(f'{k}={value(v)}' for k, v in args.items())})" for name, args in calls)
        return f"{self.opening}[{', '.join(listed)}]{self.closing}"


class _PythonValues(Values):
    quotes = ('"""', "'''", '"', "'", 'r"""', 'r"', "r'")
    _raw = False

    def string(self, quote: str, write: Write, after: re.Pattern[str] = AFTER_STRING) -> Parse[None]:
        self._raw = quote.startswith("r")
        yield from super().string(quote.removeprefix("r"), write, after)

    def escape(self) -> Parse[str]:
        if self._raw:
            return self.source.advance(1)
        if (yield from self.source.sees("\\x", "\\U", "\\a", "\\v")) and (
            found := (yield from self.source.ahead(_ESCAPE))
        ):
            return self.source.advance(len(found[0])).encode().decode("unicode_escape")
        return (yield from super().escape())
