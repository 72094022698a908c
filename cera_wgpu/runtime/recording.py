"""Launches that are kept in place of being run, to be replayed or looked at."""

import sys
from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.executor import ESCAPED, Effect, Executor, Step, recorder
from cera_wgpu.runtime.memory import Allocation, Buffer, Lender
from cera_wgpu.runtime.stream import FIRST_BATCH


class Recording:
    """Its intermediate results live in buffers that eager calls never get, so its bind groups stay right.

    They are its own, unless it is given an `arena` that it shares with other recordings on that executor.
    """

    def __init__(self, memoizes: bool = True, arena: tuple[Executor, Lender] | None = None) -> None:
        self.memoizes = memoizes
        self.executor = arena[0] if arena else None
        self._pool = arena[1] if arena else None
        self._effects: list[Effect] = []
        self._unbound: list[tuple[list[Command], int]] = []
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

    def arena(self, executor: Executor, inputs: Sequence[Allocation] = ()) -> Lender:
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

    def unbind(self, buffers: Set[Buffer]) -> None:
        """Lets go of these buffers' memory, which is about to be replaced. The next replay binds the new."""
        for piece in self._pieces:
            for i, command in enumerate(piece):
                step, key, group = command[-1]
                if group and not buffers.isdisjoint(key):
                    self._unbound.append((piece, i))
                    piece[i] = (*command[:5], (step, key, None))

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
            while self._unbound:
                piece, i = self._unbound[-1]
                piece[i] = self.executor.command(piece[i][-1][1])
                self._unbound.pop()
            for piece, load in zip(self._pieces, self._loads):
                if stream.load >= stream.batch:
                    stream.flush()
                stream.pending += piece
                stream.load += load
