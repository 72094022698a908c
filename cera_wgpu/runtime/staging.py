"""Large uploads, through buffers that the host's threads fill in place."""

from collections import deque
from collections.abc import Callable

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.memory import Buffer
from cera_wgpu.runtime.stream import UPLOAD, Stream, copying

BUFFERS = 3  # so that the host fills one while the GPU empties the others
LARGEST_BYTES = 16 << 20


class Staging:
    """wgpu's own `write_buffer` allocates every time, copies on one thread, and needs waits to free again."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._used: deque[Buffer] = deque(maxlen=BUFFERS)
        self.capacity = min(LARGEST_BYTES, stream.transfer_bytes)

    def send(self, fill: Callable[[memoryview], None], size: int, target: Buffer, offset: int) -> None:
        """Has `fill` write at most `capacity` bytes, and copies them in after everything launched so far."""
        stream, size = self._stream, (size + 3) & -4
        with stream.lock:
            buffer = self._used.popleft() if len(self._used) == BUFFERS else None
        if buffer is None or buffer.size < size:
            buffer = stream.buffer(min(1 << (size - 1).bit_length(), self.capacity), UPLOAD)
        with stream.lock, stream.checked():
            mapped = stream.backend.when_mapped(buffer.handle, size, writing=True)
        # If this is interrupted, the buffer is dropped: reusing a mapped one would abort.
        stream.wait(mapped)
        with stream.lock, stream.checked():
            memory = stream.backend.writable(buffer.handle, mapped, size)
        if memory is None:
            raise DeviceError("the device could not take an upload; it may be lost")
        fill(memory)
        with stream.lock, stream.checked():
            stream.backend.unmap(buffer.handle)
            stream.pending.append(copying(buffer, target, size, target_offset=offset))
            stream.flush()
            self._used.append(buffer)
