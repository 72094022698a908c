"""Opening a device."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime import adapters, capabilities, probes, routes
from cera_wgpu.runtime import backend as backends
from cera_wgpu.runtime.executor import Executor
from cera_wgpu.runtime.pipelines import Pipelines, logger
from cera_wgpu.runtime.stream import Stream


class Device:
    """One adapter, with its memory, kernels and queue. Threads can share it.

    `adapter` is an index into `adapters()` or part of a name. `limits` lowers WebGPU limits, by their wgpu-py
    names. `disable` turns off "f16", "subgroups", "int8-dot" or "matrix". `route="fastest"` takes Dawn where
    it gives the adapter matrix units, and `device.route` names the route that was taken. The defaults come
    from CERA_WGPU_ADAPTER, CERA_WGPU_BACKEND and CERA_WGPU_ROUTE, and then from what is best.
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
        adapter, backend = _wanted(adapter, backend)
        route = route or os.environ.get("CERA_WGPU_ROUTE") or None
        off = capabilities.disabled(disable)
        wanted = None if route in (None, routes.FASTEST) else routes.named(str(route))
        self._route_was_named = wanted is not None
        if route == routes.FASTEST and "matrix" not in off and self._open_dawn(adapter, backend, limits, off):
            checked = partial(Device, adapter, backend=backend, route="naga", limits=limits, disable=off)
            self.executor.companion = lambda: checked().pipelines
        else:
            self._open(*adapters.choose(adapter, backend, dawn=wanted is routes.DAWN), wanted, limits, off)
        opened.add(self)

    def _open_dawn(
        self, adapter: int | str | None, backend: str | None, limits: Mapping[str, int] | None, off: set[str]
    ) -> bool:
        """Whether Dawn gave the adapter matrix units, and opened it."""
        if found := _dawn_adapter(adapter, backend):
            try:
                self._open(*found, routes.DAWN, limits, off)
                return self.profile.matrix is not None
            except Exception as error:  # of any kind, since the usual route remains
                logger.info("Dawn did not open the adapter: %s", error)
        return False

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
        self.route = self.pipelines._route.name
        self._routes = tuple(usable.name for usable in self.pipelines._routes)
        self.profile: capabilities.DeviceProfile = probes.probe(
            plain, adapter, self.stream, self.pipelines, off
        )
        self.executor: Executor = Executor(self.stream, self.pipelines, self.profile)

    def synchronize(self) -> None:
        """Waits for everything launched so far."""
        self.stream.synchronize()

    @property
    def memory_used(self) -> int:
        """This is the number of bytes that live Tensors hold, padding included."""
        return self.executor.pool.used

    def __repr__(self) -> str:
        return f"Device({self.adapter.name!r}, backend={self.adapter.backend!r}, route={self.route!r})"

    def __reduce__(self) -> Any:
        raise DeviceError("a Device cannot be pickled; each process opens its own")


def _wanted(adapter: int | str | None, backend: str | None) -> tuple[int | str | None, str | None]:
    if adapter is None and (named := os.environ.get("CERA_WGPU_ADAPTER")):
        adapter = adapters.index_or_name(named)
    return adapter, backend or os.environ.get("CERA_WGPU_BACKEND") or None


def _dawn_adapter(adapter: int | str | None, backend: str | None) -> tuple[adapters.Adapter, Any] | None:
    try:
        return adapters.with_matrix_units(adapter, backend)
    except Exception as error:  # of any kind, since the usual route remains
        logger.info("Dawn is not used: %s", error)
        return None


opened: "weakref.WeakSet[Device]" = weakref.WeakSet()
_default: list[Device] = []
_for_models: list[Device] = []
_watchers: list[Callable[[Device], None]] = []
_shared_lock = threading.RLock()


def default_device() -> Device:
    """Returns the device of calls that name none. It is made on first use."""
    if not _default:
        with _shared_lock:
            if not _default:
                _default.append(Device())
    return _default[0]


def model_device() -> Device:
    """Returns the device of models that name none: the default one, unless the fastest route is Dawn."""
    with _shared_lock:
        undecided = not _for_models and not os.environ.get("CERA_WGPU_ROUTE")
        if undecided and (not _default or _dawn_adapter(*_wanted(None, None))):
            device = Device(route=routes.FASTEST)
            if device.route == routes.DAWN.name:
                _for_models.append(device)
                for watch in _watchers:
                    watch(device)
            elif not _default:
                _default.append(device)
        if not _for_models:
            _for_models.append(default_device())
        return _for_models[0]


@contextmanager
def watching_shared_devices(watch: Callable[[Device], None]) -> Iterator[None]:
    """Shows `watch` the default device, and that of models if it is another, even if the block opens it."""
    with _shared_lock:
        for device in dict.fromkeys([default_device(), *_for_models]):
            watch(device)
        _watchers.append(watch)
    try:
        yield
    finally:
        _watchers.remove(watch)
