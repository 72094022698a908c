"""A text's perplexity, from the log-probabilities that the engine takes on the GPU."""

import math
from collections.abc import Iterator

import numpy as np

from cera_wgpu.errors import ShapeError
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sampling import Sampling
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.runtime.progress import progress_bar


def perplexity(engine: Engine, ids: list[int], bos: bool, adapter: int = -1) -> float:
    """With `bos`, the first id is the BOS token, and every window starts with it, as in llama.cpp."""
    if min(len(ids), engine.longest) < 2:
        raise ShapeError(f"perplexity needs two tokens or more in the context, and the text has {len(ids)}")
    total = 0.0
    with progress_bar(desc="perplexity", total=len(ids) - 1, unit="token", leave=False, delay=0.5) as bar:
        for start, first, stop in _windows(len(ids), engine.longest):
            sequence = Sequence(
                [ids[0 if bos else start], *ids[start + 1 : stop]],
                0,
                Sampling(logprobs=0),
                scores=True,
                adapter=adapter,
            )
            try:
                engine.submit([sequence])
                while not sequence.finish:
                    engine.step()
                    bar.update(max(start + sequence.readout.received - bar.n, 0))
            finally:
                engine.cancel([sequence])
            if sequence.error:
                raise sequence.error
            total += math.fsum(token.logprob or 0 for token in sequence.prompt_tokens[first - start - 1 :])
    with np.errstate(over="ignore"):
        return float(np.exp(-total / (len(ids) - 1)))


def _windows(length: int, context: int) -> Iterator[tuple[int, int, int]]:
    """Yields each window's start, the first token that it scores, and its stop."""
    first, stop = 1, min(length, context)
    while first < length:
        yield max(stop - context, 0), first, stop
        first, stop = stop, min(stop + context // 2, length)
