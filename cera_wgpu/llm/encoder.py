"""An encoder that turns each text into one vector."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from cera_wgpu.errors import Error, FormatError, ShapeError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.llm.architectures.bert import Bert, bert_config
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.weights import NOWHERE, Residence, Weights, blank
from cera_wgpu.llm.loading.whole import fit
from cera_wgpu.llm.packing import LENGTH_STEP, Row, packed
from cera_wgpu.llm.prompts import ContextError, id_array
from cera_wgpu.llm.text.tokenizers.wordpiece import WordPiece, wordpiece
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
        self, checkpoint: Checkpoint, device: Device, precision: str, context: int | None, memory: int | None
    ) -> None:
        model = checkpoint.metadata.under("bert")
        config = bert_config(model)
        self._pooling = model.get("pooling_type") or PoolingType.MEAN
        if self._pooling not in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST):
            raise model.unsupported(
                "pooling_type", "pooling other than by the mean, the first or the last token"
            )
        self._normalizes = model.flag("normalize_embeddings", True)  # as llama.cpp's programs do
        self.tokenizer = wordpiece(checkpoint.metadata)
        self.device, self.context = device, min(context or config.context, config.context)
        self._config, self._weights = config, partial(Weights, checkpoint.tensors, device, precision)
        self._last_shape: Hashable = None
        dry = self._build(NOWHERE)
        self.vocabulary, self.width = self._network.tokens.shape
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
        described = blank(self.device, I32, (3, rows, length))
        _pooled(self._network, described, blank(self.device, F32, (rows, length, length)), True)

    def upload(self) -> None:
        self.plan.announce()
        self._build(self._residence)

    def close(self) -> None:
        self._build(NOWHERE)

    def needed_tokenizer(self) -> WordPiece:
        if self.tokenizer is None:
            raise FormatError("this model has no tokenizer, so it takes only ids")
        return self.tokenizer

    def ids(self, texts: Iterable[Any], truncate: bool) -> list[NDArray[Any]]:
        """Returns the ids of each text, between [CLS] and [SEP]. Ids that are given stay as they are."""
        if isinstance(texts, str):
            raise FormatError("embed takes a list of texts, so put a single text in a list")
        # A dict would give its keys, and a set would give no order to the rows.
        if isinstance(texts, bytes | Mapping | Set) or not np.iterable(texts):
            raise FormatError(f"embed takes a list of texts, got {texts!r:.80}")
        return [self._ids(number, text, truncate) for number, text in enumerate(texts)]

    def embed(self, ids: list[NDArray[Any]]) -> NDArray[np.float32]:
        vectors = np.empty((len(ids), self.width), np.float32)
        steps = list(packed([len(text) for text in ids], self._step_tokens))
        for start in range(0, len(steps), STEPS_AHEAD):
            launched = [
                (rows, self._step(ids, length, rows)) for length, rows in steps[start : start + STEPS_AHEAD]
            ]
            for rows, pooled in launched:
                for row, values in zip(rows, pooled.numpy()):
                    vectors[row] = values[: len(row)]
        if not np.isfinite(vectors).all():
            raise Error("the model's embeddings hold NaN or infinity, so its weights are probably damaged")
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _ids(self, number: int, text: Any, truncate: bool) -> NDArray[Any]:
        if isinstance(text, str):
            tokenizer = self.needed_tokenizer()
            ids = id_array([tokenizer.first, *tokenizer.encode(text), tokenizer.last], self.vocabulary)
        elif isinstance(text, bytes) or not np.iterable(text) or isinstance(next(iter(text), 0), str):
            raise FormatError(f"text {number} must be a str or a list of ids, got {text!r:.80}")
        elif not len(ids := id_array(text, self.vocabulary)):
            raise ShapeError(f"text {number} is an empty list of ids")
        if len(ids) <= self.context:
            return ids
        if not truncate:
            raise ContextError(
                f"text {number} has {len(ids)} tokens, and this model takes {self.context}; "
                "split it, or pass truncate=True"
            )
        return np.append(ids[: self.context - 1], ids[-1]) if isinstance(text, str) else ids[: self.context]

    def _step(self, ids: Sequence[NDArray[Any]], length: int, rows: list[Row]) -> Tensor:
        """Returns the pooled states, of shape (rows, the most texts in a row, width)."""
        tokens, positions, owners = described = np.zeros((3, len(rows), length), np.int32)
        shares = np.zeros((len(rows), max(map(len, rows)), length), np.float32)
        for i, row in enumerate(rows):
            start = 0
            for place, number in enumerate(row):
                count = len(ids[number])
                span = np.s_[i, start : start + count]
                tokens[span], positions[span], owners[span] = ids[number], np.arange(count), place + 1
                if self._pooling == PoolingType.MEAN:
                    shares[i, place, start : start + count] = 1 / count
                else:
                    shares[i, place, start + (count - 1) * (self._pooling == PoolingType.LAST)] = 1
                start += count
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
    tokens, positions, owners = described
    mask = owners[:, None, :, None] == owners[:, None, None, :] if masked else None
    return matmul(shares, network(tokens, positions, mask))
