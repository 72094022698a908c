"""Deciding which tokens of which sequences go into the next step. Nothing here touches a device."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.pages import Page, PagePool
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.nn.batch import Span

SHORTEST_COPY = 8  # tokens of a common start that repay copying their page


class Limits(NamedTuple):
    """Final states go to a table: first the rows to draw from, then those to read, then the kept ones."""

    pages: int
    page_size: int
    sequences: int  # that run at once, and also the rows to draw from
    tokens: int  # in a step
    reads: int  # states that a step reads back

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
    spans: list[Span] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    rows: int = 0  # of the draws


class Scheduler:
    """Serves sequences in the order of their arrival: the first `running` have pages, and the others wait.

    When pages run out, the latest gives up its own and is computed again, so the earliest always moves on.
    A step can be planned while the one before is running, since a span can name an id that is not yet known.

    A prompt's final state is kept with its pages, and sequences that came together draw their first tokens
    together. A repeated call therefore runs the same kernels on the same values, whatever it finds cached.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.sequences: list[Sequence] = []  # any thread may append to it
        self.reset()

    def reset(self) -> None:
        """Forgets the cache and any running step. Sequences start again from the tokens that they have."""
        self.pool = PagePool(self.limits.pages, self.limits.page_size, self.limits.kept_rows)
        self.running = self._steps = 0
        for sequence in self.sequences:
            self._unload(sequence)
            sequence.ids[sequence.prompt_length :] = [token.id for token in sequence.tokens]
            sequence.drawn, sequence.scheduled = len(sequence.tokens), sequence.received

    def reap(self) -> None:
        """Drops the sequences that have ended, and frees their pages."""
        for index in reversed([i for i, sequence in enumerate(self.sequences) if sequence.finish]):
            if index < self.running:
                self._evict(self.sequences[index])
            del self.sequences[index]

    def schedule(self) -> Step:
        self.reap()
        self._steps += 1
        step, index, before = Step(), 0, self.running
        while index < self.running:
            sequence, index = self.sequences[index], index + 1
            if (
                sequence.state is None
                and sequence.computed >= len(sequence.ids) - 1 >= sequence.prompt_length - 1
            ):
                self._decode(sequence, step)
        # Sequences that are decoding should not wait long for others' prompts.
        tokens = (
            self.limits.tokens if not step.draws else max(self.limits.tokens // 4, 2 * self.limits.sequences)
        )
        pending = self._prefill(step, tokens - step.rows, admits=self.running == before)
        for sequence in self.sequences[: self.running]:
            may_draw = sequence.cohort not in pending and step.rows < self.limits.sequences
            if sequence.state is not None and may_draw:
                step.state_copies.append((sequence.state, step.rows))
                sequence.state = None
                self._draw(sequence, step, [])
        return step

    def _decode(self, sequence: Sequence, step: Step) -> None:
        size, position = self.pool.size, sequence.computed
        if not 0 < sequence.drawn < sequence.max_tokens:
            return
        while position >= len(sequence.pages) * size and not self.pool.available:
            self._evict(latest := self.sequences[self.running - 1])
            if latest is sequence:
                return
        if position - sequence.published >= size:
            self._publish(sequence)
        room = (len(sequence.pages) + self.pool.available) * size - position - 1
        spare = self.limits.sequences - step.rows - (self.running - len(step.draws))
        guesses = sequence.draft[: min(room, spare, sequence.max_tokens - sequence.drawn - 1)]
        ids = [-1 - sequence.row if sequence.in_flight else sequence.ids[-1], *guesses]
        self._extend(sequence, position + len(ids))
        step.spans.append(Span(ids, position, sequence.table, len(ids), step.rows))
        sequence.computed, sequence.draft = position + len(ids), []
        self._draw(sequence, step, guesses)

    def _draw(self, sequence: Sequence, step: Step, guesses: list[int]) -> None:
        step.draws.append(Draw(sequence, step.rows, guesses))
        sequence.row, sequence.drawn = step.rows, sequence.drawn + 1
        step.rows += 1 + len(guesses)

    def _prefill(self, step: Step, budget: int, admits: bool) -> set[object]:
        """Adds chunks of prompts. Returns the cohorts that have more of them for the next step."""
        pending: set[object] = set()
        sources: list[Page] = []  # of copies, which must not be given away in this step
        finished: list[Sequence] = []
        index = 0
        while index < min(len(self.sequences), self.limits.sequences):
            sequence, index = self.sequences[index], index + 1
            if index > self.running:
                # A prompt that this step completes is found in the cache by the next one.
                if budget <= 0 or any(other.ids == sequence.ids for other in finished):
                    pending.add(sequence.cohort)
                    break
                if not admits or sequence.in_flight or not self._admit(sequence, step, sources):
                    break
            if sequence.computed < len(sequence.ids) and sequence.state is None:
                budget -= self._chunk(sequence, step, budget)
                if sequence.computed < len(sequence.ids):
                    pending.add(sequence.cohort)
                else:
                    finished.append(sequence)
        for sequence in finished:
            self._publish(sequence)
        self.pool.release(sources)
        return pending

    def _chunk(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Adds as much of a prompt as the step has room for, and returns the number of tokens."""
        start, ids, size = sequence.computed, sequence.ids, self.pool.size
        stop = min(len(ids), start + max(budget, 0))
        outputs = row = 0
        if sequence.scheduled < sequence.wanted:
            row = self.limits.sequences + sum(read.tokens for read in step.reads)
            stop = min(stop, sequence.wanted, start + self.limits.kept_rows.start - row)
            if outputs := max(stop - sequence.scheduled, 0):
                step.reads.append(Read(sequence, row, sequence.scheduled, outputs))
                sequence.scheduled = stop
        elif not sequence.max_tokens:
            return 0
        elif stop == len(ids):
            held = {other.state for other in self.sequences[: self.running]}
            row = sequence.state = self.pool.new_state(sequence.pages[-1], (stop - 1) % size + 1, held)
            outputs = 1
        if stop > start:
            step.spans.append(Span(ids[start:stop], start, sequence.table, outputs, row))
            sequence.computed = stop
            for page in sequence.pages[start // size : ceil_div(stop, size)]:
                page.written = self._steps
            # In a step of single tokens, each is written while the others attend, so it cannot be shared yet.
            if stop > start + 1:
                self._publish(sequence)
        return stop - start

    def _admit(self, sequence: Sequence, step: Step, sources: list[Page]) -> bool:
        """Gives a waiting sequence pages for all of its ids, cached ones first, if there are enough."""
        pool, ids = self.pool, sequence.ids
        pages, length = pool.match(ids[: sequence.scheduled] if sequence.scheduled < sequence.wanted else ids)
        state = pool.state_of(pages[-1], (length - 1) % pool.size + 1) if length == len(ids) else None
        if length == len(ids) and state is None:
            length -= 1
        shared, rest = pages[: length // pool.size], length % pool.size
        source = pages[len(shared)] if rest else None
        if source and (source.written == self._steps or (length < SHORTEST_COPY and state is None)):
            source, state, length, rest = None, None, length - rest, 0

        # Each running sequence will soon want another page.
        needed = ceil_div(len(ids), pool.size) - len(shared) + self.running
        spare = pool.available - sum(not page.users for page in shared) - needed
        # The source becomes the sequence's own if that loses nothing, or if there is no other page.
        takes_over = (
            source and not source.users and (len(source.tokens) == rest or not (spare or self.running))
        )
        if spare < bool(source and not source.users and not takes_over):
            return False
        for page in [*shared, source] if source else shared:
            pool.acquire(page)
        own = [pool.allocate() for _ in range(ceil_div(len(ids), pool.size) - len(shared) - bool(takes_over))]
        if source and takes_over:
            pool.truncate(source, rest)
            own.insert(0, source)
        elif source:
            sources.append(source)
            step.page_copies.append((source.number, own[0].number))
            own[0].written = self._steps
        sequence.pages, sequence.state = shared + own, state
        sequence.table = [page.number for page in sequence.pages]
        sequence.computed, sequence.published = length, length - rest
        sequence.reused = sequence.reused if sequence.tokens else length
        self.running += 1
        return True

    def _extend(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * self.pool.size < length:
            sequence.pages.append(self.pool.allocate())
            sequence.table.append(sequence.pages[-1].number)

    def _publish(self, sequence: Sequence) -> None:
        if (known := min(sequence.computed, len(sequence.ids))) > sequence.published:
            self.pool.publish(sequence.pages, sequence.ids, sequence.published, known)
            sequence.published = known

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.pages)
        self._unload(sequence)
        self.running -= 1

    @staticmethod
    def _unload(sequence: Sequence) -> None:
        sequence.pages, sequence.table, sequence.draft, sequence.state = [], [], [], None
        sequence.computed = sequence.published = 0
