"""Buffers, and the pool that lends them to Tensors."""

import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

IDLE_BYTES = 256 << 20
IDLE_BUFFERS = 2048
_FREED_AT_ONCE = 1 << 20
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Memory(NamedTuple):
    """An adapter's bytes as its driver reports them, or None where it does not."""

    total: int | None = None
    free: int | None = None
    host: int | None = None  # of the host's memory, what is free for the GPU to read


class Buffer:
    """wgpu's buffer with its raw handle. It hashes by identity, which makes it a fast key for bind groups."""

    __slots__ = ("handle", "on_host", "raw", "size")

    def __init__(self, handle: Any, raw: Any, size: int, on_host: bool = False) -> None:
        self.handle, self.raw, self.size, self.on_host = handle, raw, size, on_host


class Lender(Protocol):
    def allocate(self, size: int, /) -> "Allocation": ...


class Allocation:
    """The loan of a buffer, which ends with the last reference.

    The next borrower's launches come after this one's in the stream, so nobody waits for the GPU.
    """

    __slots__ = ("__weakref__", "buffer", "derived", "pool", "size")

    def __init__(self, buffer: Buffer, pool: Lender, size: int) -> None:
        self.buffer, self.pool, self.size = buffer, pool, size
        self.derived: dict[Hashable, Allocation] | None = None  # what is worth computing only once from it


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
        self._create, self._forget, self._largest, self._idle_limit = create, forget, largest, idle_bytes
        self._lock = threading.Lock()
        self._idle: dict[int, list[Buffer]] = {}
        self._idle_bytes = self._idle_count = 0
        # Were a buffer reachable only through a Tensor in a garbage cycle, the collector would close it.
        self._loans: dict[weakref.ref[Allocation], tuple[Buffer, bool, object]] = {}
        # A loan can end anywhere, even inside the pool, so the pool is updated later. Noting its end takes
        # no bytecode, which `__del__` would: a Ctrl-C in there is swallowed, and the buffer lost with it.
        self._ended: deque[weakref.ref[Allocation]] = deque()
        weakref.finalize(self, forget).atexit = False
        _pools.add(self)

    def allocate(self, size: int, reusable: bool = True) -> Allocation:
        """`size` bytes of any content. Weights are not `reusable`: they get their exact size."""
        size = (size + 15) & -16 or 16
        step = 1 << max(size.bit_length() - 5, 8)
        rounded = min((size + step - 1) & -step, self._largest) if reusable else size
        with self._lock:
            if self._ended:
                self._settle()
            buffer = None
            if idle := self._idle.get(rounded):
                buffer = idle.pop()
                self._idle_bytes -= rounded
                self._idle_count -= 1
        return self.lend(buffer or self._create(rounded), size, reusable)

    def lend(self, buffer: Buffer, size: int, reusable: bool = False) -> Allocation:
        allocation = Allocation(buffer, self, size)
        # Callbacks run newest first, so this one finds the end already noted.
        prompt = size >= _FREED_AT_ONCE and weakref.ref(allocation, self.settle)
        self._loans[weakref.ref(allocation, self._ended.append)] = allocation.buffer, reusable, prompt
        return allocation

    @property
    def used(self) -> int:
        """The bytes that are lent, of the device's own memory."""
        self.settle()
        live = (loan() for loan in self._loans.copy())
        return sum(allocation.size for allocation in live if allocation and not allocation.buffer.on_host)

    @property
    def idle(self) -> int:
        self.settle()
        return self._idle_bytes

    def settle(self, _: object = None) -> None:
        """Takes back what was returned, unless the pool is in use, perhaps by this very thread."""
        if not self._lock.locked():
            with self._lock:
                self._settle()

    def empty(self) -> None:
        """Frees every idle buffer."""
        with self._lock:
            self._settle()
            self._trim(0, 0)

    def _settle(self) -> None:
        discarded = False
        while self._ended:
            loan = self._loans.pop(self._ended[0], None)
            del self._ended[0]  # second, so that Ctrl-C cannot leave a loan open for ever
            if loan and loan[1] and loan[0].size <= self._idle_limit:
                buffer = loan[0]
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
        # Counted afresh, because Ctrl-C can come between a change and the update of a total.
        self._idle_bytes = sum(each * len(idle) for each, idle in self._idle.items())
        self._idle_count = sum(map(len, self._idle.values()))
        for idle in self._idle.values():
            while idle and (self._idle_bytes > size or self._idle_count > count):
                self._idle_bytes -= idle.pop().size
                self._idle_count -= 1
        self._forget()


def make_room() -> None:
    """Frees every buffer that no Tensor needs. Devices can share a GPU, so all their pools take part."""
    gc.collect()  # a garbage cycle can hold any amount of the GPU's memory without the collector knowing
    for pool in list(_pools):
        pool.empty()
