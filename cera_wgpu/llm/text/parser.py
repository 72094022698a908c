"""Separates a reply into its answer, its reasoning and its tool calls, as it arrives."""

import re

from cera_wgpu.llm.text.output import Calls, Output
from cera_wgpu.llm.text.reasoning import ReasoningForm
from cera_wgpu.llm.text.source import Malformed, Parse, Source
from cera_wgpu.llm.text.streaming import CUT, END, MARK
from cera_wgpu.llm.text.tools.form import Framing
from cera_wgpu.llm.text.turn import Turn

_NEWLINES = re.compile("\n*")
_SPARE_BRACKETS = re.compile(r"[\]}]*")
_AFTER_MENTION = re.compile(r"""[ `'".,;:)][^{\[<]*""")


def parse_reply(turn: Turn, source: Source, output: Output) -> Parse[None]:
    if isinstance(turn.form, Framing):
        inside = (turn.form.thought if turn.thinking else turn.form.answer) if turn.continues else ""
        yield from turn.form.parse_reply(source, output, inside)
    else:
        yield from _Parser(turn, source, output).reply()
    output.answer.close()
    output.reasoning.close()


class _Parser:
    """For the families whose markers stand between the parts of a reply."""

    def __init__(self, turn: Turn, source: Source, output: Output) -> None:
        self._turn, self._source, self._output, self._form = turn, source, output, turn.form
        self._think, self._unthink, self._label, anywhere, _ = turn.reasoning or ReasoningForm("", "")
        self._later_thoughts = (self._think, self._unthink) if anywhere else ()
        form = turn.form
        self._openings = tuple(filter(None, (form.opening, *form.aliases, form.bare))) if form else ()
        self._left_out: tuple[str, ...] = ()  # markers to leave out, once reasoning or a call has come

    def reply(self) -> Parse[None]:
        source, answer = self._source, self._output.answer
        if self._think and (self._turn.thinking or not self._turn.written):
            yield from (self._shown_reasoning() if self._turn.shows_reasoning else self._first_reasoning())
        while found := (
            yield from source.until(answer.write, *self._openings, *self._later_thoughts, *self._left_out)
        ):
            if found in self._openings:
                yield from self._call_in_answer(found)
                continue
            yield from source.take(found)
            if found == self._think:
                yield from self._reasoning()
            answer.pause((yield from source.run(_NEWLINES)))

    def _first_reasoning(self) -> Parse[None]:
        source, turn = self._source, self._turn
        if turn.thinking and turn.written:
            yield from self._reasoning(begun=True)
        else:
            blanks = yield from source.run(_NEWLINES)
            if (yield from source.take(self._think)) or turn.thinking:
                yield from self._reasoning()
            elif not (yield from source.take(self._unthink)):
                self._output.answer.write(blanks)
                return
        self._left_out = turn.reasoning.answer_tags if turn.reasoning else ()
        yield from source.run(_NEWLINES)

    def _shown_reasoning(self) -> Parse[None]:
        """Passes the reasoning on just as it is written, with its markers."""
        source, write = self._source, self._output.reasoning.write
        blanks = yield from source.run(_NEWLINES)
        if not (self._turn.thinking or (yield from source.sees(self._think))):
            self._output.answer.write(blanks)
            return
        write(blanks)
        yield from source.until(write, self._unthink)
        write((yield from source.take(self._unthink)))
        write((yield from source.run(_NEWLINES)))

    def _reasoning(self, begun: bool = False) -> Parse[None]:
        """Reads through the closing marker. Models also end their reasoning by just making a call."""
        source, reasoning = self._source, self._output.reasoning
        if not begun:
            if self._label:
                yield from source.take(self._think)
                yield from source.take(self._label)
            yield from source.run(_NEWLINES)
        while found := (yield from source.until(reasoning.write, self._unthink, *self._openings)):
            if found == self._unthink:
                yield from source.take(found)
                reasoning.pause()
                return
            if (yield from self._calls_in_reasoning(found)):
                return

    def _calls_in_reasoning(self, opening: str) -> Parse[bool]:
        """A call counts unless an answer follows, which shows that the model only thought of it.

        Returns whether the reasoning is over.
        """
        source, reasoning, start = self._source, self._output.reasoning, self._source.position
        calls, words = Calls(source, self._output.calls.tools), list[str]()
        while opening in self._openings:
            at, count = source.position, len(calls.whole)
            yield from self._call(opening, calls)
            if not calls.whole:
                reasoning.write(source.since(start))
                return False
            if len(calls.whole) == count:
                words.append(source.since(at))
            opening = yield from source.until(words.append, self._unthink, *self._openings)
        thought = source.since(start)
        yield from source.take(self._unthink)
        yield from source.run(_NEWLINES)
        after, rest = (yield from source.peek()), "".join(words).strip()
        if after == END or (after == CUT and not rest):
            for call in calls.whole:
                self._output.calls.add(call)
            reasoning.pause()
            reasoning.write(rest)
        else:
            reasoning.write(source.marks.spelled(thought))
            reasoning.pause()
        return True

    def _call(self, opening: str, calls: Calls) -> Parse[bool]:
        """Reads from an opening through the closing marker, and says whether that was well formed."""
        source, form, start = self._source, self._form, self._source.position
        assert form is not None
        try:
            if opening == form.bare:
                yield from form.parse_bare(source, calls)
            else:
                yield from source.take(opening)
                yield from form.parse(source, calls)
        except (Malformed, RecursionError):
            source.advance(source.position == start)
            return False
        yield from source.run(_SPARE_BRACKETS)
        if form.closing:
            yield from source.run()
            yield from source.take(form.closing)
        return True

    def _call_in_answer(self, opening: str) -> Parse[None]:
        """The words of a malformed call go to the answer, without its markup."""
        source, form, (answer, _, calls) = self._source, self._form, self._output
        assert form is not None
        start, begun = source.position, calls.begun
        body = start if opening == form.bare else start + len(source.marks.marked(opening))
        if (yield from self._call(opening, calls)):
            self._left_out = (*{*self._left_out, form.closing, *form.inner},)
            end = source.position
            yield from source.run()
            answer.pause("\n" if source.position > end or form.closing else "")
            return
        if calls.begun == begun and (opening == form.bare or (yield from self._is_mention(body))):
            answer.write(source.since(start))
            return
        yield from source.until(len, form.closing, form.opening, *form.aliases)
        markup = [*map(re.escape, form.markers()), f"[{MARK}]", *filter(None, [form.markup])]
        answer.pause()
        answer.write(source.since(max(body, calls.ended_at)), re.compile("|".join(markup)))
        yield from source.take(form.closing)
        answer.pause()

    def _is_mention(self, body: int) -> Parse[bool]:
        """Says whether a sentence only names the opening marker, from what the parser found after it."""
        following = self._source.since(body) or (yield from self._source.peek())
        return bool(_AFTER_MENTION.fullmatch(following))
