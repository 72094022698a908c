"""Opening a device."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.errors import CompileError, DeviceError
from cera_wgpu.runtime import adapters, capabilities, source
from cera_wgpu.runtime import backend as backends
from cera_wgpu.runtime.executor import Executor
from cera_wgpu.runtime.pipelines import Pipelines
from cera_wgpu.runtime.stream import Stream


class Device:
    """One adapter, with its memory, kernels and queue. Threads can share it.

    `adapter` is an index into `adapters()` or part of a name. `limits` lowers WebGPU limits, by their wgpu-py
    names. `disable` turns off "f16", "subgroups", "int8-dot" or "matrix". The defaults come from
    CERA_WGPU_ADAPTER, CERA_WGPU_BACKEND and CERA_WGPU_ROUTE, and then from what is best.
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
        route = route or os.environ.get("CERA_WGPU_ROUTE") or None
        off = capabilities.disabled(disable)
        self.adapter, handle = adapters.choose(adapter, backend, dawn=route == "dawn")
        runtime = backends.load(route == "dawn")
        self._route_was_named = route is not None
        lowered = capabilities.lowered(handle.limits, limits or {})
        try:
            device = handle.request_device_sync(
                required_features=capabilities.features_to_request(handle.features, off),
                required_limits=lowered,
            )
        except (RuntimeError, runtime.package.GPUError) as error:
            raise DeviceError(f"cannot open {self.adapter.name}: {error}") from None
        granted = {**device.limits, **lowered}
        plain = capabilities.within(granted, self.adapter.kind == "cpu")
        self.pipelines = Pipelines(runtime, device, granted, route)
        self.route, self._routes = self.pipelines._route, self.pipelines._routes
        self._stream = Stream(runtime, device, plain.binding_bytes, plain.cpu)
        self._capabilities = self._probe(plain, handle, off)
        self._executor = Executor(self._stream, self.pipelines, self._capabilities)
        opened.add(self)

    def _probe(
        self, plain: capabilities.Capabilities, adapter: Any, off: set[str]
    ) -> capabilities.Capabilities:
        """Adds the optional features. Where adapters are silent or wrong, a shader gives the answer."""
        features = set(self._stream.device.features)
        f16 = "shader-f16" in features
        subgroups = bool(features & {"subgroup", "subgroups"}) and self._passes("lib/probe_subgroups.wgsl")
        # Emulated packed dot products are slower than floats. On DX12, FXC is the compiler without subgroups.
        fxc = self.adapter.backend == "dx12" and not {"subgroup", "subgroups"} & set(adapter.features)
        emulated = fxc or self.adapter.backend == "opengl" or self.route == "spirv"
        int8_dot = "int8-dot" not in off and not emulated and self._passes("lib/probe_dot.wgsl")
        matrix = None
        if f16 and "chromium-experimental-subgroup-matrix" in features:
            matrix = capabilities.matrix_units(self._stream.backend.matrix_configs(adapter))
        return replace(plain, f16=f16, subgroups=subgroups, int8_dot=int8_dot, matrix=matrix)

    def _passes(self, template: str) -> bool:
        """Whether a probe compiles, and each of its 64 threads writes a 1."""
        stream, answers = self._stream, memoryview(bytearray(256))
        with stream.lock, stream.checked():
            try:
                handle, layout, pipeline = self.pipelines._compile(source.render(template, {}), self.route)
            except CompileError:
                return False
            out = stream.buffer(len(answers))
            entry = {"binding": 0, "resource": {"buffer": out.handle, "offset": 0, "size": out.size}}
            group = stream.device.create_bind_group(layout=layout, entries=[entry])
            stream.pending.append((pipeline, stream.backend.argument(group), 1, 1, 1, (handle, group)))
            stream.read(out, answers)
        return set(answers.cast("I")) == {1}

    def synchronize(self) -> None:
        """Waits for everything launched so far."""
        self._stream.synchronize()

    @property
    def memory_used(self) -> int:
        """Bytes held by live Tensors, padding included."""
        return self._executor.pool.used

    def __repr__(self) -> str:
        return f"Device({self.adapter.name!r}, backend={self.adapter.backend!r}, route={self.route!r})"

    def __reduce__(self) -> Any:
        raise DeviceError("a Device cannot be pickled; each process opens its own")


opened: "weakref.WeakSet[Device]" = weakref.WeakSet()
_default: list[Device] = []
_default_lock = threading.Lock()


def default_device() -> Device:
    """The device of calls that name none. It is made on first use."""
    if not _default:
        with _default_lock:
            if not _default:
                _default.append(Device())
    return _default[0]
