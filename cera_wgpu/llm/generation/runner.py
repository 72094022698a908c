"""Launching a step on the device."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.network import Network
from cera_wgpu.llm.generation.sequence import Token
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Batch, padded, shape_of
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.model_ops.paged import copy_rows
from cera_wgpu.model_ops.sampling import CHOSEN, Biases, RowSettings, Stages, encoded, sample
from cera_wgpu.nn.rows import topk
from cera_wgpu.runtime.recording import Recording
from cera_wgpu.tensor import Tensor, array

LARGEST_REPLAY = 256 * 4096  # tokens times the model's width. A larger step hides the host's time.
RECORDINGS, RECORDED_BYTES = 48, 512 << 20  # the least recently used go first

Results = Callable[[], list[Token]]
"""Waits for a step, and returns a token for each row. Its id is -1 if the row's logits give none."""


class Runner:
    """A step is a forward pass that leaves final states in a table, and then sampling from its rows.

    What differs between steps of one shape lies in buffers, so each half is recorded once and replayed.
    """

    def __init__(self, network: Network, cache: Cache, limits: Limits) -> None:
        self.network, self.device, self._cache, self._limits = network, cache.device, cache, limits
        self.vocabulary, self._width = network.head.shape
        sizes = limits.tokens + 2 * limits.sequences, limits.sequences, limits.pages
        kinds = {
            "windows": limits.window > 0,
            "recurrent": limits.slots > 0,
            "offsets": limits.short_context > 0,
        }
        self._batch = Batch(self.device, *sizes, **kinds)
        self._states = mutable(self.device, F32, limits.kept_rows.stop, ceil_div(self._width, 4) * 4)
        self._chosen = mutable(self.device, I32, limits.sequences, 4)
        self._settings, self._written = mutable(self.device, I32, 4096), b""
        self._biases = Biases(self.device)
        self._recordings: OrderedDict[Hashable, tuple[Recording, Any]] = OrderedDict()

    def forget(self) -> None:
        """Drops the recordings, so that kernels are chosen afresh."""
        self._recordings.clear()

    def forward(self, step: Step) -> None:
        if step.page_copies:
            self._copy(self._cache.layers, step.page_copies)
        if step.window_copies:
            self._copy(self._cache.window_layers, step.window_copies)
        # Every upload comes before the launches, because one would end their batch.
        states = array(step.state_copies, device=self.device) if step.state_copies else None
        if step.spans:
            self._batch.describe(step.spans)
            shape = self._batch.shape
            small = shape.tokens * min(self._width, 4096) <= LARGEST_REPLAY
            self._replay(shape, self._forward) if small else self._forward()
        if states is not None:
            copy_rows(self._states, states)

    def _copy(self, layers: list[Tensor], copies: list[tuple[int, int]]) -> None:
        pairs = array(copies, device=self.device)
        for pages in layers:
            copy_rows(pages, pairs)

    def _forward(self) -> None:
        self._batch.keep(self.network(self._batch.ids(self._chosen), self._batch), self._states)

    def _replay(self, key: Hashable, launches: Callable[[], Any]) -> Any:
        if key not in self._recordings:
            with (recording := Recording()).active():
                self._recordings[key] = recording, launches()
            sizes = [kept.nbytes for kept, _ in self._recordings.values()]
            while len(sizes) > RECORDINGS or (sum(sizes) > RECORDED_BYTES and len(sizes) > 2):
                self._recordings.popitem(last=False)
                del sizes[0]
        self._recordings.move_to_end(key)
        recording, result = self._recordings[key]
        with self.device.stream.lock, self.device.stream.checked():
            recording.replay()
        return result

    def logits(self, row: int, count: int) -> Tensor:
        return self.network.head(self._states[row : row + count, : self._width])

    def sample(self, rows: list[RowSettings], alternatives: int | None) -> Results:
        """Draws from the table's first rows. `alternatives` is None if no log-probabilities are wanted."""
        if not rows:
            return partial(_nothing_after, partial(self.device.stream.wait, self.device.stream.flush()))
        count = min(padded(len(rows)), self._limits.sequences)
        stages = self._configure(rows, count, alternatives)
        launches = partial(self._sample, 0, count, stages, alternatives, self._chosen)
        key = count, stages, alternatives, stages.adjusts and self._biases.tensor.nbytes  # which only grows
        return self._results(self._replay(key, launches), len(rows), stages)

    def score(self, row: int, ids: list[int], alternatives: int) -> list[Token]:
        """Returns the ids with the log-probabilities that rows of the table give them."""
        stages = self._configure([RowSettings(forced=id) for id in ids], len(ids), alternatives)
        outputs = self._sample(row, len(ids), stages, alternatives, mutable(self.device, I32, len(ids), 4))
        return self._results(outputs, len(ids), stages)()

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
    ) -> tuple[Tensor, ...]:
        logits = self.logits(row, count)
        sample(logits, self._settings, chosen, stages, self._biases)
        return (chosen, *topk(logits, min(alternatives, self.vocabulary))) if alternatives else (chosen,)

    def _results(self, outputs: tuple[Tensor, ...], count: int, stages: Stages) -> Results:
        arrays: list[NDArray[Any]] = [np.empty(count, CHOSEN)]
        arrays += [
            np.empty((count, t.shape[1]), dtype) for t, dtype in zip(outputs[1:], (np.float32, np.int32))
        ]
        start = self.device.stream.start_read
        readings = [start(t.shards[0].buffer, a.nbytes) for t, a in zip(outputs, arrays)]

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
        self._batch.shape = shape_of(counts, depth)
        self._forward()
        self._sample(0, min(padded(len(counts)), self._limits.sequences), stages, None, self._chosen)

    def trace_usual_steps(self, context: int) -> None:
        """Traces steps that between them need nearly every kernel, the most urgent first."""
        limits = self._limits
        for tokens in 1, 32, 16, 512, 128, 64, 24, 48, 96, 192, 256, 384, 1024, 2048, 8, 4, 2:
            self.trace([min(tokens, limits.tokens)], tokens)
        self.trace([1], context, Stages(adjusts=True, draws=True, top_k=True))
        for tokens in 1, 16, 32, 512, 2:
            self.trace([min(tokens, limits.tokens)], min(context, 2048))
        for tokens in 32, 512:
            self.trace([min(tokens, limits.tokens)], context)
        for sequences in 2, 4, 8, 16, 32, 64, 3, 5, 6:
            for depth in 1, context:
                self.trace([1] * min(sequences, limits.sequences), depth)
        for tokens in range(320, 1024, 128):
            self.trace([min(tokens, limits.tokens)], tokens)
        for sequences in 1, 32:  # that decode while a prompt joins them
            self.trace([min(128, limits.tokens), *[1] * min(sequences, limits.sequences - 1)], 1)


def _nothing_after(wait: Callable[[], None]) -> list[Token]:
    wait()
    return []
