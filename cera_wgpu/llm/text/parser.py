"""Separates a reply into its answer, its reasoning and its tool calls, as it arrives."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from cera_wgpu.llm.text.calls import Schemas, ToolCall
from cera_wgpu.llm.text.forms import CallForm, ThoughtForm
from cera_wgpu.llm.text.streaming import Marks, unfinished


@dataclass(slots=True)
class Delta:
    """What some tokens add to a reply."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """A state machine. Each state is a method that takes what it can of `_held`, and says whether to go on.

    Text that could be the start of a marker is held back, and so is white space that a marker could follow.
    A call that cannot be read is passed on as text.
    """

    def __init__(
        self,
        marks: Marks,
        thought: ThoughtForm | None = None,
        thinking: bool = False,
        form: CallForm | None = None,
        schemas: Schemas | None = None,
    ) -> None:
        """`thinking` says that the prompt has opened the reasoning already."""
        self._marks, self._form, self._schemas = marks, form, schemas or {}
        self._think = marks.marked(thought.opening + thought.label) if thought else ""
        self._unthink = marks.marked(thought.closing) if thought else ""
        self._call, self._uncall = map(marks.marked, (form.opening, form.closing) if form else ("", ""))
        self._openings = [self._call, *map(marks.marked, form.aliases)] if form and form.aliases else []
        self._state: Callable[[], bool] = self._thought_start if thinking else self._start
        self._held, self._delta, self._last = "", Delta(), False

    def feed(self, text: str, last: bool = False) -> Delta:
        """Returns what is certain now. After the last text, nothing is held back."""
        self._held, self._delta, self._last = self._held + text, Delta(), last
        while self._held and self._state():
            pass
        return self._delta

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _until(self, marker: str, blanks: str = "\n") -> tuple[str, bool]:
        """Takes the text before a marker, without the blanks just before it, and says whether it came."""
        if marker and marker in self._held:
            before, _, self._held = self._held.partition(marker)
            return self._marks.shown(before.rstrip(blanks)), True
        ready = self._held
        if marker and not self._last:
            ready = ready[: unfinished(ready, marker)].rstrip(blanks)
        self._held = self._held[len(ready) :]
        return self._marks.shown(ready), False

    def _place(self, marker: str) -> int:
        """Returns where a marker starts, or could start."""
        return self._held.find(marker) if marker in self._held else unfinished(self._held, marker)

    def _start(self) -> bool:
        begun = self._held.lstrip("\n")
        if self._think and begun.startswith(self._think):
            self._held = begun.removeprefix(self._think)
            return self._go(self._thought_start)
        if self._think and self._think.startswith(begun) and not self._last:
            return False
        return self._go(self._answer_start)

    def _thought_start(self) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._go(self._thought)

    def _thought(self) -> bool:
        text, closed = self._until(self._unthink)
        self._delta.reasoning += text
        return closed and self._go(self._after_thought)

    def _after_thought(self) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._go(self._answer_start)

    def _answer_start(self) -> bool:
        if self._form and not self._call:
            if not (begun := self._held.lstrip()) and not self._last:
                return False
            if begun.startswith("{"):
                return self._go(self._in_call)
        return self._go(self._answer)

    def _answer(self) -> bool:
        if self._openings:
            self._call = min(self._openings, key=self._place)
        text, opened = self._until(self._call)
        self._delta.text += text
        if opened:
            self._held = self._call + self._held
        return opened and self._go(self._in_call)

    def _in_call(self) -> bool:
        end = self._uncall or self._call
        held = self._held.removeprefix(self._call)
        body, found, rest = held.partition(end) if end else (held, "", "")
        if not found and not self._last:
            return False
        self._held = rest if self._uncall else found + rest
        return self._go(self._after_call if self._read(body, self._uncall if found else "") else self._answer)

    def _after_call(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._go(self._answer)

    def _read(self, body: str, closing: str) -> bool:
        assert self._form is not None
        try:
            calls = self._form.read(self._marks.spelled(body), self._schemas)
        except (ValueError, RecursionError):
            calls = []
        self._delta.calls += calls
        if not calls:
            self._delta.text += self._marks.spelled(self._call + body + closing)
        return bool(calls)


class HarmonyParser(Parser):
    """gpt-oss's reply is messages: a header, `<|message|>`, a content and `<|end|>`."""

    def _start(self) -> bool:
        self._message, self._end = map(self._marks.marked, ("<|message|>", "<|end|>"))
        header, found, rest = self._held.partition(self._message)
        if not found:
            return False
        if re.search(r"\bto=", header):
            return self._go(self._in_call)
        self._held = rest
        return self._go(self._thought if "analysis" in header else self._answer)

    def _thought(self) -> bool:
        text, closed = self._until(self._end, "")
        self._delta.reasoning += text
        return closed and self._go(self._start)

    def _answer(self) -> bool:
        text, closed = self._until(self._end, "")
        self._delta.text += text
        return closed and self._go(self._start)

    def _in_call(self) -> bool:
        body, found, rest = self._held.partition(self._end)
        if not found and not self._last:
            return False
        self._held = rest
        self._read(body, "")
        return self._go(self._start)
