"""Threads: for work that may be left undone, such as compiling a kernel early, and for work in parts."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import cache
from heapq import heappop, heappush
from itertools import count

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(CORES, 8)

_waiting: list[tuple[float, int, Callable[[], object]]] = []  # a heap, by the time at which each is due
_numbers = count()
_threads: set[threading.Thread] = set()
_lock = threading.Condition()


def submit(job: Callable[[], object], delay: float = 0) -> None:
    """Jobs start in order, each after its `delay` in seconds.

    One that fails is forgotten, so whoever needs its result meets the error anew.
    """
    with _lock:
        heappush(_waiting, (delay and time.monotonic() + delay, next(_numbers), job))
        _lock.notify()
        if len(_threads) < THREADS:
            thread = threading.Thread(target=_work, name="cera-wgpu compiler", daemon=True)
            with suppress(RuntimeError):  # the process can have no more threads
                thread.start()
                _threads.add(thread)


def _work() -> None:
    while True:
        with _lock:
            while _waiting and (early := _waiting[0][0] - time.monotonic()) > 0:
                _lock.wait(early)
            if not _waiting:
                _threads.discard(threading.current_thread())
                return
            job = heappop(_waiting)[2]
        with suppress(Exception):
            job()


def wait() -> None:
    """Returns when every job that was submitted has ended. It cuts their delays short."""
    with _lock:
        _waiting[:] = [(0, *entry[1:]) for entry in sorted(_waiting, key=lambda entry: entry[1])]
        _lock.notify_all()
    for thread in _threads.copy():
        thread.join()


@atexit.register
def _stop() -> None:
    """A driver must not be unloaded while it compiles."""
    with _lock:
        _waiting.clear()
    wait()


@cache
def _helpers() -> futures.Executor:
    return futures.ThreadPoolExecutor(THREADS, "cera-wgpu upload")


class Jobs:
    """Jobs that start at once, side by side."""

    def __init__(self, jobs: Sequence[Callable[[], object]]) -> None:
        self._started: deque[futures.Future[object]] = deque()
        try:
            self._started.extend(map(_helpers().submit, jobs))
        except RuntimeError as error:  # the helpers end with the main thread
            if "shutdown" not in str(error):
                raise
        self._left = jobs[len(self._started) :]

    def wait(self) -> None:
        """Raises the earliest error, when later jobs may still be running."""
        while self._started:  # emptied, or an error's traceback would form a cycle
            self._started.popleft().result()
        for job in self._left:
            job()

    def cancel(self) -> None:
        while self._started:
            self._started.pop().cancel()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Condition()
    _waiting.clear()
    _threads.clear()
    _helpers.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
