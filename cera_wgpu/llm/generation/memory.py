"""Giving sequences their pages, window pages and slots, with as much of their start as is cached."""

from typing import NamedTuple

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.pages import Page, PagePool
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.slots import Slots
from cera_wgpu.llm.generation.states import StateRows
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.llm.generation.windows import WindowPool

SHORTEST_COPY = 8  # tokens of a common start that repay copying their page


class Start(NamedTuple):
    """The longest start of a prompt after which every layer can go on."""

    pages: list[Page]  # the last one may be used only in part
    length: int
    common: int  # tokens with the pages of the cache, which can be more


class Memory:
    """The books of everything that layers keep. Only some models have `windows`, or `slots`."""

    def __init__(self, limits: Limits) -> None:
        self.size, self._switch = limits.page_size, limits.switch
        self.states = StateRows(limits.kept_rows)  # prompts' final states
        self.windows = WindowPool(limits.window_pages, self.size, limits.window) if limits.window else None
        self.slots = Slots(limits.slots, self.size) if limits.slots else None
        beside = self.states, self.windows, self.slots and self.slots.checkpoints
        self.pool = PagePool(limits.pages, self.size, [books.forget for books in beside if books])
        self.step = 0
        self._sources: list[Page] = []  # of copies, which must not be given away in this step

    def begin_step(self) -> None:
        self.step += 1
        if self.windows:
            self.windows.slide()
        if self.slots:
            self.slots.begin_step()

    def end_step(self) -> None:
        if self.windows:
            self.windows.release(self._sources)
        self.pool.release(self._sources)
        self._sources.clear()

    def room(self, sequence: Sequence) -> int:
        """Returns how many more of a running sequence's tokens there are pages for."""
        reach = (len(sequence.pages) + self.pool.available) * self.size
        return (min(reach, self.windows.reach(sequence)) if self.windows else reach) - sequence.computed

    def extend(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * self.size < length:
            sequence.pages.append(self.pool.allocate())
            sequence.table.append(sequence.pages[-1].number)
        if self.windows:
            self.windows.extend(sequence, length)

    def _start(self, sequence: Sequence) -> Start:
        ids, size = sequence.ids, self.size
        reusable = ids[: sequence.scheduled] if sequence.scheduled < sequence.wanted else ids
        levels = self.pool.match(reusable, (sequence.cache_key, sequence.second_rope))
        common = (len(levels) - 1) * size + max(levels[-1].values()) if levels else 0

        def usable(page: Page, end: int, length: int) -> bool:
            if length == len(ids) and end not in self.states.of(page):
                return False
            if end < size and (page.written == self.step or length < min(SHORTEST_COPY, len(ids))):
                return False
            return end > 0 and (not self.windows or self.windows.covers(page, length))

        for index in reversed(range(len(levels))):
            found = {
                end: page
                for page, count in levels[index].items()
                for end in (self.slots.ends(page, count) if self.slots else (count, count - 1))
                if usable(page, end, index * size + end)
            }
            if found:
                return Start(found[max(found)].path(), index * size + max(found), common)
        return Start([], 0, common)

    def admit(self, sequence: Sequence, step: Step, others: int) -> bool:
        """Gives a waiting sequence pages for all of its ids, cached ones first, if there are enough."""
        pool, windows, total = self.pool, self.windows, len(sequence.ids)
        sequence.second_rope = 0 < self._switch < total
        cached, length, common = self._start(sequence)
        shared, rest = cached[: length // self.size], length % self.size
        source = cached[-1] if rest else None

        # Each of the others will soon want another page.
        needed = ceil_div(total, self.size) - len(shared)
        spare = pool.available - sum(not page.users for page in shared) - needed - others
        # The source becomes the sequence's own if that loses nothing, or if there is no other page.
        takes_over = source and not source.users and (len(source.tokens) == rest or not (spare or others))
        if spare < bool(source and not source.users and not takes_over):
            return False
        if windows and not windows.admits(cached, length, total, others):
            return False
        if self.slots and not self.slots.admit(sequence, cached, length, common):
            return False

        sequence.state = self.states.use(cached[-1], rest or self.size) if length == total else None
        for page in cached:
            pool.acquire(page)
        own = [pool.allocate() for _ in range(needed - bool(takes_over))]
        if source and takes_over:
            pool.truncate(source, rest)
            own.insert(0, source)
        sequence.pages = shared + own
        sequence.table = [page.number for page in sequence.pages]
        sequence.computed, sequence.published = length, length - rest
        sequence.reused = sequence.reused if sequence.tokens else length
        if windows:
            windows.admit(sequence, None if takes_over else source)
        if source and not takes_over:
            self._copy(source, own[0], step)
        return True

    def _copy(self, source: Page, target: Page, step: Step) -> None:
        self._sources.append(source)
        step.page_copies.append((source.number, target.number))
        if source.window is not None and target.window is not None:
            step.window_copies.append((source.window, target.window))
        target.written = self.step

    def keep_state(self, sequence: Sequence, held: set[int | None]) -> int:
        """Returns a row for the final state of a sequence's prompt. The rows that are `held` keep theirs."""
        row = self.states.take(held)
        assert row is not None
        self.states.tie(row, sequence.pages[-1], (len(sequence.ids) - 1) % self.size + 1)
        return row

    def publish(self, sequence: Sequence) -> None:
        """Lets later sequences find the tokens that this one has computed."""
        if (known := min(sequence.computed, len(sequence.ids))) > sequence.published:
            key = sequence.cache_key, sequence.second_rope
            self.pool.publish(sequence.pages, sequence.ids, sequence.published, known, key)
            sequence.published = known

    def evict(self, sequence: Sequence) -> None:
        self.publish(sequence)
        if self.windows:
            self.windows.evict(sequence)
        if self.slots:
            self.slots.evict(sequence)
        self.pool.release(sequence.pages)
