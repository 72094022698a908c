"""The books of the recurrent layers' states, which cannot be rewound."""

from dataclasses import dataclass, field

from cera_wgpu.llm.generation.pages import Page
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.states import StateRows
from cera_wgpu.model_ops.batch import NO_SLOT

PROMPT_ENDING = 8  # tokens, such as the start of a reasoning block, that a chat's next turn may leave out

Plan = tuple[int, dict[int, int]]
"""A span's source, and its stores."""


@dataclass
class _Use:
    own: int
    source: int  # which has the state after the sequence's computed tokens
    checkpoints: set[int]  # the lengths that get one
    guessed: list[int] = field(default_factory=list)  # the states before each guess of the running step


class Slots:
    """Each running sequence has a slot of its own. The others hold checkpoints, which are tied to pages.

    A sequence leaves one at the end of its prompt, at a page's end shortly before that, at the end of its
    reply, and where it parts from an earlier sequence. A span can start from any slot, and store to any, so
    no state is ever copied.
    """

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self._size, self.checkpoints = count, page_size, StateRows(range(count))
        self._uses: dict[Sequence, _Use] = {}
        self._read: set[int] = set()  # in this step
        self._written: set[int] = set()

    def begin_step(self) -> None:
        self._read.clear()
        self._written.clear()

    def ends(self, page: Page, most: int) -> list[int]:
        """Returns after how many of a page's tokens a sequence can start in this step."""
        return [
            end for end, row in self.checkpoints.of(page).items() if end <= most and row not in self._written
        ]

    def _take(self, *kept: int) -> int | None:
        held = {slot for use in self._uses.values() for slot in (use.own, use.source, *use.guessed)}
        return self.checkpoints.take({*held, *self._read, *self._written, *kept})

    def admit(self, sequence: Sequence, cached: list[Page], length: int, common: int) -> bool:
        """Gives a slot to a sequence that starts after `length` tokens, though `common` are in the cache."""
        source = self.checkpoints.use(cached[-1], (length - 1) % self._size + 1) if length else NO_SLOT
        if (own := self._take(source)) is None:
            return False
        total = len(sequence.ids)
        lengths = {total, *(n // self._size * self._size for n in (total - PROMPT_ENDING, common))}
        self._uses[sequence] = _Use(own, source, lengths if sequence.max_tokens else set())
        return True

    def chunk(self, sequence: Sequence, start: int, stop: int) -> Plan:
        stores = {stop - 1 - start: self._uses[sequence].own}
        for length in sorted(self._uses[sequence].checkpoints, reverse=True):
            if start < length <= stop and (slot := self._take()) is not None:
                self._tie(slot, sequence, length)
                self._written.add(slot)
                stores[length - 1 - start] = slot
        return self._advance(sequence, stores, stop - start)

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Takes slots for up to so many guesses, and returns how many. Half of all slots is the most."""
        guessed = self._uses[sequence].guessed
        while len(guessed) < min(guesses, self.count // 2) and (slot := self._take()) is not None:
            guessed.append(slot)
        return len(guessed)

    def decode(self, sequence: Sequence) -> Plan:
        use = self._uses[sequence]
        return self._advance(sequence, dict(enumerate([*use.guessed, use.own])), len(use.guessed) + 1)

    def _advance(self, sequence: Sequence, stores: dict[int, int], count: int) -> Plan:
        use = self._uses[sequence]
        source, use.source = use.source, stores[count - 1]
        self._read.add(source)
        return source, stores

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Makes the state before the rejected guesses the sequence's own."""
        if use := self._uses.get(sequence):
            if rejected > len(use.guessed):  # it has ended without taking a token
                use.source = NO_SLOT
            elif rejected:
                use.own, use.guessed[-rejected] = use.guessed[-rejected], use.own
                use.source = use.own
            while use.guessed:
                self.checkpoints.free(use.guessed.pop())

    def evict(self, sequence: Sequence) -> None:
        use = self._uses.pop(sequence)
        for slot in use.own, *use.guessed:
            self.checkpoints.free(slot)
        if use.source == use.own and sequence.computed <= len(sequence.ids):
            self._tie(use.own, sequence, sequence.computed)

    def _tie(self, slot: int, sequence: Sequence, length: int) -> None:
        index, offset = divmod(length - 1, self._size)
        self.checkpoints.tie(slot, sequence.pages[index], offset + 1)
