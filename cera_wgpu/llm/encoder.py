"""An encoder that turns each text into one vector, or each pair of texts into a score."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.architectures.bert import Bert, bert_config
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.weights import NOWHERE, Residence, Weights, blank
from cera_wgpu.llm.inputs import Input
from cera_wgpu.llm.loading.whole import fit
from cera_wgpu.llm.packing import LENGTH_STEP, Row, packed
from cera_wgpu.ops.compile import compile
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array

STEP_BYTES = 48 << 20  # of a step's largest activation, so that all of its buffers stay in the pool
STEPS_AHEAD = 8  # that are launched before the first of them is read back


class Encoder:
    """Texts are packed into rows of one length, and a mask keeps each one's attention to itself.

    Making one finds the model's faults and plans it. Only `upload` takes memory.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        pooling: PoolingType,
        device: Device,
        precision: str,
        context: int | None,
        memory: int | None,
    ) -> None:
        config, self._pooling = bert_config(checkpoint.metadata.under("bert")), pooling
        self.device, self.context = device, min(context or config.context, config.context)
        self._config, self._weights = config, partial(Weights, checkpoint.tensors, device, precision)
        self.devices = [device]
        self._last_shape: Hashable = None
        dry = self._build(NOWHERE)
        self.vocabulary, self.width = (
            len(self._network.tokens),
            1 if self._network.classifier else config.width,
        )
        tokens = STEP_BYTES // (4 * max(config.hidden, 3 * config.width))
        self.plan, self._residence, self._step_tokens = fit(dry, self._trace, tokens, self.context, memory)

    def _build(self, residence: Residence) -> Weights:
        weights = self._weights(residence)
        self._network = Bert(self._config, weights)
        weights.close()
        self._recorded: tuple[Hashable, Callable[..., Tensor]] = None, partial(_pooled, self._network)
        return weights

    def _trace(self, tokens: int) -> None:
        length = ceil_div(self.context, LENGTH_STEP) * LENGTH_STEP
        rows = max(tokens // length, 1)
        described = blank(self.device, I32, (4, rows, length))
        _pooled(self._network, described, blank(self.device, F32, (rows, length, length)), True)

    def upload(self) -> None:
        self.plan.announce()
        self._build(self._residence)

    def close(self) -> None:
        self._build(NOWHERE)

    def pooled(self, inputs: list[Input]) -> NDArray[np.float32]:
        vectors = np.empty((len(inputs), self.width), np.float32)
        steps = list(packed([len(each.ids) for each in inputs], self._step_tokens))
        for start in range(0, len(steps), STEPS_AHEAD):
            launched = [
                (rows, self._step(inputs, length, rows))
                for length, rows in steps[start : start + STEPS_AHEAD]
            ]
            for rows, pooled in launched:
                for row, values in zip(rows, pooled.numpy()):
                    vectors[row] = values[: len(row)]
        return vectors

    def _step(self, inputs: list[Input], length: int, rows: list[Row]) -> Tensor:
        """Returns the pooled states or the scores, of shape (rows, the most texts in a row, width)."""
        tokens, positions, types, owners = described = np.zeros((4, len(rows), length), np.int32)
        shares = np.zeros((len(rows), max(map(len, rows)), length), np.float32)
        for i, row in enumerate(rows):
            start = 0
            for place, number in enumerate(row):
                ids, skipped, second = inputs[number]
                span, stop = np.s_[i, start : start + len(ids)], start + len(ids)
                tokens[span], positions[span], owners[span] = ids, np.arange(len(ids)), place + 1
                types[i, stop - second : stop] = len(self._network.types) > 1
                if self._pooling == PoolingType.MEAN:
                    shares[i, place, start + skipped : stop] = 1 / (len(ids) - skipped)
                else:
                    shares[i, place, stop - 1 if self._pooling == PoolingType.LAST else start + skipped] = 1
                start = stop
        masked = bool((owners != 1).any())
        forward = self._forward_for((shares.shape, masked))
        return forward(array(described, device=self.device), array(shares, device=self.device), masked)

    def _forward_for(self, shape: Hashable) -> Callable[..., Tensor]:
        """A recording saves host time but holds much memory, so only the latest repeated shape has one."""
        recorded, forward = self._recorded
        if shape != recorded:
            forward = partial(_pooled, self._network)
            if shape == self._last_shape:
                self._recorded = shape, (forward := compile(forward))
        self._last_shape = shape
        return forward


def _pooled(network: Bert, described: Tensor, shares: Tensor, masked: bool) -> Tensor:
    tokens, positions, types, owners = described
    mask = owners[:, None, :, None] == owners[:, None, None, :] if masked else None
    pooled = matmul(shares, network(tokens, positions, types if network.classifier else None, mask))
    return network.classifier(pooled) if network.classifier else pooled
