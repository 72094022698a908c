"""The Plan that users see, and the budgets that it keeps to."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from cera_wgpu.llm.blocks.cache import unfilled
from cera_wgpu.llm.loading.placement import Budget
from cera_wgpu.llm.loading.sizes import spelled
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.memory import make_room

MARGIN = 512 << 20  # for the driver's own needs, such as compiled kernels, and for the desktop
ROOM_TO_GROW = 1 << 30  # the most that is left for the cache of each model that is loaded already


@dataclass(frozen=True)
class Plan:
    """How a model fits its devices.

    `device_bytes` has, for each device, the most that the model takes of it: its weights, a full cache and a
    step's scratch. `host_bytes` are the weights that lie in the host's memory.
    """

    context: int
    device_bytes: tuple[int, ...]
    host_bytes: int
    places: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # each device's name and its layers
    note: str = field(default="", repr=False)  # what was done because memory is short

    def __str__(self) -> str:
        rows = [(name, spelled(size), what) for (name, what), size in zip(self.places, self.device_bytes)]
        rows += [("Host memory", spelled(self.host_bytes), "")] * bool(self.host_bytes)
        rows += [("Context", f"{self.context} tokens", "")]
        left, middle = (max(len(row[column]) for row in rows) for column in range(2))
        lines = [f"{name:{left}}  {size:>{middle}}  {what}".rstrip() for name, size, what in rows]
        return "\n".join(lines + [f"Memory is short, so {self.note}."] * bool(self.note))

    def announce(self) -> None:
        if self.note:
            logging.getLogger("cera_wgpu").warning("memory is short, so %s", self.note)


def budget_of(device: Device, given: int | None) -> Budget:
    """Returns what a model may take: the `given` bytes, or else what is free, less a margin.

    A GPU that shares the host's memory gains nothing by moving weights there, so it does that only to keep
    to a given number.
    """
    memory, discrete = device.memory(), device.adapter.kind == "discrete"
    host = inf if memory.host is None else max(memory.host - MARGIN, 0)
    if not (given or discrete) or not (device.binds_host_memory or device.on_wgpu.binds_host_memory):
        host = 0
    # lavapipe makes up a total when it does not know what is free.
    known = memory.free if memory.free is not None or device.adapter.kind == "cpu" else memory.total
    if given or known is None:
        return Budget(given or inf, host)
    promised = sum(min(size, ROOM_TO_GROW) for size in unfilled(device))
    known += device.executor.pool.idle - min(promised, known // 4)
    return Budget(known - min(MARGIN, known // 4), host)


def give_back(devices: Sequence[Device]) -> None:
    """Frees the memory that no Tensor holds, which takes waiting until the GPU is done with it."""
    for device in devices:  # the few bytes of a plan's parameters can keep a whole block of wgpu's
        with device.stream.lock:
            device.executor.programs.clear()
    make_room()
    for device in devices:
        if not device.stream.fault:
            device.synchronize()
