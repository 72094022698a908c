"""Muse Glimmer, whose reply is a series of messages: to itself for reasoning, to the user, or to a tool."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, Output
from cera_wgpu.llm.text.schemas import Schema, alternatives, parameter_alternatives
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import CUT, END, MARK
from cera_wgpu.llm.text.tools.bare_values import constrain_value, parse_value, text_through
from cera_wgpu.llm.text.tools.form import Framing
from cera_wgpu.llm.text.tools.values import dumps

START, MESSAGE, STOP = "<|start|>", "<|message|>", "<|eom|>"
CALLS, INVOKE, PARAMETER = "<atem:function_calls>", '<atem:invoke name="', '<atem:parameter name="'
CALLS_END, INVOKE_END, PARAMETER_END = "</atem:function_calls>", "</atem:invoke>", "</atem:parameter>"
TAG_END, NEWLINE = '">', "\n"
_NAME = re.compile(rf'[^"\n{MARK}]*')


class MuseGlimmer(Framing):
    """` to=f<|message|>`, and then the call in `atem:` tags, with a tag for each argument."""

    name = "Muse Glimmer"
    inner = (START, MESSAGE, STOP)
    thought, answer = "self", "user"
    spoken = (thought, answer)
    start, stop = START, STOP

    def recognizes(self, template: str) -> bool:
        return CALLS in template and STOP in template

    def parse_reply(self, source: Source, output: Output, inside: str = "") -> Parse[None]:
        while (yield from source.peek()) not in (END, CUT):
            recipient, inside = inside or (yield from self._recipient(source)), ""
            channel = output.reasoning if recipient == self.thought else output.answer
            if output.calls.tools and (recipient in output.calls.tools or recipient not in self.spoken):
                start = source.position
                with suppress(Malformed):
                    yield from self.parse(source, output.calls)
                    start = source.position
                channel.write(source.since(max(start, output.calls.ended_at)))
            if (yield from source.until(channel.write, STOP, START)):
                channel.pause()
                yield from source.take(STOP)

    def _recipient(self, source: Source) -> Parse[str]:
        """Takes a header. A message without one is for the user."""
        start, message = (re.escape(source.marks.marked(marker)) for marker in (START, MESSAGE))
        header = rf"(?:\s*{start}\s*(?:assistant)?)?\s*(?:to=([^\s<{MARK}]+))?\s*{message}"
        if found := (yield from source.ahead(re.compile(header))):
            source.advance(len(found[0]))
            return found[1] or self.answer
        if (yield from source.take(START)):
            yield from source.take("assistant")
        return self.answer

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        read = partial(text_through, source, PARAMETER_END, (PARAMETER, INVOKE_END))
        yield from source.expect(CALLS)
        while True:
            calls.begin(name := (yield from _tag(source, INVOKE)))
            calls.write("{")
            separator = ""
            yield from source.run()
            while not (yield from source.take(INVOKE_END)):
                key = yield from _tag(source, PARAMETER)
                calls.write(f"{separator}{dumps(key)}: ")
                options = parameter_alternatives(key, calls.tools.get(name, {}))
                yield from parse_value(source, options, calls.write, read)
                yield from source.run()
                separator = ", "
            calls.write("}")
            calls.end()
            yield from source.run()
            if not (yield from source.sees(INVOKE)):
                break
        yield from source.take(CALLS_END)
        yield from source.run()

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        def parameter(key: str, inner: Any) -> str:
            value = constrain_value(lark, inner, schema, PARAMETER_END)
            return f"{lark.text(NEWLINE + PARAMETER)} {key} {lark.text(TAG_END)} {value}"

        members = lark.either(lark.members(each, schema, parameter) for each in alternatives(schema, schema))
        opening, closing = f"{CALLS}\n{INVOKE}{name}{TAG_END}", f"\n{INVOKE_END}\n{CALLS_END}"
        return f"{self.header(lark, name)} {lark.text(opening)} {members} {lark.text(closing)}"

    def required_calls(self, lark: Lark, tools: Mapping[str, Schema], parallel: bool) -> str:
        call = super().required_calls(lark, tools, parallel)
        return f'{call} ({lark.marker(STOP)} {lark.marker(START)} "assistant" {call})*' if parallel else call

    def header(self, lark: Lark, kind: str) -> str:
        return f"{lark.text(f' to={kind}')} {lark.marker(MESSAGE)}"


def _tag(source: Source, start: str) -> Parse[str]:
    yield from source.expect(start)
    if not ((name := (yield from source.run(_NAME))) and (yield from source.take(TAG_END))):
        raise Malformed
    return name
