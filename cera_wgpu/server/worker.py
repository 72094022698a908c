"""The thread that drives the engine, and the requests that wait for it on the event loop."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.reply import Generation
from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.metrics import Metrics

MOST_SEQUENCES = 1024


class Job:
    """The replies of one request."""

    def __init__(self, generations: list[Generation], streamed: bool) -> None:
        self.generations, self._streamed = generations, streamed
        self.sequences = [generation.sequence for generation in generations]
        self.submitted, self.has_started = perf_counter(), False
        self._unfinished, self._news = self.sequences, asyncio.Event()

    def look(self) -> None:
        """Wakes the request if it has something to send. An error ends all of its replies."""
        if self._streamed:
            news = any(generation.has_news for generation in self.generations)
        else:
            news = any(sequence.error for sequence in self._unfinished)
            self._unfinished = [sequence for sequence in self._unfinished if not sequence.finish]
        if news or not self._unfinished:
            self._news.set()

    async def news(self) -> None:
        """Waits for more tokens of a stream, or else for all of them."""
        await self._news.wait()
        self._news.clear()
        for sequence in self.sequences:
            if sequence.error:
                raise refusal(sequence.error, 500)


class Worker:
    """Its thread does nothing but steps, and tells the event loop once after each.

    Everything else here runs on the event loop.
    """

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._jobs: dict[Job, None] = {}
        self._work, self._stopping, self._told = threading.Event(), False, False
        self._thread = threading.Thread(target=self._drive, name="cera-wgpu engine", daemon=True)
        self._failure: str | None = None
        metrics.sequences.set_function(lambda: engine.load.running + engine.load.waiting)
        metrics.pages.set_function(lambda: engine.load.pages)
        metrics.pages_used.set_function(lambda: engine.load.pages_used)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join(5)

    def fault(self) -> str | None:
        """Returns why no request can be served, or None if they can."""
        return self._failure or self._engine.device.stream.fault

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Submits a job, and cancels what is left of it afterwards."""
        if fault := self.fault():
            raise Refusal(503, fault)
        if len(self._engine.scheduler.sequences) + len(job.sequences) > MOST_SEQUENCES:
            raise Refusal(503, f"the server has room for {MOST_SEQUENCES} replies at once; try again later")
        try:
            self._jobs[job] = None
            self._engine.submit(job.sequences)
            self._work.set()
            yield
        finally:
            del self._jobs[job]
            self._engine.cancel(job.sequences)
            self._metrics.reply.observe(perf_counter() - job.submitted)
            self._metrics.prompt_tokens.inc(sum(sequence.prompt_length for sequence in job.sequences))
            self._metrics.cached_tokens.inc(sum(sequence.reused for sequence in job.sequences))
            self._metrics.reply_tokens.inc(sum(len(sequence.tokens) for sequence in job.sequences))

    def _drive(self) -> None:
        try:
            while self._work.wait() and not self._stopping:
                self._work.clear()
                if self._engine.step() or self._stopping:
                    self._work.set()
                self._tell()
        except Exception as error:
            self._failure = str(refusal(error))
            for sequence in self._engine.scheduler.sequences.copy():
                sequence.end("error", Refusal(503, self._failure))
            self._tell()

    def _tell(self) -> None:
        if not self._told and not self._stopping:
            self._told = True
            self._loop.call_soon_threadsafe(self._look)

    def _look(self) -> None:
        self._told = False
        for job in self._jobs:
            if not job.has_started and job.sequences[0].tokens:
                job.has_started = True
                self._metrics.first_token.observe(perf_counter() - job.submitted)
            job.look()
