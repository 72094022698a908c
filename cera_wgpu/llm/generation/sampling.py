"""How a sequence chooses its tokens."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.model_ops.sampling import EDIT

MOST_ALTERNATIVES = 100


def whole_number(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise FormatError(f"{name} must be an integer of {least} or more, got {value!r:.80}")
    return int(value)


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most or math.isinf(value):
        bounds = f"of {least:g} or more" if math.isinf(most) else f"from {least:g} to {most:g}"
        raise FormatError(f"{name} must be a finite number {bounds}, got {value!r:.80}")


class Constraint(Protocol):
    """Limits the tokens of one reply, as a grammar does."""

    def mask(self) -> NDArray[np.uint32]:
        """Returns a bit for each id of the model, lowest first, which is set if that id may come next."""

    def accept(self, id: int) -> None: ...

    def copy(self) -> "Constraint": ...


@dataclass(frozen=True)
class Sampling:
    """The options of the same names. Making one checks them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, 0, math.inf)
        whole_number("top_k", self.top_k)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        _check_number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        _check_number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)
        if self.seed is not None:
            whole_number("seed", self.seed)
        if self.logprobs is not None and whole_number("logprobs", self.logprobs) > MOST_ALTERNATIVES:
            raise FormatError(f"logprobs is at most {MOST_ALTERNATIVES}, got {self.logprobs}")
        if not isinstance(self.logit_bias, Mapping | None):
            raise FormatError(f"logit_bias must map token ids to numbers, got {self.logit_bias!r:.80}")
        for id, bias in (self.logit_bias or {}).items():
            _check_number(
                f"the logit_bias of token {whole_number('a key of logit_bias', id)}", bias, -1e30, 1e30
            )

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    def key(self) -> tuple[int, int]:
        """Returns the seed as two words, or random ones if there is none."""
        if self.greedy:
            return 0, 0
        low, high = np.random.SeedSequence(self.seed).generate_state(2).tolist()
        return low, high


@dataclass
class Edits:
    """The changes that penalties and the logit bias make to a sequence's logits, kept up as it grows.

    The repetition penalty applies to the prompt too, and the other two only to the reply.
    """

    sampling: Sampling
    prompt_length: int
    _seen: int = 0
    _places: dict[int, int] = field(default_factory=dict)
    _replied: set[int] = field(default_factory=set)
    _table: NDArray[np.void] = field(default_factory=lambda: np.zeros(64, EDIT))

    def after(self, ids: list[int], guesses: Iterable[int] = ()) -> NDArray[np.void]:
        """Returns the edits after these ids, which extend those of the last call, and then the guesses."""
        if not self._seen:
            for id, bias in (self.sampling.logit_bias or {}).items():
                self._entry(id)["added"] = bias
        if self.sampling.penalizes:
            for position in range(self._seen, len(ids)):
                self._count(ids[position], position >= self.prompt_length)
        self._seen = len(ids)
        if guesses := list(guesses):
            state = self._places.copy(), self._replied.copy(), self._table.copy()
            return Edits(self.sampling, self.prompt_length, self._seen, *state).after(ids + guesses)
        return self._table[: len(self._places)]

    def _entry(self, id: int) -> NDArray[np.void]:
        if id not in self._places:
            if len(self._places) == len(self._table):
                self._table = np.tile(self._table, 2)
            self._table[len(self._places)] = id, 0, 1, 0
            self._places[id] = len(self._places)
        return self._table[self._places[id] :][:1]

    def _count(self, id: int, replied: bool) -> None:
        sampling = self.sampling
        if sampling.repetition_penalty != 1:
            self._entry(id)["penalty"] = sampling.repetition_penalty
        if replied and (sampling.frequency_penalty or sampling.presence_penalty):
            first = id not in self._replied
            self._entry(id)["added"] -= sampling.frequency_penalty + first * sampling.presence_penalty
            self._replied.add(id)
