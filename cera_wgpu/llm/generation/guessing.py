"""Drafts from a model's own layer for multi-token prediction."""

from itertools import takewhile

from cera_wgpu.llm.generation.runner import Runner
from cera_wgpu.llm.generation.scheduler import Scheduler
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.model_ops.batch import Span
from cera_wgpu.model_ops.images import shift_at


def own_guesses(
    runner: Runner, scheduler: Scheduler, sequences: list[Sequence], counts: list[int]
) -> list[list[int]]:
    """Returns up to so many likely next ids for each sequence, while no step is running.

    A guess takes the place in the cache that its token will take if it is checked. Each is launched without
    waiting for the one before.
    """
    drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in sequences}
    lengths = {s: scheduler.room_to_guess(s, count) for s, count in zip(sequences, counts)}
    order = sorted(sequences, key=lambda s: -lengths[s])  # so that each keeps its row while others drop out
    results = []
    for ahead in range(max(lengths.values(), default=0)):
        spans = [_span(s, ahead, row) for row, s in enumerate(order) if lengths[s] > ahead]
        results.append(runner.guess(spans))
    for tokens in results:
        for sequence, token in zip(order, tokens()):
            drafts[sequence].append(token.id)
    return [list(takewhile(lambda id: id >= 0, drafts[sequence])) for sequence in sequences]


def _span(sequence: Sequence, ahead: int, row: int) -> Span:
    start, table = sequence.computed + ahead, sequence.table
    offset = table.position_offset + shift_at(sequence.images, start)
    ids = [-1 - row if ahead else sequence.ids[-1]]
    return Span(ids, start, table.numbers, position_offset=offset, adapter=sequence.adapter)
