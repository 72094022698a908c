"""Running a model's steps on one device, with their intermediate results in one kept Arena."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from cera_wgpu.runtime.arena import Arena
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.recording import Recording

RECORDINGS = 48  # the least recently used goes first

T = TypeVar("T")


class Steps:
    """A step's results lie in the arena, so they last only until the next step is launched.

    What `launches` returns must not keep a Tensor, since the arena could then not lend its buffer again.
    """

    def __init__(self, device: Device, sizes: Iterable[int] = ()) -> None:
        self._executor, self._stream = device.executor, device.stream
        self.arena = Arena(self._stream.buffer, sizes)
        self._recordings: OrderedDict[Hashable, tuple[Recording, object]] = OrderedDict()

    def run(self, launches: Callable[[], T]) -> T:
        """Launches a step as the host makes its calls, which suits one that is large or rare."""
        with _Immediate(arena=(self._executor, self.arena)).active():
            return launches()

    def replay(self, key: Hashable, launches: Callable[[], T]) -> T:
        """Launches a step from its recording, which is made if the key is new."""
        if key not in self._recordings:
            with (recording := Recording(arena=(self._executor, self.arena))).active():
                self._recordings[key] = recording, launches()
            if len(self._recordings) > RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recording, result = self._recordings[key]
        with self._stream.lock, self._stream.checked():
            recording.replay()
        return result  # type: ignore[return-value]

    def forget(self) -> None:
        """Drops the recordings."""
        self._recordings.clear()

    def enlarge(self, sizes: Mapping[Allocation, int], sparingly: bool) -> None:
        """Gives allocations these sizes, and keeps their content. Recorded steps stay valid.

        With `sparingly`, each old buffer is freed before the next new one is made, which takes longer.
        """
        for recording, _ in self._recordings.values():
            recording.unbind({allocation.buffer for allocation in sizes})
        for allocation, size in sizes.items():
            if sparingly:
                self._stream.synchronize()
            self._executor.enlarge(allocation, size)


class _Immediate(Recording):
    """Passes each launch on to the stream, and keeps none."""

    def add(self, command: Command) -> None:
        assert self.executor
        stream = self.executor.stream
        stream.pending.append(command)
        stream.load += command[-1][0].load
        if stream.load >= stream.batch:
            stream.flush()
