"""Planning a call without running it, to compile its kernels before they are needed."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import Effect, Executor, Prepared, Tracer, recorder
from cera_wgpu.runtime.memory import Allocation, Buffer, Pool
from cera_wgpu.runtime.program import Program
from cera_wgpu.runtime.source import Shader

_NOTHING = Buffer(None, None, 0)


class Trace(Tracer):
    """A recorder that only plans. Nothing is compiled or launched, and results have no memory."""

    memoizes = False

    def __init__(self) -> None:
        self.executor: Executor | None = None
        self.kernels: dict[tuple[Shader, str | None], None] = {}  # with their routes, in order
        self._programs: dict[Hashable, Prepared] = {}
        self._pool = Pool(lambda size: _NOTHING, lambda: None, 2**63, idle_bytes=0)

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
        return self._programs[key]

    def run(self, prepared: Prepared, inputs: Sequence[Allocation]) -> list[Any]:
        self.kernels |= {(step.pipeline.shader, step.pipeline.route): None for step in prepared.steps}
        slots: list[Any] = [*inputs, *prepared.blanks]
        for slot, size in chain(prepared.unwritten, *(step.fresh for step in prepared.steps)):
            slots[slot] = self.placeholder(size)
        return slots

    def placeholder(self, size: int) -> Allocation:
        """Stands for memory within the trace."""
        return Allocation(_NOTHING, self._pool, size)

    def arena(self, executor: Executor, inputs: Sequence[Allocation] = ()) -> Pool:
        if self.executor not in (None, executor):
            raise DeviceError("a traced function must keep to one device")
        self.executor = executor
        return self._pool

    def add(self, command: Command) -> None:
        """Never called, since a traced program has no steps."""

    def effect(self, action: Effect) -> None:
        """Nothing runs, so the host's state stays too."""


def compile_ahead(device: Device, call: Callable[[], Any]) -> None:
    """Starts to compile, on background threads and in order, the kernels that `call()` would launch.

    The call is traced on this thread. As in `compile`, it cannot read a result back, and its results are of
    no use afterwards. On a CPU adapter and on OpenGL, nothing happens.
    """
    if device.pipelines.compiles_ahead:
        trace = Trace()
        trace.arena(device.executor)
        device.pipelines.compile_ahead(trace.follow(call).kernels)
