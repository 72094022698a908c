"""Buffers, and the pool that lends them to Tensors."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from cera_wgpu.errors import LimitError

IDLE_BYTES = 256 << 20
IDLE_BUFFERS = 2048
_FREED_AT_ONCE = 1 << 20


class Buffer:
    """wgpu's buffer with its raw handle. It hashes by identity, which makes it a fast key for bind groups."""

    __slots__ = ("handle", "raw", "size")

    def __init__(self, handle: Any, raw: Any, size: int) -> None:
        self.handle, self.raw, self.size = handle, raw, size


class Allocation:
    """The loan of a buffer, which ends with the last reference.

    The next borrower's launches come after this one's in the stream, so nobody waits for the GPU.
    """

    __slots__ = ("__weakref__", "buffer", "derived", "pool", "reusable", "size")

    def __init__(self, buffer: Buffer, pool: "Pool", size: int, reusable: bool) -> None:
        self.buffer, self.pool, self.size, self.reusable = buffer, pool, size, reusable
        self.derived: dict[Hashable, Allocation] | None = None  # what is worth computing only once from it

    def __del__(self) -> None:
        # A collection can run this anywhere, even inside the pool, so the pool does its books later.
        self.pool.returned.append((self.buffer, self.size, self.reusable))
        if self.size >= _FREED_AT_ONCE:
            del self.buffer
            self.pool.settle()


class Pool:
    """Keeps returned buffers by size class, up to a bound.

    `create` makes a buffer or raises LimitError. `forget` drops whatever else refers to discarded ones.
    """

    def __init__(
        self,
        create: Callable[[int], Buffer],
        forget: Callable[[], None],
        largest: int,
        idle_bytes: int = IDLE_BYTES,
    ) -> None:
        self.returned: deque[tuple[Buffer, int, bool]] = deque()
        self._create, self._forget, self._largest, self._idle_limit = create, forget, largest, idle_bytes
        self._lock = threading.Lock()
        self._idle: dict[int, list[Buffer]] = {}
        # Were a buffer reachable only through a Tensor in a garbage cycle, the collector would close it.
        self._lent: set[Buffer] = set()
        self._idle_bytes = self._idle_count = self._used = 0

    def allocate(self, size: int, reusable: bool = True) -> Allocation:
        """`size` bytes of any content. Weights are not `reusable`: they get their exact size."""
        size = (size + 15) & -16 or 16
        step = 1 << max(size.bit_length() - 5, 8)
        rounded = min((size + step - 1) & -step, self._largest) if reusable else size
        with self._lock:
            if self.returned:
                self._settle()
            if idle := self._idle.get(rounded):
                buffer = idle.pop()
                self._idle_bytes -= rounded
                self._idle_count -= 1
            else:
                try:
                    buffer = self._create(rounded)
                except LimitError:
                    self._trim(0, 0)
                    buffer = self._create(rounded)
            self._used += size
            self._lent.add(buffer)
        return Allocation(buffer, self, size, reusable)

    @property
    def used(self) -> int:
        with self._lock:
            self._settle()
            return self._used

    @property
    def idle(self) -> int:
        with self._lock:
            self._settle()
            return self._idle_bytes

    def settle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._lock.release()

    def _settle(self) -> None:
        discarded = False
        while self.returned:
            buffer, size, reusable = self.returned.popleft()
            self._used -= size
            self._lent.remove(buffer)
            if reusable and buffer.size <= self._idle_limit:
                idle = self._idle.pop(buffer.size, [])  # to the end: trimming starts with the stalest class
                idle.append(buffer)
                self._idle[buffer.size] = idle
                self._idle_bytes += buffer.size
                self._idle_count += 1
            else:
                discarded = True
        if self._idle_bytes > self._idle_limit or self._idle_count > IDLE_BUFFERS:
            self._trim(self._idle_limit * 3 // 4, IDLE_BUFFERS * 3 // 4)
        elif discarded:
            self._forget()

    def _trim(self, size: int, count: int) -> None:
        for idle in self._idle.values():
            while idle and (self._idle_bytes > size or self._idle_count > count):
                self._idle_bytes -= idle.pop().size
                self._idle_count -= 1
        self._forget()
