"""Opening a device."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime import adapters, capabilities, dxgi, metal, probes, routes, vulkan
from cera_wgpu.runtime import backend as backends
from cera_wgpu.runtime.executor import Executor
from cera_wgpu.runtime.footprints import footprint
from cera_wgpu.runtime.memory import Memory
from cera_wgpu.runtime.pipelines import Pipelines, logger
from cera_wgpu.runtime.stream import Stream


class Device:
    """One adapter, with its memory, kernels and queue. Threads can share it.

    `adapter` is an index into `adapters()` or part of a name. `limits` lowers WebGPU limits, by their wgpu-py
    names. `disable` turns off "f16", "subgroups", "int8-dot" or "matrix". The default route, "fastest", is
    Dawn where that gives the adapter matrix units, and `device.route` names the one that was taken. Defaults
    come from CERA_WGPU_ADAPTER, CERA_WGPU_BACKEND and CERA_WGPU_ROUTE, and then from what is best.
    """

    def __init__(
        self,
        adapter: int | str | None = None,
        *,
        backend: str | None = None,
        route: str | None = None,
        limits: Mapping[str, int] | None = None,
        disable: Iterable[str] = (),
    ) -> None:
        if adapter is None and (named := os.environ.get("CERA_WGPU_ADAPTER")):
            adapter = adapters.index_or_name(named)
        backend = backend or os.environ.get("CERA_WGPU_BACKEND") or None
        route = route or os.environ.get("CERA_WGPU_ROUTE") or routes.FASTEST
        off = capabilities.disabled(disable)
        wanted = None if route == routes.FASTEST else routes.named(str(route))
        self.route_was_named = wanted is not None
        if wanted or "matrix" in off or not self._open_dawn(adapter, backend, limits, off):
            self._open(*adapters.choose(adapter, backend, dawn=wanted is routes.DAWN), wanted, limits, off)
        before = adapters.adapters()[:adapter] if isinstance(adapter, int) else []
        self._twins_before = sum(
            other.name == self.adapter.name and other.backend == self.adapter.backend for other in before
        )
        self._reopen, self._off = partial(Device, adapter, backend=backend, limits=limits), off
        opened.add(self)

    def _open_dawn(
        self, adapter: int | str | None, backend: str | None, limits: Mapping[str, int] | None, off: set[str]
    ) -> bool:
        """Opens the adapter on Dawn, if that gives it working matrix units. Otherwise it logs the reason."""
        level = logging.INFO
        try:
            found = adapters.with_matrix_units(adapter, backend)
            capabilities.lowered(found[1].limits, limits or {})  # a wrong limit is no fault of Dawn's
            level = logging.WARNING
            self._open(*found, routes.DAWN, limits, off)
            if not self.profile.matrix:
                raise DeviceError("its matrix units failed their check")
        except Exception as error:  # of any kind, since wgpu remains
            logger.log(level, "using wgpu in place of Dawn: %s", " ".join(str(error).split()))
            return False
        return True

    def _open(
        self,
        adapter: adapters.Adapter,
        handle: Any,
        route: routes.Route | None,
        limits: Mapping[str, int] | None,
        off: set[str],
    ) -> None:
        self.adapter, runtime = adapter, backends.load(route is routes.DAWN)
        lowered = capabilities.lowered(handle.limits, limits or {})
        try:
            device = runtime.open(handle, capabilities.features_to_request(handle.features, off), lowered)
        except (RuntimeError, runtime.package.GPUError) as error:
            raise DeviceError(f"cannot open {adapter.name}: {error}") from None
        granted = {**device.limits, **lowered}
        plain = capabilities.within(granted, adapter.kind == "cpu")
        self.stream = Stream(runtime, device, plain.binding_bytes, plain.cpu)
        self.pipelines = Pipelines(self.stream, granted, route)
        self.route = self.pipelines.route.name
        self.usable_routes = tuple(usable.name for usable in self.pipelines.routes)
        profile = probes.probe(plain, adapter, self.stream, self.pipelines, off)
        self.executor: Executor = Executor(self.stream, self.pipelines, profile)

    @property
    def profile(self) -> capabilities.DeviceProfile:
        """This is all that planning knows of the device."""
        return self.executor.profile

    def synchronize(self) -> None:
        """Waits for everything launched so far."""
        self.stream.synchronize()

    @property
    def memory_used(self) -> int:
        """This is the number of bytes that live Tensors hold, with padding and without host memory."""
        return self.executor.pool.used

    @property
    def memory_total(self) -> int | None:
        """This is the number of bytes that the driver says the GPU has, or None if it does not say."""
        return self.memory().total

    @property
    def memory_free(self) -> int | None:
        """This is the number of bytes that the driver says are free now, or None if it does not say."""
        return self.memory().free

    def memory(self) -> Memory:
        """Asks the driver, which takes some milliseconds."""
        info, shared = self.stream.device.adapter.info, self.adapter.kind != "discrete"
        ids = info["vendor_id"], info["device_id"]
        found = {
            "vulkan": partial(vulkan.memories, ids, shared),
            "dx12": partial(dxgi.memories, ids, shared),
            "metal": partial(metal.memories, self.adapter.name),
        }.get(self.adapter.backend, list[Memory])()
        return [*found, Memory()][: self._twins_before + 1][-1]

    def footprint(self, size: int) -> int:
        """Returns the most that a buffer of this size takes of the device, as allocators round it up."""
        if self.profile.cpu:
            return -(-size // 256) * 256
        return footprint(size, self.adapter.backend, self.route == routes.DAWN.name)

    @property
    def binds_host_memory(self) -> bool:
        """This tells whether kernels can read weights that lie in the host's memory."""
        return self.stream.backend.binds_host_memory(self.stream.device)

    @cached_property
    def on_wgpu(self) -> "Device":
        """This is the same adapter without Dawn, which cannot bind host memory on every driver."""
        if self.route != routes.DAWN.name:
            return self
        return self._reopen(disable=self._off | {"matrix"}, route=routes.FASTEST)

    def __repr__(self) -> str:
        return f"Device({self.adapter.name!r}, backend={self.adapter.backend!r}, route={self.route!r})"

    def __reduce__(self) -> Any:
        raise DeviceError("a Device cannot be pickled; each process opens its own")


opened: "weakref.WeakSet[Device]" = weakref.WeakSet()
_default: list[Device] = []
_default_lock = threading.RLock()


def default_device() -> Device:
    """Returns the device of calls that name none. It is made on first use."""
    if not _default:
        with _default_lock:
            if not _default:
                _default.append(Device())
    return _default[0]
