"""A set of buffers that is kept for the intermediate results of steps that run one after the other."""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable

from cera_wgpu.runtime.memory import Allocation, Buffer


class Arena:
    """Lends the smallest idle buffer that is large enough, so one set serves steps of every shape.

    It makes a new buffer only when no idle one will do. The caller holds the stream's lock.
    """

    def __init__(self, create: Callable[[int], Buffer], sizes: Iterable[int] = ()) -> None:
        self._create, self.sizes = create, sorted(sizes)
        self._buffers = [create(size) for size in self.sizes]
        self._loans: list[Callable[[], Allocation | None]] = [_no_loan] * len(self.sizes)

    def allocate(self, size: int) -> Allocation:
        size = (size + 15) & -16 or 16
        first = bisect_left(self.sizes, size)
        for index in range(first, len(self.sizes)):
            if self._loans[index]() is None:
                break
        else:
            index = self._add(first, size)
        allocation = Allocation(self._buffers[index], self, size)
        self._loans[index] = weakref.ref(allocation)
        return allocation

    def _add(self, index: int, size: int) -> int:
        """Puts a new buffer at its place in the order, and returns that place."""
        self._buffers.insert(index, self._create(size))
        self._loans.insert(index, _no_loan)
        self.sizes.insert(index, size)
        return index


class PlannedArena(Arena):
    """Has no memory, and finds the sizes that an Arena needs: it enlarges an idle buffer if it has one."""

    def __init__(self) -> None:
        super().__init__(lambda size: Buffer(None, None, size))

    def _add(self, index: int, size: int) -> int:
        for idle in reversed(range(index)):
            if self._loans[idle]() is None:
                del self._buffers[idle], self._loans[idle], self.sizes[idle]
                return super()._add(index - 1, size)
        return super()._add(index, size)


def _no_loan() -> None:
    return None
