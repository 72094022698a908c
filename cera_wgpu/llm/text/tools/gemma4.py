"""`<|tool_call>call:f{a:1,b:<|"|>x<|"|>}<tool_call|>`: Gemma 4. Keys are bare, and strings escape nothing."""

import re
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, ToolCall
from cera_wgpu.llm.text.schemas import (
    Schema,
    alternatives,
    choices,
    parameter_names,
    properties,
    types,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source, Write
from cera_wgpu.llm.text.streaming import MARK
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.json_calls import parse_arguments
from cera_wgpu.llm.text.tools.values import AFTER_STRING, Values, dumps, scalar

QUOTE = '<|"|>'
_NAME = re.compile(rf"[^{{\n{MARK}]*")
_TO_COLON = re.compile(rf"[^:{MARK}]*")
_TO_VALUE = re.compile(rf"""[^,\[\]{{}}"'<{MARK}]*""")


class Gemma4(ToolForm):
    name = "Gemma 4"
    opening, closing, inner, between = "<|tool_call>", "<tool_call|>", (QUOTE,), ""
    markup = r"\Acall:"

    def recognizes(self, template: str) -> bool:
        return self.opening in template and "call:" in template

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        yield from source.run()
        yield from source.take("call:", ":")
        name = (yield from source.run(_NAME)).strip()
        if name in calls.tools and (yield from source.sees(self.closing)):
            calls.add(ToolCall(name, {}))
        elif name and (yield from source.sees("{")):
            values = _GemmaValues(source, set(parameter_names(calls.tools.get(name, {}))))
            yield from parse_arguments(values, calls, name)
        else:
            raise Malformed

    def mend_prompt(self, prompt: str) -> str:
        """After text, a call and its result, the template ends the model's turn and opens no new one."""
        return prompt + "<|turn>model\n" if prompt.endswith("<turn|>\n") else prompt

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(f'call:{name}')} {_Grammar(lark, schema).value(schema)}"


class _GemmaValues(Values):
    quotes = (QUOTE, '"', "'")

    def __init__(self, source: Source, names: set[str]) -> None:
        super().__init__(source, Gemma4.closing)
        self._names = names

    def string(self, quote: str, write: Write, after: re.Pattern[str] = AFTER_STRING) -> Parse[None]:
        if quote != QUOTE:
            yield from super().string(quote, write, after)
            return
        yield from self.source.until(write, QUOTE)
        yield from self.source.expect(QUOTE)

    def member(self, write: Write) -> Parse[None]:
        """A bare key can hold colons, as in `xml:lang:1`. It ends at the last, or with a parameter's name."""
        source = self.source
        if (yield from source.sees(*self.quotes)):
            yield from super().member(write)
            return
        text = yield from source.run(_TO_COLON)
        yield from source.expect(":")
        text += ":" + (yield from source.run(_TO_VALUE))
        key, _, word = text.rpartition(":")
        if word.strip() and key not in self._names and self.depth == 1:
            key = max((name for name in self._names if text.startswith(f"{name}:")), key=len, default=key)
            word = text[len(key) + 1 :]
        write(f"{dumps(key if key in self._names else key.strip())}: ")
        if word.strip():
            write(dumps(scalar(word.strip())))
        else:
            yield from self.value(write)


class _Grammar:
    """Writes the rules for one tool's values."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root

    def value(self, schema: Any) -> str:
        def define() -> str:
            options = alternatives(schema, self._root)
            return self._lark.either(each for option in options for each in self._spellings(option))

        return self._lark.recursive((id(self._root), repr(schema)), define)

    def _spellings(self, option: Schema) -> list[str]:
        if (values := choices(option)) is not None:
            return [self._constant(value) for value in values]
        return [self._of_type(kind, option) for kind in sorted(types(option))]

    def _constant(self, value: object) -> str:
        lark = self._lark
        if isinstance(value, str):
            return f"{lark.marker(QUOTE)} {lark.text(value)} {lark.marker(QUOTE)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{lark.text(f'{k}:')} {self._constant(v)}" for k, v in sorted(value.items()))
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else lark.text(dumps(value))

    def _of_type(self, kind: str, option: Schema) -> str:
        lark = self._lark
        if kind == "string":
            return f"{lark.marker(QUOTE)} {lark.raw_string(option, QUOTE)}"
        if kind == "array":
            return f'"[" {self._items(option)} "]"'
        if kind == "object":  # the template sorts keys, whatever their case
            listed = sorted(properties(option).items(), key=lambda item: item[0].lower())
            ordered = {**option, "properties": dict(listed)} if listed else option
            members = lark.members(ordered, self._root, lambda key, v: f'{key} ":" {self.value(v)}', ",")
            return f'"{{" {members} "}}"'
        return self._constant(None) if kind == "null" else lark.json({**option, "type": kind}, self._root)

    def _items(self, option: Schema) -> str:
        first, rest = option.get("prefixItems", []), option.get("items", {})
        if isinstance(rest, list):  # the older spelling
            first, rest = rest, option.get("additionalItems", {})
        least, most = option.get("minItems", 0), option.get("maxItems")
        if not first:
            return "" if rest is False else self._lark.listed(self.value(rest), ",", least, most)
        listed = ' "," '.join(map(self.value, first[:most]))
        if rest is False or (most is not None and most <= len(first)):
            return listed
        more = self._lark.listed(
            self.value(rest), ",", max(least - len(first), 1), most and most - len(first)
        )
        return f'{listed} ("," {more}){"" if least > len(first) else "?"}'
