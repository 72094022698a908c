"""The routes from WGSL to a pipeline, and the cache of their results."""

import importlib.util
import logging
import re
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cera_wgpu.errors import CompileError, DeviceError
from cera_wgpu.runtime import tint
from cera_wgpu.runtime.backend import Backend
from cera_wgpu.runtime.source import Shader, Source, for_tint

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


def usable_routes(backend: Backend, adapter: Any) -> tuple[str, ...]:
    """The routes that work with this runtime and adapter, the preferred one first."""
    if backend.dawn:
        return ("dawn",)
    spirv = "spirv-shader-passthrough" in adapter.features and importlib.util.find_spec("pydawn") is not None
    works = {"unchecked": backend.has_unchecked, "spirv": spirv, "naga": True}
    return tuple(route for route, usable in works.items() if usable)


def choose_route(wanted: str | None, usable: tuple[str, ...]) -> str:
    if wanted is None:
        return usable[0]
    if wanted in usable:
        return wanted
    if wanted == "spirv":
        raise DeviceError(
            "the spirv route needs Vulkan and an extra, which holds wgpu at 0.25.0: pip install 'cera-wgpu[spirv]'"
        )
    if wanted == "unchecked":
        raise DeviceError("the unchecked route needs wgpu 0.32 or newer, which the [spirv] extra rules out")
    raise DeviceError(f"unknown route {wanted!r}; the routes are {', '.join(ROUTES)}")


class Pipelines:
    """Compiled kernels, keyed on their dataclass and route. `hits` and `misses` count launches."""

    def __init__(self, backend: Backend, device: Any, route: str, routes: tuple[str, ...]) -> None:
        self.hits = 0
        self.misses = 0
        self._backend, self._device, self._route, self._routes = backend, device, route, routes
        self._cache: OrderedDict[tuple[Shader, str], Pipeline | CompileError] = OrderedDict()

    def __len__(self) -> int:
        return len(self._cache)

    def _get(self, shader: Shader, route: str | None = None) -> Pipeline:
        route = route or self._route
        if not shader.trusted and route != "dawn":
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

    def _compile(self, source: Source, route: str) -> tuple[Any, Any]:
        """A pipeline, and the layout of its bind group."""
        kinds = ["storage" if writable else "read-only-storage" for _, writable in source.bindings]
        kinds += ["uniform"] * bool(source.parameters)
        entries = [{"binding": i, "visibility": 4, "buffer": {"type": kind}} for i, kind in enumerate(kinds)]
        try:
            module, entry = self._module(source, route)
            layout = self._device.create_bind_group_layout(entries=entries)
            handle = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": entry},
            )
        except self._backend.package.GPUError as error:
            code = for_tint(source.code) if route == "dawn" and isinstance(source.code, str) else source.code
            raise CompileError(f"{str(error).strip()}{_excerpt(code, str(error))}") from None
        return handle, layout

    def _module(self, source: Source, route: str) -> tuple[Any, str]:
        device, code = self._device, source.code
        if isinstance(code, bytes):
            if route == "spirv":
                return self._backend.passthrough_module(device, code), source.entry
        elif route == "spirv":
            return self._backend.passthrough_module(device, self._tint.compile(source)), tint.ENTRY
        elif route == "unchecked":
            return self._backend.unchecked_module(device, code), source.entry
        elif route == "dawn":
            code = for_tint(code)
        return device.create_shader_module(code=code), source.entry

    @cached_property
    def _tint(self) -> tint.Compiler:
        return tint.Compiler(self._device.adapter.info)


def _excerpt(code: str | bytes, message: str) -> str:
    """The rendered lines around the place that a compiler's message names."""
    place = re.search(r":(\d+):\d+", message)
    if not place or isinstance(code, bytes):
        return ""
    at = int(place[1])
    lines = [f"{i:5}{'>' if i == at else ' '} {line}" for i, line in enumerate(code.splitlines(), 1)]
    return "\nThe rendered lines:\n" + "\n".join(lines[max(at - 4, 0) : at + 3])
