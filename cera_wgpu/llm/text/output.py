"""What a reply's parser writes to: the answer, the reasoning and the tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cera_wgpu.llm.text.source import Source
from cera_wgpu.llm.text.streaming import MARK

_MARKS = re.compile(f"[{MARK}]")


class ToolCall(NamedTuple):
    """A model's request to run one of the tools."""

    name: str
    arguments: dict[str, Any]


class CallPiece(NamedTuple):
    """Part of a tool call, as soon as the model has written it.

    A call's first piece has its name. The `arguments` of its pieces add up to a JSON object, unless the call
    is cut short or malformed. Such a call gives no ToolCall.
    """

    number: int  # of the call in its reply, from 0
    name: str | None
    arguments: str


class Run(NamedTuple):
    text: str
    start: int | None  # its position in the reply, or None if the model did not write it


class Channel:
    """Collects the answer or the reasoning, without control tokens."""

    def __init__(self, source: Source, trims: bool) -> None:
        """With `trims`, line breaks wait for more text, since those before a last marker are left out."""
        self.runs: list[Run] = []
        self._source, self._trims = source, trims
        self._held: list[Run] = []
        self._started = self._paused = False

    def write(self, text: str, markup: re.Pattern[str] = _MARKS) -> None:
        """Adds the text that the source has just passed, without what `markup` matches."""
        start, at = self._source.position - len(text), 0
        for found in markup.finditer(text):
            self._add(text[at : found.start()], start + at)
            at = found.end()
        self._add(text[at:], start + at)

    def pause(self, gap: str = "\n") -> None:
        """Notes that something else comes between. If text follows, `gap` keeps the words apart."""
        self._paused = True
        if not self._started:
            self._held = []
        elif gap and not self._held:
            self._held = [Run(gap, None)]

    def close(self) -> None:
        if not self._paused:
            self.runs += self._held

    def _add(self, text: str, start: int) -> None:
        if body := text.rstrip("\n") if self._trims else text:
            self.runs += [*self._held, Run(body, start)]
            self._held, self._started, self._paused = [], True, False
        if len(body) < len(text):
            self._held.append(Run(text[len(body) :], start + len(body)))


class Calls:
    """Collects tool calls. A form's parser calls `begin`, then `write` with JSON, then `end`."""

    def __init__(self, source: Source, tools: Mapping[str, Mapping[str, Any]], parallel: bool = True) -> None:
        """`tools` has each tool's schema. Without `parallel`, calls after the first are left out."""
        self.tools = tools
        self.whole: list[ToolCall] = []
        self.pieces: list[CallPiece] = []
        self.begun = 0  # the number of calls that have had a first piece
        self.ended_at = 0  # the position after the last whole call
        self._source, self._parallel, self._full = source, parallel, False
        self._name, self._json = "", list[str]()

    def begin(self, name: str) -> None:
        self._name, self._json = self._source.marks.spelled(name), []
        self.begun += 1
        if not self._full:
            self.pieces.append(CallPiece(self.begun - 1, self._name, ""))

    def write(self, text: str) -> None:
        self._json.append(text)
        if not self._full:
            self.pieces.append(CallPiece(self.begun - 1, None, text))

    def end(self) -> None:
        if not self._full:
            self.whole.append(ToolCall(self._name, json.loads("".join(self._json))))
        self.ended_at, self._full = self._source.position, not self._parallel

    def add(self, call: ToolCall) -> None:
        self.begin(call.name)
        self.write(json.dumps(call.arguments, ensure_ascii=False))
        self.end()


class Output(NamedTuple):
    answer: Channel
    reasoning: Channel
    calls: Calls
