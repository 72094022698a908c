"""The loop that serves sequences, which the threads that wait for them take turns to drive."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import Error, LimitError, RowIndexError, ShapeError
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.runner import Results, Runner
from cera_wgpu.llm.generation.scheduler import Scheduler
from cera_wgpu.llm.generation.sequence import Sequence, Token
from cera_wgpu.llm.generation.step import Draw, Limits, Read, Step
from cera_wgpu.model_ops.sampling import RowSettings
from cera_wgpu.tuning.report import Report
from cera_wgpu.tuning.search import tune

NO_TOKEN = (
    "the model's logits hold NaN or infinity, so its weights are probably damaged, or a key or value is "
    'beyond the range of an f16 or q8_0 cache: load it with cache="f32"'
)
CLOSED = "this model is closed; load it again"


class Load(NamedTuple):
    """How busy an engine is."""

    running: int
    waiting: int
    pages_used: int
    pages: int


class Engine:
    """Any thread may call any method. There is no thread of its own: steps run inside `step` and `wait`.

    Each step is launched before the host waits for the one before, so the device is never idle between them.
    All sequences share a cache of `context` tokens. One can be `longest` at most, which the length that the
    model was `trained` for also limits.
    """

    def __init__(
        self, runner: Runner, limits: Limits, context: int, drafter: Drafter | None = None, trained: int = 0
    ) -> None:
        self.runner, self.scheduler, self.drafter = runner, Scheduler(limits), drafter
        self.device, self.vocabulary, self.context = runner.device, runner.vocabulary, context
        self.longest = min(context, trained or context)
        self.limit = f"the {'trained ' * (self.longest < context)}context of {self.longest}"  # for messages
        self.steps = 0
        self.after_step: Callable[[], None] | None = None  # called on the thread that ran it
        self._lock = threading.Lock()
        self._sleepers: set[SimpleQueue[None]] = set()  # of the threads that wait while another runs steps
        self._running: tuple[Step, Results] | None = None
        self._closed = False
        self._interrupted = False  # in the middle of a step, so the scheduler's state cannot be trusted

    @property
    def load(self) -> Load:
        """Sequences that have ended do not count, nor do their pages, which the next step can use."""
        scheduler = self.scheduler
        running = [sequence for sequence in scheduler.running.copy() if not sequence.finish]
        used = {number for sequence in running for number in sequence.table.numbers}
        waiting = max(len(scheduler.sequences) - len(running), 0)
        return Load(len(running), waiting, len(used), scheduler.limits.pages)

    def check(self, sequence: Sequence) -> None:
        """Raises if the sequence cannot be served."""
        if self._closed:
            raise Error(CLOSED)
        if sequence.prompt_length > self.longest:
            raise LimitError(f"a prompt of {sequence.prompt_length} tokens is longer than {self.limit}")
        if not sequence.ids:
            raise ShapeError("generation needs a prompt of one token or more")
        bias = sequence.sampling.logit_bias
        for id in *sequence.extreme_ids, bias.largest_id if bias else 0:
            if not 0 <= id < self.vocabulary:
                raise RowIndexError(f"token id {id} is outside the vocabulary of {self.vocabulary}")

    def submit(self, sequences: list[Sequence]) -> None:
        """Queues sequences, without waiting. They take turns with those of other calls."""
        for sequence in sequences:
            self.check(sequence)
        for sequence in sequences:
            sequence.max_tokens = min(sequence.max_tokens, self.longest + 1 - sequence.prompt_length)
            if not sequence.max_tokens and not sequence.readout.wanted:
                sequence.end("length")
        if unfinished := [sequence for sequence in sequences if not sequence.finish]:
            self.scheduler.add(unfinished)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Ends those that have not ended. It takes no lock, so finalizers can call it and it never waits."""
        for sequence in sequences:
            sequence.end("cancelled")
            self.scheduler.drop(sequence)

    def fail(self, error: Exception) -> None:
        """Ends every sequence with an error."""
        for sequence in list(self.scheduler.sequences):
            sequence.end("error", error)
            self.scheduler.drop(sequence)

    def close(self) -> None:
        """Ends every sequence with an error, and lets go of the weights, the cache and the scratch."""
        with self._lock:
            if not self._closed:
                self._closed, self._running, self.drafter = True, None, None
                del self.runner
        self.fail(Error(CLOSED))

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
                self._sleep(sequence, count)
            else:
                self.step()
        for wakeup in self._sleepers.copy():  # one of those threads has to run the steps from now on
            if wakeup.empty():
                wakeup.put(None)
        if len(sequence.tokens) < count and sequence.error:
            raise sequence.error
        return len(sequence.tokens) >= count

    def _sleep(self, sequence: Sequence, count: int) -> None:
        wakeup = sequence.wakeup = sequence.wakeup or SimpleQueue()
        try:
            self._sleepers.add(wakeup)
            with suppress(Empty):
                if len(sequence.tokens) < count and not sequence.finish and self._lock.locked():
                    wakeup.get(timeout=0.1)
        finally:
            self._sleepers.discard(wakeup)

    def step(self) -> bool:
        """Launches a step and takes the results of the one before. Returns whether any sequence is left.

        After an exception or Ctrl-C anywhere in a step, the next one starts from an empty cache.
        """
        scheduler = self.scheduler
        with self._lock:
            try:
                if self._closed:
                    raise Error(CLOSED)
                if self._interrupted:
                    self._running = None
                    scheduler.reset()
                self._interrupted = True
                self._step()
                self._interrupted = False
            except Exception as error:  # such as a lost device, which is no one sequence's fault
                for sequence in scheduler.running or list(scheduler.sequences)[:1]:
                    sequence.end("error", error)
                    scheduler.drop(sequence)
        if self.after_step:
            self.after_step()
        return bool(scheduler.sequences)

    def _step(self) -> None:
        scheduler = self.scheduler
        if self.drafter:
            scheduler.reap()
            guessing = self._running and any(draw.guesses for draw in self._running[0].draws)
            if guessing or self.drafter.candidates(scheduler.running):
                self._collect()
                self.drafter.propose(scheduler.running, self.vocabulary)
        step = scheduler.schedule()
        if not (step.spans or step.draws or step.page_copies):
            self._collect()
            return
        self.steps += 1
        self.runner.forward(step)
        # A constraint or a penalty depends on the token before, so that has to arrive first.
        if any(draw.sequence.constraint or draw.sequence.sampler.edits for draw in step.draws):
            self.device.stream.flush()
            self._collect()
        self._read_all(step.reads)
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

    def _read_all(self, reads: list[Read]) -> None:
        """The rows of a step's reads follow each other, so the features of all take one wait."""
        features = None
        if any(read.sequence.readout.sums is not None for read in reads):
            features = self.runner.features(reads[0].row, sum(read.tokens for read in reads))
        for read in reads:
            self._read(read, None if features is None else features[read.row - reads[0].row :][: read.tokens])

    def _read(self, read: Read, features: NDArray[np.float32] | None) -> None:
        sequence, readout, stop = read.sequence, read.sequence.readout, read.position + read.tokens
        if readout.sums is not None and features is not None:
            readout.sums[read.position] = features.sum(0)
            failed = not np.isfinite(features).all()
        elif readout.logits is not None:
            readout.logits[read.position : stop] = logits = self.runner.logits(read.row, read.tokens)
            failed = not np.isfinite(logits).all()
        else:
            alternatives = sequence.sampling.logprobs or 0
            tokens = self.runner.score(read.row, sequence.ids[read.position + 1 : stop + 1], alternatives)
            sequence.prompt_tokens[read.position :] = tokens
            failed = any(token.id < 0 for token in tokens)
        if failed:
            sequence.end("error", Error(NO_TOKEN))
        readout.received = stop
        if stop == readout.wanted and not sequence.max_tokens:
            sequence.end("length")

    def continuations(self, prompts: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Returns the likeliest next ids after each prompt, or none if this model cannot take it."""
        sequences = [Sequence(s.ids, count, cache_key=s.cache_key) for s, count in zip(prompts, counts)]
        taken = [s for s in sequences if s.prompt_length <= self.longest and max(s.ids) < self.vocabulary]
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
    sequence, guesses = draw.sequence, draw.guesses
    try:
        if not sequence.finish:
            row, ids, drawn = sequence.sampler.row, sequence.ids, sequence.drawn
            return [row(ids, drawn, guesses[:i], sequence.constraint) for i in range(len(guesses) + 1)]
    except Exception as error:  # from its constraint
        sequence.end("error", error)
    return [RowSettings()] * (len(guesses) + 1)


def _as_asked(token: Token, alternatives: int | None) -> Token:
    """A step gives every row as many log-probabilities as any wants."""
    if token.id < 0:
        raise Error(NO_TOKEN)
    if token.alternatives is None:
        return token
    if alternatives is None:
        return Token(token.id)
    return token._replace(alternatives=dict(list(token.alternatives.items())[:alternatives]))
