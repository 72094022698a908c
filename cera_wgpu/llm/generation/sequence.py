"""One prompt and its reply, as token ids."""

from collections.abc import Callable, Hashable, Iterable
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.generation.pages import Page
from cera_wgpu.llm.generation.sampling import Constraint, Edits, Sampling
from cera_wgpu.model_ops.sampling import RowSettings

Finish = Literal["stop", "length", "cancelled", "error"]
GREEDY = Sampling()
_PLAIN = RowSettings()


class Token(NamedTuple):
    """An id, with what `Sampling.logprobs` asked for."""

    id: int
    logprob: float | None = None
    alternatives: dict[int, float] | None = None  # the likeliest ids and their log-probabilities


Listener = Callable[[Token], bool]


class Sequence:
    """A request for up to `max_tokens` new tokens, which an Engine fills in.

    `tokens` is the reply so far, and `finish` says why it ended. If one of the `ends` ended it, that is the
    last token. `listener` is called after each new token, and ends the reply by returning True. It runs on
    whichever thread drives the engine, so it must be quick, and must not wait for the engine. `renew` returns
    a constraint and a listener that have seen no token, for when those in use were interrupted.

    With `scores`, `prompt_tokens` receives the prompt's tokens but the first, with their log-probabilities.
    `logits`, of shape (len(prompt), vocabulary), is filled with the logits after each of the prompt's tokens.
    Sequences share what is cached only if their `cache_key`s are equal.
    """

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
    ) -> None:
        self.ids = list(prompt)  # and then the reply's
        self.prompt_length, self.max_tokens = len(self.ids), max_tokens
        self.sampling, self.ends, self.constraint, self.listener = sampling, ends, constraint, listener
        self.renew: Callable[[], tuple[Constraint | None, Listener | None]] | None = None
        self.logits, self.cache_key = logits, cache_key
        self.tokens: list[Token] = []
        self.prompt_tokens: list[Token] = []
        self.finish: Finish | None = None
        self.error: Exception | None = None
        self.reused = 0  # of the prompt's tokens, from the cache
        self.bell: SimpleQueue[None] | None = None  # wakes the thread that waits for it

        # The scheduler's books. They count the work of steps that are still running.
        self.cohort: object = None  # shared by sequences that were submitted together
        self.pages: list[Page] = []
        self.table: list[int] = []  # their numbers
        self.computed = 0  # the tokens whose keys and values are in the pages
        self.published = 0  # of those, the ones that other sequences can find
        self.second_rope = False  # whether their keys were rotated for a long sequence
        self.drawn = 0  # new tokens
        self.row = 0  # where the last of them was drawn
        self.state: int | None = None  # the row with the prompt's final state, until a token is drawn from it
        self.wanted = len(self.ids) if logits is not None else (len(self.ids) - 1) * scores  # states to read
        self.scheduled = self.received = 0  # of those
        self.draft: list[int] = []  # guesses at the next tokens, for the coming step

        self._key, self._accepted = sampling.key(), len(self.ids)
        self._edits = Edits(sampling, len(self.ids)) if sampling.penalizes or sampling.logit_bias else None

    @property
    def in_flight(self) -> bool:
        """Whether a running step is choosing its next token."""
        return self.drawn > len(self.tokens)

    @property
    def needs_history(self) -> bool:
        """Whether its settings depend on the token before."""
        return self.constraint is not None or self.sampling.penalizes

    def settings(self, guesses: list[int]) -> RowSettings:
        """Returns how the token after those drawn so far, and after the guesses, is chosen."""
        sampling, row = self.sampling, _PLAIN
        if not sampling.greedy:
            filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
            row = RowSettings(*filters, self._key, self.prompt_length + self.drawn - 1 + len(guesses))
        if self._edits:
            row = row._replace(edits=self._edits.after(self.ids, guesses))
        if self.constraint:
            for id in self.ids[self._accepted :]:
                self.constraint.accept(id)
                self._accepted += 1
            row = row._replace(mask=self.constraint.mask())
        return row

    def add(self, token: Token) -> None:
        self.tokens.append(token)
        self.ids.append(token.id)
        if (self.listener and self.listener(token)) or token.id in self.ends:
            self.end("stop")
        elif len(self.tokens) >= self.max_tokens:
            self.end("length")
        elif self.bell:
            self.bell.put(None)

    def end(self, finish: Finish, error: Exception | None = None) -> None:
        if self.finish is None:
            self.error, self.finish = error, finish
            if self.bell:
                self.bell.put(None)

    def recover(self) -> None:
        """Works out again what follows from its tokens, since Ctrl-C can have left that half changed."""
        self.ids[self.prompt_length :] = [token.id for token in self.tokens]
        self.drawn, self.scheduled = len(self.tokens), self.received
        self._edits = self._edits and Edits(self.sampling, self.prompt_length)
        if self.renew:
            self.constraint, self.listener = self.renew()
            self._accepted = self.prompt_length
            if self.listener and any(map(self.listener, self.tokens)):
                self.end("stop")
        if self.tokens and self.tokens[-1].id in self.ends:
            self.end("stop")
        elif len(self.tokens) >= self.max_tokens and self.received == self.wanted:
            self.end("length")
