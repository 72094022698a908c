"""Running a decoder on token ids: prompts in pieces, and then one compiled step for each new token."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.llm.architectures import ARCHITECTURES
from cera_wgpu.llm.decoder import Decoder
from cera_wgpu.llm.loading.checkpoint import Checkpoint
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.ops.checks import is_fast
from cera_wgpu.ops.compile import compile
from cera_wgpu.ops.take import take
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array, resolve_device
from cera_wgpu.tuning.report import Report
from cera_wgpu.tuning.search import tune

PIECE = 512  # tokens of a prompt at a time, which bounds both memory and the length of a dispatch
Sampler = Callable[[NDArray[np.float32]], int]


def _step(decoder: Decoder, cache: nn.KVCache, token: Tensor, greedy: bool) -> Tensor:
    logits = decoder.logits(decoder.states(token, cache))
    return nn.argmax(logits) if greedy else logits


class Engine:
    """A decoder with its KV cache. `tokens` are the ids that the cache is known to hold."""

    def __init__(self, checkpoint: Checkpoint, context: int, precision: str, device: Device | None) -> None:
        config, dtype = checkpoint.config, "f16" if is_fast(precision) else "f32"
        if config.architecture not in ARCHITECTURES:
            raise FormatError(
                f"unknown architecture {config.architecture!r}; there are {', '.join(ARCHITECTURES)}"
            )
        self.device, self.context = resolve_device(device), context
        weights = Weights(checkpoint.tensors, self.device)
        self._decoder = ARCHITECTURES[config.architecture](config, weights, precision)
        weights.close()
        self._cache = nn.KVCache(
            config.kv_heads, config.head_size, context, layers=config.layers, dtype=dtype, device=self.device
        )
        self.vocabulary = self._decoder.embeddings.shape[0]
        self.tokens: list[int] = []
        self._step = compile(partial(_step, self._decoder, self._cache))
        self._lock = threading.RLock()
        self._user: object = None  # whose tokens are in flight

    def _check_room(self, ids: list[int]) -> None:
        if len(ids) > self.context:
            raise LimitError(f"a prompt of {len(ids)} tokens is longer than the context of {self.context}")

    def _keep(self, count: int) -> None:
        self._user = None
        del self.tokens[count:]
        self._cache.truncate(count)

    def _feed(self, ids: list[int], kept: int) -> Iterator[Tensor]:
        """Runs the ids after the first `kept`, which the cache holds, and gives each piece's states."""
        self._keep(kept)
        for start in range(kept, len(ids), PIECE):
            states = self._decoder.states(ids[start : start + PIECE], self._cache)
            self.tokens += ids[start : start + PIECE]
            yield states

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        """After each of the ids, from an empty context."""
        self._check_room(ids)
        result = np.empty((len(ids), self.vocabulary), np.float32)
        with self._lock:
            for i, states in enumerate(self._feed(ids, 0)):
                result[i * PIECE : (i + 1) * PIECE] = self._decoder.logits(states).numpy()
        return result

    def continuation(self, ids: list[int], sample: Sampler | None, count: int) -> Iterator[int]:
        """Up to `count` new ids, fewer if the context fills. Without `sample`, the likeliest are taken."""
        self._check_room(ids)
        if not ids:
            raise ShapeError("generation needs a prompt of one token or more")
        return self._continue(ids.copy(), sample, min(len(ids) + count, self.context + 1))

    def _continue(self, ids: list[int], sample: Sampler | None, end: int) -> Iterator[int]:
        tokens: Iterator[int] = iter(())
        user = object()
        while len(ids) < end:
            with self._lock:
                if self._user is not user:  # at the start, or another call took the cache
                    logits, count = self._last_logits(ids), end - len(ids)
                    tokens = self._sampled(logits, sample, count) if sample else self._greedy(logits, count)
                    self._user = user
                ids.append(next(tokens))
            yield ids[-1]

    def _last_logits(self, ids: list[int]) -> Tensor:
        kept = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self.tokens, ids[:-1]))))
        if kept == len(ids) - 1:
            self._keep(kept)
            return self._logits_after(ids[-1])
        (states,) = deque(self._feed(ids, kept), maxlen=1)
        return self._decoder.logits(take(states, [states.shape[0] - 1]))

    def _logits_after(self, token: int) -> Tensor:
        logits = self._step(array([token], device=self.device), greedy=False)
        self.tokens.append(token)
        return logits

    def _sampled(self, logits: Tensor, sample: Sampler, count: int) -> Iterator[int]:
        for _ in range(count):
            yield (token := sample(logits.numpy()[0]))
            logits = self._logits_after(token)

    def _greedy(self, logits: Tensor, count: int) -> Iterator[int]:
        """Each token stays on the GPU for the next step, which is submitted before the host waits for it."""
        stream, chosen = self.device._stream, np.zeros(1, np.int32)
        token = nn.argmax(logits)
        reading = stream.start_read(token._shards[0].buffer, 4)
        for later in reversed(range(count)):
            finish = reading
            if later:
                token = self._step(token, greedy=True)
                reading = stream.start_read(token._shards[0].buffer, 4)
            finish(chosen.view(np.uint8).data)
            if later:
                self.tokens.append(int(chosen[0]))
            yield int(chosen[0])

    def tune(self, **options: Any) -> Report:
        """Tunes the products of one token and of a piece of a prompt."""

        def workload() -> None:
            for size in 1, min(PIECE, self.context):
                states = self._decoder.states([0] * size, self._cache)
                self._decoder.logits(take(states, [0]))

        with self._lock:
            report = tune(workload, **options)
            self._step = compile(partial(_step, self._decoder, self._cache))
        return report
