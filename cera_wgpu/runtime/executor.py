"""Running programs: their pipelines, uniforms and bind groups are made once, and looked up after that."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from cera_wgpu.errors import CompileError, DeviceError, LimitError
from cera_wgpu.runtime.backend import Command
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.memory import Allocation, Buffer, Lender, Pool
from cera_wgpu.runtime.pipelines import KernelFailure, Pipeline, Pipelines, logger
from cera_wgpu.runtime.program import Launch, Program
from cera_wgpu.runtime.staging import Staging
from cera_wgpu.runtime.stream import LIGHT, Stream

PROGRAMS = 1024
BIND_GROUPS = 8192
MOST_FAILURES = 8  # of one operation's kernels, after which the baseline is tried
ESCAPED = (
    "this Tensor was made inside a compiled function; only what the function returns can be used outside"
)

Effect = Callable[[], Callable[[], None] | None]
"""The host's share of a launch. It raises to refuse the launch, and returns how to undo what it changed."""


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A launch, ready for a device."""

    pipeline: Pipeline
    grid: tuple[int, int, int]
    uniform: Buffer | None
    slots: tuple[int, ...]  # in the order of the bindings
    fresh: tuple[tuple[int, int], ...]  # the slots that it is first to use, and their sizes
    spent: tuple[int, ...]  # the scratch slots that it is last to use
    load: float  # its share of a batch
    memo: tuple[int, int, Hashable] | None


@dataclass(frozen=True, eq=False, slots=True)
class Prepared:
    steps: tuple[Step, ...]
    blanks: tuple[None, ...]
    outputs: tuple[tuple[Any, tuple[int, ...]], ...]
    unwritten: tuple[tuple[int, int], ...]  # the slots of empty outputs


class Recorder(Protocol):
    """Takes the launches of a function that is being compiled or explained, in place of the stream."""

    def arena(self, executor: "Executor", inputs: Sequence[Allocation]) -> Lender: ...

    def add(self, command: Command) -> None: ...

    def effect(self, action: Effect) -> None: ...

    memoizes: bool


class Tracer(ABC):
    """A recorder that takes whole programs, before anything is compiled or allocated for them."""

    @abstractmethod
    def prepare(self, key: Hashable, plan: Callable[[], Program]) -> Prepared: ...

    @abstractmethod
    def run(self, prepared: Prepared, inputs: Sequence[Allocation]) -> list[Any]: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class Executor:
    def __init__(self, stream: Stream, pipelines: Pipelines, profile: DeviceProfile) -> None:
        self.stream, self.pipelines, self.profile = stream, pipelines, profile
        self.programs: dict[Hashable, Prepared] = {}
        self._commands: dict[tuple[object, ...], Command] = {}
        self._warned: set[str] = set()
        self.pool = self.new_pool()
        self.staging = Staging(stream)

    def new_pool(self, **bounds: int) -> Pool:
        # A bind group keeps its buffers alive, so discarding a buffer drops the bind groups.
        return Pool(self.stream.buffer, self._commands.clear, self.profile.binding_bytes, **bounds)

    def allocate(self, size: int, reusable: bool = True) -> Allocation:
        with self.stream.lock, self.stream.checked():  # the stream's lock always comes before the pool's
            return self.pool.allocate(size, reusable)

    def allocate_on_host(self, size: int) -> Allocation:
        size = (size + 15) & -16 or 16
        with self.stream.lock, self.stream.checked():
            return self.pool.lend(self.stream.buffer(size, on_host=True), size)

    def enlarge(self, allocation: Allocation, size: int) -> None:
        """Moves an allocation's content to a larger buffer. Recordings must be told to `unbind` it."""
        stream, buffer = self.stream, allocation.buffer
        with stream.lock, stream.checked():
            new = stream.buffer(size)
            stream.copy(copy(buffer), new, buffer.size)
            self._commands.clear()
            buffer.handle, buffer.raw, buffer.size, allocation.size = new.handle, new.raw, size, size

    def prepare(self, key: Hashable, plan: Callable[[DeviceProfile], Program]) -> Prepared:
        """Plans a program and caches it. If a kernel does not compile, the next best takes its place."""
        if isinstance(tracer := recorder.get(), Tracer):
            return tracer.prepare((self, key), partial(plan, self.profile))
        program = plan(self.profile)
        try:
            prepared = self.bind(program)
        except KernelFailure as failure:
            if (replacement := self._replacement(plan, failure)) is None:
                raise CompileError(*failure.args) from None
            prepared = replacement
            if str(failure) not in self._warned:
                self._warned.add(str(failure))
                logger.warning("falling back toward the baseline kernel, because %s", failure)
        with self.stream.lock:
            self._drop_users_of(self.pipelines.take_evicted())
            if len(self.programs) >= PROGRAMS:
                del self.programs[next(iter(self.programs))]
            self.programs[key] = prepared
        return prepared

    def _replacement(self, plan: Callable[[DeviceProfile], Program], first: KernelFailure) -> Prepared | None:
        """Plans again without the kernels that failed: for the whole device, and then for its baseline."""
        failed = {first.shader}
        for device in self.profile, self.profile.baseline():
            for _ in range(MOST_FAILURES):
                try:
                    return self.bind(plan(replace(device, failed=frozenset(failed))))
                except KernelFailure as failure:
                    if failure.shader in failed:
                        break
                    failed.add(failure.shader)
                except LimitError:  # nothing is left that fits
                    break
        return None

    def _drop_users_of(self, evicted: set[Pipeline]) -> None:
        """Programs and bind groups would keep the pipelines alive."""
        if evicted:
            for key, prepared in list(self.programs.items()):
                if any(step.pipeline in evicted for step in prepared.steps):
                    del self.programs[key]
            self._commands.clear()

    def bind(self, program: Program) -> Prepared:
        """Compiling takes no lock on the stream, so other threads go on launching."""
        self.pipelines.compile_ahead((launch.shader, launch.route) for launch in program.launches[1:])
        pipelines = [self.pipelines.get(launch.shader, launch.route) for launch in program.launches]
        used = [
            tuple(launch.slots[name] for name, _ in pipeline.source.bindings)
            for launch, pipeline in zip(program.launches, pipelines)
        ]
        last = {slot: i for i, slots in enumerate(used) for slot in slots}
        kept = {slot for _, slots in program.outputs for slot in slots}
        unmade = dict(enumerate(program.sizes, program.inputs))
        steps = []
        for i, (launch, pipeline, slots) in enumerate(zip(program.launches, pipelines, used)):
            grid, parameters = self._fold(launch)
            data = _pack(pipeline.source.parameters, parameters)
            steps.append(
                Step(
                    pipeline,
                    grid,
                    self.stream.uniform(data) if data else None,
                    slots,
                    tuple((slot, unmade.pop(slot)) for slot in slots if slot in unmade),
                    tuple(slot for slot in slots if last[slot] == i and slot not in kept),
                    max(launch.work / LIGHT, 1.0),
                    launch.memo and (*launch.memo, (launch.shader, data)),
                )
            )
        self.pipelines.hits -= len(steps)  # `run` counts a hit for each
        unwritten = tuple((slot, size) for slot, size in unmade.items() if slot in kept)
        return Prepared(tuple(steps), (None,) * len(program.sizes), program.outputs, unwritten)

    def _fold(self, launch: Launch) -> tuple[tuple[int, int, int], Mapping[str, int | float]]:
        """A grid within the device's limit, and the parameters with which a kernel unfolds it."""
        limit, groups = self.profile.grid, launch.groups
        if isinstance(groups, tuple):
            grid, parameters = groups, launch.parameters
        else:
            z = -(-groups // limit**2)
            y = -(-groups // (z * limit))
            grid = -(-groups // (z * y)), y, z
            parameters = {"grid_x": grid[0], "grid_y": y, "groups": groups, **launch.parameters}
        if max(grid) > limit:
            raise LimitError(f"a grid of {grid} workgroups exceeds the device's {limit} along an axis")
        return grid, parameters

    def run(self, prepared: Prepared, inputs: Sequence[Allocation]) -> list[Any]:
        """Launches the steps, and returns the slots."""
        pool: Lender
        stream, pool, recording = self.stream, self.pool, recorder.get()
        if stream.fault:
            raise DeviceError(stream.fault)
        if recording:
            pool = recording.arena(self, inputs)
            if isinstance(recording, Tracer):
                return recording.run(prepared, inputs)
        else:
            for allocation in inputs:
                if allocation.pool is not pool:
                    raise DeviceError(ESCAPED)
        slots: list[Any] = [*inputs, *prepared.blanks]
        with stream.lock:
            self.pipelines.hits += len(prepared.steps)
            for step in prepared.steps:
                if (
                    step.memo
                    and slots[step.memo[0]].pool is self.pool
                    and (not recording or recording.memoizes)
                ):
                    self._recall(step, slots, *step.memo)
                    if recording:
                        recording.arena(self, [slots[step.memo[0]], slots[step.memo[1]]])
                    continue
                for slot, size in step.fresh:
                    slots[slot] = pool.allocate(size)
                key = (step, *[slots[slot].buffer for slot in step.slots])
                command = self._commands.get(key) or self.command(key)
                for slot in step.spent:
                    slots[slot] = None
                if recording:
                    recording.add(command)
                    continue
                stream.pending.append(command)
                stream.load += step.load
                if stream.load >= stream.batch:
                    stream.flush()
            for slot, size in prepared.unwritten:
                slots[slot] = pool.allocate(size)
        return slots

    def _recall(self, step: Step, slots: list[Any], source: int, target: int, key: Hashable) -> None:
        """Runs a step only the first time that it meets this input, which is immutable."""
        derived = slots[source].derived = slots[source].derived or {}
        if key not in derived:
            slots[target] = self.pool.allocate(dict(step.fresh)[target])
            self.stream.pending.append(self.command((step, *[slots[slot].buffer for slot in step.slots])))
            derived[key] = slots[target]
        slots[target] = derived[key]

    def command(self, key: tuple[Any, ...]) -> Command:
        """Binds a step to its buffers, which follow it in the key. The command's owners start with both."""
        step, *buffers = key
        x, y, z = step.grid
        group = self.stream.bind_group(step.pipeline.layout, buffers + [step.uniform] * bool(step.uniform))
        if len(self._commands) >= BIND_GROUPS:
            self._commands.clear()
        argument = self.stream.backend.argument(group)
        command = self._commands[key] = (step.pipeline.argument, argument, x, y, z, (step, key, group))
        return command


def effect(action: Effect) -> None:
    """Runs an effect now, or before each replay if the launch is being recorded."""
    if recording := recorder.get():
        recording.effect(action)
    else:
        action()


def _pack(names: Sequence[str], values: Mapping[str, int | float]) -> bytes:
    data = b""
    for name in names:
        value = values[name]
        if not isinstance(value, float) and not -(2**31) <= value < 2**32:
            raise LimitError(f"{name} = {value} does not fit the 32 bits that kernels index with")
        data += struct.pack("<f", value) if isinstance(value, float) else struct.pack("<I", value % 2**32)
    return data + bytes(-len(data) % 16)
