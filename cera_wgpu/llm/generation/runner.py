"""Launching a step on a model's devices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.generation.images import ImageStates
from cera_wgpu.llm.generation.sampling import MOST_ALTERNATIVES
from cera_wgpu.llm.generation.sequence import Token
from cera_wgpu.llm.generation.stage import Output, Stage, outputs
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.llm.vision.tower import Tower
from cera_wgpu.model_ops.batch import Span, padded, shape_of
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.model_ops.paged import copy_rows
from cera_wgpu.model_ops.sampling import CHOSEN, Biases, RowSettings, Stages, encoded, sample
from cera_wgpu.nn.rows import topk
from cera_wgpu.tensor import Tensor, array

Results = Callable[[], list[Token]]
"""Waits for a step, and returns a token for each row. Its id is -1 if the row's logits give none."""


class Runner:
    """A step is a forward pass that leaves final states in a table, and then sampling from its rows.

    What differs between steps of one shape lies in buffers, so each half is recorded once and replayed.
    The first of the `stages` also has the embedding, the head and the vision `tower`.
    """

    def __init__(self, stages: Sequence[Stage], limits: Limits, tower: Tower | None = None) -> None:
        self.stages, self._home, self._limits = stages, stages[0], limits
        self.network, self.device = self._home.network, self._home.device
        self.vocabulary, self._width = self.network.head.shape
        self._states = mutable(self.device, F32, limits.kept_rows.stop, ceil_div(self._width, 4) * 4)
        self._chosen = mutable(self.device, I32, limits.sequences, 4)
        self._settings, self._written = mutable(self.device, I32, 4096), b""
        self._biases = Biases(self.device)
        self._head_adapters = self.network.adapters.head
        self._head_adapters.allocate(self.device, limits.kept_rows.start)
        self.tower, self._images = tower, ImageStates(tower, self._home) if tower else None

    def forget(self) -> None:
        """Drops the recordings, so that kernels are chosen afresh."""
        for stage in self.stages:
            stage.steps.forget()

    def forward(self, step: Step) -> None:
        for stage in self.stages:
            stage.prepare(step)
        if self._images and step.spans:
            self._images.prepare()
        self._head_adapters.describe(self._adapters_of_states(step))
        # Every upload comes before the launches, because one would end their batch.
        states = array(step.state_copies, device=self.device) if step.state_copies else None
        if step.spans:
            self._across_devices() if self.stages[1:] else self._home.launch("all", self._forward)
        if states is not None:
            copy_rows(self._states, states)

    def _adapters_of_states(self, step: Step) -> Iterator[int]:
        drawn = [draw.sequence.adapter for draw in step.draws for _ in range(1 + len(draw.guesses))]
        yield from drawn + [-1] * (self._limits.sequences - len(drawn))
        yield from (read.sequence.adapter for read in step.reads for _ in range(read.tokens))

    def _embedded(self) -> tuple[Tensor, ...]:
        images = self._images.of_step() if self._images else None
        return self.network.embed(self._home.batch.ids(self._chosen), images)

    def _forward(self) -> None:
        self._home.batch.keep(self._home.through(*self._embedded()), self._states)

    def _across_devices(self) -> None:
        """The states go from each device to the next through the host, and at last back to the first."""
        home = self._home

        def first() -> list[Output]:
            x, *inputs = self._embedded()
            return outputs(home.through(x, *inputs), *inputs)

        def later(stage: Stage, *received: Tensor) -> list[Output]:
            return outputs(stage.through(*received))

        x, *inputs = map(home.read, home.launch("first", first))
        for stage in self.stages[1:]:
            (x,) = map(
                stage.read, stage.launch("later", partial(later, stage, *map(stage.receive, (x, *inputs))))
            )
        home.launch("last", partial(home.batch.keep, home.receive(x), self._states))

    def guess(self, spans: list[Span]) -> Results:
        """Guesses the token after each span's one, with the model's own layer. The next spans can name it."""
        home, last, count = self._home, self.stages[-1], min(padded(len(spans)), self._limits.sequences)
        for stage in dict.fromkeys((home, last)):
            stage.prepare(Step(spans=spans))
        self._head_adapters.describe(span.adapter for span in spans)
        stages = self._configure([RowSettings()] * len(spans), count, None)

        def embedded() -> Tensor:
            return self.network.embedding(home.batch.ids(self._chosen))

        def states(embeddings: Tensor) -> Tensor:
            assert last.network.guesser
            return last.network.guesser.guess(embeddings, last.batch)

        def chosen(x: Tensor) -> list[Output]:
            self._head_adapters.first = 0
            sample(self.network.head.output(x[:count]), self._settings, self._chosen, stages, self._biases)
            return outputs(self._chosen)

        name = f"guess {self._head_adapters.active}"
        if last is home:
            sampled = home.launch(name, lambda: chosen(states(embedded())))
        else:
            x = last.receive(home.read(*home.launch("embed", lambda: outputs(embedded()))))
            y = home.receive(last.read(*last.launch("guess", lambda: outputs(states(x)))))
            sampled = home.launch(name, lambda: chosen(y))
        return self._results(sampled, len(spans), stages)

    def _logits(self, row: int, count: int) -> Tensor:
        self._head_adapters.first = row
        return self.network.head(self._states[row : row + count, : self._width])

    def _chunks(self, count: int) -> Iterator[tuple[int, int]]:
        """Yields starts and counts of rows whose logits need no more scratch than a step's."""
        most = self._limits.sequences
        return ((start, min(most, count - start)) for start in range(0, count, most))

    def logits(self, row: int, count: int) -> NDArray[np.float32]:
        def chunk(start: int, rows: int) -> NDArray[np.float32]:
            return self._home.read(*self._home.steps.run(lambda: outputs(self._logits(row + start, rows))))

        return np.concatenate([chunk(*each) for each in self._chunks(count)])

    def features(self, row: int, count: int) -> NDArray[np.float32]:
        """Returns the head's features of rows of the table. More are computed, so that plans serve again."""
        states = self._states[row : row + min(padded(count), self._limits.reads), : self._width]
        return self._home.read(*self._home.steps.run(lambda: outputs(self.network.head.features(states))))[
            :count
        ]

    def sample(self, rows: list[RowSettings], alternatives: int | None) -> Results:
        """Draws from the table's first rows. `alternatives` is None if no log-probabilities are wanted."""
        if not rows:
            return partial(_nothing_after, partial(self.device.stream.wait, self.device.stream.flush()))
        count = min(padded(len(rows)), self._limits.sequences)
        stages = self._configure(rows, count, alternatives)
        launches = partial(self._sample, 0, count, stages, alternatives, self._chosen)
        key = count, stages, alternatives, stages.adjusts and self._biases.tensor.nbytes  # which only grows
        return self._results(
            self._home.steps.replay((key, self._head_adapters.active), launches), len(rows), stages
        )

    def score(self, row: int, ids: list[int], alternatives: int) -> list[Token]:
        """Returns the ids with the log-probabilities that rows of the table give them."""
        tokens, chosen = [], mutable(self.device, I32, self._limits.sequences, 4)
        for start, count in self._chunks(len(ids)):
            stages = self._configure(
                [RowSettings(forced=id) for id in ids[start:][:count]], count, alternatives
            )
            launches = partial(self._sample, row + start, count, stages, alternatives, chosen)
            tokens += self._results(self._home.steps.run(launches), count, stages)()
        return tokens

    def _configure(self, rows: list[RowSettings], count: int, alternatives: int | None) -> Stages:
        if tables := [row.bias for row in rows if row.bias is not None]:
            self._biases.hold(tables)
        data, stages = encoded(rows, count, alternatives is not None, self._biases)
        if data != self._written:
            self._written = b""
            if len(data) > self._settings.nbytes:
                self.forget()
                self._settings = mutable(self.device, I32, len(data))
            overwrite(self._settings, memoryview(data))
            self._written = data
        return stages

    def _sample(
        self, row: int, count: int, stages: Stages, alternatives: int | None, chosen: Tensor
    ) -> list[Output]:
        logits = self._logits(row, count)
        sample(logits, self._settings, chosen, stages, self._biases)
        return outputs(chosen, *(topk(logits, min(alternatives, self.vocabulary)) if alternatives else ()))

    def _results(self, sampled: list[Output], count: int, stages: Stages) -> Results:
        arrays: list[NDArray[Any]] = [np.empty(count, CHOSEN)]
        arrays += [
            np.empty((count, t.shape[1]), dtype) for t, dtype in zip(sampled[1:], (np.float32, np.int32))
        ]
        start = self.device.stream.start_read
        readings = [start(t.buffer, a.nbytes) for t, a in zip(sampled, arrays)]

        def results() -> list[Token]:
            for finish, target in zip(readings, arrays):
                finish(target.reshape(-1).view(np.uint8).data)
            chosen, *top = arrays
            if not stages.logprobs:
                return [Token(id) for id in chosen["id"].tolist()]
            logprobs = (top[0] - chosen["log_total"][:, None]).tolist() if top else [[]] * count
            others = map(dict, map(zip, top[1].tolist() if top else logprobs, logprobs))
            return list(map(Token, chosen["id"].tolist(), chosen["logprob"].tolist(), others))

        return results

    def trace(self, counts: list[int], depth: int, stages: Stages = Stages()) -> None:  # noqa: B008
        """Makes the calls of a step whose sequences bring so many tokens. It must be traced, not run."""
        self._home.batch.shape = shape_of(counts, depth)
        self._forward()
        self._sample(0, min(padded(len(counts)), self._limits.sequences), stages, None, self._chosen)

    def trace_largest_steps(self, context: int, first: bool, spread: bool) -> None:
        """Traces the steps that need the most scratch, on the `first` device or another of those of a model.

        Smaller steps are among them, because those split their sums into parts that take room.
        """
        home, tokens, sequences = self._home, self._limits.tokens, self._limits.sequences
        shapes = [[tokens, *[2] * sequences], [1] * sequences, *([min(n, tokens)] for n in (512, 128, 32, 1))]
        if first and self._images:
            self._images.trace()
        for counts, images in product(shapes, {False, self._limits.images}):
            home.batch.shape = replace(shape_of(counts, context), images=images)
            embedded = self._embedded()
            x = home.through(*(home.inbox(each.shape) if spread else each for each in embedded))
            if first:
                home.batch.keep(x, self._states)
            del x, embedded
        if first:
            self.network.head.features(self._states[: self._limits.reads, : self._width])
        for rows in (sequences, 1) * first:
            everything = Stages(*[True] * len(Stages._fields))
            self._sample(0, rows, everything, MOST_ALTERNATIVES, self._chosen)

    def trace_first_steps(self) -> None:
        """Traces the steps of a reply to a short prompt."""
        for tokens in 1, 32, 16, 64:
            self.trace([min(tokens, self._limits.tokens)], tokens)
        self.trace([1], 1, Stages(adjusts=True, draws=True, top_k=True))

    def trace_usual_steps(self, context: int) -> None:
        """Traces steps that with the first ones need nearly every kernel, the most urgent first."""
        limits = self._limits
        for tokens in 512, 128, 24, 48, 80, 96, 160, 192, 256, 384, 1024, 2048, 8, 4, 2:
            self.trace([min(tokens, limits.tokens)], tokens)
        self.trace([1], context)
        for tokens in 1, 16, 32, 512, 2:
            self.trace([min(tokens, limits.tokens)], min(context, 2048))
        for tokens in 32, 512:
            self.trace([min(tokens, limits.tokens)], context)
        for sequences in 2, 4, 8, 16, 32, 64, 3, 5, 6:
            for depth in 1, context:
                self.trace([1] * min(sequences, limits.sequences), depth)
        for tokens in range(320, 2048, 128):
            self.trace([min(tokens, limits.tokens)], tokens)
        for sequences in 1, 32:  # that decode while a prompt joins them
            self.trace([min(128, limits.tokens), *[1] * min(sequences, limits.sequences - 1)], 1)


def _nothing_after(wait: Callable[[], None]) -> list[Token]:
    wait()
    return []
