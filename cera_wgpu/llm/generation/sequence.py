"""One prompt and its reply, as token ids."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.generation.block_table import BlockTable
from cera_wgpu.llm.generation.sampling import Constraint, Sampler, Sampling
from cera_wgpu.model_ops.images import Image

Finish = Literal["stop", "length", "cancelled", "error"]
GREEDY = Sampling()


class Token(NamedTuple):
    """An id, with what `Sampling.logprobs` asked for."""

    id: int
    logprob: float | None = None
    alternatives: dict[int, float] | None = None  # the likeliest ids and their log-probabilities


Listener = Callable[[Token], bool]


@dataclass(slots=True)
class Readout:
    """Counts the tokens of a prompt whose logits, log-probabilities or features are read back."""

    wanted: int
    logits: NDArray[np.float32] | None
    scheduled: int = 0
    received: int = 0
    sums: dict[int, NDArray[np.float32]] | None = None  # of each chunk's features, by its first position

    def mean(self) -> NDArray[np.float32]:
        assert self.sums
        return np.asarray(sum(self.sums.values()) / (self.wanted - min(self.sums)))


@dataclass(eq=False, slots=True)
class Group:
    """Sequences that were submitted together."""

    waiting: "deque[Sequence]"


class Sequence:
    """A request for up to `max_tokens` new tokens, which an Engine fills in.

    `tokens` is the reply so far, and `finish` says why it ended. If one of the `ends` ended it, that is the
    last token. `listener` is called after each new token, and ends the reply by returning True. It runs on
    whichever thread drives the engine, so it must be quick, and must not wait for the engine. `renew` returns
    a constraint and a listener that have seen no token, for when those in use were interrupted.

    `adapter` is the number of the LoRA adapter that it chooses, which becomes part of its `cache_key`.
    With `scores`, `prompt_tokens` receives the prompt's tokens but the first, with their log-probabilities.
    `logits`, of shape (len(prompt), vocabulary), is filled with the logits after each of the prompt's tokens.
    Sequences share what is cached only if their `cache_key`s are equal, and as far as their `images` are.
    """

    group: Group  # once it is submitted

    def __init__(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        *,
        ends: frozenset[int] = frozenset(),
        constraint: Constraint | None = None,
        listener: Listener | None = None,
        scores: bool = False,
        logits: NDArray[np.float32] | None = None,
        cache_key: Hashable = None,
        adapter: int = -1,
        images: tuple[Image, ...] = (),
    ) -> None:
        self.ids = list(prompt)  # and then the reply's
        self.prompt_length, self.max_tokens, self.images = len(self.ids), max_tokens, images
        self.sampling, self.ends, self.constraint, self.listener = sampling, ends, constraint, listener
        self.renew: Callable[[], tuple[Constraint | None, Listener | None]] | None = None
        self.cache_key = cache_key if adapter < 0 else (cache_key, adapter)
        self.adapter, self.sampler = adapter, Sampler(sampling, len(self.ids))
        self.readout = Readout(len(self.ids) if logits is not None else (len(self.ids) - 1) * scores, logits)

        self.tokens: list[Token] = []
        self.prompt_tokens: list[Token] = []
        self.finish: Finish | None = None
        self.error: Exception | None = None
        self.reused = 0  # of the prompt's tokens, from the cache
        self.wakeup: SimpleQueue[None] | None = None  # on which a thread waits for news of it

        # The scheduler's. They include the work of steps that are still running.
        self.table = BlockTable()
        self.computed = self.drawn = 0  # the tokens in the cache, and the new tokens
        self.row = 0  # of the step, where the last of those was drawn
        self.draft: list[int] = []  # guesses at the next tokens, for the coming step

    @cached_property
    def extreme_ids(self) -> tuple[int, int]:
        """These are the lowest and the highest id of its prompt."""
        return min(self.ids), max(self.ids)

    @property
    def in_flight(self) -> bool:
        """Whether a running step is choosing its next token."""
        return self.drawn > len(self.tokens)

    def cached_as(self) -> list[int]:
        """Returns the ids by which the cache knows its tokens. An image's are the image's key."""
        ids = self.ids.copy() if self.images else self.ids
        for image in self.images:
            ids[image.start : image.stop] = [image.key] * image.tile.tokens
        return ids

    def add(self, token: Token) -> None:
        self.tokens.append(token)
        self.ids.append(token.id)
        if (self.listener and self.listener(token)) or token.id in self.ends:
            self.end("stop")
        elif len(self.tokens) >= self.max_tokens:
            self.end("length")
        elif self.wakeup:
            self.wakeup.put(None)

    def end(self, finish: Finish, error: Exception | None = None) -> None:
        if self.finish is None:
            self.error, self.finish = error, finish
            if self.wakeup:
                self.wakeup.put(None)

    def recover(self) -> None:
        """Rebuilds its state from its tokens, since Ctrl-C can have left that half changed."""
        self.ids[self.prompt_length :] = [token.id for token in self.tokens]
        self.table, self.computed, self.drawn, self.draft = BlockTable(), 0, len(self.tokens), []
        self.readout.scheduled = self.readout.received
        self.sampler.restart()
        if self.renew:
            self.constraint, self.listener = self.renew()
            if self.listener and any(map(self.listener, self.tokens)):
                self.end("stop")
        if self.tokens and self.tokens[-1].id in self.ends:
            self.end("stop")
        elif len(self.tokens) >= self.max_tokens and self.readout.received == self.readout.wanted:
            self.end("length")
