"""WGSL to SPIR-V with Tint."""

import importlib.metadata
import threading
from functools import cache

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime.compilers import dawn_python, shader_cache, spirv
from cera_wgpu.runtime.source import Source, for_tint

ENTRY = "dawn_entry_point"
_lock = threading.Lock()
_dawn = cache(dawn_python.Dawn)


@cache
def _settings() -> tuple[object, ...]:
    return importlib.metadata.version("dawn-python"), dawn_python.TOGGLES, dawn_python.TOGGLES_OFF


def compile(source: Source, driver: str) -> bytes:
    """SPIR-V with the source's binding numbers. Dawn fits it to the `driver`, so that is part of its key."""
    assert isinstance(source.code, str)
    wgsl = for_tint(source.code, source.own)

    def translate() -> bytes:
        with _lock:
            module = spirv.Module(_dawn().spirv(wgsl, source.entry))
        # Dawn drops unused buffers and renumbers the others. The names of their types tell them apart.
        names = [name for name, _ in source.bindings] + ["p"]
        try:
            return module.rebound({f"{name}_block": i for i, name in enumerate(names)})
        except KeyError as error:
            raise CompileError(f"Tint made a buffer of type {error}, which matches none of {names}") from None

    return shader_cache.cached((wgsl, source.entry, driver, _settings()), translate)


def validate(code: bytes) -> None:
    """Raises CompileError if Khronos's validator, which Dawn runs first, refuses the module."""
    with _lock:
        objection = _dawn().read(code)
    if "invalid SPIRV" in objection:  # any other is about what Tint can read, which does not matter
        raise CompileError("It is not valid for Vulkan 1.1; `spirv-val --target-env vulkan1.1` says why.")
