"""The books of the pages of layers that see only a window. There are fewer of them than of the others."""

from collections import OrderedDict

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.pages import Page
from cera_wgpu.llm.generation.sequence import Sequence


class WindowPool:
    """A page can have a window page beside it, and a sequence holds those that its next token sees.

    One that has slid out of every window keeps its content until it is needed, the oldest one first.
    """

    def __init__(self, count: int, size: int, window: int) -> None:
        self.count, self._size, self._window = count, size, window
        self._empty = list(range(count))
        self._idle: dict[Page, None] = OrderedDict()
        self._held: dict[Sequence, range] = {}  # as places in its block table

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def seen(self, length: int) -> range:
        """Returns the places of the pages that the token after so many sees of them."""
        return range(max(length + 1 - self._window, 0) // self._size, ceil_div(length, self._size))

    def covers(self, last: Page, length: int) -> bool:
        """Returns whether a sequence can go on after so many tokens, which end in that page."""
        page: Page | None = last
        for _ in self.seen(length):
            if page is None or page.window is None:
                return False
            page = page.parent
        return True

    def admits(self, cached: list[Page], length: int, total: int, others: int) -> bool:
        """Returns whether there is room for a prompt's window, and for a new page for each of the others."""
        seen = cached[self.seen(length).start :]
        new = max(min(ceil_div(self._window, self._size) + 1, ceil_div(total, self._size)) - len(seen), 1)
        return self.available >= sum(not page.window_users for page in seen) + new + others

    def admit(self, sequence: Sequence, source: Page | None) -> None:
        """Acquires the source of a copy before the page that it is copied to, which could take its place."""
        self._held[sequence] = held = self.seen(sequence.computed)
        for page in [*filter(None, [source]), *sequence.pages[held.start : held.stop]]:
            self.acquire(page)

    def reach(self, sequence: Sequence) -> int:
        """Returns the number of tokens that a sequence could grow to in this step."""
        return (self._held[sequence].stop + self.available) * self._size

    def extend(self, sequence: Sequence, length: int) -> None:
        held, stop = self._held[sequence], ceil_div(length, self._size)
        for page in sequence.pages[held.stop : stop]:
            self.acquire(page)
        self._held[sequence] = range(held.start, max(held.stop, stop))

    def slide(self) -> None:
        for sequence, held in self._held.items():
            if (start := self.seen(sequence.computed).start) > held.start:
                self.release(sequence.pages[held.start : start])
                self._held[sequence] = range(start, held.stop)

    def evict(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.release(sequence.pages[held.start : held.stop])

    def acquire(self, page: Page) -> None:
        if page.window is None:
            if not self._empty:
                self.forget(next(iter(self._idle)), 0)
            page.window = self._empty.pop()
        page.window_users += 1
        self._idle.pop(page, None)

    def release(self, pages: list[Page]) -> None:
        for page in pages:
            page.window_users -= 1
            if not page.window_users:
                self._idle[page] = None

    def forget(self, page: Page, length: int) -> None:
        if not length and page.window is not None:
            del self._idle[page]
            self._empty.append(page.window)
            page.window = None
