"""The path of every operation: find the device, plan once for each signature, upload arrays, and run."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from cera_wgpu.errors import MixedDevicesError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import Layout, lay_out
from cera_wgpu.planning import stored
from cera_wgpu.planning.builder import Builder, Chooser
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.device import Device, default_device
from cera_wgpu.runtime.executor import Prepared
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.program import Program
from cera_wgpu.tensor import Tensor, array

T = TypeVar("T")
Planner = Callable[..., View | tuple[View, ...] | None]
"""Takes a Builder, a View or None for each operand, and the options. It checks them, and plans."""

_forced: ContextVar[Chooser | None] = ContextVar("forced", default=None)
_rotates: ContextVar[bool] = ContextVar("rotates", default=False)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives a variable this value within a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def forcing(chooser: Chooser) -> AbstractContextManager[None]:
    """Lets the tuner and the tests choose the kernels of matmuls."""
    return setting(_forced, chooser)


def rotating() -> AbstractContextManager[None]:
    """Lets fast matmuls be those of planning/rotation.py, which exceed the error bound of `linear`."""
    return setting(_rotates, True)


def device_of(operands: Sequence[object]) -> Device:
    device = None
    for operand in operands:
        if isinstance(operand, Tensor):
            if device is not None and operand.device is not device:
                devices = device, operand.device
                raise MixedDevicesError(
                    f"the Tensors are on two devices, {devices[0]} and {devices[1]}; "
                    "copy one with array(tensor, device=...)",
                    devices,
                )
            device = operand.device
    return device or default_device()


def launch(
    planner: Planner, operands: Sequence[Any], *options: Hashable, device: Device | None = None
) -> Any:
    """Returns a Tensor for the planner's View, or a tuple of them if it gives several.

    An operand is a Tensor, an array or None. The device is theirs, unless it is given.
    """
    device = device or device_of(operands)
    layouts: list[Layout | None] = []
    arrays = {}
    for operand in operands:
        if isinstance(operand, Tensor):
            layouts.append(operand.layout)
        elif operand is None:
            layouts.append(None)
        else:
            values = arrays[len(layouts)] = host.numbers(operand)
            layouts.append(lay_out(host.float_format(values), values.shape, device.profile.binding_bytes))
    key = (planner, options, _forced.get(), _rotates.get(), *layouts)
    prepared = device.executor.programs.get(key) or _prepare(device, key, planner, layouts, options)
    shards: list[Allocation] = []
    for i, operand in enumerate(operands):
        if layout := layouts[i]:
            shards += (array(arrays[i], layout.format.name, device=device) if i in arrays else operand).shards
    slots = device.executor.run(prepared, shards)
    if len(prepared.outputs) > 1:
        return tuple(
            Tensor(device, result, tuple(slots[i] for i in places)) for result, places in prepared.outputs
        )
    for result, places in prepared.outputs:
        return Tensor(device, result, tuple([slots[place] for place in places]))
    return None


def _prepare(
    device: Device,
    key: Hashable,
    planner: Planner,
    layouts: list[Layout | None],
    options: tuple[Hashable, ...],
) -> Prepared:
    def plan(profile: DeviceProfile) -> Program:
        # The baseline has to be free of every choice that might be the one that failed to compile.
        overridden = profile is device.profile
        chooser = (_forced.get() or stored.table(device).choose) if overridden else None
        builder = Builder(profile, layouts, chooser, _rotates.get())
        result = planner(builder, *builder.inputs, *options)
        return builder.finish([result] if isinstance(result, View) else result or [])

    return device.executor.prepare(key, plan)
