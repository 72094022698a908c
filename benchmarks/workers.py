"""Contenders, each in a process of its own, and the race that times them in turns.

Run as a script, this is the worker. Separate processes let ggml run with and without matrix units, and let
the spirv route have its own wgpu.
"""

import gc
import importlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

ROUNDS = 5
STEADY = 0.4  # seconds in which no contender got faster


class Job(NamedTuple):
    run: Callable[[], object]  # returns when the GPU has finished
    count: int  # of the operations in a run
    error: Callable[[], float]  # of the last run, against float64
    bound: float


class Worker:
    def __init__(
        self, module: str, environment: Mapping[str, str] = {}, python: str = sys.executable
    ) -> None:
        pipe = subprocess.PIPE
        command = [python, __file__, module]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env={**os.environ, **environment})

    def send(self, *message: object) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        return pickle.load(self._process.stdout)

    def ask(self, *message: object) -> Any:
        self.send(*message)
        return self.receive()

    def close(self) -> None:
        self._process.communicate()


@dataclass(frozen=True)
class Entry:
    """`function(*arguments)` of the worker's module gives a Job, or None if it cannot run the case."""

    worker: Worker
    function: str
    arguments: tuple[object, ...]


def race(entries: Mapping[str, Entry]) -> dict[str, dict[str, float]]:
    """Each contender's median seconds an operation once the clocks are steady, and its error."""
    for name, entry in entries.items():
        entry.worker.send("prepare", name, entry.function, entry.arguments)
    running = {name: entry.worker for name, entry in entries.items() if entry.worker.receive()}
    times: dict[str, list[float]] = {name: [] for name in running}
    improved, rounds = time.perf_counter(), 0
    while rounds < ROUNDS or time.perf_counter() < improved + STEADY:
        rounds += 1
        for name, worker in running.items():
            seconds = worker.ask("time", name)
            if seconds < 0.95 * min(times[name], default=float("inf")):
                improved, rounds = time.perf_counter(), 1
            times[name].append(seconds)
    for name, worker in running.items():
        worker.send("finish", name)
    return {
        name: {"us": round(median(times[name][-rounds:]) * 1e6, 2), "error": float(f"{worker.receive():.2g}")}
        for name, worker in running.items()
    }


def _serve(module: Any) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints
    jobs: dict[str, Job] = {}
    while sys.stdin.buffer.peek(1):
        reply: object
        match pickle.load(sys.stdin.buffer):
            case "prepare", name, function, arguments:
                if job := getattr(module, function)(*arguments):
                    job.run()
                    jobs[name] = job
                reply, job = bool(job), None
            case "time", name:
                jobs[name].run()  # the GPU has been another process's
                start = time.perf_counter()
                jobs[name].run()
                reply = (time.perf_counter() - start) / jobs[name].count
            case "finish", name:
                if not (reply := jobs[name].error()) <= jobs.pop(name).bound:
                    sys.exit(f"{name} is wrong: its error is {reply:.2g}")
                gc.collect(1)
            case "call", function, arguments:
                reply = getattr(module, function)(*arguments)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]))
