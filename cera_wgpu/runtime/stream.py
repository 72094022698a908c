"""The command stream: dispatches gather here, and are submitted in batches."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from cera_wgpu.errors import CompileError, DeviceError, Error, LimitError
from cera_wgpu.runtime.adapters import FORKED
from cera_wgpu.runtime.backend import Backend, Command, Signal
from cera_wgpu.runtime.memory import Buffer, make_room

# An idle GPU gets a small batch soon. Later ones grow, since a submit costs as much as 40 dispatches.
# Their size is a load: a dispatch counts as one, or as one for each LIGHT multiplications. The largest batch
# is then a fraction of a second on a slow GPU, far from a driver's watchdog.
FIRST_BATCH, LARGEST_BATCH = 32, 512
LIGHT = 2 * 10**8
IN_FLIGHT = 32
TRANSFER_BYTES = 32 << 20
NEW_BYTES = 512 << 20  # of buffers made between two waits: unfinished work keeps even discarded ones alive
_LOST = ("Parent device is lost", "[Device] is lost")  # as wgpu-native and Dawn put it

# WebGPU's usage bits, with the copies that each needs
STORAGE, UNIFORM, STAGING, UPLOAD, QUERIES = 0x8C, 0x48, 0x09, 0x06, 0x204

_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def copying(source: Buffer, target: Buffer, size: int, offset: int = 0, target_offset: int = 0) -> Command:
    return None, source.raw, target.raw, (offset, target_offset), (size + 3) & -4, (source, target)


class Stream:
    """Callers look at `fault`, and hold `lock`, while they append to `pending`."""

    def __init__(self, backend: Backend, device: Any, largest: int, cpu: bool) -> None:
        self.backend, self.device = backend, device
        # A sleep can overrun by a millisecond, so short waits spin. A CPU adapter needs the core itself.
        self._spin_seconds = 0.002 if cpu else 0.05
        self.lock = threading.RLock()
        self.fault: str | None = None
        self.pending: list[Command] = []
        self.load = 0.0
        self.batch = FIRST_BATCH
        self.timer: Callable[[list[Command]], Any] | None = None  # gives the query set for a batch
        self.transfer_bytes = min(TRANSFER_BYTES, largest)
        self.in_flight: deque[Signal] = deque()
        self._staging: dict[int, list[Buffer]] = {}
        self._uploaded = self._created = 0
        _streams.add(self)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Makes wgpu's failures ours. Calls into it go under `with stream.lock, stream.checked():`."""
        if self.fault:
            raise DeviceError(self.fault)
        try:
            yield
        except (self.backend.package.GPUError, CompileError) as error:
            reason = " ".join(str(error).split())
            self._check(reason if any(words in reason for words in _LOST) else None)
            if isinstance(error, CompileError):
                raise
            if isinstance(error, self.backend.package.GPUOutOfMemoryError) or "memory" in reason:
                raise LimitError(f"the device is out of memory: {reason}") from None
            raise DeviceError(reason) from None
        self._check()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """`lock` and `checked` in one, for rare calls: a Ctrl-C's traceback can keep it, and so the lock."""
        with self.lock, self.checked():
            yield

    def _check(self, loss: str | None = None) -> None:
        if (loss := self.backend.take_loss(self.device) or loss) and not self.fault:
            self.fault = f"the device is lost, and its Tensors with it; make a new Device. {loss}"
        if self.fault:
            raise DeviceError(self.fault)

    def buffer(self, size: int, usage: int = STORAGE, on_host: bool = False) -> Buffer:
        if usage == STORAGE and self._created >= NEW_BYTES:
            self.synchronize()
        with suppress(LimitError):
            return self._create(size, usage, on_host)
        make_room()  # outside a handler, so that it collects the error too, whose traceback holds Tensors
        self.synchronize()  # which lets go of the buffers that unfinished work held
        try:
            return self._create(size, usage, on_host)
        except LimitError as error:
            raise LimitError(f"cannot allocate {size} bytes: {error}") from None

    def _create(self, size: int, usage: int, on_host: bool) -> Buffer:
        with self.lock, self.checked():
            if on_host:
                handle = self.backend.host_buffer(self.device, size, usage)
            else:
                handle = self.device.create_buffer(size=size, usage=usage)
            self._created += size
        return Buffer(handle, self.backend.raw(handle), size, on_host)

    def bind_group(self, layout: Any, buffers: Sequence[Buffer]) -> Any:
        entries = [
            {"binding": i, "resource": {"buffer": buffer.handle, "offset": 0, "size": buffer.size}}
            for i, buffer in enumerate(buffers)
        ]
        with self.lock, self.checked():
            return self.device.create_bind_group(layout=layout, entries=entries)

    def uniform(self, data: bytes) -> Buffer:
        buffer = self.buffer(len(data), UNIFORM)
        self._write(buffer, 0, data)
        return buffer

    def _write(self, buffer: Buffer, offset: int, data: bytes | memoryview) -> None:
        try:
            with self.lock, self.checked():
                self.device.queue.write_buffer(buffer.handle, offset, data)
                self._uploaded += len(data) + 4096
        except LimitError as error:  # with no room for its own copy, wgpu gives the device up
            self._check(f"During an upload, {error}")
        if self._uploaded >= TRANSFER_BYTES:  # wgpu holds a second copy until the write has run
            self.synchronize()

    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        """Copies bytes in, after everything launched so far. The offset is a multiple of 4."""
        for start in range(0, len(data), self.transfer_bytes):
            piece = data[start : start + self.transfer_bytes]
            if len(piece) % 4:
                piece = memoryview(bytes(piece) + bytes(-len(piece) % 4))
            with self.lock:
                if self.pending:  # a write would overtake them
                    self.flush()
                self._write(buffer, offset + start, piece)

    def copy(self, source: Buffer, target: Buffer, size: int, offset: int = 0) -> None:
        self.pending.append(copying(source, target, size, offset))

    def flush(self) -> Signal:
        """Submits what is pending, and signals its end. The next batch is twice as large."""
        with self.lock, self.checked():
            while len(self.in_flight) >= IN_FLIGHT:
                self.wait(self.in_flight[0])
            queries = self.timer(self.pending) if self.timer else None
            commands = self.backend.encode(self.device, self.pending, queries)
            self._check()  # a submit to a lost device would abort the process
            submit = self.backend.submitter(self.device.queue, commands)
            # No bytecode that looks for Ctrl-C runs between these lines, so work is never dropped or doubled.
            submitted, self.pending, self.load = self.pending, [], 0.0
            submit()
            del submitted
            self.batch = min(2 * self.batch, LARGEST_BATCH)
            self.in_flight.append(signal := self.backend.when_done(self.device.queue))
            return signal

    def wait(self, signal: Signal) -> None:
        """Polls, because a blocking wait would not see Ctrl-C and would lock other threads out."""
        start = time.perf_counter()
        while True:
            with self.lock, self.checked():
                self.backend.poll(self.device)
                while self.in_flight and self.in_flight[0].statuses:
                    self.in_flight.popleft()
                if not self.in_flight:
                    self.batch = FIRST_BATCH
            if signal.statuses:
                return
            if (waited := time.perf_counter() - start) > self._spin_seconds:
                time.sleep(min(waited / 100, 0.002))

    def synchronize(self) -> None:
        self.wait(self.flush())
        self._uploaded = self._created = 0

    def start_read(self, buffer: Buffer, size: int, offset: int = 0) -> Callable[[memoryview], None]:
        """Starts to read at most `transfer_bytes`. The result waits for them, and fills its argument."""
        capacity = min(1 << max(size - 1, 255).bit_length(), self.transfer_bytes)
        with self.lock, self.checked():
            idle = self._staging.setdefault(capacity, [])
            staging = idle.pop() if idle else self.buffer(capacity, STAGING)
            self.copy(buffer, staging, size, offset)
            self.flush()
            mapped = self.backend.when_mapped(staging.handle, (size + 3) & -4)

        def finish(target: memoryview) -> None:
            # If this is interrupted, the staging buffer is dropped: reusing a mapped one would abort.
            self.wait(mapped)
            with self.lock, self.checked():
                if not self.backend.copy_mapped(staging.handle, mapped, target):
                    raise DeviceError("the device could not return a result; it may be lost")
                if len(idle) < 2:
                    idle.append(staging)

        return finish

    def read(self, buffer: Buffer, target: memoryview, offset: int = 0) -> None:
        for start in range(0, len(target), self.transfer_bytes):
            piece = target[start : start + self.transfer_bytes]
            self.start_read(buffer, len(piece), offset + start)(piece)


@atexit.register
def _finish_work_in_flight() -> None:
    """A callback must not arrive while the interpreter is taken apart."""
    for stream in list(_streams):
        if stream.in_flight and not stream.fault:
            with suppress(Error):
                stream.pending = []
                stream.synchronize()


def _abandon_after_fork() -> None:
    for stream in _streams:
        stream.fault, stream.lock = FORKED, threading.RLock()  # its holder may not have come along
        stream.backend.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_after_fork)
