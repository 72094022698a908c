"""Deciding which tokens of which sequences go into the next step. Nothing here touches a device."""

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.memory import Memory
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.generation.slots import Plan
from cera_wgpu.llm.generation.step import Draw, Limits, Read, Step
from cera_wgpu.model_ops.batch import NO_SLOT, Span

SHARED_STEP_TOKENS = 512  # of a step in which some sequences decode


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
        self.memory = Memory(self.limits)
        self.pool, self.running = self.memory.pool, 0
        for sequence in self.sequences:
            self._unload(sequence)
            sequence.recover()

    def reap(self) -> None:
        """Drops the sequences that have ended, and frees their pages."""
        for index in reversed([i for i, sequence in enumerate(self.sequences) if sequence.finish]):
            if index < self.running:
                self._evict(self.sequences[index])
            del self.sequences[index]

    def schedule(self) -> Step:
        self.reap()
        self.memory.begin_step()
        step, index, before = Step(), 0, self.running
        while index < self.running:
            sequence, index = self.sequences[index], index + 1
            if sequence.state is not None:
                continue
            if sequence.drawn and sequence.computed >= len(sequence.ids) - 1:
                self._decode(sequence, step)
            elif self.memory.windows and sequence.computed < len(sequence.ids) and self._make_room(sequence):
                self.memory.extend(sequence, sequence.computed + 1)  # now, since a chunk cannot evict
        # Sequences that are decoding should not wait long for others' prompts.
        tokens = self.limits.tokens
        if step.draws:
            tokens = max(min(tokens, SHARED_STEP_TOKENS), 2 * self.limits.sequences)
        pending = self._prefill(step, tokens - step.rows, admits=self.running == before)
        for sequence in self.sequences[: self.running]:
            may_draw = sequence.cohort not in pending and step.rows < self.limits.sequences
            if sequence.state is not None and may_draw:
                step.state_copies.append((sequence.state, step.rows))
                sequence.state = None
                self._draw(sequence, step, [])
        return step

    def rewind(self, sequence: Sequence) -> None:
        """Takes back the guesses that were not accepted."""
        rejected = max(sequence.computed + 1 - len(sequence.ids), 0)
        sequence.drawn, sequence.computed = len(sequence.tokens), sequence.computed - rejected
        if self.memory.slots:
            self.memory.slots.rewind(sequence, rejected)

    def _make_room(self, sequence: Sequence) -> bool:
        """Evicts the latest sequences until this one has room for a token. Returns whether it still runs."""
        while sequence.pages and self.memory.room(sequence) <= 0:
            self._evict(self.sequences[self.running - 1])
        return bool(sequence.pages)

    def _decode(self, sequence: Sequence, step: Step) -> None:
        memory, position = self.memory, sequence.computed
        if sequence.drawn >= sequence.max_tokens:
            return
        if position == self.limits.switch and not sequence.second_rope:
            while sequence.pages:  # all of its keys are computed again, as in transformers
                self._evict(self.sequences[self.running - 1])
            return
        if (memory.windows or position >= len(sequence.pages) * memory.size) and not self._make_room(
            sequence
        ):
            return
        if position - sequence.published >= memory.size:
            memory.publish(sequence)
        guesses = self._guesses(sequence, step) if sequence.draft else []
        ids = [-1 - sequence.row if sequence.in_flight else sequence.ids[-1], *guesses]
        slots = memory.slots.decode(sequence) if memory.slots else None
        self._add_span(sequence, step, ids, len(ids), step.rows, slots)
        self._draw(sequence, step, guesses)

    def _guesses(self, sequence: Sequence, step: Step) -> list[int]:
        """Takes as much of a sequence's draft as there is room for."""
        spare = self.limits.sequences - step.rows - (self.running - len(step.draws))
        count = min(len(sequence.draft), self.memory.room(sequence) - 1, spare)
        count = min(count, sequence.max_tokens - sequence.drawn - 1)
        if self.limits.switch and not sequence.second_rope:
            count = min(count, self.limits.switch - sequence.computed - 1)
        if self.memory.slots:
            count = self.memory.slots.reserve(sequence, count)
        guesses, sequence.draft = sequence.draft[:count], []
        return guesses

    def _add_span(
        self, sequence: Sequence, step: Step, ids: list[int], outputs: int, row: int, slots: Plan | None
    ) -> None:
        position = sequence.computed
        sequence.computed += len(ids)
        self.memory.extend(sequence, sequence.computed)
        windows = [page.window or 0 for page in sequence.pages] if self.memory.windows else ()
        source, stores = slots or (NO_SLOT, None)
        step.spans.append(
            Span(
                ids,
                position,
                sequence.table,
                outputs,
                row,
                windows,
                source,
                stores,
                sequence.second_rope << 24,
            )
        )

    def _draw(self, sequence: Sequence, step: Step, guesses: list[int]) -> None:
        step.draws.append(Draw(sequence, step.rows, guesses))
        sequence.row, sequence.drawn = step.rows, sequence.drawn + 1
        step.rows += 1 + len(guesses)

    def _prefill(self, step: Step, budget: int, admits: bool) -> set[object]:
        """Adds chunks of prompts. Returns the cohorts that have more of them for the next step."""
        pending: set[object] = set()
        finished: list[Sequence] = []
        index = 0
        while index < min(len(self.sequences), self.limits.sequences):
            sequence, index = self.sequences[index], index + 1
            if index > self.running:
                # A prompt that this step completes is found in the cache by the next one.
                if budget <= 0 or any(
                    s.ids == sequence.ids and s.cache_key == sequence.cache_key for s in finished
                ):
                    pending.add(sequence.cohort)
                    break
                if not admits or sequence.in_flight or not self.memory.admit(sequence, step, self.running):
                    break
                self.running += 1
            if sequence.computed < len(sequence.ids) and sequence.state is None:
                budget -= self._chunk(sequence, step, budget)
                if sequence.computed < len(sequence.ids):
                    pending.add(sequence.cohort)
                else:
                    finished.append(sequence)
        for sequence in finished:
            self.memory.publish(sequence)
        self.memory.end_step()
        return pending

    def _chunk(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Adds as much of a prompt as the step has room for, and returns the number of tokens."""
        start, ids, memory = sequence.computed, sequence.ids, self.memory
        stop = min(len(ids), start + max(min(budget, memory.room(sequence)), 0))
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
            row = sequence.state = memory.keep_state(sequence, held)
            outputs = 1
        if stop > start:
            slots = memory.slots.chunk(sequence, start, stop) if memory.slots else None
            self._add_span(sequence, step, ids[start:stop], outputs, row, slots)
            for page in sequence.pages[start // memory.size : ceil_div(stop, memory.size)]:
                page.written = memory.step
            # In a step of single tokens, each is written while the others attend, so it cannot be shared yet.
            if stop > start + 1:
                memory.publish(sequence)
        return stop - start

    def _evict(self, sequence: Sequence) -> None:
        self.memory.evict(sequence)
        self._unload(sequence)
        self.running -= 1

    @staticmethod
    def _unload(sequence: Sequence) -> None:
        sequence.pages, sequence.table, sequence.draft, sequence.state = [], [], [], None
        sequence.computed = sequence.published = 0
