"""Planning a call without running it, to compile its kernels before they are needed."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.arena import PlannedArena
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import Effect, Executor, Prepared, Tracer, recorder
from cera_wgpu.runtime.memory import Allocation, Buffer, Lender
from cera_wgpu.runtime.program import Program
from cera_wgpu.runtime.source import Shader

_NOTHING, _NO_POOL = Buffer(None, None, 0), PlannedArena()


def placeholder(size: int) -> Allocation:
    """Stands for memory in a trace."""
    return Allocation(_NOTHING, _NO_POOL, size)


class Trace(Tracer):
    """A recorder that only plans. Nothing is compiled or launched, and results have no memory.

    `scratch` learns which buffers the results would need. What is computed only once from an input is noted
    on that input, as it is in a real run, so inputs must be placeholders for their sizes to count.
    """

    memoizes = False

    def __init__(self) -> None:
        self.executor: Executor | None = None
        self.kernels: dict[tuple[Shader, str | None], None] = {}  # with their routes, in order
        self._programs: dict[Hashable, Prepared] = {}
        self._memos: dict[Prepared, list[tuple[int, int]]] = {}
        self.scratch = PlannedArena()
        self.constants: set[Allocation] = set()  # the inputs that do have memory

    def follow(self, call: Callable[[], object]) -> "Trace":
        token = recorder.set(self)
        try:
            call()
        finally:
            recorder.reset(token)
        return self

    def prepare(self, key: Hashable, plan: Callable[[], Program]) -> Prepared:
        if key not in self._programs:
            program = plan()
            self.kernels |= {(launch.shader, launch.route): None for launch in program.launches}
            sizes = tuple(enumerate(program.sizes, program.inputs))
            self._programs[key] = Prepared((), (None,) * len(sizes), program.outputs, sizes)
            self._memos[self._programs[key]] = [launch.memo for launch in program.launches if launch.memo]
        return self._programs[key]

    def run(self, prepared: Prepared, inputs: Sequence[Allocation]) -> list[Any]:
        self.kernels |= {(step.pipeline.shader, step.pipeline.route): None for step in prepared.steps}
        slots: list[Any] = [*inputs, *prepared.blanks]
        sizes = dict(chain(prepared.unwritten, *(step.fresh for step in prepared.steps)))
        for source, target in self._memos.get(prepared) or [s.memo[:2] for s in prepared.steps if s.memo]:
            if slots[source].buffer is _NOTHING:
                slots[target] = kept = placeholder(sizes.pop(target))
                slots[source].derived = (slots[source].derived or {}) | {kept.size: kept}
        for slot in sorted(sizes, key=lambda slot: (-sizes[slot], slot)):
            slots[slot] = self.scratch.allocate(sizes[slot])
        return slots

    def arena(self, executor: Executor, inputs: Sequence[Allocation] = ()) -> Lender:
        if self.executor not in (None, executor):
            raise DeviceError("a traced function must keep to one device")
        self.executor = executor
        self.constants.update(allocation for allocation in inputs if allocation.pool is executor.pool)
        return self.scratch

    def add(self, command: Command) -> None:
        """Never called, since a traced program has no steps."""

    def effect(self, action: Effect) -> None:
        """Nothing runs, so the host's state stays too."""


def compile_ahead(device: Device, call: Callable[[], Any], delay: float = 0) -> None:
    """Starts to compile, on background threads and in order, the kernels that `call()` would launch.

    The call is traced at once, on this thread, and compiling begins after `delay` seconds. As in `compile`,
    the call cannot read a result back, and its results are of no use afterwards. On a CPU adapter and on
    OpenGL, nothing happens.
    """
    if device.pipelines.compiles_ahead:
        trace = Trace()
        trace.arena(device.executor)
        device.pipelines.compile_ahead(trace.follow(call).kernels, delay)
