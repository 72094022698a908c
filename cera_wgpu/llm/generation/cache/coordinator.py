"""All of a model's kinds of cache as one, for the scheduler."""

from cera_wgpu.llm.generation.block_table import BlockTable, Page
from cera_wgpu.llm.generation.cache.manager import Manager, Prefix
from cera_wgpu.llm.generation.cache.pages import Pages
from cera_wgpu.llm.generation.cache.slots import Slots
from cera_wgpu.llm.generation.cache.states import FinalStates
from cera_wgpu.llm.generation.cache.windows import Windows
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Span
from cera_wgpu.model_ops.images import shift_at

KINDS: dict[str, type[Manager]] = {
    "window_pages": Windows,
    "slots": Slots,
}
"""The kinds beside pages. A model has one if the field of its Limits with that name is not 0."""


class Coordinator:
    """A sequence gets only what every kind can give. The methods are those of a Manager."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.pages, self.states = limits, Pages(limits), FinalStates(limits)
        self.kinds = [self.pages, *(kind(limits) for name, kind in KINDS.items() if getattr(limits, name))]
        self._all = [*self.kinds, self.states]
        self.pages.pool.listeners = [manager.forget for manager in self._all[1:]]

    def admit(self, sequence: Sequence, others: int, step: Step) -> bool:
        """Gives a waiting sequence room for all of its ids, cached ones first, if there is enough."""
        offset, limit = self._limits.positions(len(sequence.ids))
        sequence.table = BlockTable((sequence.cache_key, offset), offset, limit)
        prefix = self._prefix(sequence)
        if not all(manager.fits(sequence, prefix, others) for manager in self._all):
            return False
        sequence.computed = prefix.length
        if not sequence.tokens:
            sequence.reused = prefix.length
        for manager in self._all:
            manager.reserve(sequence, prefix, others, step)
        return True

    def _prefix(self, sequence: Sequence) -> Prefix:
        ids, readout, size = sequence.cached_as(), sequence.readout, self._limits.page_size
        reusable = ids[: readout.scheduled] if readout.scheduled < readout.wanted else ids
        levels = self.pages.pool.match(reusable, sequence.table.key)
        common = (len(levels) - 1) * size + max(levels[-1].values()) if levels else 0
        for index in reversed(range(len(levels))):
            found = {self._match(sequence, page, index * size, n): page for page, n in levels[index].items()}
            if end := max(found):
                return Prefix(found[end].path(), index * size + end, end, common)
        return Prefix([], 0, 0, common)

    def _match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        """Shortens a match until every kind accepts it."""
        while end and (agreed := min(m.match(sequence, page, before, end) for m in self._all)) < end:
            end = agreed
        return end

    def room(self, sequence: Sequence) -> int:
        return min(manager.room(sequence) for manager in self.kinds)

    def grow(self, sequence: Sequence, length: int) -> None:
        for manager in self.kinds:
            manager.grow(sequence, length)

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        for manager in self.kinds:
            count = manager.reserve_guesses(sequence, count)
        return count

    def commit(self, sequence: Sequence, ids: list[int], outputs: int, row: int, prompt: bool) -> Span:
        """Returns the span of a sequence's next tokens, which count as computed from now on."""
        span = Span(
            ids, sequence.computed, sequence.table.numbers, outputs, row, sequence.table.position_offset
        )
        if sequence.images:
            span.images = sequence.images
            span.position_offset += shift_at(sequence.images, span.start)
        span.adapter = sequence.adapter
        sequence.computed += len(ids)
        for manager in self.kinds:
            manager.commit(sequence, span, prompt)
        return span

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        sequence.computed -= rejected
        for manager in self.kinds:
            manager.rewind(sequence, rejected)

    def free(self, sequence: Sequence) -> None:
        for manager in self._all:
            manager.free(sequence)
        sequence.table, sequence.computed = BlockTable(), 0

    def begin_step(self) -> None:
        for manager in self.kinds:
            manager.begin_step()

    def end_step(self) -> None:
        for manager in self.kinds:
            manager.end_step()
