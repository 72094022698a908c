"""The routes from WGSL to a pipeline, and the cache of their results."""

import importlib.util
import logging
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cera_wgpu.errors import CompileError, DeviceError, LimitError
from cera_wgpu.runtime.adapters import BACKENDS
from cera_wgpu.runtime.backend import Backend
from cera_wgpu.runtime.compilers import own_source, spirv, tint, trial
from cera_wgpu.runtime.source import Shader, Source, for_tint, render, templates

ROUTES = ("unchecked", "spirv", "naga", "dawn")
CAPACITY = 1024
logger = logging.getLogger("cera_wgpu")


@dataclass(frozen=True, eq=False)
class Pipeline:
    shader: Shader
    source: Source
    route: str
    handle: Any
    layout: Any  # of its bind group
    argument: Any  # the handle in a Command


def _usable_routes(backend: Backend, adapter: Any) -> tuple[str, ...]:
    """The routes that work with this runtime and adapter, the preferred one first."""
    if backend.dawn:
        return ("dawn",)
    spirv = "spirv-shader-passthrough" in adapter.features and importlib.util.find_spec("pydawn") is not None
    works = {"unchecked": backend.has_unchecked, "spirv": spirv, "naga": True}
    return tuple(route for route, usable in works.items() if usable)


def _choose_route(wanted: str | None, usable: tuple[str, ...]) -> str:
    if wanted is None:
        return usable[0]
    if wanted in usable:
        return wanted
    if wanted == "spirv":
        raise DeviceError(
            "the spirv route needs Vulkan and wgpu 0.25.0, from an extra: pip install 'cera-wgpu[spirv]'"
        )
    if wanted == "unchecked":
        raise DeviceError("the unchecked route needs wgpu 0.32 or newer, which the [spirv] extra rules out")
    raise DeviceError(f"unknown route {wanted!r}; the routes are {', '.join(ROUTES)}")


