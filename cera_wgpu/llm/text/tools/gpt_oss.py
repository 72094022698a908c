"""gpt-oss, whose reply is a series of messages. A header says if one is reasoning, answer or a call."""

import re
from contextlib import suppress

from cera_wgpu.llm.text.lark import Lark
from cera_wgpu.llm.text.output import Calls, Output, ToolCall
from cera_wgpu.llm.text.schemas import (
    Schema,
)
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import CUT, END, MARK
from cera_wgpu.llm.text.tools.form import Framing
from cera_wgpu.llm.text.tools.json_calls import parse_arguments
from cera_wgpu.llm.text.tools.values import Values

START, CHANNEL, CONSTRAIN, MESSAGE, STOP = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
_RECIPIENT = rf"to=([^\s<{{{MARK}]+)"


class GptOss(Framing):
    """`<|channel|>commentary to=functions.f json<|message|>{"a": 1}`."""

    name = "gpt-oss"
    inner = (START, CHANNEL, CONSTRAIN, MESSAGE, STOP)
    thought, answer = "analysis", "final"
    spoken = (thought, "commentary", answer)
    start, stop = START, STOP

    def recognizes(self, template: str) -> bool:
        return CHANNEL in template

    def parse_reply(self, source: Source, output: Output, inside: str = "") -> Parse[None]:
        while (yield from source.peek()) not in (END, CUT):
            start, begun = source.position, output.calls.begun
            header, inside = inside or (yield from self._header(source)), ""
            channels = re.findall("analysis|commentary|final", re.sub(_RECIPIENT, "", header))
            channel = output.reasoning if channels[-1:] == ["analysis"] else output.answer
            if name := _tool(header, output.calls):
                start = source.position
                with suppress(Malformed):
                    yield from self._arguments(source, output.calls, name)
                if output.calls.begun > begun and output.calls.ended_at >= start:
                    yield from source.run()
                else:
                    channel.write(source.since(start))
            if (yield from source.until(channel.write, STOP, START, CHANNEL)):
                channel.pause()
                yield from source.take(STOP)

    def parse(self, source: Source, calls: Calls) -> Parse[None]:
        if not (name := _tool((yield from self._header(source)), calls)):
            raise Malformed
        yield from self._arguments(source, calls, name)

    def _header(self, source: Source) -> Parse[str]:
        """Takes the words that belong in a header. Models sometimes leave out the marker after them."""
        start, channel, constrain, message, _ = (re.escape(source.marks.marked(each)) for each in self.inner)
        part = (
            rf"{start}\s*(?:assistant)?|{channel}\s*(?:analysis|commentary|final)?"
            rf"|{_RECIPIENT}(?:\s+json)?|{constrain}\s*\w*"
        )
        yield from source.ahead(re.compile(f"(?s).*?{message}"))
        found = source.match(re.compile(rf"(?:\s*(?:{part}))*(?:[ \w?]{{0,16}}\s*{message}|:?\s?)"))
        return source.advance(len(found[0]) if found else 0)

    def _arguments(self, source: Source, calls: Calls, name: str) -> Parse[None]:
        if (yield from source.sees(STOP, END)):
            calls.add(ToolCall(name, {}))
        else:
            yield from parse_arguments(Values(source, STOP), calls, name)

    def constrain(self, lark: Lark, name: str, schema: Schema) -> str:
        channel, recipient = lark.marker(CHANNEL), lark.text(f" to=functions.{name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        kind = f'(" " {lark.marker(CONSTRAIN)}? "json")?'
        return f"{header} {kind} {lark.marker(MESSAGE)} {lark.json(schema)}"

    def header(self, lark: Lark, kind: str) -> str:
        return f'{lark.marker(CHANNEL)} "{kind}" {lark.marker(MESSAGE)}'


def _tool(header: str, calls: Calls) -> str:
    """Returns the tool that a message goes to. Other recipients, such as `assistant`, give ""."""
    for recipient in re.findall(_RECIPIENT, header):
        if recipient.startswith("functions.") or recipient in calls.tools:
            return str(recipient.removeprefix("functions."))
    return ""
