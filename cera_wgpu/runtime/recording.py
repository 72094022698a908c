"""Launches that are kept in place of being run, to be replayed or looked at."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.executor import ESCAPED, Effect, Executor, Step, recorder
from cera_wgpu.runtime.memory import Allocation, Pool
from cera_wgpu.runtime.stream import FIRST_BATCH


class Recording:
    """Its intermediate results live in an arena of its own, so its bind groups suit every replay."""

    def __init__(self, memoizes: bool = True) -> None:
        self.memoizes = memoizes
        self.executor: Executor | None = None
        self._effects: list[Effect] = []
        self._pool: Pool | None = None
        self._constants: set[Allocation] = set()
        self._pieces: list[list[Command]] = []
        self._loads: list[float] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = recorder.set(self)
        try:
            yield
        finally:
            recorder.reset(token)

    def arena(self, executor: Executor, inputs: Sequence[Allocation] = ()) -> Pool:
        """The pool for results. The recording holds on to the `inputs` that come from outside it."""
        if self._pool is None:
            self.executor, self._pool = executor, executor.new_pool(idle_bytes=sys.maxsize)
        if executor is not self.executor:
            raise DeviceError("a compiled function must keep to one device")
        for allocation in inputs:
            if allocation.pool is executor.pool:
                self._constants.add(allocation)
            elif allocation.pool is not self._pool:
                raise DeviceError(ESCAPED)
        return self._pool

    def add(self, command: Command) -> None:
        if not self._pieces or self._loads[-1] >= FIRST_BATCH:
            self._pieces.append([])
            self._loads.append(0)
        self._pieces[-1].append(command)
        self._loads[-1] += command[-1][0].load

    def effect(self, action: Effect) -> None:
        self._effects.append(action)

    @property
    def nbytes(self) -> int:
        return self._pool.used + self._pool.idle if self._pool else 0

    @property
    def steps(self) -> list[Step]:
        return [command[-1][0] for piece in self._pieces for command in piece]

    def replay(self) -> None:
        """Launches everything again. The caller holds the stream's lock."""
        with ExitStack() as undo:
            for effect in self._effects:
                if reverse := effect():
                    undo.callback(reverse)
            undo.pop_all()
        if self.executor:
            stream = self.executor.stream
            for piece, load in zip(self._pieces, self._loads):
                if stream.load >= stream.batch:
                    stream.flush(growth=4)  # a replay fills a batch about four times as fast as eager calls
                stream.pending += piece
                stream.load += load
