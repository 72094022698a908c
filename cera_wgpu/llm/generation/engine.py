"""The loop that serves sequences, which the threads that wait for them take turns to drive."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from cera_wgpu.errors import Error, LimitError, RowIndexError, ShapeError
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.runner import Results, Runner
from cera_wgpu.llm.generation.scheduler import Scheduler
from cera_wgpu.llm.generation.sequence import Sequence, Token
from cera_wgpu.llm.generation.step import Draw, Limits, Read, Step
from cera_wgpu.model_ops.sampling import RowSettings
from cera_wgpu.tuning.report import Report
from cera_wgpu.tuning.search import tune

NO_TOKEN = "the model's logits hold NaN or infinity, so its weights are probably damaged"


class Engine:
    """Any thread may call any method. There is no thread of its own: steps run inside `step` and `wait`.

    Each step is launched before the host waits for the one before, so the device is never idle between them.
    """

    def __init__(self, runner: Runner, limits: Limits, context: int, drafter: Drafter | None = None) -> None:
        self.runner, self.scheduler, self.drafter = runner, Scheduler(limits), drafter
        self.device, self.vocabulary, self.context = runner.device, runner.vocabulary, context
        self.steps = 0
        self._lock = threading.Lock()
        self._running: tuple[Step, Results] | None = None
        self._interrupted = False  # while the books were being changed

    def check(self, sequence: Sequence) -> None:
        """Raises if the sequence cannot be served."""
        if sequence.prompt_length > self.context:
            raise LimitError(
                f"a prompt of {sequence.prompt_length} tokens is longer than the context of {self.context}"
            )
        if not sequence.ids:
            raise ShapeError("generation needs a prompt of one token or more")
        ids = [*sequence.ids, *(sequence.sampling.logit_bias or ())]
        for id in min(ids), max(ids):
            if not 0 <= id < self.vocabulary:
                raise RowIndexError(f"token id {id} is outside the vocabulary of {self.vocabulary}")

    def submit(self, sequences: list[Sequence]) -> None:
        """Queues sequences, without waiting. A reply also ends when it fills the context."""
        cohort = object()
        for sequence in sequences:
            self.check(sequence)
        for sequence in sequences:
            sequence.cohort = cohort
            sequence.max_tokens = min(sequence.max_tokens, self.context + 1 - sequence.prompt_length)
            if not sequence.max_tokens and not sequence.wanted:
                sequence.end("length")
        self.scheduler.sequences.extend(sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Ends those that have not ended, and frees their pages, now or at the end of the running step."""
        for sequence in sequences:
            sequence.end("cancelled")
        if self._lock.acquire(blocking=False):  # a finalizer can call this while its own thread drives
            try:
                self._carefully(self.scheduler.reap)
            finally:
                self._lock.release()

    def run(self, sequences: list[Sequence]) -> None:
        """Serves sequences to their ends, and raises the first one's error."""
        try:
            self.submit(sequences)
            for sequence in sequences:
                self.wait(sequence, sequence.max_tokens + 1)
        finally:
            self.cancel(sequences)

    def stream(self, sequence: Sequence) -> Iterator[Token]:
        """Yields a sequence's tokens. The work starts with the first `next`, and ends with the iterator."""
        try:
            self.submit([sequence])
            count = 0
            while self.wait(sequence, count + 1):
                yield sequence.tokens[count]
                count += 1
        finally:
            self.cancel([sequence])

    def wait(self, sequence: Sequence, count: int) -> bool:
        """Returns True once the sequence has `count` tokens. If it ends first: False, or its error."""
        while len(sequence.tokens) < count and not sequence.finish:
            if self._lock.locked():
                sequence.bell = sequence.bell or SimpleQueue()
                with suppress(Empty):
                    if len(sequence.tokens) < count and not sequence.finish and self._lock.locked():
                        sequence.bell.get(timeout=0.1)
            else:
                self.step()
        self._hand_over()
        if len(sequence.tokens) < count and sequence.error:
            raise sequence.error
        return len(sequence.tokens) >= count

    def _hand_over(self) -> None:
        """Wakes the threads that left the driving to this one."""
        for sequence in self.scheduler.sequences[: self.scheduler.limits.sequences + 1]:
            if sequence.bell and sequence.bell.empty():
                sequence.bell.put(None)

    def step(self) -> bool:
        """Launches a step and takes the results of the one before. Returns whether any sequence is left."""
        with self._lock:
            try:
                self._carefully(self._step)
            except Exception as error:  # such as a lost device, which is no one sequence's fault
                for sequence in self.scheduler.sequences[: max(self.scheduler.running, 1)]:
                    sequence.end("error", error)
                self._carefully(self.scheduler.reap)
        return bool(self.scheduler.sequences)

    def _carefully(self, action: Callable[[], object]) -> None:
        """After an exception or Ctrl-C anywhere in an action, the next one starts from an empty cache."""
        if self._interrupted:
            self._running = None
            self.scheduler.reset()
        self._interrupted = True
        action()
        self._interrupted = False

    def _step(self) -> None:
        scheduler = self.scheduler
        if self.drafter:
            guessing = self._running and any(draw.guesses for draw in self._running[0].draws)
            if guessing or self.drafter.candidates(scheduler.sequences[: scheduler.running]):
                self._collect()
                self.drafter.propose(scheduler.sequences[: scheduler.running], self.vocabulary)
        step = scheduler.schedule()
        if not (step.spans or step.draws or step.page_copies):
            self._collect()
            return
        self.steps += 1
        self.runner.forward(step)
        if any(draw.sequence.needs_history for draw in step.draws):
            self.device.stream.flush()
            self._collect()
        for read in step.reads:
            self._read(read)
        rows = [row for draw in step.draws for row in _settings(draw)]
        wanted = [count for draw in step.draws if (count := draw.sequence.sampling.logprobs) is not None]
        results = self.runner.sample(rows, max(wanted, default=None))
        self._collect()
        self._running = step, results

    def _collect(self) -> None:
        if self._running:
            (step, results), self._running = self._running, None
            tokens = results()
            for draw in step.draws:
                self._deliver(draw, tokens[draw.row : draw.row + 1 + len(draw.guesses)])
            self.scheduler.reap()

    def _deliver(self, draw: Draw, tokens: list[Token]) -> None:
        """A guess counts only if it is the very token that was drawn in its place, so it changes nothing."""
        sequence, accepted = draw.sequence, 0
        try:
            for token, guess in zip(tokens, [*draw.guesses, None]):
                if sequence.finish:
                    break
                sequence.add(_as_asked(token, sequence.sampling.logprobs))
                if token.id != guess:
                    break
                accepted += 1
        except Exception as error:
            sequence.end("error", error)
        if draw.guesses and self.drafter:
            self.scheduler.rewind(sequence)
            self.drafter.note(sequence, len(draw.guesses), accepted)

    def _read(self, read: Read) -> None:
        sequence, stop = read.sequence, read.position + read.tokens
        if sequence.logits is not None:
            sequence.logits[read.position : stop] = self.runner.logits(read.row, read.tokens).numpy()
        else:
            alternatives = sequence.sampling.logprobs or 0
            tokens = self.runner.score(read.row, sequence.ids[read.position + 1 : stop + 1], alternatives)
            if any(token.id < 0 for token in tokens):
                sequence.end("error", Error(NO_TOKEN))
            sequence.prompt_tokens[read.position :] = tokens
        sequence.received = stop
        if stop == sequence.wanted and not sequence.max_tokens:
            sequence.end("length")

    def continuations(self, prompts: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Returns the likeliest next ids after each prompt, or none if this model cannot take it."""
        sequences = [Sequence(s.ids, count, cache_key=s.cache_key) for s, count in zip(prompts, counts)]
        taken = [s for s in sequences if s.prompt_length <= self.context and max(s.ids) < self.vocabulary]
        with suppress(Error):  # such as NaN: replies that would only be guessed at must not fail with it
            self.run(taken)
        return [sequence.ids[sequence.prompt_length :] for sequence in sequences]

    def tune(self, **options: Any) -> Report:
        """Tunes the kernels of one token and of a chunk of a prompt, early and late in the context."""

        def workload() -> None:
            for tokens in 1, min(512, self.context):
                for depth in tokens, self.context:
                    self.runner.trace([tokens], depth)

        with self._lock:
            report = tune(workload, **options)
            self.runner.forget()
        return report


def _settings(draw: Draw) -> list[RowSettings]:
    try:
        if not draw.sequence.finish:
            return [draw.sequence.settings(draw.guesses[:i]) for i in range(len(draw.guesses) + 1)]
    except Exception as error:  # from its constraint
        draw.sequence.end("error", error)
    return [RowSettings()] * (len(draw.guesses) + 1)


def _as_asked(token: Token, alternatives: int | None) -> Token:
    """A step gives every row as many log-probabilities as any wants."""
    if token.id < 0:
        raise Error(NO_TOKEN)
    if token.alternatives is None:
        return token
    if alternatives is None:
        return Token(token.id)
    return token._replace(alternatives=dict(list(token.alternatives.items())[:alternatives]))
