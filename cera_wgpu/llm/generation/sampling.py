"""Chooses the next token from its logits."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import Error, FormatError

Sample = Callable[[NDArray[Any]], int]


def whole_number(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise FormatError(f"{name} must be an integer of {least} or more, got {value!r:.80}")
    return int(value)


def _number(name: str, value: object, most: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        bounds = "of 0 or more" if math.isinf(most) else f"from 0 to {most}"
        raise FormatError(f"{name} must be a finite number {bounds}, got {value!r:.80}")
    return float(value)


def sampler(temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> Sample | None:
    """None where the choice is greedy, which the engine makes on the GPU."""
    temperature, top_k = _number("temperature", temperature, math.inf), whole_number("top_k", top_k)
    top_p, min_p = _number("top_p", top_p, 1), _number("min_p", min_p, 1)
    random = np.random.default_rng(None if seed is None else whole_number("seed", seed))
    if temperature == 0 or top_k == 1:
        return None

    def sample(logits: NDArray[Any]) -> int:
        ids, weights = candidates(logits, temperature, top_k, top_p, min_p)
        totals = np.cumsum(weights)
        return int(ids[np.searchsorted(totals, random.random() * totals[-1], "right")])

    return sample


def candidates(
    logits: NDArray[Any], temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that the filters leave, applied in the order of the arguments, with relative weights."""
    if not np.isfinite(best := logits.max()):
        raise Error(f"the model's logits hold {best}, so its weights are probably damaged")
    ids = np.arange(len(logits))
    if 0 < top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -top_k)[-top_k:])
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits.astype(np.float64) - best) / temperature)
    if top_p < 1:
        total = weights.sum()
        # Sorting a whole vocabulary takes longer than a step. Tokens below this floor hold less than
        # 1 - top_p together, so none of them is kept.
        likely = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: np.searchsorted(np.cumsum(weights[order]), top_p * total) + 1]
        ids, weights = ids[kept], weights[kept]
    if min_p > 0:
        ids, weights = ids[weights >= min_p], weights[weights >= min_p]
    return ids, weights
