"""Timing a choice of kernel by the GPU's own clock."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from statistics import median
from typing import Any

from cera_wgpu.errors import CompileError
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning.space import AnyChoice
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.timestamps import timed
from cera_wgpu.tuning.workload import Workload

SAMPLE = 0.002  # seconds
MOST_LAUNCHES = 128
MARGIN = 0.02
STEADY = 0.5  # seconds under load without getting faster


def seconds_a_call(device: Device, call: Callable[[], object], launches: int) -> float:
    """By the host's clock, where the device has no timestamps or leaves them at zero."""
    stream = device.stream
    stream.synchronize()
    with ExitStack() as stack:
        stamps = "timestamp-query" in stream.device.features
        spans = stack.enter_context(timed(stream, each=False)) if stamps else []
        start = time.perf_counter()
        for _ in range(launches):
            call()
        stream.synchronize()
        elapsed = time.perf_counter() - start
    stamped = [seconds for _, seconds in spans]
    return (sum(stamped) if stamped and all(stamped) else elapsed) / launches


class Contender:
    """A choice on a workload. Making one compiles it, and raises CompileError if that fails."""

    def __init__(self, workload: Workload, choice: AnyChoice) -> None:
        self.workload, self.choice = workload, choice
        self._launches = 0
        device, kernel = workload.device, workload.kernel_of(choice)
        with device.stream.guard():
            if device.pipelines.get(kernel, choice.route).route != (choice.route or device.route):
                raise CompileError(f"the {choice.route} route cannot compile it")

    def _choose(self, problem: Any, device: DeviceProfile) -> Any:
        return replace(self.choice, kernel=replace(self.choice.kernel, form=problem.form))

    def _forced(self) -> AbstractContextManager[None]:
        return forcing(self._choose)

    def excess(self) -> float:
        with self._forced():
            return self.workload.excess()

    def sample(self) -> float:
        """Seconds a call."""
        if not self._launches:
            if self.choice.kernel.arithmetic == "f16":  # which scans each weight on its first use
                self._time(self.workload.copies)
            self._launches = int(min(SAMPLE / max(self._time(1), 1e-9) + 1, MOST_LAUNCHES))
        return self._time(self._launches)

    def seconds(self) -> float:
        return median(self.sample() for _ in range(3))

    def _time(self, launches: int) -> float:
        with self._forced():
            return seconds_a_call(self.workload.device, self.workload.call, launches)

    def settle(self, deadline: float) -> None:
        """Keeps the GPU busy until it stops getting faster. An idle one runs at a fraction of its clock."""
        best, improved = self.sample(), time.perf_counter()
        while time.perf_counter() < min(improved + STEADY, deadline):
            if (seconds := self._time(4 * self._launches)) < 0.97 * best:
                best, improved = seconds, time.perf_counter()


def duel(first: Contender, second: Contender, pairs: int) -> list[tuple[float, float]]:
    """Samples in turns, so that both meet the same clocks."""
    return [(first.sample(), second.sample()) for _ in range(pairs)]


def beats(pairs: list[tuple[float, float]], spare: int = 0) -> bool:
    """Whether the first is faster by the margin in all but `spare` pairs, which noise seldom brings about."""
    return sum(first >= (1 - MARGIN) * second for first, second in pairs) <= spare
