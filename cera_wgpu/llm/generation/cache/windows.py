"""The pages of layers that see only a window. There are fewer of them than of the others."""

from collections import Counter, OrderedDict

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.block_table import Page
from cera_wgpu.llm.generation.cache.manager import Manager, Prefix
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Span


class Windows(Manager):
    """A page can have a window page beside it, and a sequence holds those that its next token sees.

    One that has slid out of every window keeps its content until it is needed, the oldest one first.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._window, self._empty = limits.window, list(reversed(range(limits.window_pages)))
        self.numbers: dict[Page, int] = {}  # of the window pages beside pages
        self.users: Counter[Page] = Counter()
        self._idle: dict[Page, None] = OrderedDict()
        self._held: dict[Sequence, range] = {}  # as places in its block table
        self._tables: dict[Sequence, list[int]] = {}  # places that are not held are never read
        self._sources: list[Page] = []  # of this step's copies

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def _seen(self, length: int) -> range:
        """Returns the places of the cached pages that the token after so many sees."""
        return range(max(length + 1 - self._window, 0) // self.size, ceil_div(length, self.size))

    def match(self, sequence: Sequence, page: Page, before: int, end: int) -> int:
        for _ in self._seen(before + end):
            if page not in self.numbers:
                return 0
            page = page.parent or page
        return end

    def fits(self, sequence: Sequence, prefix: Prefix, others: int) -> bool:
        """It needs room for its window, and for a new page for each of the others."""
        seen = prefix.pages[self._seen(prefix.length).start :]
        whole = min(ceil_div(self._window, self.size) + 1, ceil_div(len(sequence.ids), self.size))
        idle = sum(not self.users[page] for page in seen)
        return self.available >= idle + max(whole - len(seen), 1) + others

    def reserve(self, sequence: Sequence, prefix: Prefix, others: int, step: Step) -> None:
        pages, held = sequence.table.pages, self._seen(prefix.length)
        copied = prefix.pages[-1:] if prefix.pages and prefix.pages[-1] is not pages[held.stop - 1] else []
        self._sources += copied
        for page in [
            *copied,
            *pages[held.start : held.stop],
        ]:  # a copy's target could take its source's place
            self._acquire(page)
        self._held[sequence] = held
        self._tables[sequence] = [self.numbers.get(page, 0) for page in pages[: held.stop]]
        step.window_copies += [(self.numbers[page], self._tables[sequence][-1]) for page in copied]

    def room(self, sequence: Sequence) -> int:
        return (self._held[sequence].stop + self.available) * self.size - sequence.computed

    def grow(self, sequence: Sequence, length: int) -> None:
        held, stop = self._held[sequence], ceil_div(length, self.size)
        if stop > held.stop:
            self._tables[sequence] += map(self._acquire, sequence.table.pages[held.stop : stop])
            self._held[sequence] = range(held.start, stop)

    def commit(self, sequence: Sequence, span: Span, prompt: bool) -> None:
        self.grow(sequence, sequence.computed)
        table = self._tables[sequence]
        span.window_pages = table + [0] * (len(span.pages) - len(table))

    def free(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        del self._tables[sequence]
        self._release(sequence.table.pages[held.start : held.stop])

    def forget(self, page: Page, length: int) -> None:
        if not length and page in self.numbers:
            del self._idle[page]
            self._empty.append(self.numbers.pop(page))

    def begin_step(self) -> None:
        """Slides each sequence's window on."""
        for sequence, held in self._held.items():
            if (start := self._seen(sequence.computed).start) > held.start:
                self._release(sequence.table.pages[held.start : start])
                self._held[sequence] = range(start, held.stop)

    def end_step(self) -> None:
        self._release(self._sources)
        self._sources.clear()

    def _acquire(self, page: Page) -> int:
        if page not in self.numbers:
            if not self._empty:
                self.forget(next(iter(self._idle)), 0)
            self.numbers[page] = self._empty.pop()
        self.users[page] += 1
        self._idle.pop(page, None)
        return self.numbers[page]

    def _release(self, pages: list[Page]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                self._idle[page] = None
