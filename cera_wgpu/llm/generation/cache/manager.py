"""The interface of a kind of cache."""

import sys
from typing import NamedTuple

from cera_wgpu.llm.generation.block_table import Page
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Span


class Prefix(NamedTuple):
    """The longest start of a prompt after which every kind of cache can go on."""

    pages: list[Page]
    length: int
    end: int  # how many of the last page's tokens belong to it
    common: int  # the tokens that the prompt has in common with cached pages, which can be more


class Manager:
    """Keeps track of one kind of cache. It overrides the methods that it needs, and the rest do nothing.

    The tree of pages says which tokens are cached, so every kind ties what it keeps to a page.
    """

    def __init__(self, limits: Limits) -> None:
        self.size = limits.page_size

    def match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        """Returns the most of a page's first `end` tokens after which the sequence can resume, or 0.

        `before` is the number of tokens in the pages that lead to this one.
        """
        return end

    def fits(self, sequence: Sequence, prefix: Prefix, others: int) -> bool:
        """Returns whether a waiting sequence can start beside so many running ones."""
        return True

    def reserve(self, sequence: Sequence, prefix: Prefix, others: int, step: Step) -> None:
        """Takes what a sequence that `fits` needs, and adds any copies to the step."""

    def room(self, sequence: Sequence) -> int:
        """Returns how many more tokens a running sequence can take. It may run out only at a page's end."""
        return sys.maxsize

    def grow(self, sequence: Sequence, length: int) -> None:
        """Takes room for a sequence's first `length` tokens."""

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Prepares to take back up to so many guessed tokens, and returns for how many it can."""
        return count

    def commit(self, sequence: Sequence, span: Span, prompt: bool) -> None:
        """Notes that the step computes a span, of a prompt or of a reply, and tells the span where."""

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Takes back the last guesses."""

    def free(self, sequence: Sequence) -> None:
        """Releases what a sequence holds. Its content stays cached until the room is needed."""

    def forget(self, page: Page, length: int) -> None:
        """Drops what is tied to a page's tokens after the first `length`."""

    def begin_step(self) -> None:
        """Is called before a step is planned."""

    def end_step(self) -> None:
        """Is called once it has been planned."""
