"""The pages of layers that attend to every earlier token."""

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.block_table import Page
from cera_wgpu.llm.generation.cache.manager import Manager, Prefix
from cera_wgpu.llm.generation.cache.pool import PagePool
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Span

SHORTEST_COPY = 8  # tokens of a common start that repay copying their page


class Pages(Manager):
    """Sequences share the whole pages of a common start. A page that is shared only in part is copied."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.pool = PagePool(limits.pages, self.size)
        self._written: set[Page] = set()  # in this step, so they cannot be copied yet
        self._sources: list[Page] = []  # of this step's copies, which must not be given away

    def match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        too_short = before + end < min(SHORTEST_COPY, len(sequence.ids))
        return 0 if end < self.size and (too_short or page in self._written) else end

    def _plan(self, sequence: Sequence, prefix: Prefix, others: int) -> tuple[bool, bool]:
        """Returns whether the prompt fits, and whether it takes over a last page that it shares in part."""
        shared = prefix.pages[: prefix.length // self.size]
        needed = ceil_div(len(sequence.ids), self.size) - len(shared)
        # Each of the others will soon want another page.
        spare = self.pool.available - sum(not page.users for page in shared) - needed - others
        if not prefix.length % self.size or prefix.pages[-1].users:
            return spare >= 0, False
        # It is taken over if that loses nothing, or if there is no page to copy it to.
        takes_over = len(prefix.pages[-1].tokens) == prefix.end or not (spare or others)
        return spare >= (not takes_over), takes_over

    def fits(self, sequence: Sequence, prefix: Prefix, others: int) -> bool:
        return self._plan(sequence, prefix, others)[0]

    def reserve(self, sequence: Sequence, prefix: Prefix, others: int, step: Step) -> None:
        table, takes_over = sequence.table, self._plan(sequence, prefix, others)[1]
        shared = prefix.length // self.size
        for page in prefix.pages:
            self.pool.acquire(page)
        table.pages, table.published = prefix.pages[: shared + takes_over], shared * self.size
        table.numbers = [page.number for page in table.pages]
        self.grow(sequence, len(sequence.ids))
        if takes_over:
            self.pool.truncate(prefix.pages[-1], prefix.end)
        elif shared < len(prefix.pages):
            self._sources.append(prefix.pages[-1])
            self._written.add(table.pages[shared])
            step.page_copies.append((prefix.pages[-1].number, table.numbers[shared]))

    def room(self, sequence: Sequence) -> int:
        return (len(sequence.table.pages) + self.pool.available) * self.size - sequence.computed

    def grow(self, sequence: Sequence, length: int) -> None:
        table = sequence.table
        while len(table.pages) * self.size < length:
            table.pages.append(self.pool.allocate())
            table.numbers.append(table.pages[-1].number)

    def commit(self, sequence: Sequence, span: Span, prompt: bool) -> None:
        table, stop = sequence.table, sequence.computed
        if prompt:
            self._written.update(table.pages[span.start // self.size : ceil_div(stop, self.size)])
            # In a step of single tokens, each is written while the others attend, so it cannot be shared yet.
            if len(span.ids) > 1:
                self.publish(sequence, stop)
        elif span.start - table.published >= self.size:
            self.publish(sequence, span.start)
        if stop > len(table.pages) * self.size:
            self.grow(sequence, stop)

    def publish(self, sequence: Sequence, length: int) -> None:
        """Lets later sequences find this one's first tokens."""
        table, length = sequence.table, min(length, len(sequence.ids))
        if length > table.published:
            self.pool.publish(table, sequence.cached_as(), length)

    def free(self, sequence: Sequence) -> None:
        self.publish(sequence, sequence.computed)
        self.pool.release(sequence.table.pages)

    def end_step(self) -> None:
        if self._written:
            self.pool.release(self._sources)
            self._sources.clear()
            self._written.clear()
