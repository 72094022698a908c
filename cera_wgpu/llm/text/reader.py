"""From a reply's token ids to its answer, reasoning and tool calls."""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass, field

from cera_wgpu.llm.text.output import CallPiece, Calls, Channel, Output, Run, ToolCall
from cera_wgpu.llm.text.parser import parse_reply
from cera_wgpu.llm.text.source import Source
from cera_wgpu.llm.text.streaming import CUT, END, Detokenizer, Marks, StopFilter
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer
from cera_wgpu.llm.text.turn import Turn


@dataclass(slots=True)
class Delta:
    """What some tokens add to a reply."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_pieces: list[CallPiece] = field(default_factory=list)
    text_tokens: list[int] = field(default_factory=list)  # which of the reply's tokens wrote `text`


class ReplyReader:
    """Takes a reply token by token.

    Stop strings apply to the answer, so they cut neither reasoning nor a call. One that holds a marker or a
    control token could never be in the answer, and applies to all that the model writes.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        turn: Turn,
        stops: tuple[str, ...] = (),
        strip: bool = False,
        ends: frozenset[int] = frozenset(),
    ) -> None:
        """`strip` drops the space that SentencePiece puts before a text. The `ends` give no text."""
        markers = turn.markers()
        marks = Marks(tokenizer, [*stops, *markers], strays=bool(turn.tools))
        anywhere = [s for s in stops if marks.marked(s) != s or any(marker in s for marker in markers)]
        self._stop_anywhere = StopFilter([*anywhere, *map(marks.marked, anywhere)])
        self._stop_answer = StopFilter(set(stops) - set(anywhere))
        self._detokenizer, self._shows_reasoning = (
            Detokenizer(tokenizer, marks, strip, ends),
            turn.shows_reasoning,
        )
        self._source = source = Source(marks)
        self._output = Output(
            Channel(source, trims=bool(turn.tools)),
            Channel(source, trims=not turn.shows_reasoning),
            Calls(source, turn.tools, turn.parallel),
        )
        self._parser = parse_reply(turn, source, self._output)
        self._text: list[str] = []
        if turn.shows_reasoning and turn.reasoning and turn.thinking and not turn.written:
            self._output.reasoning.runs.append(Run(f"{turn.reasoning.opening}\n", None))
        self._unsent: deque[Run] = deque()  # the answer's runs that `read` has not given in full
        self._tokens = _TokenPlaces()

    @property
    def stop(self) -> str | None:
        """The stop string that has come, if one has."""
        found = self._stop_answer.found or self._stop_anywhere.found
        return found and self._source.marks.spelled(found)

    def feed(self, id: int) -> None:
        if not self.stop:
            text = self._detokenizer.feed(id)
            self._tokens.add(len(text), self._detokenizer.is_text(id))
            self._parse(self._stop_anywhere.feed(text))

    def end(self, cut: bool = False) -> None:
        """Gives up what was held back. `cut` says that the model did not end the reply itself."""
        if not self._stop_answer.found:
            self._parse(self._stop_anywhere.feed("", last=True) + (CUT if cut or self.stop else END), True)

    def read(self) -> Delta:
        """Returns what has become certain since the last call."""
        _, reasoning, calls = self._output
        delta = Delta("".join(self._text), "".join(run.text for run in reasoning.runs), calls.whole)
        delta.call_pieces, delta.text_tokens = _joined(calls.pieces), self._sent(len(delta.text))
        self._text, reasoning.runs, calls.whole, calls.pieces = [], [], [], []
        if self._shows_reasoning:
            delta.text, delta.reasoning = delta.reasoning + delta.text, ""
        return delta

    def _parse(self, text: str, last: bool = False) -> None:
        self._source.feed(text)
        next(self._parser, None)
        runs, self._output.answer.runs = self._output.answer.runs, []
        self._unsent += runs
        self._text.append(self._stop_answer.feed("".join(run.text for run in runs), last))

    def _sent(self, count: int) -> list[int]:
        """Returns the tokens that wrote the answer's next characters."""
        tokens = []
        while count:
            text, start = self._unsent.popleft()
            if len(text) > count:
                self._unsent.appendleft(Run(text[count:], None if start is None else start + count))
            length = min(len(text), count)
            tokens += [] if start is None else self._tokens.take(start, start + length)
            count -= length
        return tokens


class _TokenPlaces:
    """Where in the reply's text each token is. One with part of a character is where that character is."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._count = self._position = self._taken = 0

    def add(self, length: int, is_text: bool) -> None:
        if is_text:
            self._numbers.append(self._count)
            self._starts.append(self._position)
            self._ends.append(self._position + max(length, 1))
        self._count += 1
        self._position += length

    def take(self, start: int, end: int) -> list[int]:
        """Returns the tokens that overlap a range of the text. None is returned twice."""
        first = max(bisect_right(self._ends, start), self._taken)
        self._taken = max(bisect_left(self._starts, end), self._taken)
        return self._numbers[first : self._taken]


def _joined(pieces: list[CallPiece]) -> list[CallPiece]:
    """Returns one piece for each call."""
    calls: dict[int, list[CallPiece]] = {}
    for piece in pieces:
        calls.setdefault(piece.number, []).append(piece)
    return [own[0]._replace(arguments="".join(piece.arguments for piece in own)) for own in calls.values()]
