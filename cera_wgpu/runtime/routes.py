"""Routes: named combinations of a runtime, a compiler and whether bounds are checked."""

import importlib.util
from dataclasses import dataclass
from typing import Any, Literal

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.backend import Backend


@dataclass(frozen=True)
class Route:
    name: str
    runtime: Literal["wgpu", "dawn"]
    compiler: Literal["naga", "tint"]
    checks: bool

    @property
    def passthrough(self) -> bool:
        """Whether the compiler is not the runtime's own, so that its SPIR-V goes straight to the driver."""
        return (self.runtime, self.compiler) == ("wgpu", "tint")

    def works(self, backend: Backend, adapter: Any) -> bool:
        if (self.runtime == "dawn") != backend.dawn:
            return False
        if self.passthrough:
            return "spirv-shader-passthrough" in adapter.features and bool(importlib.util.find_spec("pydawn"))
        return backend.dawn or self.checks or backend.has_unchecked


UNCHECKED = Route("unchecked", runtime="wgpu", compiler="naga", checks=False)
PASSTHROUGH = Route("spirv", runtime="wgpu", compiler="tint", checks=False)
CHECKED = Route("naga", runtime="wgpu", compiler="naga", checks=True)
DAWN = Route("dawn", runtime="dawn", compiler="tint", checks=False)
ROUTES = {route.name: route for route in (UNCHECKED, PASSTHROUGH, CHECKED, DAWN)}  # the preferred first
CLAMPED = Route("dawn", runtime="dawn", compiler="tint", checks=True)  # for a checked Kernel: see bounds.py
FASTEST = "fastest"  # the default: DAWN where it has matrix units, and otherwise the preferred one

_NEEDS = {
    PASSTHROUGH: "Vulkan and wgpu 0.25.0, from an extra: pip install 'cera-wgpu[spirv]'",
    UNCHECKED: "wgpu 0.32 or newer, which the [spirv] extra rules out",
}


def named(name: str) -> Route:
    if name not in ROUTES:
        raise DeviceError(f"unknown route {name!r}; the routes are {', '.join(ROUTES)} and {FASTEST}")
    return ROUTES[name]


def usable(backend: Backend, adapter: Any, wanted: Route | None) -> list[Route]:
    """The routes that work with this runtime and adapter. Raises DeviceError if `wanted` is not one."""
    routes = [route for route in ROUTES.values() if route.works(backend, adapter)]
    if wanted and wanted not in routes:
        raise DeviceError(f"the {wanted.name} route needs {_NEEDS[wanted]}")
    return routes
