"""The cache of a device's compiled kernels."""

import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from cera_wgpu.errors import CompileError, DeviceError
from cera_wgpu.runtime import background, routes
from cera_wgpu.runtime.adapters import BACKENDS
from cera_wgpu.runtime.compilers.compiler import Compiler
from cera_wgpu.runtime.routes import CHECKED, CLAMPED, PASSTHROUGH, ROUTES, UNCHECKED, Route
from cera_wgpu.runtime.source import Shader, Source, render, with_exact_f16, with_subgroup_size
from cera_wgpu.runtime.stream import Stream

CAPACITY = 1024
logger = logging.getLogger("cera_wgpu")

Key = tuple[Shader, Route]


class KernelFailure(CompileError):
    """Says which kernel did not compile."""

    shader: Shader


@dataclass(frozen=True, eq=False)
class Pipeline:
    shader: Shader
    source: Source
    route: str
    handle: Any
    layout: Any  # of its bind group
    argument: Any  # the handle in a Command


class Pipelines:
    """Compiled kernels, keyed on their dataclass and route. `misses` counts compilations, and `hits` the
    launches that needed none.
    """

    def __init__(self, stream: Stream, limits: Mapping[str, int], wanted: Route | None) -> None:
        self.hits = 0
        self.misses = 0
        self.stream, adapter = stream, stream.device.adapter
        self.compiler = Compiler(stream.backend, stream.device, limits)
        self._cache: OrderedDict[Key, Pipeline | CompileError] = OrderedDict()
        self._evicted: list[Pipeline] = []  # until the executor has let go of them too
        self._lock = threading.Lock()  # guards the cache, and is never held while a compiler runs
        self._compiling: weakref.WeakValueDictionary[Key, threading.Lock] = weakref.WeakValueDictionary()
        self.flushes_f16 = False  # these two are set as the device is probed
        self.subgroup_size: int | None = None
        # OpenGL has one context, and wgpu aborts if a thread waits long for it.
        self._exclusive = BACKENDS[adapter.info["backend_type"]] == "opengl"
        # A CPU adapter's driver compiles at the first dispatch, and needs the cores itself.
        self.compiles_ahead = not self._exclusive and adapter.info["adapter_type"] != "CPU"
        self.routes = routes.usable(stream.backend, adapter, wanted)
        self.route = wanted or self.routes[0]
        if self.route.passthrough:  # Dawn, which holds Tint, refuses some drivers that wgpu takes
            try:
                self.compiler.compile(render("lib/probe_route.wgsl", {}), self.route)
            except CompileError as error:
                if wanted:
                    raise DeviceError(
                        f"the route of 'cera-wgpu[spirv]' does not work here: {error}"
                    ) from None
                self.route, self.routes = CHECKED, [CHECKED]

    def __len__(self) -> int:
        return len(self._cache)

    def _key(self, shader: Shader, route: str | None) -> Key:
        if shader.trusted:
            return shader, ROUTES[route] if route else self.route
        return shader, CHECKED if CHECKED in self.routes else CLAMPED

    def get(self, shader: Shader, route: str | None = None) -> Pipeline:
        """Returns the compiled kernel, and compiles it first if it is new."""
        key = self._key(shader, route)
        with self.stream.lock if self._exclusive else nullcontext(), self.stream.checked():
            found, compiled = self._find_or_compile(key)
            self.hits += not compiled
            if isinstance(found, CompileError):
                failure = KernelFailure(*found.args)
                failure.shader = shader
                raise failure
        return found

    def compile_ahead(self, kernels: Iterable[tuple[Shader, str | None]], delay: float = 0) -> None:
        """Leaves these kernels, each with its route, to background threads, after `delay` seconds."""
        if self.compiles_ahead:
            for key in dict.fromkeys(self._key(shader, route) for shader, route in kernels if shader.trusted):
                if key not in self._cache:
                    background.submit(partial(self._compile_unless_begun, key), delay)

    def _compile_unless_begun(self, key: Key) -> None:
        if key not in self._compiling:
            with self.stream.checked():
                self._find_or_compile(key)

    def _find_or_compile(self, key: Key) -> tuple[Pipeline | CompileError, bool]:
        """The result, and whether it is new. Only a thread that needs the same kernel waits for this one."""
        with self._lock:
            turn = self._compiling.setdefault(key, threading.Lock())
        with turn:
            with self._lock:
                if key in self._cache:
                    self._cache.move_to_end(key)
                    return self._cache[key], False
            result = self._compile_or_pass_through(*key)
            with self._lock:
                self.misses += 1
                self._cache[key] = result
                if len(self._cache) > CAPACITY:
                    _, oldest = self._cache.popitem(last=False)
                    self._evicted += [oldest] if isinstance(oldest, Pipeline) else []
            return result, True

    def take_evicted(self) -> set[Pipeline]:
        with self._lock:
            evicted, self._evicted = self._evicted, []
        return set(evicted)

    def source_of(self, shader: Shader) -> Source:
        """Returns the shader as this device compiles it."""
        source = with_subgroup_size(shader.source(), self.subgroup_size)
        return with_exact_f16(source) if self.flushes_f16 else source

    def _compile_or_pass_through(self, shader: Shader, route: Route) -> Pipeline | CompileError:
        source = self.source_of(shader)
        if isinstance(source.code, bytes) and route is UNCHECKED:
            route = CHECKED  # naga reads SPIR-V only with its checks
        try:
            return Pipeline(shader, source, route.name, *self.compiler.compile(source, route))
        except CompileError as error:
            failure = CompileError(f"the {route.name} route cannot compile {shader.variant}: {error}")
        if route is not PASSTHROUGH and PASSTHROUGH in self.routes and shader.trusted:
            try:
                pipeline = Pipeline(
                    shader, source, PASSTHROUGH.name, *self.compiler.compile(source, PASSTHROUGH)
                )
            except CompileError:
                return failure
            logger.warning("passing a kernel through as SPIR-V, because %s", failure)
            return pipeline
        return failure
