"""A reply, while it is generated and when it is done."""

import reprlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sequence import Listener, Sequence, Token
from cera_wgpu.llm.text.output import CallPiece, ToolCall
from cera_wgpu.llm.text.reader import Delta, ReplyReader
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer
from cera_wgpu.llm.text.turn import Turn

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reply:
    """What `Model.complete` returns for one prompt.

    `text` is the answer, without the `reasoning` and the `tool_calls`. `ids` has all new tokens but the end
    token, and `logprobs` and `top_logprobs` have an item for each of them if the `logprobs` option was given.
    """

    text: str
    ids: list[int]
    finish: Finish
    prompt_tokens: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    reasoning: str
    tool_calls: list[ToolCall]

    def __str__(self) -> str:
        """The answer, and a line for each call."""
        calls = [
            f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            for name, arguments in self.tool_calls
        ]
        return "\n".join([self.text] * bool(self.text) + calls)

    def __repr__(self) -> str:
        """Leaves out what is empty, and cuts the long lists of numbers short."""
        shown = {"text": repr(self.text), "finish": repr(self.finish)}
        shown |= {name: repr(v) for name in ("tool_calls", "reasoning") if (v := getattr(self, name))}
        shown |= {name: reprlib.repr(v) for name in ("ids", "logprobs") if (v := getattr(self, name))}
        tokens = f"{self.prompt_tokens} + {len(self.ids)} tokens"
        return f"Reply({', '.join(f'{name}={text}' for name, text in shown.items())}, {tokens})"


class Update(NamedTuple):
    """What is new in a reply since it was last read."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    tokens: list[Token]
    finish: Finish | None  # only in the last update
    text_tokens: list[Token]  # those that wrote `text`, which may have come in earlier updates
    call_pieces: list[CallPiece]  # of calls as they are written; `calls` has each again when it is whole


class Generation:
    """Reads a sequence's tokens as text, reasoning and tool calls.

    That happens on the thread that calls `read`. The engine's thread only looks for stop strings.
    """

    def __init__(
        self, sequence: Sequence, tokenizer: Tokenizer | None, turn: Turn, stops: tuple[str, ...], strip: bool
    ) -> None:
        self.sequence, self.prompt = sequence, sequence.ids.copy()
        self.finish: Finish | None = None  # once all of it has been read
        self._read, self._called, self._reader = 0, False, None
        if tokenizer:
            reader = partial(ReplyReader, tokenizer, turn, stops, strip, sequence.ends)
            self._reader, grammar = reader(), sequence.constraint
            sequence.renew = lambda: (grammar and grammar.copy(), _listener(reader()) if stops else None)
            sequence.constraint, sequence.listener = sequence.renew()

    @property
    def stop(self) -> str | None:
        """The stop string that ended the reply, once that has been read."""
        return self._reader.stop if self._reader else None

    @property
    def has_news(self) -> bool:
        return not self.finish and (len(self.sequence.tokens) > self._read or bool(self.sequence.finish))

    def read(self, most: int | None = None) -> Update:
        """Returns what the tokens since the last call add, up to `most` of them. It does not wait."""
        sequence = self.sequence
        ended = sequence.finish  # before the tokens, which another thread may be adding to
        tokens = sequence.tokens[self._read : None if most is None else self._read + most]
        self._read += len(tokens)
        last = ended not in (None, "error") and self._read == len(sequence.tokens)
        delta = Delta()
        if reader := self._reader:
            for token in tokens:
                reader.feed(token.id)
            if last and not self.finish:
                reader.end(cut=ended != "stop")
            delta = reader.read()
            self._called |= bool(delta.calls)
        if last:
            stopped = ended == "stop" or self.stop
            self.finish = "length" if not stopped else "tool_calls" if self._called else "stop"
        own = [sequence.tokens[number] for number in delta.text_tokens]
        return Update(delta.text, delta.reasoning, delta.calls, tokens, self.finish, own, delta.call_pieces)

    def unread(self) -> Iterator[Update]:
        """Yields an update for each token that has come and has not been read. It does not wait for more."""
        while self.has_news and not self.sequence.error:
            yield self.read(1)

    def updates(
        self, engine: Engine, submitted: Callable[[], None] | None = None
    ) -> Generator[Update, None, None]:
        """Yields an update a token. The work starts with the first `next`, and ends with the iterator."""
        try:
            engine.submit([self.sequence])
            if submitted:
                submitted()
            while not self.finish:
                engine.wait(self.sequence, self._read + 1)
                yield self.read(1)
        finally:
            engine.cancel([self.sequence])

    def reply(self) -> Reply:
        """Returns all of a reply that has ended, and of which nothing has been read."""
        text, reasoning, calls, tokens, finish, *_ = self.read()
        assert finish is not None
        tokens = [token for token in tokens if token.id not in self.sequence.ends]
        scored = self.sequence.sampling.logprobs is not None
        return Reply(
            text=text,
            ids=[token.id for token in tokens],
            finish=finish,
            prompt_tokens=len(self.prompt),
            logprobs=[token.logprob or 0.0 for token in tokens] if scored else None,
            top_logprobs=[token.alternatives or {} for token in tokens] if scored else None,
            reasoning=reasoning,
            tool_calls=calls,
        )


def _listener(reader: ReplyReader) -> Listener:
    def has_stopped(token: Token) -> bool:
        reader.feed(token.id)
        return reader.stop is not None

    return has_stopped
