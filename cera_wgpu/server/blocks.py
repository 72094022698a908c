"""A reply as a row of blocks of reasoning, text and tool calls, as Responses and Messages have it."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from cera_wgpu.llm import Update
from cera_wgpu.server.errors import Json
from cera_wgpu.server.request import Job, Writer, event

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the tool that is called
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text, or the JSON of a call's arguments."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's arguments, or None if the model has not written them to their end."""
        try:
            return dict(json.loads(self.text))
        except ValueError:
            return None


class BlockWriter(Writer):
    """Writes one reply. A protocol gives the events for its start, for each block, and for its end."""

    def __init__(self, job: Job) -> None:
        self.job, self.generation = job, job.generations[0]
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._has_started, self._tokens = False, 0

    @abstractmethod
    def started(self) -> list[Json]: ...
    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...
    @abstractmethod
    def extended(self, block: Block, piece: str, update: Update) -> list[Json]: ...
    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...
    @abstractmethod
    def ended(self) -> list[Json]: ...
    @abstractmethod
    def response(self) -> Json:
        """Returns the whole response, once the reply has ended."""

    def events(self, index: int, update: Update) -> bytes:
        return self.encoded(list(self._take(update)))

    def last_events(self) -> bytes:
        return self.encoded(self.ended())

    def whole(self) -> Json:
        for update in self.generation.unread():
            list(self._take(update))
        return self.response()

    def encoded(self, events: list[Json]) -> bytes:
        return b"".join(event(data, named=True) for data in events)

    def _take(self, update: Update) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self.started()
        self._tokens += len(update.tokens)
        if update.reasoning:
            self.reasoning_tokens = self._tokens
        # One token can end a call, go on with text, and begin the next call.
        ending = list(takewhile(lambda piece: piece.name is None, update.call_pieces))
        parts: list[tuple[Kind, str | None, str]] = [
            *(("call", None, piece.arguments) for piece in ending),
            ("reasoning", None, update.reasoning),
            ("text", None, update.text),
            *(("call", piece.name, piece.arguments) for piece in update.call_pieces[len(ending) :]),
        ]
        for kind, name, piece in parts:
            if name is not None or (piece and not (self.blocks and self.blocks[-1].kind == kind)):
                if self.blocks:
                    yield from self.closed(self.blocks[-1])
                self.blocks.append(Block(len(self.blocks), kind, name or ""))
                yield from self.opened(self.blocks[-1])
            if piece:
                self.blocks[-1].pieces.append(piece)
                yield from self.extended(self.blocks[-1], piece, update)
        if update.finish and self.blocks:
            yield from self.closed(self.blocks[-1])
