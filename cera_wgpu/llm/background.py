"""Generation for asyncio: a thread runs the engine's steps, and wakes the coroutines that wait for them."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.reply import Generation


class _Call:
    """The generations of one call, by their indexes."""

    def __init__(self, generations: Iterable[Generation], at_once: int) -> None:
        self.waiting, self.at_once = deque(enumerate(generations)), at_once
        self.submitted: dict[int, Generation] = {}  # and not yet ended
        self.changed: set[int] = set()
        self.error: Exception | None = None
        self.woken = asyncio.Event()

    def look(self) -> None:
        """Notes what the last steps added, and wakes the coroutine if there is anything."""
        for index, generation in list(self.submitted.items()):
            if generation.sequence.finish:
                del self.submitted[index]
                self.error = self.error or generation.sequence.error
            if index not in self.submitted or generation.has_news:
                self.changed.add(index)
        if self.changed or self.error:
            self.woken.set()


class Background:
    """Serves the async calls of one engine, from any number of event loops.

    Its thread runs only while such a call does. Its steps also serve the engine's other callers, and theirs
    serve its calls.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.RLock()  # a finalizer can end a call at any point
        self._calls: dict[asyncio.AbstractEventLoop, list[_Call]] = {}
        self._woken: set[asyncio.AbstractEventLoop] = set()  # and yet to look at their calls
        self._has_thread = self._has_new_work = False

    async def run(self, generations: Iterable[Generation], at_once: int) -> AsyncGenerator[list[int], None]:
        """Runs `at_once` generations at a time, and yields the indexes of those with something to read."""
        call, loop = _Call(generations, at_once), asyncio.get_running_loop()
        try:
            with self._lock:
                self._calls[loop] = [*self._calls.get(loop, ()), call]
            self._advance(call)
            while call.submitted or call.changed or call.error:
                await call.woken.wait()
                call.woken.clear()
                if call.error:
                    raise call.error
                changed, call.changed = sorted(call.changed), set()
                yield changed
        finally:
            self._end(loop, call)

    def _end(self, loop: asyncio.AbstractEventLoop, call: _Call) -> None:
        with self._lock:
            self._calls[loop] = [other for other in self._calls.get(loop, ()) if other is not call]
            if not self._calls[loop]:
                del self._calls[loop]
                self._woken.discard(loop)
        self._engine.cancel([generation.sequence for generation in call.submitted.values()])

    def _advance(self, call: _Call) -> None:
        """Submits the call's next generations, in place of those that have ended."""
        call.look()
        while not call.error and (room := min(call.at_once - len(call.submitted), len(call.waiting))):
            new = dict(call.waiting.popleft() for _ in range(room))
            call.submitted |= new
            try:
                self._engine.submit([generation.sequence for generation in new.values()])
                self._ensure_thread()
            except Exception as error:
                call.error = error
            call.look()  # one that wants no token has ended already

    def _ensure_thread(self) -> None:
        with self._lock:
            self._has_new_work = True
            if not self._has_thread:
                self._engine.after_step = self._wake_loops
                threading.Thread(target=self._run_steps, name="cera-wgpu engine").start()
                self._has_thread = True

    def _run_steps(self) -> None:
        while True:
            self._has_new_work = False
            try:
                has_work = self._engine.step()
            except Exception as error:  # the engine could not even recover, and no call may wait for ever
                self._engine.fail(error)
                self._wake_loops()
                has_work = False
            with self._lock:
                if not (self._has_new_work or (has_work and self._calls)):
                    self._has_thread, self._engine.after_step = False, None
                    return

    def _wake_loops(self) -> None:
        """Has each event loop look at its calls: once, however many steps pass until it does."""
        for loop, calls in self._calls.copy().items():
            if loop.is_closed():
                for call in calls:
                    self._end(loop, call)
            elif loop not in self._woken:
                self._woken.add(loop)
                with suppress(RuntimeError):  # it has closed just now
                    loop.call_soon_threadsafe(self._look, loop)

    def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        self._woken.discard(loop)
        for call in self._calls.get(loop, ()):
            self._advance(call)
