"""From a Source to a pipeline of one device, by the compiler that a route names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.errors import CompileError, LimitError
from cera_wgpu.runtime.adapters import BACKENDS
from cera_wgpu.runtime.backend import Backend
from cera_wgpu.runtime.compilers import bounds, naga, own_source, spirv, tint, trial
from cera_wgpu.runtime.routes import CHECKED, DAWN, Route
from cera_wgpu.runtime.source import Source, for_tint, templates


class Compiler:
    """It keeps no state, so threads can share it."""

    def __init__(self, backend: Backend, device: Any, limits: Mapping[str, int]) -> None:
        self._backend, self._device, self._limits = backend, device, limits
        info = device.adapter.info
        self._driver = f"{info['device']} {info['description']}"

    def compile(self, source: Source, route: Route) -> tuple[Any, Any, Any]:
        """The handle, layout and argument of a Pipeline."""
        if isinstance(source.code, bytes):
            self._check_spirv(source.code, route)
            info = self._device.adapter.info
            like_this = {"adapter": info["device"], "backend": BACKENDS[info["backend_type"]]}
            like_this["route"] = (DAWN if self._backend.dawn else CHECKED).name
            trial.require_survival(
                source, route, like_this, f"{self._driver} {self._backend.package.__version__}"
            )
        return self.build(source, route)

    def build(self, source: Source, route: Route) -> tuple[Any, Any, Any]:
        """The same, without the precautions for SPIR-V."""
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
            if source.own and not route.passthrough:
                self._check_workgroup_memory(source, route)
            layout = self._device.create_bind_group_layout(entries=entries)
            handle = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": entry},
            )
        except (CompileError, self._backend.package.GPUError) as error:
            message = str(error).strip()
            if re.search("min_?binding_?size", message, re.IGNORECASE):
                message += "\nA buffer is an array of no fixed length, with elements of at most 16 bytes."
            raise CompileError(message + _excerpt(_as_compiled(source, route), message)) from None
        return handle, layout, self._backend.argument(handle)

    def _module(self, source: Source, route: Route) -> tuple[Any, str]:
        device, code, entry = self._device, source.code, source.entry
        if route.compiler == "naga":
            return naga.module(self._backend, device, code, route.checks), entry
        if not route.passthrough:
            code = _as_compiled(source, route)
            module = device.create_shader_module(code=code)  # first, so that an error shows the author's text
            if route.checks:
                code = (
                    bounds.spirv_clamped(code)
                    if isinstance(code, bytes)
                    else bounds.clamped(code, self._error)
                )
                module = device.create_shader_module(code=code)
            return module, entry
        if isinstance(code, str):
            code, entry = tint.compile(source, self._driver), tint.ENTRY
            self._check_spirv(code, route)
        return self._backend.passthrough_module(device, code), entry

    def _error(self, wgsl: str | bytes) -> str:
        """Returns the compiler's objection to a shader, or "" if it has none."""
        try:
            self._device.create_shader_module(code=wgsl)
        except self._backend.package.GPUError as error:
            return str(error)
        return ""

    def _check_spirv(self, code: bytes, route: Route) -> None:
        """What wgpu does not check of a module that it passes through."""
        module = spirv.Module(code)
        module.require_limits(self._limits)
        if route.passthrough:
            module.require_features(self._device.features)

    def _check_workgroup_memory(self, source: Source, route: Route) -> None:
        """wgpu does not check it on Vulkan. The shader is known to compile."""
        if isinstance(source.code, bytes) or not (types := own_source.workgroup_types(source.code)):
            return
        limit = self._limits["max-compute-workgroup-storage-size"]
        probe = templates().get_template("lib/probe_workgroup.wgsl").render(types=types, limit=limit)
        if self._error(_as_compiled(replace(source, code=source.code + probe), route)):
            raise LimitError(
                f"the kernel's workgroup variables ({', '.join(types)}) need a constant size "
                f"within the device's {limit} bytes"
            )


def _as_compiled(source: Source, route: Route) -> str | bytes:
    code = source.code
    return for_tint(code, source.own) if isinstance(code, str) and route.compiler == "tint" else code


def _excerpt(code: str | bytes, message: str) -> str:
    """The rendered lines around the place that a compiler's message names."""
    place = re.search(r":(\d+):\d+", message)
    if not place or isinstance(code, bytes):
        return ""
    at = int(place[1])
    lines = [f"{i:5}{'>' if i == at else ' '} {line}" for i, line in enumerate(code.splitlines(), 1)]
    return "\nThe rendered lines:\n" + "\n".join(lines[max(at - 4, 0) : at + 3])
