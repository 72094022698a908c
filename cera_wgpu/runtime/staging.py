"""Large uploads, through buffers that the host's threads fill in place."""

from collections import deque
from collections.abc import Callable, Sequence

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime import background
from cera_wgpu.runtime.memory import Buffer
from cera_wgpu.runtime.stream import UPLOAD, Stream, copying

FILLING, EMPTYING = 3, 2  # the buffers that the host's threads and the GPU work on at one time
LARGEST_BYTES = 16 << 20

Send = Callable[[Buffer, int], None]
"""Copies a staging buffer to an offset in another buffer, after everything launched so far."""


class Staging:
    """wgpu's own `write_buffer` allocates every time, copies on one thread, and needs waits to free again."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._used: deque[Buffer] = deque(maxlen=FILLING + EMPTYING)
        self.capacity = min(LARGEST_BYTES, stream.transfer_bytes)

    def mapped(self, size: int) -> tuple[memoryview, Send]:
        """Returns memory for at most `capacity` bytes, and the call that sends them."""
        stream, size = self._stream, (size + 3) & -4
        with stream.lock:
            idle = self._used.popleft() if len(self._used) > EMPTYING else None
        if idle and idle.size >= size:
            buffer = idle
        else:
            buffer = stream.buffer(min(1 << (size - 1).bit_length(), self.capacity), UPLOAD)
        with stream.lock, stream.checked():
            mapped = stream.backend.when_mapped(buffer.handle, size, writing=True)
        # If this is interrupted, the buffer is dropped: reusing a mapped one would abort.
        stream.wait(mapped)
        with stream.lock, stream.checked():
            memory = stream.backend.writable(buffer.handle, mapped, size)
        if memory is None:
            raise DeviceError("the device could not take an upload; it may be lost")

        def send(target: Buffer, offset: int) -> None:
            with stream.lock, stream.checked():
                stream.backend.unmap(buffer.handle)
                stream.pending.append(copying(buffer, target, size, target_offset=offset))
                stream.flush()
                self._used.append(buffer)

        return memory, send


class Uploads:
    """Pieces that threads are still reading while the caller goes on. All arrive before its block ends."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[background.Jobs, Callable[[], None]]] = deque()

    def add(self, reads: Sequence[Callable[[], object]], deliver: Callable[[], None]) -> None:
        """Starts the reads. A later call, or the end of the block, waits for them and delivers."""
        self._pieces.append((background.Jobs(reads), deliver))
        self._deliver(FILLING - 1)

    def _deliver(self, left: int) -> None:
        while len(self._pieces) > left:
            self._pieces[0][0].wait()
            self._pieces.popleft()[1]()

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self._deliver(0)
        finally:
            while self._pieces:
                self._pieces.pop()[0].cancel()
