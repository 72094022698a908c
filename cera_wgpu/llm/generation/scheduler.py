"""Deciding which tokens of which sequences go into the next step. Nothing here touches a device."""

from collections import deque

from cera_wgpu.llm.generation.cache.coordinator import Coordinator
from cera_wgpu.llm.generation.sequence import Group, Sequence
from cera_wgpu.llm.generation.step import Draw, Limits, Read, Step

SHARED_STEP_TOKENS = 512  # of a step in which some sequences decode
JUST_BEGUN = 4  # tokens of a reply, until which it does not slow the rest of a burst of requests


class Scheduler:
    """The `running` sequences have room in the cache. The others wait in their groups, which take turns.

    When room runs out, the latest to start gives up its own and is computed again, so the earliest always
    moves on. A step can be planned while the one before runs, since a span can name an id not yet known.

    A prompt's final state is kept with its pages, and a group's sequences draw their first tokens together.
    A repeated call therefore runs the same kernels on the same values, whatever it finds cached.

    Any thread may call `add` and `drop`. The other methods are for the one that runs a step.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.sequences: dict[Sequence, None] = {}  # running or waiting, in the order of their arrival
        self._waiting: deque[Group] = deque()
        self.reset()

    def add(self, sequences: list[Sequence]) -> None:
        group = Group(deque(sequences))
        for sequence in sequences:
            sequence.group = group
        self.sequences.update(dict.fromkeys(sequences))
        self._waiting.append(group)

    def drop(self, sequence: Sequence) -> None:
        """Stops counting a sequence that has ended. The next step frees what it holds."""
        self.sequences.pop(sequence, None)

    def reset(self) -> None:
        """Forgets the cache and any running step. Sequences start again from the tokens that they have."""
        self.cache = Coordinator(self.limits)
        self.running: list[Sequence] = []
        self._waiting.clear()
        queues: dict[Group, deque[Sequence]] = {}
        for sequence in list(self.sequences):
            sequence.recover()
            queues.setdefault(sequence.group, deque()).append(sequence)
        for group, queue in queues.items():
            group.waiting = queue
        self._waiting.extend(queues)

    def reap(self) -> None:
        """Frees what the sequences that have ended hold."""
        for sequence in [sequence for sequence in reversed(self.running) if sequence.finish]:
            self.running.remove(sequence)
            self.cache.free(sequence)
            self.drop(sequence)

    def next_waiting(self) -> Sequence | None:
        """Returns the sequence whose turn it is to start."""
        while self._waiting:
            queue = self._waiting[0].waiting
            if not queue:
                self._waiting.popleft()
            elif queue[0].finish:
                self.drop(queue.popleft())
            else:
                return queue[0]
        return None

    def schedule(self) -> Step:
        self.reap()
        self.cache.begin_step()
        step, before, states = Step(), len(self.running), self.cache.states.held
        for sequence in self.running:  # which can lose its last ones meanwhile
            if sequence in states:
                continue
            if sequence.drawn and sequence.computed >= len(sequence.ids) - 1:
                self._decode(sequence, step)
            elif sequence.computed < len(sequence.ids):
                least = self._uncut(sequence, sequence.computed + 1).stop
                if self._make_room(sequence, least - sequence.computed):
                    self.cache.grow(sequence, least)  # now, since a chunk cannot preempt
        # Sequences that are decoding should not wait long for others' prompts.
        tokens = self.limits.tokens
        if any(draw.sequence.drawn > JUST_BEGUN for draw in step.draws):
            tokens = min(tokens, SHARED_STEP_TOKENS)
        if step.draws:
            tokens = max(tokens, 2 * self.limits.sequences, self.limits.whole_image + step.rows)
        unfinished = self._prefill(step, tokens - step.rows, admits=len(self.running) == before)
        for sequence in self.running if states else ():
            if sequence in states and sequence.group not in unfinished and step.rows < self.limits.sequences:
                step.state_copies.append((states.pop(sequence), step.rows))
                self._draw(sequence, step, [])
        self.cache.end_step()
        return step

    def rewind(self, sequence: Sequence) -> None:
        """Takes back the guesses that were not accepted."""
        sequence.drawn = len(sequence.tokens)
        self.cache.rewind(sequence, max(sequence.computed + 1 - len(sequence.ids), 0))

    def room_to_guess(self, sequence: Sequence, count: int) -> int:
        """Gives a decoding sequence spare pages for up to so many more tokens, and returns how many."""
        pages, start = self.cache.pages, sequence.computed
        if start != len(sequence.ids) - 1 or pages.pool.available <= len(self.running):
            return 0
        count = min(count, sequence.max_tokens - sequence.drawn - 1, sequence.table.limit - start - 1)
        pages.grow(sequence, start + count)
        return count

    def _uncut(self, sequence: Sequence, stop: int) -> range:
        """Returns the image inside which a chunk must not stop, or else an empty range at `stop`."""
        images = sequence.images if self.limits.whole_image else ()
        return next((range(i.start, i.stop) for i in images if i.start < stop < i.stop), range(stop, stop))

    def _make_room(self, sequence: Sequence, tokens: int = 1) -> bool:
        """Preempts the latest sequences until this one has room for tokens. Returns whether it runs on."""
        while sequence.table.pages and self.cache.room(sequence) < tokens:
            self._preempt()
        return bool(sequence.table.pages)

    def _preempt(self) -> None:
        """Sends the latest sequence back to the front of its group."""
        sequence = self.running.pop()
        self.cache.free(sequence)
        sequence.draft = []
        if not sequence.group.waiting:
            self._waiting.appendleft(sequence.group)
        sequence.group.waiting.appendleft(sequence)

    def _decode(self, sequence: Sequence, step: Step) -> None:
        if sequence.drawn >= sequence.max_tokens:
            return
        if sequence.computed == sequence.table.limit:
            while sequence.table.pages:  # all of its keys are computed again, as in transformers
                self._preempt()
            return
        if not sequence.computed % self.limits.page_size and not self._make_room(sequence):
            return
        guesses = self._guesses(sequence, step) if sequence.draft else []
        ids = [-1 - sequence.row if sequence.in_flight else sequence.ids[-1], *guesses]
        step.spans.append(self.cache.commit(sequence, ids, len(ids), step.rows, False))
        self._draw(sequence, step, guesses)

    def _guesses(self, sequence: Sequence, step: Step) -> list[int]:
        """Takes as much of a sequence's draft as there is room for."""
        rows = self.limits.sequences - step.rows - (len(self.running) - len(step.draws))
        room = min(self.cache.room(sequence), sequence.table.limit - sequence.computed)
        count = min(len(sequence.draft), rows, room - 1, sequence.max_tokens - sequence.drawn - 1)
        guesses, sequence.draft = sequence.draft[: self.cache.reserve_guesses(sequence, count)], []
        return guesses

    def _draw(self, sequence: Sequence, step: Step, guesses: list[int]) -> None:
        step.draws.append(Draw(sequence, step.rows, guesses))
        sequence.row, sequence.drawn = step.rows, sequence.drawn + 1
        step.rows += 1 + len(guesses)

    def _prefill(self, step: Step, budget: int, admits: bool) -> set[Group]:
        """Adds chunks of prompts. Returns the groups that have more of them for the next step."""
        prompts = [sequence for sequence in self.running if sequence.computed < len(sequence.ids)]
        for sequence in prompts:
            budget -= self._chunk(sequence, step, budget)
        unfinished: set[Group] = set()
        while len(self.running) < self.limits.sequences and (new := self.next_waiting()):
            # A prompt that this step completes is found in the cache by the next one.
            twins = (s for s in prompts if s.cache_key == new.cache_key and s.cached_as() == new.cached_as())
            if budget <= 0 or any(twin.computed == len(twin.ids) for twin in twins):
                unfinished.add(new.group)
                break
            if not admits or not self._admit(new, step):
                break
            if new.computed < len(new.ids):
                prompts.append(new)
                budget -= self._chunk(new, step, budget)
        for sequence in prompts:
            if sequence.computed < len(sequence.ids):
                unfinished.add(sequence.group)
            else:
                self.cache.pages.publish(sequence, sequence.computed)
        return unfinished

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Starts the next waiting sequence if it fits, and passes the turn to the next group."""
        if sequence.in_flight or not self.cache.admit(sequence, len(self.running), step):
            return False
        group = self._waiting.popleft()
        self.running.append(group.waiting.popleft())
        if group.waiting:
            self._waiting.append(group)
        return True

    def _chunk(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Adds as much of a prompt as the step has room for, and returns the number of tokens."""
        start, ids, readout = sequence.computed, sequence.ids, sequence.readout
        stop = min(len(ids), start + max(min(budget, self.cache.room(sequence)), 0))
        outputs = row = 0
        stop = max(self._uncut(sequence, stop).start, start)
        if readout.scheduled < readout.wanted:
            row = self.limits.sequences + sum(read.tokens for read in step.reads)
            stop = min(stop, readout.wanted, start + self.limits.kept_rows.start - row)
            stop = max(self._uncut(sequence, stop).start, start)
            if outputs := max(stop - readout.scheduled, 0):
                step.reads.append(Read(sequence, row, readout.scheduled, outputs))
                readout.scheduled = stop
        elif not sequence.max_tokens:
            return 0
        elif stop == len(ids):
            row, outputs = self.cache.states.keep(sequence), 1
        if stop > start:
            step.spans.append(self.cache.commit(sequence, ids[start:stop], outputs, row, True))
        return stop - start
