"""How a sequence chooses its tokens."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.model_ops.sampling import EDIT, RowSettings, bias_table

MOST_ALTERNATIVES = 100
_GREEDY_ROW = RowSettings()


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


class LogitBias(dict[int, float]):
    """A checked `logit_bias`. Sequences share one, so that even a huge one is checked and uploaded once."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        if not isinstance(given, Mapping):
            raise FormatError(f"logit_bias must map token ids to numbers, got {given!r:.80}")
        for id, bias in given.items():
            if not (type(id) is int and id >= 0 and type(bias) in (int, float) and abs(bias) <= 1e30):
                name = f"the logit_bias of token {whole_number('a key of logit_bias', id)}"
                _check_number(name, bias, -1e30, 1e30)
        super().__init__(given)
        self.largest_id = max(self, default=0)
        self._overridden: tuple[LogitBias, LogitBias] | None = None

    @cached_property
    def table(self) -> NDArray[np.void]:
        return bias_table(self)

    def overridden(self, other: "LogitBias") -> "LogitBias":
        """Returns it with another's entries added, as the same object each time."""
        if not self._overridden or self._overridden[0] is not other:
            self._overridden = other, LogitBias(self | other)
        return self._overridden[1]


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
    logit_bias: LogitBias | None = None  # any mapping can be given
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
        if not isinstance(self.logit_bias, LogitBias | None):
            object.__setattr__(self, "logit_bias", LogitBias(self.logit_bias))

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
    """The changes that penalties make to a sequence's logits, kept up as it grows.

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


class Sampler:
    """Turns one sequence's options, and its tokens so far, into the settings of a step's rows."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling, self._prompt_length, self._key = sampling, prompt_length, sampling.key()
        self._filters = (
            None
            if sampling.greedy
            else (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        )
        self.restart()

    def restart(self) -> None:
        """Forgets the tokens that it and the constraint have seen."""
        self._accepted = self._prompt_length
        self.edits = Edits(self._sampling, self._prompt_length) if self._sampling.penalizes else None

    def row(
        self, ids: list[int], drawn: int, guesses: list[int], constraint: Constraint | None
    ) -> RowSettings:
        """Returns how new token number `drawn`, counted from 1, is chosen, or the one after the guesses."""
        row = _GREEDY_ROW
        if self._filters:
            row = RowSettings(*self._filters, self._key, self._prompt_length + drawn - 1 + len(guesses))
        if bias := self._sampling.logit_bias:
            row = row._replace(bias=bias.table)
        if self.edits:
            row = row._replace(edits=self.edits.after(ids, guesses))
        if constraint:
            for id in ids[self._accepted :]:
                constraint.accept(id)
                self._accepted += 1
            row = row._replace(mask=constraint.mask())
        return row
