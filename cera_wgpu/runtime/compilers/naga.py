"""Shader modules from naga, wgpu's own compiler."""

from typing import Any

from cera_wgpu.runtime.backend import Backend


def module(backend: Backend, device: Any, code: str | bytes, checks: bool) -> Any:
    """SPIR-V always gets the checks."""
    if isinstance(code, str) and not checks:
        return backend.unchecked_module(device, code)
    return device.create_shader_module(code=code)
