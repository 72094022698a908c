"""Fuses chains of elementwise operations into one dispatch, by deferring each until its result is used."""

import functools
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias

from cera_wgpu.formats.storage import Layout
from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.functions import Call, Expression, Function, version
from cera_wgpu.ops.launch import launch, setting
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import evaluate
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.tensor import Tensor

MOST_INPUTS = 7  # with the output, WebGPU's default number of buffers
MOST_CALLS = 24

P = ParamSpec("P")
Argument: TypeAlias = Tensor | int | float

fuses: ContextVar[bool] = ContextVar("fuses", default=False)


def fusing() -> AbstractContextManager[None]:
    """Defers elementwise operations. Pass each result that leaves the block through `computed`."""
    return setting(fuses, True)


def fused(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Makes the elementwise operations of a function one chain, also outside `compile`."""

    @functools.wraps(function)
    def as_one_chain(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if fuses.get():
            return function(*args, **kwargs)
        with fusing():
            return computed(function(*args, **kwargs))

    return as_one_chain


class Deferred(Tensor):
    """A call of a function, which is launched when something first asks for its buffers."""

    __slots__ = ("arguments", "function", "result")

    def __init__(self, device: Device, layout: Layout, function: Function, arguments: list[Argument]) -> None:
        self._device, self.layout, self.function, self.arguments = device, layout, function, arguments
        self.result: Tensor | None = None

    @property
    def shards(self) -> tuple[Allocation, ...]:  # type: ignore[override]
        return computed(self).shards


def call(device: Device, layout: Layout, function: Function, arguments: list[Argument]) -> Tensor:
    """Returns the function's result, which has this layout."""
    result = Deferred(device, layout, function, arguments)
    if not fuses.get():
        return computed(result)
    room = min(MOST_INPUTS, device.profile.storage_buffers - 1)
    for argument in arguments:
        chain = _Chain(result)
        if len(chain.inputs) <= room and len(chain.calls) <= MOST_CALLS:
            break
        if isinstance(argument, Tensor):
            computed(argument)
    return result


def computed(tensor: Tensor) -> Tensor:
    """Returns the Tensor as an ordinary one, after launching whatever it was waiting for."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor.result is None:
        tensor.result = _Chain(tensor).launch(tensor.layout.format, tensor.shape)
        tensor.arguments = []  # their buffers can be used again
    return tensor.result


def stored_as(tensor: Tensor, format: Format) -> Tensor:
    """Returns a float Tensor in another float format. Its chain, if it has one, stores that directly."""
    return _Chain(tensor).launch(format, tensor.shape)


class _Chain:
    """The deferred calls that compute a Tensor. A value is (0, 1 or 2 for input, constant or call; index)."""

    def __init__(self, result: Tensor) -> None:
        self.inputs: list[Tensor] = []
        self.constants: list[int | float] = []
        self.calls: list[tuple[Function, list[tuple[int, int]]]] = []
        self._seen: dict[int, tuple[int, int]] = {}
        self._device = result.device
        self._add(result)

    def _add(self, value: Argument) -> tuple[int, int]:
        if not isinstance(value, Tensor):
            self.constants.append(value)
            return 1, len(self.constants) - 1
        if id(value) not in self._seen:
            if isinstance(value, Deferred) and value.result is None:
                arguments = list(map(self._argument, value.arguments, value.function.arguments))
                self.calls.append((value.function, arguments))
                self._seen[id(value)] = 2, len(self.calls) - 1
            else:
                self.inputs.append(value)
                self._seen[id(value)] = 0, len(self.inputs) - 1
        return self._seen[id(value)]

    def _argument(self, value: Argument, type: str) -> tuple[int, int]:
        name = self._add(value)
        if type == "f32" and isinstance(value, Tensor) and value.layout.format.integral:
            self.calls.append((version("to_f32", "i32"), [name]))
            return 2, len(self.calls) - 1
        return name

    def launch(self, format: Format, shape: tuple[int, ...]) -> Tensor:
        starts = 0, len(self.inputs), len(self.inputs) + len(self.constants)
        calls = tuple(
            Call(function, tuple(starts[kind] + place for kind, place in arguments))
            for function, arguments in self.calls
        )
        types = tuple("f32" if isinstance(value, float) else "i32" for value in self.constants)
        # The plan's key has the bits, because 0.0 equals -0.0 and NaN equals nothing.
        bits = tuple(
            struct.unpack("<i", struct.pack("<f", v))[0] if isinstance(v, float) else v
            for v in self.constants
        )
        options = Expression(types, calls), bits, format, shape
        result: Tensor = launch(_plan, self.inputs, *options, device=self._device)
        return result


def _plan(plan: Builder, *operands: Any) -> View:
    *inputs, expression, constants, format, shape = operands
    return evaluate(plan, expression, plan.tensor(format, shape), inputs, constants)