class Pipelines:
    """Compiled kernels, keyed on their dataclass and route. `hits` and `misses` count launches."""

    def __init__(self, backend: Backend, device: Any, limits: Mapping[str, int], wanted: str | None) -> None:
        self.hits = 0
        self.misses = 0
        self._backend, self._device, self._limits = backend, device, limits
        self._cache: OrderedDict[tuple[Shader, str], Pipeline | CompileError] = OrderedDict()
        info = device.adapter.info
        self._driver = f"{info['device']} {info['description']}"
        self._routes = _usable_routes(backend, device.adapter)
        self._route = _choose_route(wanted, self._routes)
        if self._route == "spirv":  # Dawn, which holds Tint, refuses some drivers that wgpu takes
            try:
                self._compile(render("lib/probe_route.wgsl", {}), "spirv")
            except CompileError as error:
                if wanted:
                    raise DeviceError(
                        f"the route of 'cera-wgpu[spirv]' does not work here: {error}"
                    ) from None
                self._route, self._routes = "naga", ("naga",)

    def __len__(self) -> int:
        return len(self._cache)

    def _get(self, shader: Shader, route: str | None = None) -> Pipeline:
        route = route or self._route
        if not shader.trusted:
            if route == "dawn":
                raise DeviceError(
                    "the dawn route has no bounds checks; opt out with Kernel(..., checked=False), "
                    "or run the kernel on a Device with another route"
                )
            route = "naga"
        key = shader, route
        if key in self._cache:
            self.hits += 1
            self._cache.move_to_end(key)
        else:
            self.misses += 1
            self._cache[key] = self._compile_or_pass_through(shader, route)
            if len(self._cache) > CAPACITY:
                self._cache.popitem(last=False)
        found = self._cache[key]
        if isinstance(found, CompileError):
            raise CompileError(*found.args)
        return found

    def _compile_or_pass_through(self, shader: Shader, route: str) -> Pipeline | CompileError:
        source = shader.source()
        if isinstance(source.code, bytes) and route == "unchecked":
            route = "naga"  # which reads SPIR-V only with its checks
        try:
            return Pipeline(shader, source, route, *self._compile(source, route))
        except CompileError as error:
            failure = CompileError(f"the {route} route cannot compile {shader.variant}: {error}")
        if route != "spirv" and "spirv" in self._routes and shader.trusted:
            try:
                pipeline = Pipeline(shader, source, "spirv", *self._compile(source, "spirv"))
            except CompileError:
                return failure
            logger.warning("passing a kernel through as SPIR-V, because %s", failure)
            return pipeline
        return failure

    def _compile(self, source: Source, route: str) -> tuple[Any, Any, Any]:
        """The handle, layout and argument of a Pipeline."""
        if isinstance(source.code, bytes):
            self._check_spirv(source.code, route)
            info = self._device.adapter.info
            like_this = {"adapter": info["device"], "backend": BACKENDS[info["backend_type"]]}
            like_this["route"] = "dawn" if route == "dawn" else "naga"
            trial.require_survival(
                source, route, like_this, f"{self._driver} {self._backend.package.__version__}"
            )
        return self._build(source, route)

    def _build(self, source: Source, route: str) -> tuple[Any, Any, Any]:
        # With no least size, a buffer that is too small for its variable would be found only at submit,
        # and wgpu would check the sizes at every dispatch.
        buffers = [
            {"type": "storage" if writable else "read-only-storage", "min_binding_size": 16}
            for _, writable in source.bindings
        ]
        if source.parameters:
            buffers.append({"type": "uniform", "min_binding_size": -(-len(source.parameters) // 4) * 16})
        entries = [{"binding": i, "visibility": 4, "buffer": buffer} for i, buffer in enumerate(buffers)]
        try:
            module, entry = self._module(source, route)
            if source.own and isinstance(source.code, str):
                self._check_workgroup_memory(source.code, route)
            layout = self._device.create_bind_group_layout(entries=entries)
            handle = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": entry},
            )
        except (CompileError, self._backend.package.GPUError) as error:
            message = str(error).strip()
            if re.search("min_?binding_?size", message, re.IGNORECASE):
                message += "\nA buffer is an array of no fixed length, with elements of at most 16 bytes."
            raise CompileError(message + _excerpt(_as_compiled(source.code, route), message)) from None
        return handle, layout, self._backend.argument(handle)

    def _module(self, source: Source, route: str) -> tuple[Any, str]:
        device, code, entry = self._device, source.code, source.entry
        if route == "spirv":
            if isinstance(code, str):
                code, entry = tint.compile(source, self._driver), tint.ENTRY
                self._check_spirv(code, route)
            return self._backend.passthrough_module(device, code), entry
        if isinstance(code, str) and route == "unchecked":
            return self._backend.unchecked_module(device, code), entry
        return device.create_shader_module(code=_as_compiled(code, route)), entry

    def _check_spirv(self, code: bytes, route: str) -> None:
        """What wgpu does not check of a module that it passes through."""
        module = spirv.Module(code)
        module.require_limits(self._limits)
        if route == "spirv":
            module.require_features(self._device.features)

    def _check_workgroup_memory(self, wgsl: str, route: str) -> None:
        """wgpu does not check it on Vulkan. The shader is known to compile."""
        if route == "spirv" or not (types := own_source.workgroup_types(wgsl)):
            return
        limit = self._limits["max-compute-workgroup-storage-size"]
        probe = templates().get_template("lib/probe_workgroup.wgsl").render(types=types, limit=limit)
        try:
            self._device.create_shader_module(code=_as_compiled(wgsl + probe, route))
        except self._backend.package.GPUError:
            raise LimitError(
                f"the kernel's workgroup variables ({', '.join(types)}) need a constant size "
                f"within the device's {limit} bytes"
            ) from None


def _as_compiled(code: str | bytes, route: str) -> str | bytes:
    return for_tint(code) if isinstance(code, str) and route in ("spirv", "dawn") else code


def _excerpt(code: str | bytes, message: str) -> str:
    """The rendered lines around the place that a compiler's message names."""
    place = re.search(r":(\d+):\d+", message)
    if not place or isinstance(code, bytes):
        return ""
    at = int(place[1])
    lines = [f"{i:5}{'>' if i == at else ' '} {line}" for i, line in enumerate(code.splitlines(), 1)]
    return "\nThe rendered lines:\n" + "\n".join(lines[max(at - 4, 0) : at + 3])
