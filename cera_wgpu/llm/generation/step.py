"""What the scheduler hands to the runner, and the sizes that both keep to."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.model_ops.batch import Span
from cera_wgpu.model_ops.rope import POSITIONS


class Limits(NamedTuple):
    """Final states go to a table: first the rows to draw from, then those to read, then the kept ones."""

    pages: int
    page_size: int
    sequences: int  # that run at once, and also the rows to draw from
    tokens: int  # in a step
    reads: int  # states that a step reads back
    window: int = 0  # in tokens, if some layers see no more and have pages of their own
    window_pages: int = 0
    slots: int = 0  # for the states of recurrent layers
    short_context: int = 0  # of LongRoPE
    images: bool = False  # the model has a vision tower
    whole_image: int = 0  # the most tokens of an image, if one step has to take all of them
    spatial: bool = False  # an image takes fewer positions than tokens

    def positions(self, length: int) -> tuple[int, int]:
        """Returns the offset of a sequence's positions, and the length up to which that holds.

        LongRoPE's frequencies for long sequences lie in its table from POSITIONS on.
        """
        if 0 < self.short_context < length:
            return POSITIONS, sys.maxsize
        return 0, self.short_context or sys.maxsize

    @property
    def kept_rows(self) -> range:
        return range(self.sequences + self.reads, 3 * self.sequences + self.reads)


class Draw(NamedTuple):
    """Rows for a sequence's next token, and for the token after each of its guesses."""

    sequence: Sequence
    row: int
    guesses: list[int]


class Read(NamedTuple):
    """Rows with the states of a prompt's tokens from `position` on."""

    sequence: Sequence
    row: int
    position: int
    tokens: int


@dataclass
class Step:
    """The parts happen in this order. A copy is a (source, target)."""

    page_copies: list[tuple[int, int]] = field(default_factory=list)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    rows: int = 0  # of the draws
