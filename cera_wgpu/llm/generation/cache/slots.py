"""The states of recurrent layers. Unlike keys and values, a state cannot be cut back to fewer tokens."""

from dataclasses import dataclass, field

from cera_wgpu.llm.generation.block_table import Page
from cera_wgpu.llm.generation.cache.manager import Manager, Prefix
from cera_wgpu.llm.generation.cache.states import StateRows
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import NO_SLOT, Span

PROMPT_ENDING = 8  # tokens, such as the start of a reasoning block, that a chat's next turn may leave out


@dataclass
class _Use:
    own: int
    source: int  # which has the state after the sequence's computed tokens
    checkpoints: set[int]  # the lengths that get one
    guessed: list[int] = field(default_factory=list)  # the states before each guess of the running step


class Slots(Manager):
    """Each running sequence has a slot of its own. The others hold checkpoints, which are tied to pages.

    A sequence leaves one at the end of its prompt, at a page's end shortly before that, at the end of its
    reply, and where it parts from an earlier sequence. A span can start from any slot, and store to any, so
    no state is ever copied.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._count, self._checkpoints = limits.slots, StateRows(range(limits.slots))
        self._uses: dict[Sequence, _Use] = {}
        self._read: set[int] = set()  # in this step
        self._written: set[int] = set()

    def end_step(self) -> None:
        self._read.clear()
        self._written.clear()

    def match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        slots = self._checkpoints.of(page)
        return max((n for n, slot in slots.items() if n <= end and slot not in self._written), default=0)

    def _busy(self) -> set[int]:
        held = {slot for use in self._uses.values() for slot in (use.own, use.source, *use.guessed)}
        return held | self._read | self._written

    def fits(self, sequence: Sequence, prefix: Prefix, others: int) -> bool:
        source = self._checkpoints.of(prefix.pages[-1])[prefix.end] if prefix.pages else NO_SLOT
        return len({*self._busy(), source} - {NO_SLOT}) < self._count

    def reserve(self, sequence: Sequence, prefix: Prefix, others: int, step: Step) -> None:
        source = self._checkpoints.use(prefix.pages[-1], prefix.end) if prefix.pages else NO_SLOT
        own, total = self._checkpoints.take({*self._busy(), source}), len(sequence.ids)
        assert own is not None
        lengths = {total, *(n // self.size * self.size for n in (total - PROMPT_ENDING, prefix.common))}
        self._uses[sequence] = _Use(own, source, lengths if sequence.max_tokens else set())

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Each guess needs a slot, and they get half of all slots at most."""
        guessed, most = self._uses[sequence].guessed, min(count, self._count // 2)
        while len(guessed) < most and (slot := self._checkpoints.take(self._busy())) is not None:
            guessed.append(slot)
        return len(guessed)

    def commit(self, sequence: Sequence, span: Span, prompt: bool) -> None:
        use, last = self._uses[sequence], len(span.ids) - 1
        stores = dict(enumerate(use.guessed)) | {last: use.own}
        for length in sorted(use.checkpoints, reverse=True) if prompt else ():
            inside = span.start < length <= sequence.computed
            if inside and (slot := self._checkpoints.take(self._busy())) is not None:
                self._tie(slot, sequence, length)
                self._written.add(slot)
                stores[length - 1 - span.start] = slot
        self._read.add(use.source)
        span.source, span.stores, use.source = use.source, stores, stores[last]

    def forget(self, page: Page, length: int) -> None:
        self._checkpoints.forget(page, length)

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Makes the state before the rejected guesses the sequence's own."""
        if use := self._uses.get(sequence):
            if rejected > len(use.guessed):  # it has ended without taking a token
                use.source = NO_SLOT
            elif rejected:
                use.own, use.guessed[-rejected] = use.guessed[-rejected], use.own
                use.source = use.own
            while use.guessed:
                self._checkpoints.free(use.guessed.pop())

    def free(self, sequence: Sequence) -> None:
        use = self._uses.pop(sequence)
        for slot in use.own, *use.guessed:
            self._checkpoints.free(slot)
        if use.source == use.own and sequence.computed <= len(sequence.ids):
            self._tie(use.own, sequence, sequence.computed)

    def _tie(self, slot: int, sequence: Sequence, length: int) -> None:
        index, offset = divmod(length - 1, self.size)
        self._checkpoints.tie(slot, sequence.table.pages[index], offset + 1)
