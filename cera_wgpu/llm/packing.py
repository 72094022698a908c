"""Laying texts end to end in rows, so that little of an encoder's step is padding."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from cera_wgpu.kernels.base import ceil_div

LENGTH_STEP = 8  # rows are padded to a multiple of this, so that a new length seldom needs new plans

Row = list[int]
"""The texts that lie end to end in one row of a step, by their numbers."""


def packed(lengths: Sequence[int], tokens: int) -> Iterator[tuple[int, list[Row]]]:
    """Yields steps of about `tokens` tokens: the length of their rows, and the rows.

    The longest text that is left sets a step's length. Each row is filled with the longest that fit.
    """
    waiting: dict[int, list[int]] = {}
    for number in reversed(range(len(lengths))):
        waiting.setdefault(lengths[number], []).append(number)
    sizes = sorted(waiting)
    while sizes:
        length, rows = ceil_div(sizes[-1], LENGTH_STEP) * LENGTH_STEP, list[Row]()
        while sizes and len(rows) < max(tokens // length, 1):
            rows.append([])
            room = length
            while fitting := bisect_right(sizes, room):
                size = sizes[fitting - 1]
                rows[-1].append(waiting[size].pop())
                room -= size
                if not waiting[size]:
                    sizes.remove(size)
        yield length, rows
