"""Tokens a second by the wall clock, in the tests of llama-bench and llama-batched-bench."""

import time
from itertools import count
from typing import Any

import numpy as np

from cera_wgpu.llm.model import Model

_seeds = count()


def random_ids(model: Model, tokens: int, seed: int | None = None) -> list[int]:
    """Without a seed they are new each time, so that the cache does not hold them."""
    rng = np.random.default_rng([0, next(_seeds)] if seed is None else [1, seed])
    ids: list[int] = rng.integers(0, model.engine.vocabulary, tokens).tolist()
    return ids


def _seconds(model: Model, prompts: list[list[int]], new: int, **options: Any) -> float:
    """End tokens are ignored, as in llama-bench."""
    endless, start = Model(model.engine, None, frozenset()), time.perf_counter()
    endless.complete(prompts, new, **options)
    return time.perf_counter() - start


def prompt_rate(model: Model, tokens: int, depth: int = 0, **options: Any) -> float:
    """Reading a prompt, after `depth` tokens that are read beforehand, up to the choice of the next token."""
    before = random_ids(model, depth, seed=0)
    if before:
        _seconds(model, [before], 1, **options)
    return tokens / _seconds(model, [before + random_ids(model, tokens)], 1, **options)


def decode_rate(model: Model, tokens: int, depth: int = 0, sequences: int = 1, **options: Any) -> float:
    """Generating for all the sequences together, each after `depth` tokens that are read beforehand."""
    prompts = [random_ids(model, max(depth, 1), seed) for seed in range(sequences)]
    _seconds(model, prompts, 1, lora=options.get("lora"))
    # The first token comes from the prompt's kept state, so it is timed and not counted.
    return sequences * tokens / _seconds(model, prompts, tokens + 1, **options)
