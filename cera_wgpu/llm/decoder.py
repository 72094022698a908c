"""A decoder that pools its final states, where others predict tokens from them."""

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sequence import Readout, Sequence
from cera_wgpu.llm.inputs import Input
from cera_wgpu.llm.loading.plan import Plan

QUEUED_AT_ONCE = 1024


class Decoder:
    """Texts run as prompts do, so they share steps. Those of one call share the pages of a common start."""

    def __init__(self, engine: Engine, plan: Plan, pooling: PoolingType) -> None:
        self._engine, self._pooling = engine, pooling
        self.devices = [stage.device for stage in engine.runner.stages]
        self.vocabulary, self.context = engine.vocabulary, engine.longest
        self.plan, self.width = plan, engine.runner.network.head.features_width

    def pooled(self, inputs: list[Input]) -> NDArray[np.float32]:
        vectors = np.empty((len(inputs), self.width), np.float32)
        call = object()  # so that no caller can tell by the time what another has sent
        for start in range(0, len(inputs), QUEUED_AT_ONCE):
            sequences = [self._sequence(each, call) for each in inputs[start : start + QUEUED_AT_ONCE]]
            self._engine.run(sequences)
            vectors[start : start + len(sequences)] = [sequence.readout.mean() for sequence in sequences]
        return vectors

    def close(self) -> None:
        self._engine.close()

    def _sequence(self, input: Input, call: object) -> Sequence:
        ids = input.ids[: input.skipped + 1] if self._pooling == PoolingType.CLS else input.ids
        first = input.skipped if self._pooling == PoolingType.MEAN else len(ids) - 1
        sequence = Sequence(ids.tolist(), 0, cache_key=call)
        sequence.readout = Readout(len(ids), None, scheduled=first, received=first, sums={})
        return sequence
