"""Guessing a sequence's next tokens, so that one step can check several."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.model_ops.batch import FEW_TOKENS

MOST_ROWS = 16  # of a step with guesses; beyond them, a row costs about as much as it can save
LONGEST_NGRAM, SHORTEST_NGRAM = 4, 2
LONGEST_PAUSE = 127  # steps

Continuer = Callable[[list[Sequence], list[int]], list[list[int]]]
"""Returns up to so many likely next ids for each sequence."""


@dataclass
class _Record:
    length: int = 3  # of the next draft
    misses: int = 0  # drafts in a row whose first guess was wrong
    resumes: int = 0  # the length of the reply at which guessing starts again
    indexed: int = 0
    followers: dict[tuple[int, ...], int] = field(default_factory=dict)  # where each n-gram last ended


class Drafter:
    """Guesses with a smaller model, or without one, from what followed the same few tokens before.

    A step with guesses has to wait for the one before it, so drafts grow while they are right, and pause for
    ever longer while they are wrong. That depends on the tokens alone, and so repeats with them.
    """

    def __init__(self, model: Continuer | None) -> None:
        self._model = model
        self._records: weakref.WeakKeyDictionary[Sequence, _Record] = weakref.WeakKeyDictionary()
        self.guessed = self.accepted = 0

    def candidates(self, running: list[Sequence]) -> list[Sequence]:
        """Returns the sequences for which a draft is worth trying."""
        if 2 * len(running) > MOST_ROWS:
            return []
        return [
            sequence
            for sequence in running
            if 0 < sequence.drawn < sequence.max_tokens - 1
            and not (sequence.finish or sequence.constraint)
            and len(sequence.tokens) >= (record := self._records.setdefault(sequence, _Record())).resumes
            and (self._model or _follower(sequence.ids, record))
        ]

    def propose(self, running: list[Sequence], vocabulary: int) -> None:
        sequences = self.candidates(running)
        lengths = [min(self._records[s].length, MOST_ROWS // len(running) - 1) for s in sequences]
        if self._model:
            drafts = self._model(sequences, lengths)
        else:
            starts = [_follower(sequence.ids, self._records[sequence]) for sequence in sequences]
            drafts = [(s.ids[at : at + n] * n)[:n] for s, at, n in zip(sequences, starts, lengths)]
        for sequence, draft in zip(sequences, drafts):
            sequence.draft = draft if max(draft, default=0) < vocabulary else []
            if not sequence.draft:
                self.note(sequence, 0, 0)

    def note(self, sequence: Sequence, guessed: int, accepted: int) -> None:
        self.guessed += guessed
        self.accepted += accepted
        record = self._records[sequence]
        record.misses = 0 if accepted else min(record.misses + 1, 8)
        record.resumes = len(sequence.tokens) + min(4 ** max(record.misses - 1, 0) - 1, LONGEST_PAUSE)
        longer = accepted == guessed > 0
        record.length = (
            min(2 * record.length + 1, FEW_TOKENS - 1) if longer else max(record.length - 1, accepted, 1)
        )


def _follower(ids: list[int], record: _Record) -> int:
    """Returns the place after the latest earlier occurrence of the last few ids, or 0."""
    sizes = range(LONGEST_NGRAM, SHORTEST_NGRAM - 1, -1)
    for end in range(record.indexed + 1, len(ids)):
        record.followers.update((tuple(ids[end - n : end]), end) for n in sizes if n <= end)
    record.indexed = len(ids) - 1
    return next((at for n in sizes if (at := record.followers.get(tuple(ids[-n:])))), 0)
