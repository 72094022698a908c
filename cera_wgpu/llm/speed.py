"""Tokens a second by the wall clock, in the two tests of llama-bench."""

import time
from collections import deque

import numpy as np

from cera_wgpu.llm.model import Model


def _random_ids(model: Model, count: int, first: int) -> list[int]:
    vocabulary = model._engine.vocabulary
    return [first % vocabulary, *np.random.default_rng(0).integers(0, vocabulary, count - 1).tolist()]


def _seconds(model: Model, ids: list[int], count: int) -> float:
    start = time.perf_counter()
    deque(model._engine.continuation(ids, None, count), maxlen=0)
    seconds = time.perf_counter() - start
    model._engine.device.synchronize()
    return seconds


def prompt_rate(model: Model, tokens: int) -> float:
    """Reading a prompt, up to the choice of the next token. Its first id is new, so nothing is cached."""
    first = 1 + sum(model._engine.tokens[:1])
    return tokens / _seconds(model, _random_ids(model, tokens, first), 1)


def decode_rate(model: Model, tokens: int, depth: int = 0) -> float:
    """Generating one token at a time, after `depth` tokens that are read beforehand."""
    ids = _random_ids(model, depth + 1, 0)
    _seconds(model, ids, 1)
    return tokens / _seconds(model, ids, tokens)
